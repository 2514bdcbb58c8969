"""Attention's work as a numbered list of tiles, each some query rows of one head.

The order suits a queue. Heads come in sections, and a section's last rows come first: under a causal mask they take
longest, so the queue ends in short tiles and all processors finish together. There a section is as many heads as keep
their keys and values in L2. With no such mask there is nothing to balance, and it is the heads of one KV head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.mask import Window, diagonal_shift, keys_to_visit, origin
from octile.kernels.parts.attention.sequences import first_slot, owner_of, query_spans, span_of, spans_of
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu

_L2_SHARE = 0.35  # each half of L2 keeps its own copy of what it reads, and Q and the output pass through too


class Work(NamedTuple):
    """What the list is made from."""

    packed: Any
    across_batch: Any  # a KV head's work in all sequences comes together, to share a bias in L2
    q_spans: Any
    k_spans: Any
    window: Any
    sequences: Any
    heads: Any
    heads_per_kv: Any
    batches_per_kv: Any
    keys_in_section: Any  # of all its KV heads together
    items: Any  # the length of the list


class Sequence(NamedTuple):
    number: Any
    batch: Any
    kv_batch: Any
    q_start: Any
    q_length: Any
    k_start: Any
    k_length: Any
    shift: Any


class Tile(NamedTuple):
    """`row`, `key` and their ends are counted from the sequence's start."""

    sequence: Any
    batch: Any
    head: Any  # when decoding, one for each row
    kv_batch: Any
    kv_head: Any
    q_start: Any
    k_start: Any
    shift: Any
    row: Any
    row_end: Any  # at most 0 if the tile is empty
    key: Any
    key_end: Any


def work_of(args: AttentionArgs, gpu: Gpu, block_m: int) -> Work:
    (batches, heads, rows, dim), (kv_batches, kv_heads, _, v_dim) = args.q.shape, args.v.shape
    slots = rows // block_m + args.sequences if args.packed else batches * triton.cdiv(rows, block_m)
    keys_in_l2 = int(gpu.l2_bytes * _L2_SHARE) // ((dim + v_dim) * args.k.itemsize)
    return Work(
        Const(args.packed),
        Const(args.scores.bias is not None),
        query_spans(args),
        spans_of(args.k_seqs, args.k),
        Window(args.left, args.right, int(args.bottom_right)),
        args.sequences,
        heads,
        heads // kv_heads,
        batches // kv_batches,
        0 if args.right is None else keys_in_l2,
        slots * heads if args.sequences else 0,
    )


@triton.jit
def sequence_of(work: Work, number: tl.tensor) -> Sequence:
    q_start, q_length = span_of(work.q_spans, number, work.packed)
    k_start, k_length = span_of(work.k_spans, number, work.packed)
    batch, shift = 0 * number if work.packed else number, diagonal_shift(work.window, q_length, k_length)
    return Sequence(number, batch, batch // work.batches_per_kv, q_start, q_length, k_start, k_length, shift)


@triton.jit
def first_seen(work: Work, sequence: Sequence) -> tl.tensor:
    return origin(work.window, sequence.shift)


@triton.jit
def tile_at(
    work: Work, sequence: Sequence, head: tl.tensor, row: tl.tensor, height: tl.tensor, BLOCK_N: tl.constexpr
) -> Tile:
    number, batch, kv_batch, q_start, q_length, k_start, k_length, shift = sequence
    row_end = tl.minimum(row + height, q_length)
    key, key_end = keys_to_visit(work.window, shift, row, row_end, k_length, BLOCK_N)
    kv_head = head // work.heads_per_kv
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)


@triton.jit
def _deal(index: tl.tensor, heads: tl.tensor, blocks: tl.tensor, keys: tl.tensor, work: Work) -> tl.tuple:
    """Item `index` of `heads × blocks`: its head, and how many blocks come before its own."""
    kv_heads = tl.minimum(tl.maximum(work.keys_in_section // tl.maximum(keys, 1), 1), heads // work.heads_per_kv)
    section = kv_heads * work.heads_per_kv
    # The last section takes the remainder too: a small one would end the queue with long tiles on idle processors.
    first = tl.minimum(index // (section * blocks), heads // section - 1) * section
    width = tl.where(heads - first < 2 * section, heads - first, section)
    index -= first * blocks
    return first + index % width, index // width


@triton.jit
def locate(work: Work, item: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GRAIN: tl.constexpr) -> Tile:
    """The tile numbered `item`. It is empty if the slot is spare, or holds only padding.

    Where the rows do not fill their tiles, whole multiples of GRAIN are left out of the first tile and not the last,
    which is the costly one under a causal mask. The first tile's `row` is then negative.
    """
    if work.packed:
        number = owner_of(work.q_spans, work.sequences, item // work.heads, BLOCK_M)
        slot = first_slot(work.q_spans, number, BLOCK_M)
        slots = tl.maximum(first_slot(work.q_spans, number + 1, BLOCK_M) - slot, 1)
        sequence = sequence_of(work, number)
        head, rank = _deal(tl.maximum(item - slot * work.heads, 0), work.heads, slots, sequence.k_length, work)
        rank = tl.where(item < slot * work.heads, slots, rank)
    else:
        slots = (work.q_spans.rows + BLOCK_M - 1) // BLOCK_M
        head, rank = _deal(item, work.sequences * work.heads, slots, work.k_spans.rows, work)
        if work.across_batch:
            group, member = head // work.heads_per_kv, head % work.heads_per_kv
            number, head = group % work.sequences, group // work.sequences * work.heads_per_kv + member
        else:
            number, head = head // work.heads, head % work.heads
        sequence = sequence_of(work, number)

    blocks = (sequence.q_length + BLOCK_M - 1) // BLOCK_M
    row = (blocks - 1 - tl.minimum(rank, blocks)) * BLOCK_M - (blocks * BLOCK_M - sequence.q_length) // GRAIN * GRAIN
    return tile_at(work, sequence, head, row, BLOCK_M, BLOCK_N)
