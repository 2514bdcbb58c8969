"""An fp8 V, rewritten as wgmma wants it: with its keys contiguous.

It becomes `[page, KV head, dim, keys]`. A sequence's last page ends in zeros, so the loader needs no clipping. Within
each 16 keys, the order is the one in which a thread already holds their weights, so that P needs no shuffle.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.pages import PAGE, Paging, page_of_program, paging_of
from octile.kernels.parts.attention.tiles import Work
from octile.kernels.parts.strided import VECTOR_BYTES, Strided, block_pointers, is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Aligned
from octile.runtime.plan import Launch, Plan


class Config(NamedTuple):
    dim: int
    columns: int


@triton.jit
def transpose_kernel(v: Strided, pages: tl.tensor, work: Work, paging: Paging, config: Config) -> None:
    sequence, head, key = page_of_program(work, paging)
    if key < sequence.k_length:
        places, columns = tl.arange(0, PAGE), tl.arange(0, config.columns)
        keys = key + (places & ~14 | (places & 2) << 2 | (places & 12) >> 1)
        in_head = (columns < config.dim)[None, :]
        pointers = block_pointers(v, sequence.kv_batch, head, sequence.k_start + keys, columns)
        codes = tl.load(pointers, (keys < sequence.k_length)[:, None] & in_head, 0)
        pages += tl.program_id(0).to(tl.int64) * (config.dim * PAGE)
        tl.store(pages + columns[None, :] * PAGE + places[:, None], codes, in_head)


@cache
def _choose(dim: int) -> Plan:
    return Plan("transpose_v", transpose_kernel, Config(dim, triton.next_power_of_2(dim)), warps=4, helper=True)


def transposed(call: AttentionCall, work: Work) -> tuple[torch.Tensor, Paging, Launch]:
    """The pages, viewed as a column-major `[pages, KV heads, keys, dim]`; how to find them; and their launch."""
    (_, heads, _, dim), (paging, count), codes = call.v.shape, paging_of(call), call.v.view(torch.int8)
    pages = codes.new_empty(max(count, 1), heads, dim, PAGE.value)
    arguments = strided(codes, is_aligned(codes)), Aligned(pages, VECTOR_BYTES), work, paging
    return pages.view(call.v.dtype).mT, paging, Launch(_choose(dim), count * heads, arguments)
