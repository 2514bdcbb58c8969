"""The producers, which fill the K and V pipelines. A call's source names one of them.

| Producer | Reads | With |
|---|---|---|
| `produce_dense` | Dense tensors | TMA, from one warp |
| `produce_pages`, in page_producer.py | Pages of a multiple of 16 keys | TMA, from two warps |
| `produce_gathered` | Any other cache | `cp.async` or plain loads, by four warps |

Consumers see only the pipelines, so any function that fills them in the same order can be the producer. At each step it
loads that step's K and the previous step's V, with zeros for the rows past the tile's last key.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.fwd_sm90.config import Config, Pipelines, tile_in
from octile.kernels.attention.kv_blocks import KVBlocks, Lists, block_at, key_at, kv_blocks, last_cursor, listed_blocks
from octile.kernels.attention.mask import Window, origin
from octile.kernels.attention.paged_kv import (
    PAGE,
    PageTable,
    Paging,
    first_page,
    in_pages,
    in_whole_vectors,
    pages_of,
    rows_in,
)
from octile.kernels.attention.scales import Scale
from octile.kernels.attention.scheduler import Tile
from octile.kernels.common.strided import is_aligned, row_pointers, strided
from octile.kernels.common.types import Constexpr, Function, Maybe, Tensor
from octile.kernels.sm90.gather import (
    ABSENT,
    Rows,
    gather,
    gather_dequantized,
    offsets_of,
    row_each,
)
from octile.kernels.sm90.pipeline import (
    Pipeline,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
)
from octile.kernels.sm90.tma import (
    Clipped,
    Place,
    allocate,
    allocate_matrices,
    load_into,
    moved,
    place_of,
)
from octile.runtime.arguments import Const

_LOOKAHEAD = gl.constexpr(3)  # steps: enough to claim the next tile and find its sequence


class KeysAndValues(NamedTuple):
    k: Clipped  # [batch, KV heads, rows, dim]
    v: Clipped  # [batch, KV heads, rows, dim]
    paging: Maybe[Paging]  # only for an fp8 V that `transpose_v` has rewritten
    lists: Maybe[Lists]
    window: Window
    allocator: Constexpr[Function]  # `allocate_dense`
    producer: Constexpr[Function]  # `produce_dense`


@gluon.jit
def produce(pipelines: Pipelines, source: KeysAndValues, config: Config) -> None:
    source.producer(pipelines, source, config)


@gluon.jit
def nearly_done(blocks: KVBlocks, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The cursor at which the producer asks the scheduler for the next tile."""
    return gl.minimum(blocks.begin + _LOOKAHEAD * BLOCK_N, last_cursor(blocks, BLOCK_N))


@gluon.jit
def allocate_dense(source: KeysAndValues, dtype: gl.constexpr, config: Config) -> gl.tuple:
    keys, values = allocate(source.k, config.k_stages), allocate(source.v, config.v_stages)
    return make_pipeline(keys, config.groups), make_pipeline(values, config.groups)


@gluon.jit
def _place_of_values(source: KeysAndValues, tile: Tile, key: gl.tensor) -> Place:
    if len(source.paging) == 0:
        return moved(place_of(source.v, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end), key)
    else:
        position = key - origin(source.window, tile.shift)
        page = first_page(source.paging, tile.sequence, tile.k_start) + position // PAGE
        return place_of(source.v, page, tile.kv_head, position % PAGE, tile.key_end - key)


@gluon.jit
def produce_dense(pipelines: Pipelines, source: KeysAndValues, config: Config) -> None:
    tiles, steps, more = 0, 0, True
    previous_v = place_of(source.v, tiles, tiles, tiles, tiles)  # no rows: the first step has no previous one
    while more:
        tile = tile_in(consumer_wait(pipelines.tiles, tiles))
        k = place_of(source.k, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
        blocks = listed_blocks(source.lists, tile)
        last, asking = last_cursor(blocks, config.block_n), nearly_done(blocks, config.block_n)
        for cursor in range(last, blocks.begin - 1, -config.block_n):
            key, step = block_at(source.lists, tile, blocks, cursor, config.block_n)
            if len(source.lists) > 0:
                k = place_of(source.k, tile.kv_batch, tile.kv_head, tile.k_start, step.key_end)
            mbarrier.arrive(pipelines.tile_wanted, pred=cursor == asking)
            load_into(pipelines.k, steps, source.k, moved(k, key))
            load_into(pipelines.v, steps, source.v, previous_v)
            previous_v = _place_of_values(source, step, key)
            steps += 1
        tiles += 1
        more = tile.row_end > 0


@gluon.jit
def pages_ahead(table: PageTable, tile: Tile, blocks: KVBlocks, cursor: gl.tensor, offsets: gl.tensor) -> gl.tensor:
    """Start to load the page ids of the block at `cursor`. Before the tile's first block, there are none."""
    keys = key_at(blocks, gl.maximum(cursor, blocks.begin)) + offsets
    return pages_of(table, tile, gl.where(cursor >= blocks.begin, keys, tile.key_end))


@gluon.jit
def allocate_chunks(widths: gl.tuple, dtype: gl.constexpr, STAGES: gl.constexpr, KEYS: gl.constexpr) -> gl.tuple:
    return [allocate_matrices(dtype, STAGES, KEYS, width) for width in widths]


# --- Pages of any size and layout, whose rows four warps gather.
#
# They also dequantize 8-bit codes, with the scales that vary within a head, so consumers know nothing of the cache.


class Cache(NamedTuple):
    k: Rows
    v: Rows
    k_scale: Maybe[Scale]  # by token or by channel
    v_scale: Maybe[Scale]  # by token
    table: PageTable
    k_widths: Constexpr[tuple[int, ...]]  # of the head's chunks in shared memory
    v_widths: Constexpr[tuple[int, ...]]  # of the head's chunks in shared memory
    allocator: Constexpr[Function]  # `allocate_gathered`
    producer: Constexpr[Function]  # `produce_gathered`


class _Found(NamedTuple):
    """Where a block's rows lie in the cache, with one row in each thread."""

    offsets: Tensor  # [block_n] int64, in elements from the cache's start
    scales: tuple[Tensor, ...]  # one [block_n] fp32 tensor with per-token scales, or none


@gluon.jit
def _gathered_pipeline(
    rows: Rows, widths: gl.tuple, dtype: gl.constexpr, STAGES: gl.constexpr, config: Config
) -> Pipeline:
    buffers = allocate_chunks(widths, dtype, STAGES, config.block_n)
    ASYNCHRONOUS: gl.constexpr = dtype == rows.tensor.pointer.dtype.element_ty and rows.whole_vectors
    WRITERS: gl.constexpr = 32 * config.producer_warps if ASYNCHRONOUS else 1
    return make_pipeline(buffers, config.groups, WRITERS)


@gluon.jit
def allocate_gathered(cache: Cache, dtype: gl.constexpr, config: Config) -> gl.tuple:
    k = _gathered_pipeline(cache.k, cache.k_widths, dtype, config.k_stages, config)
    return k, _gathered_pipeline(cache.v, cache.v_widths, dtype, config.v_stages, config)


@gluon.jit
def _no_rows(offsets: gl.tensor, scale: Scale) -> _Found:
    nothing = gl.zeros_like(offsets)
    return _Found(nothing.to(gl.int64) + ABSENT, (nothing.to(gl.float32),) * (len(scale) > 0))


@gluon.jit
def _find(rows: Rows, scale: Scale, tile: Tile, pages: gl.tensor, numbers: gl.tensor, present: gl.tensor) -> _Found:
    offsets = offsets_of(rows, pages, tile.kv_head, numbers, present)
    if len(scale) > 0 and scale.by_token:
        scales = gl.load(row_pointers(scale.tensor, pages, tile.kv_head, numbers), present, 0.0)
        return _Found(offsets, (scales.to(gl.float32),))
    else:
        return _Found(offsets, ())


@gluon.jit
def _fill(pipeline: Pipeline, count: gl.tensor, rows: Rows, found: _Found, channels: gl.tuple) -> None:
    buffers, full = producer_acquire(pipeline, count)
    AS_THEY_ARE: gl.constexpr = buffers[0].dtype == rows.tensor.pointer.dtype.element_ty
    for i in gl.static_range(len(buffers)):  # only the last chunk may be narrower
        if AS_THEY_ARE:
            gather(buffers[i], rows, found.offsets, i * buffers[0].shape[1])
        else:
            gather_dequantized(buffers[i], rows, found.offsets, found.scales, channels, i * buffers[0].shape[1])
    if AS_THEY_ARE and rows.whole_vectors:
        async_copy.mbarrier_arrive(full, increment_count=False)  # each thread, once its own copies have landed
    else:
        fence_async_shared()
        producer_commit(pipeline, count)


@gluon.jit
def _channels_of(scale: Scale, tile: Tile) -> gl.tuple:
    if len(scale) > 0 and scale.by_channel:
        return row_pointers(scale.tensor, 0, tile.kv_head, 0), scale.tensor.column
    else:
        return ()


@gluon.jit
def produce_gathered(pipelines: Pipelines, cache: Cache, config: Config) -> None:
    offsets = row_each(config.block_n)
    tiles, steps, more = 0, 0, True
    previous_v = _no_rows(offsets, cache.v_scale)  # the first step has no previous one
    while more:
        tile = tile_in(consumer_wait(pipelines.tiles, tiles))
        blocks = kv_blocks(tile)
        last = last_cursor(blocks, config.block_n)
        next_pages = pages_ahead(cache.table, tile, blocks, last, offsets)
        for cursor in range(last, blocks.begin - 1, -config.block_n):
            key = key_at(blocks, cursor)
            mbarrier.arrive(pipelines.tile_wanted, pred=cursor == nearly_done(blocks, config.block_n))
            pages, next_pages = next_pages, pages_ahead(cache.table, tile, blocks, cursor - config.block_n, offsets)
            numbers, present = rows_in(cache.table, tile, key + offsets, pages)
            found = _find(cache.k, cache.k_scale, tile, pages, numbers, present)
            _fill(pipelines.k, steps, cache.k, found, _channels_of(cache.k_scale, tile))
            _fill(pipelines.v, steps, cache.v, previous_v, ())
            previous_v = _find(cache.v, cache.v_scale, tile, pages, numbers, present)
            steps += 1
        tiles += 1
        more = tile.row_end > 0


def gathered(args: AttentionArgs, runs: bool = False) -> list[Rows]:
    """Describe K and V, paged or not, for `gather`. With `runs`, a column-major cache is copied down its columns."""
    stored = (args.k, args.v) if args.pages is None else (args.pages.k, args.pages.v)
    runs &= args.pages is not None and args.left is None  # so that blocks begin with a run
    return [
        Rows(
            strided(x, is_aligned(x)) if args.pages is None else in_pages(x),
            Const(dim),
            Const(in_whole_vectors(x)),
            Const(runs and not in_whole_vectors(x) and in_whole_vectors(x.mT)),
        )
        for x, dim in zip(stored, (args.k.shape[3], args.v.shape[3]), strict=True)
    ]
