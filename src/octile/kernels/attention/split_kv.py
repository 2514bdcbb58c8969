"""Stream-K split-KV: how both decode kernels divide a batch evenly, whatever its lengths turn out to be.

A tile is a few query tokens times the heads of a GQA group (packed GQA). A unit of work is one block of keys of one
tile. All tiles' units are laid end to end, and cut into equal ranges. Each range goes to a worker, which has a CTA for
every KV head. The part of a tile that falls in one range is a split.

    tiles    │ sequence 0                          │ 1  │ 2  │ sequence 3        │
    ranges   │ worker 0       │ worker 1       │ worker 2       │ worker 3       │

So a long sequence is spread over many workers, short ones share a worker, and the grid never depends on a length. Each
CTA finds its own range, which is quicker than a separate scheduling launch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.kv_blocks import narrowed
from octile.kernels.attention.mask import end_key
from octile.kernels.attention.problem import most_queries, query_limit
from octile.kernels.attention.scheduler import (
    SchedulerParams,
    Sequence,
    Tile,
    first_seen,
    scheduler_params,
    sequence_of,
    tile_at,
)
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.common.types import Bool, Constexpr, Int32, Long, Pointer
from octile.runtime.arguments import Aligned, Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed, smaller

_SHORTEST_RANGE = tl.constexpr(2)  # blocks
_MOST_SPLITS = 256
_MOST_INT32_UNITS = 2**30  # positions and their sums then fit in 32 bits


class GqaTiling(NamedTuple):
    """How a tile's rows are divided among tokens and heads."""

    head_tiles: Int32  # tiles for each KV head
    head_bits: Int32  # a tile's row r is head `r % 2**head_bits` of its token
    token_bits: Int32  # a tile has `2**token_bits` tokens
    one_head: Constexpr[bool]  # no packed GQA, because hooks are promised a scalar head


class SplitKV(NamedTuple):
    """The split-KV scheduler's parameters."""

    count: Int32  # workers
    # A `GqaTiling`'s fields. A worker has a CTA for each head tile.
    head_tiles: Int32
    head_bits: Int32
    token_bits: Int32
    one_head: Constexpr[bool]
    needs_int64: Constexpr[bool]  # positions could pass 2³⁰


class WorkRange(NamedTuple):
    """The units of work of one CTA."""

    worker: Int32
    head: Int32  # the first query head of this CTA's tiles
    size: Int32 | Long  # units in each worker's range
    end: Int32 | Long


class Progress(NamedTuple):
    """How far a CTA has come through its range."""

    position: Int32 | Long
    sequence: Int32  # the sequence that holds `position`
    sequence_position: Int32 | Long  # where that sequence begins


class Split(NamedTuple):
    """A tile whose keys are cut down to those in one worker's range."""

    tile: Tile
    is_first: Bool  # of its tile's splits
    last_worker: Int32  # the worker that has the tile's last split


def tile_rows(args: AttentionArgs, fewest: int, most: int) -> int:
    """A decode tile's height: enough for one token, for 16 rows, or for 16 tokens.

    Three heights keep compilations few.
    """
    heads = triton.next_power_of_2(fixed(args.q.shape[1] // args.k.shape[1]))
    heights = [min(max(rows, fewest), most) for rows in (heads, 16, 16 * heads)]
    return next((rows for rows in heights if rows >= most_queries(args) * heads), heights[-1])


def _needs_int64(args: AttentionArgs, tokens: int, keys: int) -> bool:
    """Whether any lengths, even invalid ones, could make more units of work than 32-bit positions can count."""
    if args.packed and args.pages is None:  # any sequence might span all rows, so the bound is soon passed
        return True
    tiles = args.sequences * triton.cdiv(query_limit(args), tokens)
    return bool(tiles * (args.k.shape[2] // keys + 2) > _MOST_INT32_UNITS)


def gqa_tiling(args: AttentionArgs, rows: int) -> GqaTiling:
    """With `indices`, each token has keys of its own, so a tile has one token."""
    group, one_head = fixed(args.q.shape[1] // args.k.shape[1]), any(args.hooks[:3])
    heads = 1 if one_head else min(triton.next_power_of_2(group), rows) if args.indices is None else rows
    bits = heads.bit_length() - 1, (rows // heads).bit_length() - 1
    return GqaTiling(triton.cdiv(group, heads), *bits, Const(one_head))


def split_kv_of(args: AttentionArgs, rows: int, keys: int, programs: int) -> tuple[SplitKV, int]:
    """Return the parameters for steps of `rows` × `keys`, and the number of CTAs.

    `programs` CTAs would fill the GPU.
    """
    kv_heads, tiling = args.k.shape[1], gqa_tiling(args, rows)
    head_tiles, tokens = tiling.head_tiles, 1 << tiling.token_bits
    count = max(programs // (kv_heads * head_tiles), 1)
    if args.splits is not None:
        count = min(args.splits, _MOST_SPLITS) * args.sequences * triton.cdiv(most_queries(args), tokens)
    split_kv = SplitKV(count, *tiling, Const(_needs_int64(args, tokens, keys)))
    return split_kv, count * kv_heads * head_tiles if args.sequences else 0


@triton.jit
def _as_position(x: tl.tensor, split_kv: SplitKV) -> tl.tensor:
    """Cast to the type of positions.

    No key is read until a range is found, which takes 1.5 times as long in 64 bits.
    """
    return tl.cast(x, tl.int64 if split_kv.needs_int64 else tl.int32)


@triton.jit
def _extent(params: SchedulerParams, split_kv: SplitKV, sequence: Sequence, BLOCK_N: tl.constexpr) -> tl.tuple:
    """A sequence's number of tiles, and the units in each: its blocks, and one more for the cost of starting a tile."""
    keys = end_key(params.window, sequence.q_length - 1 + sequence.shift, sequence.k_length) - first_seen(
        params, sequence
    )
    blocks = (tl.maximum(keys, 0) + BLOCK_N - 1) // BLOCK_N
    return _as_position((sequence.q_length - 1 >> split_kv.token_bits) + 1, split_kv), blocks + 1


@triton.jit
def _units(params: SchedulerParams, split_kv: SplitKV, numbers: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    tiles, each = _extent(params, split_kv, sequence_of(params, tl.minimum(numbers, params.sequences - 1)), BLOCK_N)
    return tl.where(numbers < params.sequences, tiles * each, 0)


@triton.jit
def find_range(
    params: SchedulerParams, split_kv: SplitKV, lanes: tl.tensor, BLOCK_N: tl.constexpr, CUT: tl.constexpr = 0
) -> tl.tuple:
    """Return this CTA's range, and its progress at the start.

    `lanes` is an arange: so many lengths are read at once. `CUT` is the units that a worker saves by having only whole
    tiles. If all sequences are alike, as with `indices` or a window, a range may grow by so many to end with a tile.
    """
    width = params.heads // params.heads_per_kv * split_kv.head_tiles
    worker, member = tl.program_id(0) // width, tl.program_id(0) % width
    head = member // split_kv.head_tiles * params.heads_per_kv + (member % split_kv.head_tiles << split_kv.head_bits)

    total, unlike = _as_position(0, split_kv), 0
    if CUT:
        tiles, each = _extent(params, split_kv, sequence_of(params, unlike), BLOCK_N)
    for first in range(0, params.sequences, lanes.shape[0]):
        units = _units(params, split_kv, first + lanes, BLOCK_N)
        total += tl.sum(units, 0)
        if CUT:
            unlike += tl.sum(((units != 0) & (units != tiles * each)).to(tl.int32), 0)
    size = tl.maximum((total + split_kv.count - 1) // split_kv.count, _SHORTEST_RANGE)
    if CUT:
        whole = (size + each - 1) // each * each
        size = tl.where((unlike == 0) & (whole - size <= CUT), whole, size)
    begin = tl.minimum(worker * size, total)

    first, passed, passed_units = 0, 0, _as_position(0, split_kv)
    while (passed == first) & (first < params.sequences):
        units = _units(params, split_kv, first + lanes, BLOCK_N)
        is_passed = passed_units + tl.cumsum(units, 0) <= begin
        passed += tl.sum(is_passed.to(tl.int32), 0)
        passed_units += tl.sum(tl.where(is_passed, units, 0), 0)
        first += lanes.shape[0]
    return WorkRange(worker, head, size, tl.minimum(begin + size, total)), Progress(begin, passed, passed_units)


@triton.jit
def has_more(params: SchedulerParams, work_range: WorkRange, progress: Progress) -> tl.tensor:
    return (progress.position < work_range.end) & (progress.sequence < params.sequences)


@triton.jit
def next_split(
    params: SchedulerParams, split_kv: SplitKV, work_range: WorkRange, progress: Progress, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return the next split, and the progress after it. A sequence with no queries gives a tile with no rows."""
    sequence = sequence_of(params, progress.sequence)
    tiles, each = _extent(params, split_kv, sequence, BLOCK_N)
    index = (progress.position - progress.sequence_position) // each
    tile_position = progress.sequence_position + index * each
    stop = tl.where(tiles > 0, tl.minimum(tile_position + each, work_range.end), progress.position)

    whole = tile_at(
        params, sequence, work_range.head, index.to(tl.int32) << split_kv.token_bits, 1 << split_kv.token_bits, BLOCK_N
    )
    tile = narrowed(whole, tile_position, progress.position, stop, BLOCK_N)
    split = Split(
        tile, as_mask(progress.position == tile_position), ((tile_position + each - 1) // work_range.size).to(tl.int32)
    )

    done = stop == progress.sequence_position + tiles * each
    return split, Progress(
        stop, progress.sequence + done.to(tl.int32), tl.where(done, stop, progress.sequence_position)
    )


@triton.jit
def pack_gqa(heads_per_kv: tl.tensor, tiling: GqaTiling | SplitKV, tile: Tile, offsets: tl.tensor) -> tl.tuple:
    """Spread a tile's rows over tokens and heads.

    Returns the tile with a head for each row, the tokens, and the real rows.
    """
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end = tile
    tokens = row + (offsets >> tiling.head_bits)
    real = tokens < row_end
    if not tiling.one_head:
        heads, last = head + (offsets & (1 << tiling.head_bits) - 1), (kv_head + 1) * heads_per_kv - 1
        head, real = tl.minimum(heads, last), real & (heads <= last)
    tile = Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)
    return tile, tokens, real


# --- Partials: each split's `acc`, `row_max` and `row_sum`, which the combine kernel reads.
#
# A record is one head of one token from one worker. Workers take the tokens in order, so `token + worker × tokens in a
# tile` numbers the records with no prefix sum.

# The fields after a record's `acc`. The last two are kept in worker 0's record, and say which workers have one.
ROW_MAX, ROW_SUM, FIRST_WORKER, LAST_WORKER = map(tl.constexpr, range(4))
RECORD_FIELDS = tl.constexpr(4)
_WIDEST_RECORD = 512
_NO_KEYS = tl.constexpr(0xFF800000)  # a `row_max` of −inf and a `row_sum` of 0, as one int64


class Partials(NamedTuple):
    records: Pointer  # [records, heads, record_size(width)] fp32
    tokens: Int32  # in a tile
    width: Constexpr[int]  # of `acc`
    only_of_splits: Constexpr[bool] = Const(False)  # the decode kernel itself stores a tile that one worker has whole


@triton.constexpr_function
def record_size(width: int) -> int:
    """The widest records begin on a sector of 32 bytes, which L2 takes whole. They are most of their call's stores."""
    return width + RECORD_FIELDS.value * (2 if width == _WIDEST_RECORD else 1)


def partials_of(args: AttentionArgs, split_kv: SplitKV, width: int) -> Partials:
    batches, heads, rows, _ = args.q.shape
    tokens = smaller(1 << split_kv.token_bits, rows)
    shape = batches * rows + split_kv.count * tokens, heads, record_size(width)
    return Partials(Aligned(args.q.new_empty(shape, dtype=torch.float32), VECTOR_BYTES), tokens, Const(width))


@triton.jit
def record_of(
    partials: Partials, params: SchedulerParams, tile: Tile, token: tl.tensor, head: tl.tensor, worker: tl.tensor
) -> tl.tensor:
    row = (
        tile.batch.to(tl.int64) * params.q_spans.rows
        + tile.q_start
        + token
        + tl.cast(worker, tl.int64) * partials.tokens
    )
    return partials.records + (row * params.heads + head) * record_size(partials.width)


@triton.jit
def workers_at(partials: Partials, params: SchedulerParams, tile: Tile, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (record_of(partials, params, tile, token, head, 0) + partials.width).to(tl.pointer_type(tl.int32))


@triton.jit
def store_in_l2(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store so that K and V do not push the data out of L2.

    Writing partials to DRAM amid those reads costs up to 6%.
    """
    tl.store(pointers, values, mask, eviction_policy="evict_last")


@triton.jit
def store_softmax(
    partials: Partials,
    params: SchedulerParams,
    work_range: WorkRange,
    split: Split,
    tile: Tile,
    tokens: tl.tensor,
    real: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> tl.tensor:
    """Store a split's `row_max` and `row_sum`, and which workers hold its tile.

    Returns where each row's `acc` belongs.
    """
    records = record_of(partials, params, tile, tokens, tile.head, work_range.worker)
    workers = workers_at(partials, params, tile, tokens, tile.head)
    store_in_l2(records + partials.width + ROW_MAX, row_max, real)
    store_in_l2(records + partials.width + ROW_SUM, row_sum, real)
    store_in_l2(workers + FIRST_WORKER, work_range.worker, real & split.is_first)
    store_in_l2(workers + LAST_WORKER, split.last_worker, real & split.is_first)
    return records


@triton.jit
def worker_stride(partials: Partials, params: SchedulerParams) -> tl.tensor:
    return tl.cast(partials.tokens, tl.int64) * params.heads * record_size(partials.width)


@triton.jit
def load_records(partials: Partials, records: tl.tensor, used: tl.tensor) -> tl.tuple:
    """Load the `acc`, `row_max` and `row_sum` of some records. This is their last use, so they may now leave L2."""
    columns = tl.arange(0, partials.width)[None, :]
    acc = tl.load(records[:, None] + columns, used[:, None], 0.0, eviction_policy="evict_first")
    pairs = (records + partials.width + ROW_MAX).to(tl.pointer_type(tl.int64))
    both = tl.load(pairs, used, _NO_KEYS, eviction_policy="evict_first")
    return acc, both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)


# --- The launch, which both back ends build alike.


class Decoding(NamedTuple):
    """A decode kernel's last arguments, from which the combine kernel takes its own."""

    params: SchedulerParams
    split_kv: SplitKV
    partials: Partials
    mods: ScoreMods


def decode_launch(
    args: AttentionArgs,
    kernel: Kernel,
    programs: int,
    operands: Any,
    mods: ScoreMods,
    gpu: Gpu,
    *,
    stores_whole_tiles: bool = False,
) -> Launch:
    """Build a decode kernel's launch. `programs` is the number of CTAs that would fill the GPU."""
    params = scheduler_params(args, gpu, kernel.config.block_m)
    if args.packed:  # a limit that is always there, so that mixed batches need no kernel of their own
        params = params._replace(q_spans=params.q_spans._replace(longest=query_limit(args)))
    split_kv, programs = split_kv_of(args, kernel.config.block_m, kernel.config.block_n, programs)
    partials = partials_of(args, split_kv, kernel.config.padded_v_dim)
    partials = partials._replace(only_of_splits=Const(stores_whole_tiles))
    return Launch(kernel, programs, (operands, *Decoding(params._replace(items=0), split_kv, partials, mods)))
