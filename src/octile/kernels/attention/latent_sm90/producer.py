"""The latent kernel's producer warpgroup. It gathers rows, so that any page size and `indices` take the same path.

16-bit columns go by `cp.async`. Codes go through registers, where they wait for their stage and are then dequantized.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.latent_kv import (
    Found,
    LatentKV,
    Operands,
    by_positions,
    find_pages,
    find_rows,
    rows_at,
    static_scale_of,
)
from octile.kernels.attention.latent_sm90.config import (
    CHUNK,
    Config,
    Pipelines,
    Walk,
    columns_at,
    copy_layout,
    has_tile,
    next_tile,
)
from octile.kernels.attention.scheduler import SchedulerParams, Tile
from octile.kernels.attention.split_kv import GqaTiling, Progress, SplitKV, pack_gqa
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Tensor
from octile.kernels.sm90.dequantize import dequantized
from octile.kernels.sm90.pipeline import Pipeline, producer_acquire, producer_commit
from octile.kernels.sm90.renames import copy_async

ARRIVALS = gl.constexpr(129)  # at a `full` barrier: each thread's copies, and then all their stores
_CODES_IN_A_WORD = gl.constexpr(4)


@gluon.jit
def _room_for(pieces: gl.tuple, COLUMN: gl.constexpr) -> gl.shared_memory_descriptor:
    HALF: gl.constexpr = pieces[0].shape[1]
    return pieces[COLUMN // HALF].slice(COLUMN % HALF, CHUNK, 1)


@gluon.jit
def _copy(
    pieces: gl.tuple,
    FIRST: gl.constexpr,
    END: gl.constexpr,
    rows: gl.tensor,
    present: gl.tensor,
    cache_dtype: gl.constexpr,
) -> None:
    """Start to copy the rows that begin at `rows` into columns FIRST to END. An absent one arrives as zeros."""
    for column in gl.static_range(FIRST, END, CHUNK):
        copy_async(_room_for(pieces, column), *columns_at(rows, present, column - FIRST, CHUNK, cache_dtype))


@gluon.jit
def _commit(pipeline: Pipeline, count: gl.tensor, full: gl.shared_memory_descriptor) -> None:
    async_copy.mbarrier_arrive(full, increment_count=False)
    producer_commit(pipeline, count)


@gluon.jit
def _rows(part: Strided, tile: Tile, found: Found) -> gl.tensor:
    return row_pointers(part, found.pages, tile.kv_head, found.offsets)


@gluon.jit
def _begin_stage(pipeline: Pipeline, count: gl.tensor, cache: LatentKV, tile: Tile, found: Found) -> gl.tuple:
    """`producer_acquire`, and all of the stage that does not come from `cache.kv`."""
    pieces, full = producer_acquire(pipeline, count)
    if len(cache.rope) > 0:
        END: gl.constexpr = _width_of(pieces)
        _copy(
            pieces, cache.width, END, _rows(cache.rope, tile, found), found.present, cache.kv.pointer.dtype.element_ty
        )
    if cache.selects:
        pieces[-1].store(found.visible.to(gl.int32))
    return pieces, full


@gluon.constexpr_function
def _width_of(pieces: gl.tuple) -> int:
    return sum(piece.shape[1] for piece in pieces if len(piece.shape) == 2)


@gluon.jit
def _copy_block(pipeline: Pipeline, count: gl.tensor, cache: LatentKV, tile: Tile, found: Found) -> None:
    rows = _rows(cache.kv, tile, found)
    pieces, full = _begin_stage(pipeline, count, cache, tile, found)
    _copy(pieces, 0, cache.width, rows, found.present, rows.dtype.element_ty)
    _commit(pipeline, count, full)


# --- Codes. A block waits in registers, and each chunk's are loaded again as soon as they have been dequantized.


class _Held(NamedTuple):
    codes: tuple[Tensor, ...]  # [block_n, CHUNK / 4] int32 for each chunk
    scales: tuple[Tensor, ...]  # fp32: [block_n, 1] for each group, or a static one, or none


@gluon.jit
def _load_scales(cache: LatentKV, tile: Tile, found: Found) -> gl.tuple:
    if cache.group:
        rows = _rows(cache.scales, tile, found)
        scales: gl.tuple = ()
        for group in gl.static_range(cache.width // cache.group):
            scales += (gl.load(rows + group * cache.scales.column, found.present, 0.0).to(gl.float32)[:, None],)
        return scales
    else:
        return (static_scale_of(cache),) if len(cache.scales) + len(cache.factor) > 0 else ()


@gluon.jit
def _load_chunk(rows: gl.tensor, found: Found, COLUMN: gl.constexpr) -> gl.tensor:
    """As 32-bit words: a loop would carry each byte in a register of its own."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])  # `copy_layout`'s bytes
    words = gl.convert_layout((rows + COLUMN).to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, layout), True)[:, None]
    words += gl.arange(0, CHUNK // _CODES_IN_A_WORD, gl.SliceLayout(0, layout))[None, :]
    present = gl.convert_layout(found.present, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    return gl.load(gl.multiple_of(words, [16, 16]), present, 0)


@gluon.jit
def _codes_in(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The reverse. Each word is repeated for its four bytes, and then stands for them."""
    repeated = gl.join(gl.join(words, words), gl.join(words, words)).reshape([words.shape[0], CHUNK])
    repeated = gl.convert_layout(repeated, copy_layout(dtype, dtype), assert_trivial=True)
    codes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], gl.int8, True, _CODES_IN_A_WORD)
    return codes.to(dtype, bitcast=True)


@gluon.jit
def _hold(cache: LatentKV, tile: Tile, found: Found) -> _Held:
    codes: gl.tuple = ()
    for column in gl.static_range(0, cache.width, CHUNK):
        codes += (_load_chunk(_rows(cache.kv, tile, found), found, column),)
    return _Held(codes, _load_scales(cache, tile, found))


@gluon.jit
def _dequantize_block(
    pipeline: Pipeline,
    count: gl.tensor,
    cache: LatentKV,
    tile: Tile,
    found: Found,
    held: _Held,
    next_cache: LatentKV,
    next_found: Found,
) -> _Held:
    """Fill a stage with the block that is `held`, and return the next."""
    pieces, full = _begin_stage(pipeline, count, cache, tile, found)
    next_rows, next_scales = _rows(next_cache.kv, tile, next_found), _load_scales(next_cache, tile, next_found)
    codes: gl.tuple = ()
    for i in gl.static_range(len(held.codes)):
        scale = (held.scales[i * len(held.scales) // len(held.codes)],) if len(held.scales) > 0 else ()
        loaded = _codes_in(held.codes[i], cache.kv.pointer.dtype.element_ty)
        _room_for(pieces, i * CHUNK).store(dequantized(loaded, scale, pieces[0].dtype, True))
        codes += (_load_chunk(next_rows, next_found, i * CHUNK),)
    fence_async_shared()
    _commit(pipeline, count, full)
    return _Held(codes, next_scales)


@gluon.jit
def _produce_keys(
    pipelines: Pipelines,
    count: gl.tensor,
    keys: LatentKV,
    values: LatentKV,
    tile: Tile,
    offsets: gl.tensor,
    config: Config,
) -> gl.tensor:
    """Fill the stages of one tile, and return the count after them."""
    CODES: gl.constexpr = keys.kv.pointer.dtype.element_ty.primitive_bitwidth == 8
    blocks, seen = kv_blocks(tile), by_positions(keys, tile)
    found = find_rows(keys, tile, seen, key_at(blocks, blocks.begin) + offsets)
    if CODES:
        ahead = find_pages(keys, tile, seen, key_at(blocks, blocks.begin + config.block_n) + offsets)
        held = _hold(keys, tile, found)
        for cursor in range(blocks.begin, blocks.end, config.block_n):
            following = rows_at(keys, seen, *ahead)
            ahead = find_pages(keys, tile, seen, key_at(blocks, cursor + 2 * config.block_n) + offsets)
            if config.separate_v:
                held = _dequantize_block(pipelines.k, count, keys, tile, found, held, values, found)
                held = _dequantize_block(pipelines.v, count, values, tile, found, held, keys, following)
            else:
                held = _dequantize_block(pipelines.k, count, keys, tile, found, held, keys, following)
            found, count = following, count + 1
    else:
        for cursor in range(blocks.begin, blocks.end, config.block_n):
            _copy_block(pipelines.k, count, keys, tile, found)
            if config.separate_v:
                _copy_block(pipelines.v, count, values, tile, found)
            found, count = find_rows(keys, tile, seen, key_at(blocks, cursor + config.block_n) + offsets), count + 1
    return count


@gluon.jit
def produce(
    pipelines: Pipelines,
    operands: Operands,
    params: SchedulerParams,
    tiling: GqaTiling | SplitKV,
    walk: Walk,
    progress: Progress,
    config: Config,
) -> None:
    dtype: gl.constexpr = operands.cache.kv.pointer.dtype.element_ty
    offsets = gl.arange(0, config.block_n, gl.SliceLayout(1, copy_layout(dtype, dtype)))  # of keys, and of Q's rows
    tiles, count = 0, 0
    while has_tile(params, tiling, walk, progress, config):
        split, progress = next_tile(params, tiling, walk, progress, config)
        if split.tile.row_end > 0:
            tile, tokens, real = pack_gqa(walk.heads_per_kv, tiling, split.tile, offsets)
            pieces, full = producer_acquire(pipelines.q, tiles)
            queries = row_pointers(operands.q, tile.batch, tile.head, tile.q_start + tokens)
            _copy(pieces, 0, config.dim, queries, real, dtype)
            _commit(pipelines.q, tiles, full)
            count = _produce_keys(pipelines, count, operands.cache, operands.v_cache, split.tile, offsets, config)
            tiles += 1
