"""The work list of the Hopper prefill kernel with packed GQA and split-KV, which is made on the device.

A tile's rows are some tokens times several query heads of one KV head, so those heads read K and V together. An item is
one split of one tile's keys. Lengths lie on the device, so a small kernel runs first. It chooses each sequence's number
of splits, puts the sequences with the longest items first, and writes a table with a column for each:

    END_ITEM, END_CHUNK   running totals: of items, and of the combine kernel's chunks of rows
    SPLITS                how many splits each of the sequence's tiles has
    NUMBER … K_LENGTH     the sequence, and where its queries and keys lie
    END_SLOT              a running total of the slots of scratch memory, which hold one split's `acc` each
    END_REUSED            and of the blocks of an 8-bit cache that so many tiles read that they are dequantized first

CTAs then claim items in order from a counter, and find each one's sequence in that table. No grid depends on a length,
so a CUDA graph stays as fast as an eager call when the lengths change.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.epilogue import Padding, fill_padding, padding_programs
from octile.kernels.attention.kv_blocks import narrowed
from octile.kernels.attention.scheduler import (
    SchedulerParams,
    Sequence,
    Tile,
    first_seen,
    sequence_from,
    sequence_of,
    swizzle,
    tile_at,
)
from octile.kernels.attention.split_kv import RECORD_FIELDS, Partials
from octile.kernels.common.fast_divmod import quotient
from octile.kernels.common.packed_gqa import Packing
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.common.types import Constexpr, Int32, Maybe, Pointer, Tensor
from octile.runtime.arguments import Aligned, Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import smaller

END_ITEM, _END_SLOT, _SPLITS, _NUMBER, _Q_START, _Q_LENGTH, _K_START, _K_LENGTH = map(tl.constexpr, range(8))
END_CHUNK, END_REUSED, _FIELDS = map(tl.constexpr, range(8, 11))
GROUP_ROWS = tl.constexpr(64)  # of a tile, that one warpgroup computes
TILE_ROWS = tl.constexpr(2 * GROUP_ROWS.value)
_CHUNK_ELEMENTS = 256  # of `acc`, that the combine kernel takes at once
MOST_SEQUENCES = 2**15  # the time to make the list grows with their square
FEWEST_READERS = tl.constexpr(10)  # tiles for each block of 8-bit keys, on average, to dequantize it first
_MOST_WAVES = tl.constexpr(3)  # of splits, and so the slots for each SM
_MOST_SPLITS = tl.constexpr(128)
_FEWEST_SPLIT_KEYS = 256  # in a window; with fewer no split repays the launch of the combine kernel
_LANES = tl.constexpr(32)  # sequences that are read at once. More would need sums across warps, which are slower
_SEQUENCES_EACH = tl.constexpr(4)  # whose columns a CTA writes
# The cost model, in steps of the main loop.
_ITEM_STEPS = tl.constexpr(1.0)  # to start an item and store its result
_GAP_FILLED = tl.constexpr(2.0)  # of the last wave, in standard deviations of the items' steps
_TAIL = tl.constexpr(0.1)  # of a mean item: how unevenly the SMs finish at best
_COMBINE_STEPS = tl.constexpr(1.5)  # once, if any tile is split
_SPLIT_STEPS = tl.constexpr(0.125)  # for each split of the tile with the most
_CHUNK_STEPS = tl.constexpr(1 / 16)  # for an SM to write one split of a chunk and read it again


class WorkList(NamedTuple):
    table: Pointer  # int32: ten fields for each sequence, and then the counter from which items are claimed
    slots: Int32  # that the scratch memory has
    most_items: Int32  # a bound that only overlapping sequences could pass
    sms: Int32
    reused_blocks: Maybe[Int32]  # that there is room for, over an 8-bit cache
    packing: Packing  # of each warpgroup's rows
    block_n: Constexpr[int]
    key_grain: Constexpr[int]  # blocks begin at a multiple of this many keys
    chunk_rows: Constexpr[int]


@triton.jit
def _row_blocks(work: WorkList, sequence: Sequence) -> tl.tensor:
    return quotient((sequence.q_length + 1 >> 1) + (work.packing.tokens - 1), work.packing.by_tokens)


@triton.jit
def _packs(work: WorkList, heads: tl.tensor) -> tl.tensor:
    return quotient(heads, work.packing.by_heads)


@triton.jit
def _whole_tile(params: SchedulerParams, work: WorkList, sequence: Sequence, head: tl.tensor, block: tl.tensor) -> Tile:
    height = 2 * work.packing.tokens
    return tile_at(params, sequence, head, block * height, height, work.block_n, work.key_grain)


@triton.jit
def _steps(work: WorkList, tile: Tile) -> tl.tensor:
    return tl.maximum((tile.key_end - tile.key + (work.block_n - 1)) // work.block_n, 1)


# --- Reading the list.


@triton.jit
def counter_of(params: SchedulerParams, work: WorkList) -> tl.tensor:
    return work.table + _FIELDS * params.sequences


@triton.jit
def _field(params: SchedulerParams, work: WorkList, FIELD: tl.constexpr, column: tl.tensor) -> tl.tensor:
    """A column's first eight fields share a sector of 32 bytes, so the search for an item brings them all into L1."""
    return work.table + (column * END_CHUNK + FIELD if FIELD < END_CHUNK else FIELD * params.sequences + column)


@triton.jit
def _sequence_in(params: SchedulerParams, work: WorkList, column: tl.tensor) -> Sequence:
    fields = [tl.load(_field(params, work, _NUMBER + i, column)) for i in (0, 1, 2, 3, 4)]
    return sequence_from(params, fields[0], fields[1:3], fields[3:])


@triton.jit
def find_column(
    params: SchedulerParams, work: WorkList, TOTAL: tl.constexpr, index: tl.tensor, column: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    """The first column from `column` on whose running total is past `index`; with none, the number of sequences."""
    more = True
    while more:
        inside = column + lanes < params.sequences
        ends = tl.load(_field(params, work, TOTAL, column + lanes), inside, 0)
        passed = tl.sum((inside & (ends <= index)).to(tl.int32), 0)
        column, more = column + passed, passed == lanes.shape[0]
    return column


@triton.jit
def _read(params: SchedulerParams, work: WorkList, column: tl.tensor) -> tl.tuple:
    """A column's sequence, its tiles, their splits, and its first slot."""
    sequence = _sequence_in(params, work, column)
    tiles = _row_blocks(work, sequence) * _packs(work, params.heads)
    splits = tl.load(_field(params, work, _SPLITS, column))
    return sequence, tiles, splits, tl.load(_field(params, work, _END_SLOT, column)) - tiles * splits


@triton.jit
def locate_item(params: SchedulerParams, work: WorkList, item: tl.tensor, column: tl.tensor) -> tl.tuple:
    """An item's tile, cut down to its keys, and what else the roles must know.

    That is the slot for its result, or −1 if the tile has no other split, and then any `_reused_keys`.
    """
    sequence, tiles, splits, first_slot = _read(params, work, column)
    index = item - (tl.load(_field(params, work, END_ITEM, column)) - tiles * splits)
    split, blocks = index // tiles, _row_blocks(work, sequence)
    groups, per_kv = _packs(work, params.heads), _packs(work, params.heads_per_kv)
    group, rank = swizzle(index - split * tiles, groups, per_kv, blocks, sequence.k_length, params)
    tile = _whole_tile(params, work, sequence, group * work.packing.heads, blocks - 1 - rank)
    each, spare = _steps(work, tile) // splits, _steps(work, tile) % splits
    begin = split * each + tl.minimum(split, spare)
    slot = tl.where(splits > 1, first_slot + split * tiles + group * blocks + blocks - 1 - rank, -1)
    tile = narrowed(tile, 0, begin, begin + each + (split < spare), work.block_n)
    if work.reused_blocks is None:
        return tile, (slot,)
    else:
        start, end = _reused_keys(params, work, sequence, column)
        return tile, (slot, start, end)


@triton.jit
def _reused_keys(params: SchedulerParams, work: WorkList, sequence: Sequence, column: tl.tensor) -> tl.tuple:
    """The row of a sequence's key 0 among the reused blocks, and its first key that is not there."""
    begin = tl.load(_field(params, work, END_REUSED, column - 1), column > 0, 0) * work.block_n
    start = begin - (first_seen(params, sequence) & -work.key_grain)
    return start, tl.load(_field(params, work, END_REUSED, column)) * work.block_n - start


@triton.jit
def locate_reused(
    params: SchedulerParams, work: WorkList, block: tl.tensor, kv_head: tl.tensor, column: tl.tensor
) -> tl.tuple:
    """A tile of all of a sequence's queries that begins at a reused block, and the row of its key 0 among those."""
    sequence = _sequence_in(params, work, column)
    start, _ = _reused_keys(params, work, sequence, column)
    tile = tile_at(params, sequence, kv_head * params.heads_per_kv, 0, sequence.q_length, 1)
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, _, key_end = tile
    key = block * work.block_n - start
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end), start


@triton.jit
def records_at(partials: Partials, slot: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return partials.records + (slot * TILE_ROWS + rows) * (partials.width + RECORD_FIELDS)


@triton.jit
def locate_chunk(params: SchedulerParams, work: WorkList, chunk: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Some rows of a sequence that was split.

    Returns a tile with a head for each row, each row's token, its first slot and its row in that, the distance between
    its slots, and their number.
    """
    sequence, tiles, splits, first_slot = _read(params, work, column)
    chunk -= tl.load(_field(params, work, END_CHUNK, column)) - _chunks(params, work, sequence)
    rows = chunk * work.chunk_rows + tl.arange(0, work.chunk_rows)
    tokens, heads = rows // params.heads, rows % params.heads
    warpgroup, pack = quotient(tokens, work.packing.by_tokens), _packs(work, heads)
    slots = first_slot + pack * _row_blocks(work, sequence) + warpgroup // 2
    in_slot = (
        warpgroup % 2 * GROUP_ROWS + (tokens - warpgroup * work.packing.tokens - pack) * work.packing.heads + heads
    )
    return tile_at(params, sequence, heads, 0, sequence.q_length, 1), tokens, slots, in_slot, tiles, splits


@triton.jit
def _chunks(params: SchedulerParams, work: WorkList, sequence: Sequence) -> tl.tensor:
    return (sequence.q_length * params.heads + (work.chunk_rows - 1)) // work.chunk_rows


# --- Making the list. Attention waits for it, so it is written for latency: nothing is sorted or scanned.
#
# Every CTA reads all the lengths and chooses the same splits. It then compares a few sequences with all the others,
# and what comes before each gives its column and its running totals.


class Config(NamedTuple):
    pads: bool
    pdl: bool


class _Extent(NamedTuple):
    """Of some sequences' tiles. Under a causal mask their lengths rise evenly from the first to the last."""

    sequence: Sequence
    tiles: Tensor  # int32; 0 past the last sequence
    mean: Tensor  # fp32, in steps
    longest: Tensor  # fp32


@triton.jit
def _extent(params: SchedulerParams, work: WorkList, numbers: tl.tensor) -> _Extent:
    sequence = sequence_of(params, tl.minimum(numbers, params.sequences - 1))
    blocks = tl.where(numbers < params.sequences, _row_blocks(work, sequence), 0)
    first = _steps(work, _whole_tile(params, work, sequence, 0, 0 * blocks)).to(tl.float32)
    last = _steps(work, _whole_tile(params, work, sequence, 0, tl.maximum(blocks - 1, 0))).to(tl.float32)
    return _Extent(sequence, blocks * _packs(work, params.heads), (first + last) * 0.5, tl.maximum(first, last))


@triton.jit
def _splits(extent: _Extent, splits_per_step: tl.tensor) -> tl.tensor:
    """Rounded down, so that the splits of all sequences never overfill their waves.

    Past the square root, one more split would cost the combine kernel more than it saves.
    """
    most = tl.minimum(tl.minimum(tl.floor(tl.sqrt(extent.longest / _SPLIT_STEPS)), extent.longest), _MOST_SPLITS)
    return tl.maximum(tl.minimum(tl.floor(extent.mean * splits_per_step + 1e-3), most), 1.0)


class _Schedule(NamedTuple):
    """What the cost model knows of a way to split."""

    items: Tensor
    steps: Tensor
    squares: Tensor  # of the items' steps
    slots: Tensor
    split_rows: Tensor  # that the combine kernel reads
    longest: Tensor  # item
    most_splits: Tensor


@triton.jit
def _joined(a0, a1, a2, a3, a4, a5, a6, b0, b1, b2, b3, b4, b5, b6):  # type: ignore[no-untyped-def]
    """Join two `_Schedule`s, whose fields `tl.reduce` passes one by one."""
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3, a4 + b4, tl.maximum(a5, b5), tl.maximum(a6, b6)


@triton.jit
def _schedule_of(params: SchedulerParams, extent: _Extent, rates: tl.tensor) -> _Schedule:
    splits = _splits(extent, rates)
    items, share, rows = extent.tiles * splits, 1.0 / splits, extent.sequence.q_length * params.heads
    size, reach = extent.mean * share + _ITEM_STEPS, (extent.longest - extent.mean) * share
    is_split = (splits > 1) & (items > 0)
    return _Schedule(
        items,
        items * size,
        items * (size * size + reach * reach * (1 / 3)),
        tl.where(is_split, items, 0.0),
        tl.where(is_split, rows * splits, 0.0),
        tl.where(items > 0, tl.ceil(extent.longest * share - 1e-3) + _ITEM_STEPS, 0.0),
        tl.where(is_split, splits, 0.0),
    )


@triton.jit
def _cost(work: WorkList, schedule: _Schedule) -> tl.tensor:
    """A schedule's time in steps. Equal items leave SMs idle in their last wave, and unequal ones fill that gap."""
    mean, per_sm = schedule.steps / tl.maximum(schedule.items, 1.0), 1.0 / work.sms
    deviation = tl.sqrt(tl.maximum(schedule.squares / tl.maximum(schedule.items, 1.0) - mean * mean, 0.0))
    in_waves = tl.ceil(schedule.items * per_sm - 1e-4) * mean - _GAP_FILLED * deviation
    evenly = schedule.steps * per_sm + tl.where(schedule.items > work.sms, _TAIL * mean, 0.0)
    chunks = schedule.split_rows * per_sm / work.chunk_rows
    combining = _COMBINE_STEPS + _SPLIT_STEPS * schedule.most_splits + _CHUNK_STEPS * chunks
    return tl.maximum(tl.maximum(in_waves, evenly), schedule.longest) + tl.where(schedule.slots > 0, combining, 0.0)


@triton.jit
def _choose_splits(params: SchedulerParams, work: WorkList, lanes: tl.tensor) -> tl.tensor:
    """Try no splits, and cutting the work into 1, 2 or 3 waves. Returns the best one's splits for each step."""
    steps = tl.zeros(lanes.shape, tl.float32)
    for first in range(0, params.sequences, lanes.shape[1]):
        extent = _extent(params, work, first + lanes)
        steps += extent.tiles * extent.mean
    waves = tl.arange(0, _MOST_WAVES + 1)
    rates = waves * (work.sms / tl.maximum(tl.sum(steps), 1.0))

    totals = [tl.zeros([_MOST_WAVES + 1, lanes.shape[1]], tl.float32) for _ in (0,) * len(_Schedule._fields)]
    for first in range(0, params.sequences, lanes.shape[1]):
        more = _schedule_of(params, _extent(params, work, first + lanes), rates[:, None])
        totals = _joined(*totals, *more)
    schedule = _Schedule(*tl.reduce(totals, 1, _joined))
    best = tl.argmin(tl.where(schedule.slots <= work.slots, _cost(work, schedule), float("inf")), 0)
    return tl.sum(tl.where(waves == best, rates, 0.0), 0)


@triton.jit
def _entry(params: SchedulerParams, work: WorkList, numbers: tl.tensor, rate: tl.tensor) -> tl.tuple:
    """Each sequence's longest item, its splits, and what it adds to each running total."""
    extent = _extent(params, work, numbers)
    splits = _splits(extent, rate)
    size, splits = tl.where(extent.tiles > 0, extent.longest / splits, 0.0), splits.to(tl.int32)
    slots = tl.where(splits > 1, extent.tiles * splits, 0)
    chunks = tl.where(slots > 0, _chunks(params, work, extent.sequence), 0)
    return size, splits, extent.tiles * splits, chunks, slots, _reused(params, work, extent)


@triton.jit
def _reused(params: SchedulerParams, work: WorkList, extent: _Extent) -> tl.tensor:
    """How many of each sequence's blocks to dequantize first, if there is room: all or none."""
    if work.reused_blocks is None:
        return 0 * extent.tiles
    else:
        keys = extent.sequence.k_length - (first_seen(params, extent.sequence) & -work.key_grain)
        blocks = tl.maximum(keys + (work.block_n - 1), 0) // work.block_n
        steps, kv_heads = extent.tiles * extent.mean, params.heads // params.heads_per_kv
        repays = steps >= blocks.to(tl.float32) * (FEWEST_READERS * kv_heads)
        return tl.where(repays, tl.minimum(blocks, work.reused_blocks), 0)


@triton.jit
def _write_columns(params: SchedulerParams, work: WorkList) -> None:
    lanes, rate = tl.arange(0, _LANES)[None, :], tl.cast(0, tl.float32)
    if work.slots > 0:
        rate = _choose_splits(params, work, lanes)
    own = tl.program_id(0) * _SEQUENCES_EACH + tl.arange(0, _SEQUENCES_EACH)[:, None]
    own_size, splits, _, _, _, _ = _entry(params, work, own, rate)
    # Counts of sequences and of slots are small, so each shares a sum with a larger count.
    columns_and_items = tl.zeros([_SEQUENCES_EACH, _LANES], tl.int64)
    chunks_and_slots = tl.zeros([_SEQUENCES_EACH, _LANES], tl.int32)
    end_reused = tl.zeros([_SEQUENCES_EACH, _LANES], tl.int32)
    for first in range(0, params.sequences, _LANES):
        size, _splits_of, items, chunks, slots, reused = _entry(params, work, first + lanes, rate)
        so_far = (size > own_size) | ((size == own_size) & (first + lanes <= own))
        columns_and_items += tl.where(so_far, (items.to(tl.int64) << 24) + 1, 0)
        chunks_and_slots += tl.where(so_far, (chunks << 12) + slots, 0)
        end_reused += tl.where(so_far, reused, 0)
    columns_and_items = tl.sum(columns_and_items, 1, keep_dims=True)
    chunks_and_slots = tl.sum(chunks_and_slots, 1, keep_dims=True)
    column, inside = (columns_and_items & 0xFFFFFF).to(tl.int32) - 1, own < params.sequences
    end_item = tl.minimum(columns_and_items >> 24, work.most_items).to(tl.int32)
    tl.store(_field(params, work, END_ITEM, column), end_item, inside)
    tl.store(_field(params, work, END_CHUNK, column), chunks_and_slots >> 12, inside)
    sequence = sequence_of(params, tl.minimum(own, params.sequences - 1))
    fields = own, sequence.q_start, sequence.q_length, sequence.k_start, sequence.k_length
    for i in tl.static_range(len(fields)):
        tl.store(_field(params, work, _NUMBER + i, column), fields[i], inside)
    tl.store(_field(params, work, _SPLITS, column), splits, inside)
    tl.store(_field(params, work, _END_SLOT, column), chunks_and_slots & 0xFFF, inside)
    if work.reused_blocks is not None:
        end_reused = tl.minimum(tl.sum(end_reused, 1, keep_dims=True), work.reused_blocks)
        tl.store(_field(params, work, END_REUSED, column), end_reused, inside)
    tl.store(counter_of(params, work), 0, tl.program_id(0) == 0)


@triton.jit
def work_list_kernel(params: SchedulerParams, work: WorkList, padding: Padding, config: Config) -> None:
    """The first CTAs write the list. Any others fill the rows of no sequence, which saves that a launch of its own."""
    if config.pdl:
        pdl_wait()
    writers = tl.cdiv(params.sequences, _SEQUENCES_EACH)
    if tl.program_id(0) < writers:
        _write_columns(params, work)
    elif config.pads:
        fill_padding(padding, tl.program_id(0) - writers)


@cache
def _choose(pads: bool, gpu: Gpu) -> Kernel:
    config = Config(pads, gpu.arch == 90)
    return Kernel("attention_work_list", work_list_kernel, config, warps=4, pdl=config.pdl, helper=True)


def _width(args: AttentionArgs) -> int:
    return max(triton.next_power_of_2(args.v.shape[3]), 32)


def chunk_rows(args: AttentionArgs) -> int:
    return _CHUNK_ELEMENTS // _width(args)


def prepare(
    args: AttentionArgs,
    params: SchedulerParams,
    padding: Padding | None,
    tiling: tuple[Packing, int, int],
    reused_blocks: int | None,
    gpu: Gpu,
) -> tuple[Launch, WorkList, Partials]:
    """Return the launch that writes the list, the list, and the splits' scratch memory.

    `tiling` is the packing, `block_n` and the grain of the keys. `params` counts tiles of packed rows in its `items`.
    """
    packing, block_n, key_grain = tiling
    width = _width(args)
    splits = 0 if args.splits == 1 or args.sees_fewer_than(_FEWEST_SPLIT_KEYS) else triton.cdiv(args.k.shape[2], block_n)
    slots = smaller(_MOST_WAVES.value * gpu.sms, params.items * splits) if splits > 1 else 0
    table = args.q.new_empty(_FIELDS.value * args.sequences + 1, dtype=torch.int32)
    constants = map(Const, (block_n, key_grain, chunk_rows(args)))
    work = WorkList(table, slots, params.items + slots, gpu.sms, reused_blocks, packing, *constants)
    records = args.q.new_empty(slots * TILE_ROWS.value, width + RECORD_FIELDS.value, dtype=torch.float32)
    programs = triton.cdiv(args.sequences, _SEQUENCES_EACH.value) + (0 if padding is None else padding_programs(args))
    launch = Launch(_choose(padding is not None, gpu), programs, (params, work, padding))
    return launch, work, Partials(Aligned(records, VECTOR_BYTES), Const(0), Const(width))
