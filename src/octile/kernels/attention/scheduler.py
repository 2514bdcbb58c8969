"""Attention's tile schedulers. A work tile is some query rows of one head.

The prefill kernels number their tiles in an order that suits a queue. Heads come in sections, and a section's last rows
come first: under a causal mask they take longest, so the queue ends in short tiles and all SMs finish together (longest
processing time first). There a section is as many heads as keep their K and V in L2. With no such mask there is nothing
to balance, and a section is one GQA group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs, BackwardArgs
from octile.kernels.attention.mask import Window, diagonal_shift, keys_to_visit, origin
from octile.kernels.common.fast_divmod import Divisor, divisor, quotient
from octile.kernels.common.sequences import Spans, first_slot, owner_of, span_of, spans_of, start_of
from octile.kernels.common.types import Constexpr, Int32, Maybe, Tensor
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.plans.slots import larger, smaller

_L2_SHARE = 0.35  # each half of L2 keeps its own copy of what it reads, and Q and the output pass through too


class SchedulerParams(NamedTuple):
    """What a kernel needs to turn the number of a work tile into a `Tile`."""

    packed: Constexpr[bool]
    across_batch: Constexpr[bool]  # a KV head's work in all sequences comes together, to share a bias in L2
    q_spans: Spans
    k_spans: Maybe[Spans]  # the encoder kernels use `q_spans` for both
    window: Window
    sequences: Int32
    heads: Int32
    heads_per_kv: Int32  # the GQA group size
    batches_per_kv: Int32
    keys_in_section: Int32  # of all its KV heads together
    items: Int32  # how many work tiles there are, empty ones included


class Sequence(NamedTuple):
    number: Int32
    batch: Int32
    kv_batch: Int32
    q_start: Int32
    q_length: Int32
    k_start: Int32
    k_length: Int32
    shift: Int32  # query i is level with key i + shift


class Tile(NamedTuple):
    """One work tile. `row`, `key` and their ends are counted from the sequence's start."""

    sequence: Int32
    batch: Int32
    head: Int32 | Tensor  # [rows] int32 with packed GQA
    kv_batch: Int32
    kv_head: Int32
    q_start: Int32
    k_start: Int32
    shift: Int32
    row: Int32
    row_end: Int32  # at most 0 if the tile is empty
    key: Int32
    key_end: Int32


def window_of(args: AttentionArgs) -> Window:
    return Window(args.left, args.right, int(args.bottom_right))


def rows_in_l2(gpu: Gpu, row_bytes: int) -> int:
    return int(gpu.l2_bytes * _L2_SHARE) // row_bytes


def scheduler_params(args: AttentionArgs, gpu: Gpu, block_m: int, pack: int = 1) -> SchedulerParams:
    """For tiles of `block_m` tokens times `pack` heads."""
    (batches, heads, rows, dim), (kv_batches, kv_heads, _, v_dim) = args.q.shape, args.v.shape
    return SchedulerParams(
        Const(args.packed),
        Const(args.scores.bias is not None),
        query_spans(args),
        spans_of(args.k_seqs, args.k),
        window_of(args),
        args.sequences,
        heads,
        heads // kv_heads,
        batches // kv_batches,
        0 if args.right is None else rows_in_l2(gpu, (dim + v_dim) * args.k.itemsize),
        _count_tiles(args, rows, block_m, heads // pack),
    )


def count_slots(args: AttentionArgs, rows: int, block: int) -> int:
    """A bound on the blocks in one entry of the batch, where each sequence starts a new one."""
    return rows // block + args.sequences if args.packed else triton.cdiv(rows, block)


def _count_tiles(args: AttentionArgs, rows: int, block: int, heads: int) -> int:
    entries = 1 if args.packed else args.q.shape[0]
    return entries * count_slots(args, rows, block) * heads if args.sequences else 0


@triton.jit
def sequence_of(params: SchedulerParams, number: tl.tensor) -> Sequence:
    q_span, k_span = span_of(params.q_spans, number, params.packed), span_of(params.k_spans, number, params.packed)
    return sequence_from(params, number, q_span, k_span)


@triton.jit
def sequence_from(params: SchedulerParams, number: tl.tensor, q_span: tl.tuple, k_span: tl.tuple) -> Sequence:
    q_start, q_length = q_span
    k_start, k_length = k_span
    batch, shift = 0 * number if params.packed else number, diagonal_shift(params.window, q_length, k_length)
    return Sequence(number, batch, batch // params.batches_per_kv, q_start, q_length, k_start, k_length, shift)


@triton.jit
def first_seen(params: SchedulerParams, sequence: Sequence) -> tl.tensor:
    return origin(params.window, sequence.shift)


@triton.jit
def tile_at(
    params: SchedulerParams,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    height: tl.tensor,
    BLOCK_N: tl.constexpr,
    KEY_GRAIN: tl.constexpr = 1,
) -> Tile:
    number, batch, kv_batch, q_start, q_length, k_start, k_length, shift = sequence
    row_end = tl.minimum(row + height, q_length)
    key, key_end = keys_to_visit(params.window, shift, row, row_end, k_length, BLOCK_N, KEY_GRAIN)
    kv_head = head // params.heads_per_kv
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)


@triton.jit
def with_head(tile: Tile, head: tl.tensor) -> Tile:
    """The same tile for another query head of its KV head."""
    number, batch, _, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end = tile
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)


@triton.jit
def with_keys(tile: Tile, key: tl.tensor, key_end: tl.tensor) -> Tile:
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, _, _ = tile
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)


@triton.jit
def swizzle(
    index: tl.tensor,
    heads: tl.tensor,
    heads_per_kv: tl.tensor,
    blocks: tl.tensor,
    keys: tl.tensor,
    params: SchedulerParams,
) -> tl.tuple:
    """Map `index` among `heads × blocks` tiles to its head, and to its block's rank from the last rows."""
    kv_heads = tl.minimum(tl.maximum(params.keys_in_section // tl.maximum(keys, 1), 1), heads // heads_per_kv)
    section = kv_heads * heads_per_kv
    # The last section takes the remainder too: a small one would end the queue with long tiles on idle SMs.
    first = tl.minimum(index // (section * blocks), heads // section - 1) * section
    width = tl.where(heads - first < 2 * section, heads - first, section)
    index -= first * blocks
    return first + index % width, index // width


@triton.jit
def locate(
    params: SchedulerParams, item: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GRAIN: tl.constexpr
) -> Tile:
    """The tile numbered `item`. It is empty if the slot is spare, or holds only padding.

    Where the rows do not fill their tiles, whole multiples of GRAIN are left out of the first tile and not the last,
    which is the costly one under a causal mask. The first tile's `row` is then negative.
    """
    if params.packed:
        number = owner_of(params.q_spans, params.sequences, item // params.heads, BLOCK_M)
        slot = first_slot(params.q_spans, number, BLOCK_M)
        slots = tl.maximum(first_slot(params.q_spans, number + 1, BLOCK_M) - slot, 1)
        sequence = sequence_of(params, number)
        index = tl.maximum(item - slot * params.heads, 0)
        head, rank = swizzle(index, params.heads, params.heads_per_kv, slots, sequence.k_length, params)
        rank = tl.where(item < slot * params.heads, slots, rank)
    else:
        slots = (params.q_spans.rows + BLOCK_M - 1) // BLOCK_M
        all_heads = params.sequences * params.heads
        head, rank = swizzle(item, all_heads, params.heads_per_kv, slots, params.k_spans.rows, params)
        if params.across_batch:
            group, member = head // params.heads_per_kv, head % params.heads_per_kv
            number, head = group % params.sequences, group // params.sequences * params.heads_per_kv + member
        else:
            number, head = head // params.heads, head % params.heads
        sequence = sequence_of(params, number)

    blocks = (sequence.q_length + BLOCK_M - 1) // BLOCK_M
    row = (blocks - 1 - tl.minimum(rank, blocks)) * BLOCK_M - (blocks * BLOCK_M - sequence.q_length) // GRAIN * GRAIN
    return tile_at(params, sequence, head, row, BLOCK_M, BLOCK_N)


def query_spans(args: AttentionArgs) -> Spans:
    return spans_of(args.q_seqs, args.q, args.skip_short)


# --- The backward pass's scheduler, whose work tile is some keys of one head of dK: a GQA group, or a part of one.


def key_scheduler_params(args: BackwardArgs, params: SchedulerParams, block_n: int) -> SchedulerParams:
    """`params` with the keys in the place of the queries. A section keeps its Q and dO in L2."""
    _, heads, keys, _ = args.dk.shape
    return params._replace(
        q_spans=params.k_spans,
        k_spans=params.q_spans,
        heads=heads,
        heads_per_kv=1,
        keys_in_section=params.keys_in_section // (params.heads // heads),
        items=_count_tiles(args.forward, keys, block_n, heads),
    )


@triton.jit
def locate_keys(params: SchedulerParams, by_keys: SchedulerParams, item: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The sequence, the head of dK and the first key of the tile numbered `item`. A spare one begins past the last key.

    Under a causal mask the first keys take longest, so the order of a sequence's tiles is reversed.
    """
    tile = locate(by_keys, item, BLOCK_N, BLOCK_N, BLOCK_N)
    sequence = sequence_of(params, tile.sequence)
    return sequence, tile.head, (tl.cdiv(sequence.k_length, BLOCK_N) - 1) * BLOCK_N - tile.row


@triton.jit
def has_all_tiles(params: SchedulerParams, number: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Whether `locate` finds a sequence's first tiles. Only packed starts that fall can hide them."""
    if params.packed:
        return owner_of(params.q_spans, params.sequences, first_slot(params.q_spans, number, BLOCK), BLOCK) == number
    else:
        return True


# --- The encoder kernels' static scheduler, for short sequences: `parts` CTAs for each head of each sequence.
#
# No CTA has to search for its sequence before it can load. With one part, a CTA loops over all the queries. With as
# many parts as the longest sequence has tiles, that loop is unrolled over the grid. Any number gives the same result.

TILE_ROWS = 64
WIDEST_HEAD = 64
_LONGEST = 512  # beyond it the kernels for long sequences are faster, as they are for wider heads
_LOOPED_PROGRAMS = 64  # for each SM. With fewer, the longest sequences would finish long after the rest


class EncoderParams(NamedTuple):
    parts: Int32  # CTAs for each head of each sequence
    by_parts: Divisor
    by_heads: Divisor
    fills_padding: Constexpr[bool]


def _longest(args: AttentionArgs) -> int:
    """The most tokens in a sequence, as far as the host can tell."""
    rows = args.q.shape[2]
    if args.max_length is not None and args.max_length > 0:
        return smaller(args.max_length, rows)
    return triton.cdiv(rows, larger(args.sequences, 1)) if args.packed else rows


def suits_encoder(args: AttentionArgs) -> bool:
    if not args.encoder:
        return False
    short = args.splits is None and _longest(args) <= _LONGEST and args.q.shape[3] <= WIDEST_HEAD
    return short or args.panels is not None or args.int8_probs


def can_fill_padding(args: AttentionArgs) -> bool:
    """Whether an encoder kernel can write the padding rows itself, as queries that see no key.

    A separate launch for them would take a third of a small call's time.
    """
    no_key_gives_zeros = args.scores.only("softcap", "bias", "mask", "alibi")
    return args.sequences > 0 and no_key_gives_zeros and args.compute is None and args.hooks.query is None


def encoder_scheduler_params(args: AttentionArgs, gpu: Gpu) -> SchedulerParams:
    return scheduler_params(args, gpu, TILE_ROWS)._replace(k_spans=(), heads_per_kv=Const(1))


def encoder_params(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> tuple[EncoderParams, int, str]:
    """Return the encoder scheduler's parameters, the number of CTAs, and the form's word in the kernel's name."""
    items = args.sequences * args.q.shape[1]
    parts = 1 if items >= _LOOPED_PROGRAMS * gpu.sms else larger(triton.cdiv(_longest(args), TILE_ROWS), 1)
    encoder = EncoderParams(parts, divisor(parts), divisor(args.q.shape[1]), Const(fill_padding))
    return encoder, items * parts, "looped" if parts == 1 else "unrolled"


@triton.jit
def encoder_work_tile(params: SchedulerParams, encoder: EncoderParams) -> tl.tuple:
    """This CTA's sequence number, head and part."""
    item = quotient(tl.program_id(0), encoder.by_parts)
    number = quotient(item, encoder.by_heads)
    return number, item - number * params.heads, tl.program_id(0) - item * encoder.parts


@triton.jit
def own_sequence(params: SchedulerParams, number: tl.tensor) -> Sequence:
    """A self-attention sequence. Saying that its keys lie where its queries do halves the registers that they take."""
    start, length = span_of(params.q_spans, number, params.packed)
    batch = 0 * number if params.packed else number
    return Sequence(number, batch, batch, start, length, start, length, 0 * number)


@triton.jit
def segment_of(params: SchedulerParams, sequence: Sequence, index: tl.tensor) -> Sequence:
    """Segment 0 is the sequence itself, 1 the padding after it, and 2 any padding before the first sequence."""
    number, batch, start, length = sequence.number, sequence.batch, sequence.q_start, sequence.q_length
    if index > 0:
        end, before, after = params.q_spans.rows, start, start + length
        if params.packed:
            end = tl.where(number == params.sequences - 1, end, start_of(params.q_spans, number + 1))
            before = tl.where(number == 0, before, 0)
        start, length = tl.where(index == 1, after, 0), tl.where(index == 1, end - after, before)
    return Sequence(number, batch, batch, start, length, start, tl.where(index > 0, 0, length), sequence.shift)


@triton.jit
def count_segments(params: SchedulerParams, encoder: EncoderParams, sequence: Sequence) -> tl.tensor:
    """How many of `segment_of`'s segments this CTA must visit."""
    if encoder.fills_padding:
        return tl.where(segment_of(params, sequence, 1).q_length | segment_of(params, sequence, 2).q_length != 0, 3, 1)
    else:
        return 1
