"""A kernel that transposes an fp8 V, because wgmma needs 8-bit operands contiguous along the summed axis.

V becomes `[page, KV head, dim, keys]`. A sequence's last page ends in zeros, so the producer needs no clipping. Within
each 16 keys, the order is the one in which a thread already holds their probabilities, so that P needs no shuffle.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.paged_kv import PAGE, Paging, page_of_program, paging_of
from octile.kernels.attention.scheduler import SchedulerParams
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import VECTOR_BYTES, Strided, block_pointers, is_aligned, strided
from octile.kernels.sm90.wgmma import column_numbers, row_numbers
from octile.runtime.arguments import Aligned
from octile.runtime.kernel import Kernel, Launch

_PAGE_BITS = PAGE.value.bit_length() - 1


class Config(NamedTuple):
    dim: int
    columns: int


@gluon.constexpr_function
def _layout(columns: int, by_keys: bool) -> gl.DistributedLinearLayout:
    """A layout in which a thread holds 16 keys of a few columns.

    The two variants differ only in their registers' order.
    """
    keys = [[1 << bit, 0] for bit in range(_PAGE_BITS)]
    across = [[0, 1 << bit] for bit in range(8) if 1 << bit < columns]
    held, spread = across[:-4], across[-4:]
    registers = keys[:4] + held if by_keys else held + keys[:4]
    threads = spread[:2] + keys[4:] + spread[2:]  # a warp reads whole sectors, and writes whole lines
    return gl.DistributedLinearLayout(registers, threads[:5], threads[5:], [], [PAGE.value, columns])


@gluon.jit
def transpose_kernel(v: Strided, pages: gl.tensor, params: SchedulerParams, paging: Paging, config: Config) -> None:
    pdl_wait()
    sequence, head, key = page_of_program(params, paging)
    if key < sequence.k_length:
        by_columns: gl.constexpr = _layout(config.columns, False)
        places = gl.arange(0, PAGE, gl.SliceLayout(1, by_columns))
        columns = gl.arange(0, config.columns, gl.SliceLayout(0, by_columns))
        keys = key + (places & ~14 | (places & 2) << 2 | (places & 12) >> 1)
        pointers = block_pointers(v, sequence.kv_batch, head, sequence.k_start + keys, columns)
        codes = gl.load(pointers, (keys < sequence.k_length)[:, None] & (columns < config.dim)[None, :], 0)
        codes = gl.convert_layout(codes, _layout(config.columns, True), assert_trivial=True)
        pages += gl.program_id(0).to(gl.int64) * (config.dim * PAGE)
        gl.store(pages + column_numbers(codes) * PAGE + row_numbers(codes), codes, column_numbers(codes) < config.dim)


@cache
def _choose(dim: int) -> Kernel:
    config = Config(dim, max(triton.next_power_of_2(dim), 16))
    return Kernel("transpose_v", transpose_kernel, config, warps=4, pdl=True, helper=True)


def transposed(args: AttentionArgs, params: SchedulerParams) -> tuple[torch.Tensor, Paging, Launch]:
    """Return V's pages, viewed as `[pages, KV heads, keys, dim]`, their numbering, and the launch that fills them."""
    (_, heads, _, dim), (paging, count), codes = args.v.shape, paging_of(args), args.v.view(torch.int8)
    pages = codes.new_empty(max(count, 1), heads, dim, PAGE.value)
    arguments = strided(codes, is_aligned(codes)), Aligned(pages, VECTOR_BYTES), params, paging
    return pages.view(args.v.dtype).mT, paging, Launch(_choose(dim), count * heads, arguments)
