"""A decode CTA's multistage `cp.async` pipeline of K and V. The CTA is both its producer and its consumer."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.attention.decode_sm90.mma import buffer_layout
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.paged_kv import PageTable, pages_of, rows_in
from octile.kernels.attention.scales import Scale
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Maybe, Smem
from octile.kernels.sm90.gather import Rows, clear_rows_from, gather, offsets_of, row_each, start_scales
from octile.kernels.sm90.renames import barrier

PADDING_BYTES = gl.constexpr(256)
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Config(NamedTuple):
    block_m: int
    block_n: int
    stages: int
    dim: int
    padded_dim: int
    padded_v_dim: int
    smem_padding: int  # unused shared memory, in units of PADDING_BYTES


class Operands(NamedTuple):
    q: Maybe[Strided]  # [batch, heads, rows, dim]
    k: Rows
    v: Rows
    table: Maybe[PageTable]


class Stages(NamedTuple):
    """The pipeline's buffers in shared memory. Scales that are not by token have none."""

    k: Smem  # [stages, block_n, padded_dim], in K's dtype
    v: Smem  # [stages, block_n, padded_v_dim], in V's dtype
    k_scales: Maybe[Smem]  # [stages, block_n] fp32
    v_scales: Maybe[Smem]  # [stages, block_n] fp32


@gluon.jit
def _allocate_rows(rows: Rows, STAGES: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    dtype: gl.constexpr = rows.tensor.pointer.dtype.element_ty
    layout: gl.constexpr = buffer_layout(KEYS if rows.in_runs else WIDTH, dtype.primitive_bitwidth, rows.in_runs)
    return gl.allocate_shared_memory(dtype, [STAGES, KEYS, WIDTH], layout)


@gluon.jit
def _allocate_scales(scale: Scale, STAGES: gl.constexpr, KEYS: gl.constexpr) -> gl.tensor:
    if len(scale) > 0 and scale.by_token:
        return gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], PLAIN)
    else:
        return 0


@gluon.jit
def allocate_stages(operands: Operands, mods: ScoreMods, config: Config) -> Stages:
    return Stages(
        _allocate_rows(operands.k, config.stages, config.block_n, config.padded_dim),
        _allocate_rows(operands.v, config.stages, config.block_n, config.padded_v_dim),
        _allocate_scales(mods.k_scale, config.stages, config.block_n),
        _allocate_scales(mods.v_scale, config.stages, config.block_n),
    )


@gluon.jit
def _copy_scales(
    array: gl.tensor, stage: gl.tensor, scale: Scale, tile: Tile, pages: gl.tensor, rows: gl.tensor, present: gl.tensor
) -> None:
    if len(scale) > 0 and scale.by_token:
        start_scales(array.index(stage), row_pointers(scale.tensor, pages, tile.kv_head, rows), present)


@gluon.jit
def _start_block(
    stages: Stages, stage: gl.tensor, operands: Operands, mods: ScoreMods, tile: Tile, keys: gl.tensor, pages: gl.tensor
) -> None:
    rows, present = rows_in(operands.table, tile, keys, pages)
    gather(stages.k.index(stage), operands.k, offsets_of(operands.k, pages, tile.kv_head, rows, present))
    gather(stages.v.index(stage), operands.v, offsets_of(operands.v, pages, tile.kv_head, rows, present))
    _copy_scales(stages.k_scales, stage, mods.k_scale, tile, pages, rows, present)
    _copy_scales(stages.v_scales, stage, mods.v_scale, tile, pages, rows, present)
    async_copy.commit_group()


@gluon.jit
def start_pipeline(stages: Stages, operands: Operands, mods: ScoreMods, tile: Tile) -> gl.tensor:
    """Start to copy a tile's first blocks, into all stages but one. Returns the page ids of the block after them."""
    STAGES: gl.constexpr = stages.k.shape[0]
    KEYS: gl.constexpr = stages.k.shape[1]
    blocks = kv_blocks(tile)
    cursors = blocks.begin + row_each(KEYS)
    pages: gl.tuple = ()
    for stage in gl.static_range(STAGES):
        pages += (pages_of(operands.table, tile, key_at(blocks, cursors + stage * KEYS)),)
    async_copy.wait_group(0)  # the last tile's copies past its end still write their zeros
    barrier()
    for stage in gl.static_range(STAGES - 1):
        _start_block(stages, stage, operands, mods, tile, key_at(blocks, cursors + stage * KEYS), pages[stage])
    return pages[STAGES - 1]


@gluon.jit
def advance_pipeline(
    stages: Stages,
    stage: gl.tensor,
    operands: Operands,
    mods: ScoreMods,
    tile: Tile,
    cursor: gl.tensor,
    pages: gl.tensor,
) -> gl.tensor:
    """Refill the stage before `stage`, and wait for the block at `cursor`. Returns the page ids for the next refill."""
    STAGES: gl.constexpr = stages.k.shape[0]
    KEYS: gl.constexpr = stages.k.shape[1]
    blocks = kv_blocks(tile)
    key, cursors = key_at(blocks, cursor), cursor + (STAGES - 1) * KEYS + row_each(KEYS)
    barrier()
    _start_block(stages, gl.where(stage == 0, STAGES, stage) - 1, operands, mods, tile, key_at(blocks, cursors), pages)
    pages = pages_of(operands.table, tile, key_at(blocks, cursors + KEYS))
    async_copy.wait_group(STAGES - 1)
    barrier()
    if operands.v.in_runs:  # noqa: SIM102  (the first is decided while compiling)
        if key + KEYS > tile.key_end:  # the last run brought along what follows the sequence
            clear_rows_from(stages.v.index(stage), tile.key_end - key)
            barrier()
    return pages


@gluon.jit
def token_scales(array: gl.tensor, stage: gl.tensor, scale: Scale, layout: gl.constexpr) -> gl.tensor:
    if len(scale) > 0 and scale.by_token:
        return array.index(stage).load(gl.SliceLayout(0, layout))[None, :]
    else:
        return gl.cast(1, gl.float32)
