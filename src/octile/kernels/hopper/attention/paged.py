"""The role that fills the K and V rings from a paged cache, in `load_dense`'s order.

Pages of any size and layout are beyond TMA, so several warps gather the rows. They also widen 8-bit codes and apply
the scales that vary within a head, so that the consumers need know nothing of the cache.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.hopper.attention.shared import Channels, Config, last_block, nearly_done
from octile.kernels.hopper.boxes import allocate_matrices
from octile.kernels.hopper.gather import ABSENT, Rows, gather, gather_widened, offsets_of, row_each
from octile.kernels.hopper.mailbox import read
from octile.kernels.hopper.ring import Ring, acquire, make_barriers, publish, reserve
from octile.kernels.parts.attention.lookup import pages_of, rows_in
from octile.kernels.parts.attention.scales import Scale
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.strided import row_pointers


class Cache(NamedTuple):
    k: Any
    v: Any
    k_scale: Any  # by token or by channel; or empty
    v_scale: Any  # by token; or empty
    table: Any
    k_widths: Any  # of the chunks in the rings
    v_widths: Any
    loader: Any


class _Found(NamedTuple):
    """A block's rows, one in each thread."""

    offsets: Any
    scales: Any


@gluon.jit
def make_cache_ring(rows: Rows, widths: gl.tuple, dtype: gl.constexpr, STAGES: gl.constexpr, config: Config) -> Ring:
    buffers = [allocate_matrices(dtype, STAGES, config.block_n, width) for width in widths]
    ASYNCHRONOUS: gl.constexpr = dtype == rows.tensor.pointer.dtype.element_ty and rows.whole_vectors
    WRITERS: gl.constexpr = 32 * config.loader_warps if ASYNCHRONOUS else 1
    return Ring(buffers, make_barriers(STAGES, WRITERS), make_barriers(STAGES, config.groups))


@gluon.jit
def _find(rows: Rows, scale: Scale, tile: Tile, pages: gl.tensor, numbers: gl.tensor, present: gl.tensor) -> _Found:
    offsets = offsets_of(rows, pages, tile.kv_head, numbers, present)
    if len(scale) > 0 and scale.by_token:
        scales = gl.load(row_pointers(scale.tensor, pages, tile.kv_head, numbers), present, 0.0)
        return _Found(offsets, (scales.to(gl.float32),))
    else:
        return _Found(offsets, ())


@gluon.jit
def _fill(ring: Ring, count: gl.tensor, rows: Rows, found: _Found, channels: gl.tuple) -> None:
    buffers, full = reserve(ring, count)
    AS_THEY_ARE: gl.constexpr = buffers[0].dtype == rows.tensor.pointer.dtype.element_ty
    for i in gl.static_range(len(buffers)):  # only the last chunk may be narrower
        if AS_THEY_ARE:
            gather(buffers[i], rows, found.offsets, i * buffers[0].shape[1])
        else:
            gather_widened(buffers[i], rows, found.offsets, found.scales, channels, i * buffers[0].shape[1])
    if AS_THEY_ARE and rows.whole_vectors:
        async_copy.mbarrier_arrive(full, increment_count=False)  # each thread, once its own copies have landed
    else:
        fence_async_shared()
        publish(ring, count)


@gluon.jit
def _channels_of(scale: Scale, tile: Tile) -> gl.tuple:
    if len(scale) > 0 and scale.by_channel:
        return row_pointers(scale.tensor, 0, tile.kv_head, 0), scale.tensor.column
    else:
        return ()


@gluon.jit
def load_paged(channels: Channels, cache: Cache, config: Config) -> None:
    offsets = row_each(config.block_n)
    tiles, steps, more = 0, 0, True
    nothing = gl.zeros_like(offsets)  # the first step has no previous one
    owed = _Found(nothing.to(gl.int64) + ABSENT, (nothing.to(gl.float32),) * (len(cache.v_scale) > 0))
    while more:
        tile = Tile(*read(acquire(channels.tiles, tiles)))
        last = last_block(tile, config.block_n)
        next_pages = pages_of(cache.table, tile, last + offsets)
        for key in range(last, tile.key - 1, -config.block_n):
            mbarrier.arrive(channels.tile_wanted, pred=key == nearly_done(tile, config.block_n))
            pages, next_pages = (
                next_pages,
                pages_of(cache.table, tile, gl.maximum(key - config.block_n, tile.key) + offsets),
            )
            numbers, present = rows_in(cache.table, tile, key + offsets, pages)
            found = _find(cache.k, cache.k_scale, tile, pages, numbers, present)
            _fill(channels.k, steps, cache.k, found, _channels_of(cache.k_scale, tile))
            _fill(channels.v, steps, cache.v, owed, ())
            owed = _find(cache.v, cache.v_scale, tile, pages, numbers, present)
            steps += 1
        tiles += 1
        more = tile.row_end > 0
