"""GEMM in plain Triton, for every dtype, stride and alignment: one CTA for each work tile.

Triton's software pipeliner overlaps the loads with the products:

    loads     A₀ B₀ │ A₁ B₁        │ A₂ B₂        │
    compute         │ acc += A₀·B₀ │ acc += A₁·B₁ │ … │ split-K reduction │ epilogue
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.activations import activate
from octile.kernels.common.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quantizer_of,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.common.rounding import converted
from octile.kernels.common.strided import Matrix, elements, load_matrix, matrix
from octile.kernels.common.types import Function
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.gemm.epilogue import (
    EpilogueParams,
    StepScales,
    edge_values,
    epilogue_params,
    linear_combination,
    step_scales,
    values_at,
)
from octile.kernels.gemm.heuristics import Candidate, CostModel
from octile.kernels.gemm.pairing import source_of
from octile.kernels.gemm.problem import WHOLE_ROW, Oriented, Problem, Sizes, orient, problem_of
from octile.kernels.gemm.scheduler import SchedulerParams, Slicing, WorkTile, locate, scheduler_params
from octile.kernels.gemm.split_k import SplitK, reduce_slices, split_k_of
from octile.kernels.gemm.weights import Dequantizer, dequantizer_of, load_4bit
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    swizzle: int
    swapped: bool
    group: int  # of output columns that share a dynamic scale, or 0
    product: Function  # one of the `dot` functions below
    product_dtype: tl.dtype


@triton.jit
def _load(
    factor: Matrix,
    dequantizer: Dequantizer,
    batch: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    ks: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A step's block of one factor, with K along the axis of `ks`. Quantized weights are converted to `dtype`."""
    if len(dequantizer) == 0:
        return load_matrix(factor, batch, rows, k + ks)
    elif dequantizer.bits == 8:
        return dequantizer.convert(load_matrix(factor, batch, rows, k + ks)).to(dtype)
    elif ks.shape[0] == 1:
        return load_4bit(factor, dequantizer, batch, rows, k, ks.numel).to(dtype)
    else:
        return load_4bit(factor, dequantizer, batch, rows.T, k, ks.numel).to(dtype).T


@triton.jit
def mainloop(
    left: Matrix,
    right: Matrix,
    dequantizers: tl.tuple,
    scales: StepScales,
    work: WorkTile,
    left_rows: tl.tensor,
    right_rows: tl.tensor,
    config: Config,
) -> tl.tensor:
    """A work tile's accumulator, from any `[block_m, 1]` rows of left and `[1, block_n]` rows of right."""
    ks = tl.arange(0, config.block_k)
    SCALED: tl.constexpr = len(scales.left) + len(scales.right) > 0

    acc = tl.zeros([config.block_m, config.block_n], tl.float32 if SCALED else config.product_dtype)
    for step in range(work.step, work.step_end):
        k = tl.cast(step, tl.int32) * config.block_k
        a = _load(left, dequantizers[0], work.batch, left_rows, k, ks[None, :], right.pointer.dtype.element_ty)
        b = _load(right, dequantizers[1], work.batch, right_rows, k, ks[:, None], left.pointer.dtype.element_ty)
        if SCALED:
            product = config.product(a, b, tl.zeros(acc.shape, config.product_dtype))
            of_rows = values_at(scales.left, work.batch, left_rows, k, 1.0)
            of_columns = values_at(scales.right, work.batch, right_rows, k, 1.0)
            acc += product.to(tl.float32) * (of_rows * of_columns).to(tl.float32)
        else:
            acc = config.product(a, b, acc)
    return acc


@triton.jit
def finish(
    acc: tl.tensor,
    epilogue: EpilogueParams,
    out: Matrix,
    quantizer: Quantizer,
    batch: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    config: Config,
) -> None:
    """Activate, quantize and store a tile that is not transposed."""
    x = activate(acc, epilogue.activation, epilogue.gating)
    left //= acc.shape[1] // x.shape[1]  # gating halves the columns
    rows, columns = top + tl.arange(0, x.shape[0])[:, None], left + tl.arange(0, x.shape[1])[None, :]
    dtype: tl.constexpr = out.pointer.dtype.element_ty
    if quantizer is not None:
        z = x * smoothing(quantizer, columns, out.columns)
        if quantizer.static:
            x = encode(quantizer, z, static_scale(quantizer), dtype)
        else:
            z = tl.where(columns < out.columns, z, 0.0)  # a column past the end still has a bias
            z = z.reshape([z.shape[0], z.shape[1] // config.group, config.group])
            scale = dynamic_scale(quantizer, tl.max(magnitudes(z), 2))
            groups = left // config.group + tl.arange(0, z.shape[1])[None, :]
            store_scale(
                quantizer, batch, rows, groups, scale, (rows < out.rows) & (groups * config.group < out.columns)
            )
            x = encode(quantizer, z, scale[:, :, None], dtype).reshape(x.shape)
    pointers, inside = elements(out, batch, rows, columns)
    tl.store(pointers, converted(x, dtype), inside)


@triton.jit
def gemm_kernel(
    left: Matrix,
    right: Matrix,
    out: Matrix,
    quantizer: Quantizer,
    dequantizers: tl.tuple,  # a `Dequantizer` for whichever of left and right holds quantized weights
    scales: StepScales,
    epilogue: EpilogueParams,
    split: SplitK,
    params: SchedulerParams,
    config: Config,
) -> None:
    work = locate(params, tl.program_id(0), config.block_m, config.block_n, config.swizzle)
    rows = work.row + tl.arange(0, config.block_m)[:, None]
    columns = work.column + tl.arange(0, config.block_n)[None, :]
    left_rows, right_rows = source_of(scales.left_pairing, rows), source_of(scales.right_pairing, columns)
    acc = mainloop(left, right, dequantizers, scales, work, left_rows, right_rows, config)

    if split is not None:
        offsets = (rows - work.row) * config.block_n + (columns - work.column)
        complete, joined = reduce_slices(split, work, (acc,), (offsets,), 0, 1)
        if not complete:
            return
        acc = joined[0]

    of_rows, of_columns = (
        edge_values(epilogue.rows, work.batch, rows),
        edge_values(epilogue.columns, work.batch, columns),
    )
    x = linear_combination(acc, epilogue, of_rows, of_columns, work.batch, rows, columns)
    if config.swapped:
        finish(x.T, epilogue, out, quantizer, work.batch, work.column, work.row, config)
    else:
        finish(x, epilogue, out, quantizer, work.batch, work.row, work.column, config)


# --- The ways to add the product of `[M, K]` and `[K, N]` blocks to an accumulator.


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """The exact product: on tensor cores, except for fp32, which takes FMAs.

    An fp8 sum is promoted to fp32 after each block.
    """
    return tl.dot(left, right, acc, "ieee", max_num_imprecise_acc=left.shape[1], out_dtype=acc.dtype)


@triton.jit
def fast_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """The fast product: fp32 is rounded to TF32, and fp8 sums stay in the tensor cores."""
    return tl.dot(left, right, acc, out_dtype=acc.dtype)


@triton.jit
def fp32_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """The product in fp32 FMAs, since NVIDIA's tensor cores have no true fp32."""
    return dot(left.to(tl.float32), right.to(tl.float32), acc)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """The even columns and the odd ones."""
    return x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()


@triton.jit
def _outer_products(left: tl.tensor, right_t: tl.tensor, acc: tl.tensor, multiply_add: tl.constexpr) -> tl.tensor:
    """Add one outer product for each k.

    Triton cannot index a block's columns, but it can halve them until one is left.
    """
    if left.shape[1] == 1:
        return multiply_add(left, right_t.T, acc)
    else:
        lefts, rights = _halves(left), _halves(right_t)
        acc = _outer_products(lefts[0], rights[0], acc, multiply_add)
        return _outer_products(lefts[1], rights[1], acc, multiply_add)


@triton.jit
def _multiply_add(column: tl.tensor, row: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return acc + column.to(acc.dtype) * row.to(acc.dtype)


@triton.jit
def scalar_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """One multiply-add at a time, in any dtype and on any GPU."""
    return _outer_products(left, right.T, acc, _multiply_add)


@triton.jit
def _words(x: tl.tensor) -> tl.tensor:
    """Pack each four int8 columns into one int32."""
    even, odd = _halves(x.to(tl.int32) & 0xFF)
    low, high = _halves(even | odd << 8)
    return low | high << 16


@triton.jit
def _dp4a(column: tl.tensor, row: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [column, row, acc], tl.int32, True, 1)


@triton.jit
def dp4a_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Four int8 multiply-adds to an instruction, on NVIDIA."""
    return _outer_products(_words(left), _words(right.T), acc, _dp4a)


# --- Tile choices and the launch.

_FAST_TILES = {(128, 128): 1500, (64, 64): 1000, (16, 64): 400}  # multiply-adds each cycle, with 16-bit operands
_SLOW_TILES = {(64, 64): 100, (16, 64): 50}
_MOST_ACC_BYTES = 1024  # that one thread may hold
_MOST_UNROLLED = 64  # columns of K, for the products that take them one at a time


def _product(problem: Problem, gpu: Gpu) -> Any:
    if problem.config.unit != "simt":
        return fast_dot if problem.fast else dot
    if gpu.platform != "cuda" or problem.a_dtype == torch.float64:
        return scalar_dot
    return dp4a_dot if problem.a_dtype == torch.int8 else fp32_dot


def _on_tensor_cores(problem: Problem) -> bool:
    return problem.config.unit != "simt" and (problem.a_dtype != torch.float32 or problem.fast)


def _least_k(problem: Problem) -> int:
    least = 32 if _on_tensor_cores(problem) and problem.a_dtype.itemsize == 1 else 16
    return least if problem.weights is None else max(least, problem.weights.run)


def _stage_bytes(problem: Problem, tile: tuple[int, int, int]) -> int:
    return (tile[0] + tile[1]) * tile[2] * max(problem.a_dtype.itemsize, 1 if _on_tensor_cores(problem) else 4)


def _candidates(problem: Problem) -> list[Candidate]:
    """Every tiling that the caller's config allows, whether or not it can run."""
    asked = problem.config
    if _on_tensor_cores(problem) and problem.a_dtype != torch.float64:
        rates, block_k = _FAST_TILES, 128 // problem.a_dtype.itemsize
    else:
        rates, block_k = _SLOW_TILES, _least_k(problem)
    block_k = math.gcd(block_k, problem.scale_period or 0)
    least_n = (problem.group or 0) * problem.sums_per_result  # a tile holds whole groups
    tiles = {(m, max(n, least_n), block_k): rate for (m, n), rate in rates.items() if m * least_n <= 128 * 128}
    if asked.tile:
        tiles = {(asked.tile[0], asked.tile[1], asked.tile[2]): 1}
    return [
        Candidate((m, n, k), asked.warps or (8 if m * n >= 128 * 128 else 4), rate * 2 / problem.a_dtype.itemsize)
        for (m, n, k), rate in tiles.items()
    ]


def _stages(problem: Problem, candidate: Candidate, gpu: Gpu) -> int:
    fitting = gpu.shared_bytes // _stage_bytes(problem, candidate.tile)
    return problem.config.stages or max(min(fitting, 2 if gpu.platform == "hip" else 3), 1)


def _flaw(problem: Problem, candidate: Candidate, gpu: Gpu) -> str | None:
    (block_m, block_n, block_k), warps = candidate.tile, candidate.warps
    least_k = _least_k(problem)
    stages = _stages(problem, candidate, gpu)
    needed = stages * _stage_bytes(problem, candidate.tile)
    if any(size & (size - 1) or size < least for size, least in zip(candidate.tile, (16, 16, least_k), strict=True)):
        return f"config.tile is {candidate.tile}, and it takes powers of two from (16, 16, {least_k})"
    if warps & (warps - 1) or warps * gpu.warp_size > 1024:
        return f"config.warps is {warps}, and it takes a power of two up to {1024 // gpu.warp_size}"
    if block_m * block_n * problem.acc_dtype.itemsize > min(_MOST_ACC_BYTES * warps * gpu.warp_size, 2**17):
        return f"the sums of a {block_m}×{block_n} tile do not fit in the registers of {warps} warps"
    if problem.scale_period and problem.scale_period % block_k:
        return f"config.tile's K is {block_k}, and must divide the scales' blocks of {problem.scale_period}"
    if problem.config.unit == "simt" and block_k > _MOST_UNROLLED:
        return f'config.tile\'s K is {block_k}, and unit="simt" takes at most {_MOST_UNROLLED}'
    if problem.group and block_n % (problem.group * problem.sums_per_result):
        return f"config.tile's N is {block_n}, and must hold whole groups of {problem.group} results"
    if needed > gpu.shared_bytes:
        return f"{stages} stages of tile {candidate.tile} need {needed} bytes of shared memory, over {gpu.shared_bytes}"
    return None


@cache
def _usable(problem: Problem, gpu: Gpu) -> list[Candidate]:
    return [candidate for candidate in _candidates(problem) if _flaw(problem, candidate, gpu) is None]


def cannot_implement(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why this kernel cannot take a call, if it cannot. Only a config can be the cause."""
    problem = problem_of(args)._replace(group=None)
    return None if _usable(problem, gpu) else _flaw(problem, _candidates(problem)[-1], gpu)


def why_not_fused(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why a dynamic scale takes a second pass, if it does."""
    problem = problem_of(args)
    if problem.group == WHOLE_ROW:
        return "a row may span several programs, and these cannot wait for each other"
    return None if _usable(problem, gpu) else f"no tile holds whole groups of {problem.group}"


@cache
def _kernel_for(problem: Problem, candidate: Candidate, split: bool, gpu: Gpu) -> Kernel:
    block_m, block_n, block_k = candidate.tile
    swapped = problem.column_major
    stages = _stages(problem, candidate, gpu)
    config = Config(
        *((block_n, block_m) if swapped else (block_m, block_n)),
        block_k,
        candidate.warps,
        stages,
        swizzle=problem.config.swizzle or 8,
        swapped=swapped,
        group=problem.group or 0,
        product=_product(problem, gpu),
        product_dtype={torch.int8: tl.int32, torch.float64: tl.float64}.get(problem.a_dtype, tl.float32),
    )
    choices = {"simt": problem.config.unit == "simt", "swapped": swapped, "splitk": split}
    return Kernel(
        problem.kernel_name("portable", candidate.tile, choices), gemm_kernel, config, candidate.warps, stages
    )


@cache
def _cost_model(problem: Problem, gpu: Gpu) -> CostModel:
    if not (
        usable := _usable(problem, gpu)
    ):  # a first pass asks more of the caller's config than `cannot_implement` did
        flaw = _flaw(problem, _candidates(problem)[-1], gpu)
        raise ValueError(f"this quant takes two passes, and the first cannot run: {flaw}")
    return CostModel(usable, problem, gpu)


def choose(problem: Problem, sizes: Sizes, gpu: Gpu) -> tuple[Kernel, Slicing]:
    candidate, slicing = _cost_model(problem, gpu).choose(sizes)
    return _kernel_for(problem, candidate, slicing.slices > 1, gpu), slicing


def operands_of(args: GemmArgs, problem: Problem, oriented: Oriented) -> tuple[Any, ...]:
    """The kernel's arguments from `left` to `epilogue`."""
    matrices = (matrix(tensor, args.interleave) for tensor in (oriented.left.data, oriented.right.data, args.out))
    dequantizer = dequantizer_of(problem.weights, args.b)
    return (
        *matrices,
        quantizer_of(args.quant, args.out.dtype),
        (dequantizer, ()) if oriented.swapped else ((), dequantizer),
        step_scales(oriented),
        epilogue_params(args, oriented),
    )


def prepare(args: GemmArgs, gpu: Gpu) -> Launch:
    problem = problem_of(args)
    kernel, slicing = choose(problem, Sizes(*args.sizes), gpu)
    config = kernel.config
    oriented = orient(args, config.swapped, problem.gate_run)
    params = scheduler_params(oriented.sizes, config[:3], slicing)
    split = split_k_of(params, config.block_m * config.block_n, 1, problem.acc_dtype, args.out)
    return Launch(kernel, params.work_tiles, (*operands_of(args, problem, oriented), split, params))
