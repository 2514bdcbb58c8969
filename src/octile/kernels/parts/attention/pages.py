"""A numbering of all sequences' keys in pages of 128, for the helper kernels that rewrite K or V.

A sequence's pages begin at the first key that it sees, as attention's blocks do, so no block straddles two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import KEY_PAGE, AttentionArgs
from octile.kernels.parts.attention.sequences import owner_of
from octile.kernels.parts.attention.tiles import Work, first_seen, sequence_of
from octile.runtime.arguments import Const

PAGE = tl.constexpr(KEY_PAGE)


class Paging(NamedTuple):
    pages_each: Any  # when batched
    sharing: Any  # sequences that see the same keys, and so have the same pages
    packed: Any


def paging_of(args: AttentionArgs) -> tuple[Paging, int]:
    """And the number of pages, of which some are spare."""
    batches, _, rows, _ = args.k.shape
    sharing, each = args.q.shape[0] // batches if args.sees_whole_keys else 1, triton.cdiv(rows, KEY_PAGE)
    count = rows // KEY_PAGE + args.sequences if args.packed else args.sequences // sharing * each
    return Paging(each, sharing, Const(args.packed)), count if args.sequences else 0


@triton.jit
def first_page(paging: Paging, sequence: tl.tensor, k_start: tl.tensor) -> tl.tensor:
    return k_start // PAGE + sequence if paging.packed else sequence // paging.sharing * paging.pages_each


@triton.jit
def page_of_program(work: Work, paging: Paging) -> tl.tuple:
    """In a grid of pages × KV heads: the sequence, the head, and the first key, which is past the end if spare."""
    kv_heads = work.heads // work.heads_per_kv
    page, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if paging.packed:
        sequence = sequence_of(work, owner_of(work.k_spans, work.sequences, page, PAGE))
    else:
        sequence = sequence_of(work, page // paging.pages_each * paging.sharing)
    number = page - first_page(paging, sequence.number, sequence.k_start)
    return sequence, head, tl.where(number < 0, sequence.k_length, first_seen(work, sequence) + number * PAGE)
