"""The producer that reads a paged cache by TMA: 16-bit values for the consumers, or 8-bit codes for the dequantizer.

A block is copied as boxes of 16 or 64 keys. A box never straddles two pages, because blocks begin at a multiple of its
height.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.attention.fwd_sm90.config import Config, Pipelines, reused_in, tile_in
from octile.kernels.attention.fwd_sm90.producer import allocate_chunks, nearly_done, pages_ahead
from octile.kernels.attention.kv_blocks import key_at, kv_blocks, last_cursor
from octile.kernels.attention.mask import Window, origin
from octile.kernels.attention.paged_kv import (
    PageTable,
    rows_in,
)
from octile.kernels.attention.scales import Scale
from octile.kernels.common.strided import row_pointers
from octile.kernels.common.types import Constexpr, Function, Maybe, Smem
from octile.kernels.sm90.gather import (
    start_scales,
)
from octile.kernels.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_barriers,
    make_pipeline,
    producer_acquire,
)
from octile.kernels.sm90.renames import barrier, reinterpreted
from octile.kernels.sm90.tma import (
    Clipped,
    load_boxes,
    place_of_box,
)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PLAIN_ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class PagedBoxes(NamedTuple):
    k: Clipped  # [pages, KV heads, page size, dim]
    v: Clipped  # [pages, KV heads, page size, v_dim]
    k_scale: Maybe[Scale]  # by token
    v_scale: Maybe[Scale]  # by token
    reused: tuple[Clipped, ...]  # for 8 bits, the K and V that are already dequantized: [1, KV heads, keys, dim]
    table: PageTable
    window: Window
    k_widths: Constexpr[tuple[int, ...]]  # of the head's chunks in shared memory
    v_widths: Constexpr[tuple[int, ...]]
    allocator: Constexpr[Function]  # `allocate_pages`


@gluon.jit
def allocate_pages(source: PagedBoxes, dtype: gl.constexpr, config: Config) -> gl.tuple:
    k = make_pipeline(allocate_chunks(source.k_widths, dtype, config.k_stages, config.block_n), config.groups)
    return k, make_pipeline(allocate_chunks(source.v_widths, dtype, config.v_stages, config.block_n), config.groups)


class Codes(NamedTuple):
    """K's or V's codes on their way to the dequantizer. They go in parts of a block, which keeps more in flight."""

    parts: Pipeline  # [parts + 1, part_keys, chunk] for each chunk
    scales: tuple[Smem, ...]  # none, or one for two blocks: [2 × bands, band_keys] fp32


@gluon.jit
def _allocate_codes(tensor: Clipped, scale: Scale, widths: gl.tuple, config: Config) -> Codes:
    PARTS: gl.constexpr = config.block_n // config.part_keys
    buffers = allocate_chunks(widths, tensor.chunks[0].dtype, PARTS + 1, config.part_keys)
    ARRIVALS: gl.constexpr = 1 + 32 * (len(scale) > 0)  # TMA's, and each lane's when its scales have landed
    parts = Pipeline(buffers, make_barriers(PARTS + 1, ARRIVALS), make_barriers(PARTS + 1, 1))
    if len(scale) > 0:
        return Codes(
            parts,
            (
                gl.allocate_shared_memory(
                    gl.float32, [2 * config.block_n // config.band_keys, config.band_keys], _PLAIN
                ),
            ),
        )
    else:
        return Codes(parts, ())


@gluon.jit
def allocate_codes(source: PagedBoxes, config: Config) -> gl.tuple:
    k = _allocate_codes(source.k, source.k_scale, source.k_widths, config)
    return k, _allocate_codes(source.v, source.v_scale, source.v_widths, config)


@gluon.jit
def _load_codes(
    codes: Codes, count: gl.tensor, tensor: Clipped, scale: Scale, head: gl.tensor, boxes: gl.tuple, config: Config
) -> None:
    """Load a block's parts, and with the first all of its scales. A lane's keys lie in one page."""
    PARTS: gl.constexpr = config.block_n // config.part_keys
    RUN: gl.constexpr = config.block_n // 32
    pages, rows, skipped, end = boxes
    places = place_of_box(tensor, pages, head, rows, skipped, end)
    for part in gl.static_range(PARTS):
        buffers, full = producer_acquire(codes.parts, count * PARTS + part)
        if len(scale) > 0 and part == 0:
            layout: gl.constexpr = gl.BlockedLayout([1, RUN], [32, 1], [1, 1], [1, 0])
            by_lane = row_pointers(scale.tensor, pages, head, rows), skipped, end
            firsts, begins, ends = [gl.convert_layout(x, gl.SliceLayout(1, layout))[:, None] for x in by_lane]
            run = gl.arange(0, RUN, gl.SliceLayout(0, layout))[None, :]
            by_block = reinterpreted(codes.scales[0], gl.float32, [2, 32, RUN], _PLAIN_ROWS)
            start_scales(by_block.index(count & 1), firsts + run * scale.tensor.row, (run >= begins) & (run < ends))
            barrier()  # 16-bit scales are plain stores, which the arrival for TMA then covers
        if len(scale) > 0:
            async_copy.mbarrier_arrive(full, increment_count=False)
        load_boxes(buffers, full, tensor, places, part * config.part_keys, RUN)


@gluon.jit
def _load_block(pipeline: Pipeline, count: gl.tensor, tensor: Clipped, head: gl.tensor, boxes: gl.tuple) -> None:
    places = place_of_box(tensor, boxes[0], head, boxes[1], boxes[2], boxes[3])
    buffers, full = producer_acquire(pipeline, count)
    load_boxes(buffers, full, tensor, places, 0, buffers[0].shape[0] // 32)


@gluon.jit
def produce_pages(pipelines: Pipelines, source: PagedBoxes, VALUES: gl.constexpr, config: Config) -> None:
    """One warp loads K and another V, because a block takes up to 16 copies. Lanes work out the boxes' places.

    TMA clips a box at one end: at the sequence's last key, or at the first key of its window. The host gives this
    producer no window so narrow that one box could hold both.
    """
    pipeline = pipelines.v if VALUES else pipelines.k
    tensor, scale = (source.v, source.v_scale) if VALUES else (source.k, source.k_scale)
    offsets = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * (config.block_n // 32)
    tiles, count, more = 0, 0, True
    if VALUES and not config.part_keys:  # the first step has no previous one
        _load_block(pipeline, count, tensor, count, (0 * offsets,) * 4)
        count += 1
    while more:
        cells = consumer_wait(pipelines.tiles, tiles)
        tile = tile_in(cells)
        more = tile.row_end > 0
        blocks, first_seen = kv_blocks(tile), origin(source.window, tile.shift)
        last, asking = last_cursor(blocks, config.block_n), nearly_done(blocks, config.block_n)
        first = gl.where(more, blocks.begin, last + 1) if VALUES else blocks.begin  # nobody reads the empty tile's V
        if config.part_keys:
            first = gl.maximum(first, reused_in(cells)[1])
            consumer_release(pipelines.tiles, tiles)  # nothing else waits for this warp, if all blocks are reused
        next_pages = pages_ahead(source.table, tile, blocks, last, offsets)
        for cursor in range(last, first - 1, -config.block_n):
            if not (VALUES or config.part_keys):
                mbarrier.arrive(pipelines.tile_wanted, pred=cursor == asking)
            keys, pages = key_at(blocks, cursor) + offsets, next_pages
            next_pages = pages_ahead(source.table, tile, blocks, cursor - config.block_n, offsets)
            rows, present = rows_in(source.table, tile, keys, pages)
            boxes = pages, rows, gl.maximum(first_seen - keys, 0), gl.where(present, tile.key_end - keys, 0)
            if config.part_keys:
                _load_codes(pipelines.codes[1 if VALUES else 0], count, tensor, scale, tile.kv_head, boxes, config)
            else:
                _load_block(pipeline, count, tensor, tile.kv_head, boxes)
            count += 1
        tiles += 1
