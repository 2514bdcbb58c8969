"""The kernel that turns fp32 sums into a gradient, and the splitting of GQA groups that leaves such sums.

A tile of keys takes every head of its GQA group in turn. With few KV heads that makes too few tiles for the GPU, so
each takes only a part of the group, and the parts are added afterwards in a fixed order.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs, BackwardArgs
from octile.kernels.attention.scheduler import query_spans
from octile.kernels.common.sequences import Spans, in_sequence
from octile.kernels.common.strided import Strided, block_pointers, is_aligned, rows_of_program, strided
from octile.kernels.common.types import Constexpr, Int32
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed

RUN = tl.constexpr(32)  # columns that `in_bank_order` reorders together
_ELEMENTS = 4096  # in a CTA's block
_KEYS_FOR_AN_SM = 3 * 128  # three tiles: under a causal mask the longest is twice the mean


class Config(NamedTuple):
    rows: int
    dim: int
    padded_dim: int
    reordered: bool  # the sums' columns are `in_bank_order`


class Extent(NamedTuple):
    spans: Spans
    sequences: Int32
    heads: Int32  # of the gradient
    parts: Int32  # heads of the sums for each
    packed: Constexpr[bool]


@triton.jit
def in_bank_order(x: tl.tensor) -> tl.tensor:
    """Reorder each RUN of columns so that a tensor core's fp32 result goes to swizzled memory with no bank conflict.

    It swaps bits 2 and 4 of a column's number, and so is its own inverse.
    """
    return x.reshape([x.shape[0], x.shape[1] // RUN, 2, 2, 2, 4]).permute(0, 1, 4, 3, 2, 5).reshape(x.shape)


@triton.jit
def sum_kernel(sums: Strided, gradient: Strided, extent: Extent, factor: tl.tensor, config: Config) -> None:
    batch, head, rows = rows_of_program(extent.heads, extent.spans.rows, config.rows)
    in_rows = in_sequence(extent.spans, extent.sequences, batch, rows, extent.packed)[:, None]
    columns = tl.arange(0, config.padded_dim)
    held = (columns // RUN * RUN if config.reordered else columns) < config.dim
    total = tl.zeros([config.rows, config.padded_dim], tl.float32)
    for part in range(extent.parts):
        total += tl.load(block_pointers(sums, batch, head * extent.parts + part, rows, columns), in_rows & held, 0.0)
    total = (total * factor).to(gradient.pointer.dtype.element_ty)
    if config.reordered:
        total = in_bank_order(total)
    tl.store(block_pointers(gradient, batch, head, rows, columns), total, in_rows & (columns < config.dim))


@cache
def _kernel_for(dim: int, reordered: bool) -> Kernel:
    padded = max(triton.next_power_of_2(dim), RUN.value)
    config = Config(_ELEMENTS // padded, dim, padded, reordered)
    return Kernel(f"backward_sum_d{dim}" + "_reordered" * reordered, sum_kernel, config, warps=4, helper=True)


def new_sums(gradient: torch.Tensor, parts: int = 1) -> torch.Tensor:
    """Uninitialized fp32 for a gradient's parts, with each row padded to a whole RUN."""
    batches, heads, rows, dim = gradient.shape
    return gradient.new_empty(
        batches, heads * parts, rows, triton.cdiv(dim, RUN.value) * RUN.value, dtype=torch.float32
    )


def prepare_sum(call: AttentionArgs, sums: torch.Tensor, factor: float = 1.0, reordered: bool = False) -> Launch:
    """The launch that fills `call.out`, in the rows of `call.q_seqs`."""
    batches, heads, rows, dim = call.out.shape
    kernel = _kernel_for(fixed(dim), reordered)
    extent = Extent(query_spans(call), call.sequences, heads, sums.shape[1] // heads, Const(call.packed))
    arguments = strided(sums, aligned=True), strided(call.out, is_aligned(call.out)), extent, factor
    return Launch(kernel, batches * heads * triton.cdiv(rows, kernel.config.rows), arguments)


def by_gradient(args: BackwardArgs) -> tuple[AttentionArgs, AttentionArgs, AttentionArgs]:
    """Three calls whose outputs are dQ, dK and dV, and whose queries lie where those have rows."""
    queries = args.forward._replace(lse=None)
    keys = queries._replace(q=args.dk, q_seqs=queries.k_seqs, skip_short=0)
    return queries._replace(out=args.dq), keys._replace(out=args.dk), keys._replace(out=args.dv)


def in_parts(args: BackwardArgs, gpu: Gpu) -> tuple[BackwardArgs, list[Launch]]:
    """The call with a head of dK and dV for each part of a GQA group, and the launches that add those up."""
    batches, kv_heads, keys, _ = args.dk.shape
    group = fixed(args.dq.shape[1] // kv_heads)
    fewer = (parts for parts in range(1, group) if group % parts == 0)
    parts = next((n for n in fewer if n * batches * kv_heads * keys >= _KEYS_FOR_AN_SM * gpu.sms), group)
    if parts == 1:
        return args, []
    dk, dv = (new_sums(x, parts)[..., : x.shape[3]] for x in (args.dk, args.dv))
    _, of_dk, of_dv = by_gradient(args)
    return args._replace(dk=dk, dv=dv), [prepare_sum(of_dk, dk), prepare_sum(of_dv, dv)]
