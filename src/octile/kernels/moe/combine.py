"""The weighted sum of each token's experts, in fp32 and in the order of its choices, and the quantizing epilogue.

A CTA takes some whole groups of one token's columns, as `[groups, columns]`. A group that is wider than its registers
is summed twice: for its amax, and for its codes.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.pdl import FEW_CTAS, pdl_wait
from octile.kernels.common.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quant_name,
    quantizer_of,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.common.strided import Matrix, elements, matrix
from octile.kernels.common.types import Maybe, Pointer, Stride
from octile.kernels.moe.arguments import MoeArgs
from octile.kernels.moe.assignments import Assignments, local_experts
from octile.runtime.arguments import Int64
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed

_NARROWEST, _WIDEST = 1024, 8192  # columns that a CTA holds
_PER_THREAD, _MOST_THREADS = 8, 512
_REGISTERS = 64  # left alone, ptxas aims for 32, and then waits for one row before it asks for the next


class Config(NamedTuple):
    top_k: int
    group: int  # of columns that share a dynamic scale; without one, any number
    groups: int
    columns: int
    pdl: bool


class Choices(NamedTuple):
    assignments: Assignments
    rows: Maybe[Pointer]  # as in the sort's `Order`; None if nothing was sorted
    weights: Pointer  # [tokens, top_k], any float
    token: Stride
    choice: Stride


@triton.jit
def _row_of(choices: Choices, number: tl.tensor) -> tl.tensor:
    """The row that holds an assignment's result, or −1 if it adds nothing."""
    if choices.rows is None:
        return tl.where(local_experts(choices.assignments, number, choices.assignments.total) >= 0, number, -1)
    else:
        return tl.load(choices.rows + number)


@triton.jit
def _columns(groups: tl.tensor, first: tl.tensor, width: tl.tensor, config: Config) -> tl.tuple:
    """Some groups' columns from their `first` on, and which of them exist."""
    within = first + tl.arange(0, config.columns)[None, :]
    columns = groups * config.group + within
    return columns, (within < config.group) & (columns < width)


@triton.jit
def _sum(
    results: Matrix,
    choices: Choices,
    quantizer: Quantizer,
    token: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    config: Config,
) -> tl.tensor:
    """The token's smoothed sums in `_columns`, and 0 where there is no such column."""
    columns, exists = _columns(groups, first, results.columns, config)
    first_choice = (token - choices.assignments.first_token) * config.top_k
    weights = choices.weights + token.to(tl.int64) * choices.token
    total = tl.zeros(columns.shape, tl.float32)
    for j in tl.static_range(config.top_k):
        row = _row_of(choices, first_choice + j) + 0 * groups
        weight = tl.load(weights + j * choices.choice).to(tl.float32)
        values = tl.load(elements(results, 0 * token, row, columns)[0], exists & (row >= 0), 0.0)
        total += tl.where(row >= 0, weight, 0.0) * values.to(tl.float32)  # a skipped weight may be NaN
    if quantizer is not None:
        total = tl.where(exists, total * smoothing(quantizer, columns, results.columns), 0.0)
    return total


@triton.jit
def _store(
    z: tl.tensor,
    scale: tl.tensor,
    out: Matrix,
    quantizer: Quantizer,
    token: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    config: Config,
) -> None:
    columns, exists = _columns(groups, first, out.columns, config)
    if quantizer is not None:
        z = encode(quantizer, z, scale, out.pointer.dtype.element_ty)
    tl.store(elements(out, 0 * token, token + 0 * groups, columns)[0], z.to(out.pointer.dtype.element_ty), exists)


@triton.jit
def combine_kernel(results: Matrix, choices: Choices, out: Matrix, quantizer: Quantizer, config: Config) -> None:
    if config.pdl:
        pdl_wait()
    parts = tl.cdiv(out.columns, config.groups * config.group)
    token = choices.assignments.first_token + tl.program_id(0) // parts
    groups = tl.program_id(0) % parts * config.groups + tl.arange(0, config.groups)[:, None]
    z = _sum(results, choices, quantizer, token, groups, 0, config)
    if quantizer is None:
        scale = 1.0
    elif quantizer.static:
        scale = static_scale(quantizer)
    else:
        largest = magnitudes(z)
        for first in range(config.columns, config.group, config.columns):
            largest = tl.maximum(largest, magnitudes(_sum(results, choices, quantizer, token, groups, first, config)))
        scale = dynamic_scale(quantizer, tl.max(largest, 1, keep_dims=True))
        store_scale(quantizer, 0, token, groups, scale, groups * config.group < out.columns)
    _store(z, scale, out, quantizer, token, groups, 0, config)
    for first in range(config.columns, config.group, config.columns):
        z = _sum(results, choices, quantizer, token, groups, first, config)
        _store(z, scale, out, quantizer, token, groups, first, config)


@cache
def _kernel_for(name: str, top_k: int, group: int, gpu: Gpu) -> Kernel:
    columns = min(triton.next_power_of_2(group), _WIDEST)
    config = Config(top_k, group, max(_NARROWEST // columns, 1), columns, pdl=gpu.arch == 90)
    warps = min(config.groups * columns // _PER_THREAD, _MOST_THREADS) // gpu.warp_size
    registers = _REGISTERS if gpu.platform == "cuda" else None
    return Kernel(
        name, combine_kernel, config, warps, registers=registers, pdl=config.pdl, pdl_up_to=FEW_CTAS, helper=True
    )


def prepare(args: MoeArgs, assignments: Assignments, rows: torch.Tensor | None, gpu: Gpu) -> Launch:
    """The launch that writes one chunk's output."""
    tokens, width, quant = assignments.total // assignments.top_k, args.out.shape[2], args.quant
    group = _NARROWEST if quant is None or quant.static else quant.group or fixed(width)
    kernel = _kernel_for(f"moe_combine_{quant_name(quant)}".rstrip("_"), fixed(assignments.top_k), group, gpu)
    token, choice = map(Int64, args.weights.stride())
    choices = Choices(assignments, rows, args.weights, token, choice)
    arguments = matrix(args.down.out, None), choices, matrix(args.out, None), quantizer_of(quant, args.out.dtype)
    return Launch(kernel, tokens * triton.cdiv(width, kernel.config.groups * group), arguments)
