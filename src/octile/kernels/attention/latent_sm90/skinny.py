"""Latent decode for few heads over 8-bit codes. The keys are wgmma's 64 rows, and 16 heads or tokens its columns.

With so few heads, a 16-bit copy of each block would use up shared memory's bandwidth before the cache used DRAM's. So
the codes stay as they are, and are upcast in registers for each product. Scales apply to the scores and to P instead:

    sᵀ = Σ scaleₛ × codesₛ · Qₛᵀ + rope · Q_ropeᵀ        accₛᵀ += codesₛᵀ · (p × scaleₛ)ᵀ        for each strip s

A strip is 128 codes of every row. As in the decode kernel, it is read as 16-bit pairs, and so has an even part and an
odd one. There are no roles: two CTAs share an SM, and each keeps a block in flight while it computes the one before.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.decode_sm90.mma import buffer_layout, fp16_unit, in_fp16_range, pairs_in, parted
from octile.kernels.attention.decode_sm90.pipeline import PLAIN
from octile.kernels.attention.dropout import apply_dropout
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
from octile.kernels.attention.latent_sm90.config import CHUNK, columns_at, copy_layout, opaque_zero
from octile.kernels.attention.mask import Block, mask_out
from octile.kernels.attention.scheduler import SchedulerParams, Tile
from octile.kernels.attention.score_mods import ScoreMods, apply_score_mods, tile_mods_of, to_exponents
from octile.kernels.attention.split_kv import (
    Partials,
    Split,
    SplitKV,
    WorkRange,
    find_range,
    has_more,
    next_split,
    pack_gqa,
    record_of,
    store_in_l2,
    store_softmax,
)
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Maybe, Smem
from octile.kernels.sm90.gather import start_scales
from octile.kernels.sm90.renames import barrier, copy_async, reinterpreted
from octile.kernels.sm90.tma import allocate_matrices
from octile.kernels.sm90.wgmma import column_numbers, operand_layout, row_numbers, times_rows, zero_result

STRIP = gl.constexpr(128)
_STAGES = gl.constexpr(2)
_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_BY_SCALE = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))  # with the rows of the other copies


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    padded_v_dim: int  # `v_dim` itself, under the name that the combine kernel reads


class _Buffers(NamedTuple):
    codes: tuple[Smem, ...]  # [stages, block_n, STRIP] for each strip. A tail of codes is one of half that width
    rope: Maybe[Smem]  # [stages, block_n, 64]
    scales: Maybe[Smem]  # [stages, groups, block_n] fp32, unless the scale is static
    visible: Maybe[Smem]  # [stages, block_n] int32, with `indices`
    q: Sequence[Smem]  # [2 parts, block_m, half its width] fp16 for each strip
    q_rope: Maybe[Smem]  # [1, block_m, 64]
    p: Sequence[Smem]  # [1, block_m, block_n] fp16 for each group, or just one
    factors: Smem  # [block_m] fp32, for `acc`


@gluon.jit
def _allocate(operands: Operands, cache: LatentKV, config: Config) -> _Buffers:
    dtype: gl.constexpr = operands.q.pointer.dtype.element_ty
    GROUPS: gl.constexpr = cache.width // cache.group if cache.group else 0
    ROPE: gl.constexpr = config.dim - cache.width
    codes: gl.tuple = ()
    for first in gl.static_range(0, cache.width, STRIP):
        codes += (_allocate_strip(cache, min(cache.width - first, STRIP), config),)
    return _Buffers(
        codes,
        allocate_matrices(dtype, _STAGES, config.block_n, ROPE) if ROPE else (),
        gl.allocate_shared_memory(gl.float32, [_STAGES, GROUPS, config.block_n], _ROW_MAJOR) if GROUPS else (),
        gl.allocate_shared_memory(gl.int32, [_STAGES, config.block_n], PLAIN) if cache.selects else (),
        [allocate_matrices(gl.float16, 2, config.block_m, strip.shape[2] // 2) for strip in codes],
        allocate_matrices(dtype, 1, config.block_m, ROPE) if ROPE else (),
        [allocate_matrices(gl.float16, 1, config.block_m, config.block_n) for _ in (0,) * max(GROUPS, 1)],
        gl.allocate_shared_memory(gl.float32, [config.block_m], PLAIN),
    )


@gluon.jit
def _allocate_strip(cache: LatentKV, WIDTH: gl.constexpr, config: Config) -> gl.shared_memory_descriptor:
    dtype: gl.constexpr = cache.kv.pointer.dtype.element_ty
    return gl.allocate_shared_memory(dtype, [_STAGES, config.block_n, WIDTH], buffer_layout(WIDTH, 8))


@gluon.jit
def _rows(part: Strided, found: Found) -> gl.tensor:
    """`row_pointers` for strides of 32 bits, which take a third of the instructions."""
    page = found.pages.to(gl.uint32).to(gl.uint64) * gl.cast(part.batch, gl.uint32)
    return part.pointer + (page + found.offsets.to(gl.uint32).to(gl.uint64) * gl.cast(part.row, gl.uint32))


@gluon.jit
def _start_block(buffers: _Buffers, stage: gl.tensor, cache: LatentKV, found: Found) -> None:
    rows = _rows(cache.kv, found)
    for i in gl.static_range(len(buffers.codes)):
        strip = buffers.codes[i].index(stage)
        copy_async(strip, *columns_at(rows, found.present, i * STRIP, strip.shape[1], gl.float16))
    if len(cache.rope) > 0:
        rope = _rows(cache.rope, found)
        copy_async(buffers.rope.index(stage), *columns_at(rope, found.present, 0, CHUNK, gl.float16))
    if cache.group:
        found = Found(*[gl.convert_layout(x, gl.SliceLayout(1, _BY_SCALE), assert_trivial=True) for x in found])
        groups = gl.arange(0, buffers.scales.shape[1], gl.SliceLayout(0, _BY_SCALE))[None, :] * cache.scales.column
        scales = _rows(cache.scales, found)[:, None] + groups
        start_scales(buffers.scales.index(stage).permute((1, 0)), scales, found.present[:, None])
    if cache.selects:
        buffers.visible.index(stage).store(found.visible.to(gl.int32))
    async_copy.commit_group()


@gluon.jit
def _stage_queries(buffers: _Buffers, rows: gl.tensor, real: gl.tensor, cache: LatentKV) -> gl.tensor:
    """Put Q in shared memory, as fp16 beside the codes. Returns the unit that keeps each row in range."""
    pieces: gl.tuple = ()
    for i in gl.static_range(len(buffers.codes)):
        pieces += (
            gl.load(*columns_at(rows, real, i * STRIP, buffers.codes[i].shape[2], gl.float16), 0.0).to(gl.float32),
        )
    if len(cache.rope) > 0:
        pieces += (gl.load(*columns_at(rows, real, cache.width, CHUNK, gl.float16), 0.0).to(gl.float32),)
    largest = gl.zeros_like(real).to(gl.float32)
    for i in gl.static_range(len(pieces)):
        largest = gl.maximum(largest, gl.convert_layout(gl.max(gl.abs(pieces[i]), 1), real.type.layout, True))
    unit = fp16_unit(largest)
    pieces = [times_rows(piece, 1.0 / unit) for piece in pieces]
    for i in gl.static_range(len(buffers.codes)):
        even, odd = pieces[i].to(gl.float16).reshape([rows.shape[0], pieces[i].shape[1] // 2, 2]).split()
        buffers.q[i].index(0).store(even)
        buffers.q[i].index(1).store(odd)
    if len(cache.rope) > 0:
        buffers.q_rope.index(0).store(pieces[-1].to(buffers.q_rope.dtype))
    fence_async_shared()
    return unit


@gluon.constexpr_function
def _group_of(strip: int, group: int) -> int:
    return strip * STRIP.value // group if group else 0


@gluon.jit
def _scales_of(buffers: _Buffers, stage: gl.tensor, GROUP: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    GROUPS: gl.constexpr = buffers.scales.shape[1]
    vectors = reinterpreted(buffers.scales, gl.float32, [_STAGES * GROUPS, buffers.scales.shape[2]], PLAIN)
    return vectors.index(stage * GROUPS + GROUP).load(layout)


@gluon.jit
def _load_pairs(buffers: _Buffers, stage: gl.tensor, NUMBER: gl.constexpr, AS_VALUES: gl.constexpr) -> gl.tensor:
    """A strip as wgmma's A. Each is loaded a strip early, because no other warp would hide the wait for it."""
    pairs = pairs_in(buffers.codes[NUMBER].index(stage))
    return (pairs.permute((1, 0)) if AS_VALUES else pairs).load(operand_layout(buffers.factors.shape[0]))


@gluon.jit
def _transposed_scores(buffers: _Buffers, stage: gl.tensor, cache: LatentKV, static: gl.tensor) -> gl.tensor:
    """`[keys, rows]`, in Q's units. Each strip is upcast under the wgmmas of the one before."""
    ROWS: gl.constexpr = buffers.factors.shape[0]
    pairs = _load_pairs(buffers, stage, 0, False)
    total, scale, pending = zero_result(ROWS), 1.0, zero_result(ROWS)
    if len(cache.rope) > 0:
        q_rope = buffers.q_rope.index(opaque_zero()).permute((1, 0))
        pending = warpgroup_mma(buffers.rope.index(stage), q_rope, pending, use_acc=False, is_async=True)
    for i in gl.static_range(len(buffers.codes)):
        following = _load_pairs(buffers, stage, i + 1, False) if i + 1 < len(buffers.codes) else pairs
        parts, pairs = parted(pairs, buffers.codes[i].dtype), following
        if i > 0 or len(cache.rope) > 0:
            total += warpgroup_mma_wait(0, (pending,)) * scale
        pending = zero_result(ROWS)
        for part in gl.static_range(2):
            q = buffers.q[i].index(opaque_zero() + part).permute((1, 0))
            pending = warpgroup_mma(parts[part], q, pending, use_acc=part > 0, is_async=True)
        if cache.group:
            scale = _scales_of(buffers, stage, _group_of(i, cache.group), gl.SliceLayout(1, total.type.layout))[:, None]
        else:
            scale = static
    return total + warpgroup_mma_wait(0, (pending,)) * scale


@gluon.jit
def _stage_scaled(
    buffers: _Buffers, stage: gl.tensor, p: gl.tensor, acc_scale: gl.tensor, reach: gl.tensor, unit: gl.tensor
) -> gl.tuple:
    """Put `p` in shared memory once for each group, times its scales. Returns what `in_fp16_range` changes."""
    scaled: gl.tuple = ()
    for group in gl.static_range(len(buffers.p)):
        scaled += (p * _scales_of(buffers, stage, group, gl.SliceLayout(0, p.type.layout))[None, :],)
    largest = gl.abs(scaled[0])
    for group in gl.static_range(1, len(scaled)):
        largest = gl.maximum(largest, gl.abs(scaled[group]))
    inverse, acc_scale, reach, unit = in_fp16_range(gl.max(largest, 1), acc_scale, reach, unit)
    for group in gl.static_range(len(scaled)):
        buffers.p[group].index(0).store((scaled[group] * inverse[:, None]).to(gl.float16))
    return acc_scale, reach, unit


@gluon.jit
def _by_column(buffers: _Buffers, factors: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Move a factor for each row of the tile to the threads that hold that row of a transposed `acc`."""
    buffers.factors.store(factors)
    fence_async_shared()  # for P, so that one barrier serves both
    return buffers.factors.load(gl.SliceLayout(0, acc.type.layout))[None, :]


@gluon.jit
def _add_values(
    buffers: _Buffers, stage: gl.tensor, cache: LatentKV, pairs: gl.tensor, acc: gl.tuple, factors: gl.tensor
) -> gl.tuple:
    """`acc` has an entry for each part of each strip of the value. `pairs` is the first strip."""
    done: gl.tuple = ()
    pending: gl.tuple = ()
    for i in gl.static_range(len(acc) // 2):
        following = _load_pairs(buffers, stage, i + 1, True) if i + 1 < len(acc) // 2 else pairs
        parts, pairs = parted(pairs, buffers.codes[i].dtype), following
        p = buffers.p[_group_of(i, cache.group)].index(opaque_zero()).permute((1, 0))
        even, odd = acc[2 * i] * factors, acc[2 * i + 1] * factors
        done += _awaited(pending)
        pending = warpgroup_mma(parts[0], p, even, is_async=True), warpgroup_mma(parts[1], p, odd, is_async=True)
    return done + _awaited(pending)


@gluon.jit
def _awaited(pending: gl.tuple) -> gl.tuple:
    return [warpgroup_mma_wait(0, (each,)) for each in pending]


@gluon.jit
def _attend(
    buffers: _Buffers,
    operands: Operands,
    params: SchedulerParams,
    split_kv: SplitKV,
    partials: Partials,
    mods: ScoreMods,
    work_range: WorkRange,
    split: Split,
    config: Config,
) -> None:
    """The main loop over one split's keys. It ends by storing the split's partials."""
    layout: gl.constexpr = copy_layout(
        gl.float16, gl.float16
    )  # of the copies and the softmax: a row is in eight threads
    offsets = gl.arange(0, config.block_n, gl.SliceLayout(1, layout))
    blocks, seen = kv_blocks(split.tile), by_positions(operands.cache, split.tile)
    first = find_rows(operands.cache, split.tile, seen, key_at(blocks, blocks.begin) + offsets)
    ahead = find_pages(operands.cache, split.tile, seen, key_at(blocks, blocks.begin + config.block_n) + offsets)
    async_copy.wait_group(0)  # the last split's copies past its end still write their zeros
    barrier()
    _start_block(buffers, 0, operands.cache, first)

    tile, tokens, real = pack_gqa(
        params.heads, split_kv, split.tile, gl.arange(0, config.block_m, gl.SliceLayout(1, layout))
    )
    queries = row_pointers(operands.q, tile.batch, tile.head, tile.q_start + tokens)
    q_unit, static = _stage_queries(buffers, queries, real, operands.cache), static_scale_of(operands.cache)
    tile_mods, row = tile_mods_of(mods, tile, tokens), tile.row & -16
    acc = [zero_result(config.block_m) for _ in (0,) * (2 * config.padded_v_dim // STRIP)]
    sums, reach = gl.zeros([config.block_m, config.block_n], gl.float32, layout), gl.zeros_like(q_unit)
    row_max, unit, stage = reach - float("inf"), reach + static, 0
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        barrier()
        _start_block(buffers, 1 - stage, operands.cache, rows_at(operands.cache, seen, *ahead))
        ahead = find_pages(operands.cache, split.tile, seen, key_at(blocks, cursor + 2 * config.block_n) + offsets)
        async_copy.wait_group(1)
        barrier()

        s = _transposed_scores(buffers, stage, operands.cache, static)
        s = gl.convert_layout(s.permute(1, 0), layout) * q_unit[:, None]
        values = _load_pairs(buffers, stage, 0, True)
        block = Block(row, key_at(blocks, cursor), (tokens - row)[:, None], column_numbers(s))
        bias = load_bias(mods.bias, tile, block)
        s, block_max = apply_score_mods(s, 1.0, bias, mods, params.window, tile, tile_mods, block)
        if operands.cache.selects:
            s = mask_out(s, buffers.visible.index(stage).load(gl.SliceLayout(0, layout))[None, :] != 0)
            block_max = gl.max(s, 1)
        exponents, acc_scale, row_max = to_exponents(s, block_max, row_max, 1.0, mods, tile_mods)
        p = gl.exp2(exponents)
        sums = sums * acc_scale[:, None] + p
        p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
        if operands.cache.group:
            acc_scale, reach, unit = _stage_scaled(buffers, stage, p, acc_scale, reach, unit)
        else:
            buffers.p[0].index(0).store(p.to(gl.float16))
        acc = _add_values(buffers, stage, operands.cache, values, acc, _by_column(buffers, acc_scale, acc[0]))
        stage = 1 - stage

    store_softmax(partials, params, work_range, split, tile, tokens, real, row_max, gl.sum(sums, 1))
    _store_partials(partials, acc, _by_column(buffers, unit, acc[0]), params, split_kv, work_range, split.tile)


@gluon.jit
def _store_partials(
    partials: Partials,
    acc: gl.tuple,
    units: gl.tensor,
    params: SchedulerParams,
    split_kv: SplitKV,
    work_range: WorkRange,
    whole: Tile,
) -> None:
    rows = gl.arange(0, units.shape[1], gl.SliceLayout(0, units.type.layout))
    tile, tokens, real = pack_gqa(params.heads, split_kv, whole, rows)
    records = record_of(partials, params, tile, tokens, tile.head, work_range.worker)[None, :]
    for i in gl.static_range(len(acc) // 2):
        parts = acc[2 * i] * units, acc[2 * i + 1] * units
        pairs = gl.inline_asm_elementwise("mov.b64 $0, {$1, $2};", "=l,r,r", parts, gl.int64, True, 1)
        store_in_l2((records + i * STRIP).to(gl.pointer_type(gl.int64)) + row_numbers(pairs), pairs, real[None, :])


@gluon.jit
def skinny_latent_kernel(
    operands: Operands, params: SchedulerParams, split_kv: SplitKV, partials: Partials, mods: ScoreMods, config: Config
) -> None:
    buffers = _allocate(operands, operands.cache, config)
    pdl_wait(LAUNCH_DEPENDENTS=False)
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    work_range, progress = find_range(params, split_kv, lanes, config.block_n)
    while has_more(params, work_range, progress):
        split, progress = next_split(params, split_kv, work_range, progress, config.block_n)
        if split.tile.row_end > 0:
            _attend(buffers, operands, params, split_kv, partials, mods, work_range, split, config)
    async_copy.wait_group(0)
