"""The latent kernel's producer warpgroup. It gathers rows, so that any page size and `indices` take the same path.

16-bit columns go by `cp.async`. Codes go through registers, where they wait for their stage and are then dequantized.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.latent_kv import Found, LatentKV, Operands, by_positions, find_rows
from octile.kernels.attention.latent_sm90.config import CHUNK, Config, Pipelines, Walk, has_tile, next_tile
from octile.kernels.attention.scheduler import SchedulerParams
from octile.kernels.attention.split_kv import GqaTiling, Progress, SplitKV, pack_gqa
from octile.kernels.common.rounding import upcast
from octile.kernels.common.strided import VECTOR_BYTES, row_pointers
from octile.kernels.sm90.pipeline import Pipeline, producer_acquire, producer_commit, retire
from octile.kernels.sm90.renames import copy_async

ARRIVALS = gl.constexpr(129)  # at a `full` barrier: each thread's copies, and then all their stores


@gluon.constexpr_function
def _layout(dtype: gl.dtype, cache_dtype: gl.dtype) -> gl.BlockedLayout:
    """Whatever the dtype, a thread has the rows that it has in a chunk of the cache's."""
    across = CHUNK.value * cache_dtype.primitive_bitwidth // 8 // VECTOR_BYTES
    return gl.BlockedLayout([1, VECTOR_BYTES * 8 // dtype.primitive_bitwidth], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _chunk_at(rows: gl.tensor, present: gl.tensor, COLUMN: gl.constexpr, cache_dtype: gl.constexpr) -> gl.tuple:
    """Pointers to a chunk of the rows that begin at `rows`, and their mask."""
    layout: gl.constexpr = _layout(rows.dtype.element_ty, cache_dtype)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, layout), assert_trivial=True)
    present = gl.convert_layout(present, gl.SliceLayout(1, layout), assert_trivial=True)
    pointers = rows[:, None] + COLUMN + gl.arange(0, CHUNK, gl.SliceLayout(0, layout))[None, :]
    return gl.multiple_of(pointers, [16, 16]), present[:, None]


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
        copy_async(_room_for(pieces, column), *_chunk_at(rows, present, column - FIRST, cache_dtype))


@gluon.jit
def _commit(pipeline: Pipeline, count: gl.tensor, full: gl.shared_memory_descriptor) -> None:
    async_copy.mbarrier_arrive(full, increment_count=False)
    producer_commit(pipeline, count)


@gluon.jit
def _load_scales(cache: LatentKV, found: Found) -> gl.tuple:
    """The fp32 scale of each group, as `[keys, 1]`; or the static one."""
    if cache.group:
        rows = row_pointers(cache.scales, found.pages, 0, found.offsets)
        scales: gl.tuple = ()
        for group in gl.static_range(cache.width // cache.group):
            scales += (gl.load(rows + group * cache.scales.column, found.present, 0.0).to(gl.float32)[:, None],)
        return scales
    elif len(cache.scales) > 0:
        return (gl.load(cache.scales.pointer).to(gl.float32),)
    else:
        return (cache.factor[0],)


@gluon.jit
def _fill(kv: Pipeline, count: gl.tensor, cache: LatentKV, found: Found, config: Config) -> None:
    dtype: gl.constexpr = cache.kv.pointer.dtype.element_ty
    rows = row_pointers(cache.kv, found.pages, 0, found.offsets)
    if dtype.primitive_bitwidth == 8:
        scales = _load_scales(cache, found)
        codes: gl.tuple = ()
        for column in gl.static_range(0, cache.width, CHUNK):
            codes += (gl.load(*_chunk_at(rows, found.present, column, dtype), 0.0),)
    pieces, full = producer_acquire(kv, count)
    if cache.width < config.dim:
        rope = row_pointers(cache.rope, found.pages, 0, found.offsets)
        _copy(pieces, cache.width, config.dim, rope, found.present, dtype)
    if dtype.primitive_bitwidth == 8:
        for i in gl.static_range(len(codes)):
            scale = scales[i * CHUNK * len(scales) // cache.width]
            values = upcast(codes[i], gl.float16, True).to(gl.float32) * scale
            _room_for(pieces, i * CHUNK).store(values.to(pieces[0].dtype))
        fence_async_shared()
    else:
        _copy(pieces, 0, cache.width, rows, found.present, dtype)
    if cache.selects:
        pieces[-1].store(found.visible.to(gl.int32))
    _commit(kv, count, full)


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
    offsets = gl.arange(0, config.block_n, gl.SliceLayout(1, _layout(dtype, dtype)))  # of keys, and of Q's rows
    tiles, count = 0, 0
    while has_tile(params, tiling, walk, progress, config):
        split, progress = next_tile(params, tiling, walk, progress, config)
        if split.tile.row_end > 0:
            tile, tokens, real = pack_gqa(walk.heads, tiling, split.tile, offsets)
            pieces, full = producer_acquire(pipelines.q, tiles)
            queries = row_pointers(operands.q, tile.batch, tile.head, tile.q_start + tokens)
            _copy(pieces, 0, config.dim, queries, real, dtype)
            _commit(pipelines.q, tiles, full)
            blocks, seen = kv_blocks(split.tile), by_positions(operands.cache, split.tile)
            for cursor in range(blocks.begin, blocks.end, config.block_n):
                found = find_rows(operands.cache, split.tile, seen, key_at(blocks, cursor) + offsets)
                _fill(pipelines.kv, count, operands.cache, found, config)
                count += 1
            tiles += 1
    retire()
