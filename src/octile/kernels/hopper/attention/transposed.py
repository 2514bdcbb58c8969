"""An fp8 V, rewritten as wgmma wants it: with its keys contiguous.

It becomes pages `[page, KV head, dim, 128 keys]`. A sequence's pages begin at the first key that it sees, and end in
zeros, so the loader needs no clipping. Within each 16 keys, the order is the one in which a thread already holds their
weights, so that P becomes an operand with no shuffle.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.sequences import owner_of
from octile.kernels.parts.attention.tiles import Work, first_seen, sequence_of
from octile.kernels.parts.strided import VECTOR_BYTES, Strided, block_pointers, is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Aligned, Const
from octile.runtime.plan import Launch, Plan

PAGE = tl.constexpr(128)


class Paging(NamedTuple):
    pages_each: Any  # when batched
    sharing: Any  # sequences that see the same keys, and so have the same pages
    packed: Any


class Config(NamedTuple):
    dim: int
    columns: int


@triton.jit
def first_page(paging: Paging, sequence: tl.tensor, k_start: tl.tensor) -> tl.tensor:
    return k_start // PAGE + sequence if paging.packed else sequence // paging.sharing * paging.pages_each


@triton.jit
def transpose_kernel(v: Strided, pages: tl.tensor, work: Work, paging: Paging, config: Config) -> None:
    kv_heads = work.heads // work.heads_per_kv
    page, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if paging.packed:
        owner = owner_of(work.k_spans, work.sequences, page, PAGE)
    else:
        owner = page // paging.pages_each * paging.sharing
    sequence = sequence_of(work, owner)
    number = page - first_page(paging, owner, sequence.k_start)
    key = first_seen(work, sequence) + number * PAGE
    if (number >= 0) & (key < sequence.k_length):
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
    batches, heads, rows, dim = call.v.shape
    sharing = call.q.shape[0] // batches if call.sees_whole_keys else 1
    each = triton.cdiv(rows, PAGE.value)
    count = rows // PAGE.value + call.sequences if call.packed else call.sequences // sharing * each
    pages = call.v.new_empty(max(count, 1), heads, dim, PAGE.value)
    paging, codes = Paging(each, sharing, Const(call.packed)), call.v.view(torch.int8)
    arguments = strided(codes, is_aligned(codes)), Aligned(pages.view(torch.int8), VECTOR_BYTES), work, paging
    return pages.mT, paging, Launch(_choose(dim), count * heads if call.sequences else 0, arguments)
