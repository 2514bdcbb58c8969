"""What the three roles of Hopper's latent kernel share: its configuration, pipelines, walk over the tiles and copies.

A row is held in pieces: the left and the right half of its value, and the tail that only the key has.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate, with_head
from octile.kernels.attention.split_kv import GqaTiling, Progress, Split, SplitKV, WorkRange, has_more, next_split
from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.common.types import Int32, Maybe, Smem
from octile.kernels.sm90.pipeline import Pipeline

CHUNK = gl.constexpr(64)  # columns: 128 bytes, which are one line of a swizzled buffer


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    padded_v_dim: int  # `v_dim` itself, under the name that the combine kernel reads
    separate_v: bool
    decodes: bool  # under split-KV, and so into partials
    leader_registers: int
    follower_registers: int


class Pipelines(NamedTuple):
    q: Pipeline  # one stage of [block_m, width] for each piece
    k: Pipeline  # two of [block_n, width] for each piece and, with `indices`, of [block_n]: which entries name a key
    v: Pipeline  # the same pipeline. With a separate V, each has one of the two stages
    p: Pipeline  # one of [block_m, block_n], and of [block_m] factors for `acc`
    maxima: Maybe[Smem]  # [2 tiles × 2 halves, block_m], if a head has a dynamic scale


class Walk(NamedTuple):
    """Each role finds the CTA's tiles for itself."""

    heads_per_kv: Int32
    work_range: Maybe[WorkRange]  # if the kernel decodes


@gluon.jit
def has_tile(
    params: SchedulerParams, tiling: GqaTiling | SplitKV, walk: Walk, progress: Progress, config: Config
) -> gl.tensor:
    """In prefill, `progress` is only a tile's number."""
    if config.decodes:
        return has_more(params, walk.work_range, progress)
    else:
        return progress < params.items * tiling.head_tiles


@gluon.jit
def next_tile(
    params: SchedulerParams, tiling: GqaTiling | SplitKV, walk: Walk, progress: Progress, config: Config
) -> gl.tuple:
    """The next `Split`, which may have no rows, and the progress after it."""
    if config.decodes:
        return next_split(params, tiling, walk.work_range, progress, config.block_n)
    else:
        tokens = 1 << tiling.token_bits
        tile: Tile = locate(params, progress // tiling.head_tiles, tokens, config.block_n, tokens)
        head = tile.kv_head * walk.heads_per_kv + (progress % tiling.head_tiles << tiling.head_bits)
        return Split(with_head(tile, head), True, 0), progress + gl.num_programs(0)


@gluon.constexpr_function
def copy_layout(dtype: gl.dtype, cache_dtype: gl.dtype) -> gl.BlockedLayout:
    """Whatever the dtype, a thread has the rows that it has in a chunk of the cache's."""
    across = CHUNK.value * cache_dtype.primitive_bitwidth // 8 // VECTOR_BYTES
    return gl.BlockedLayout([1, VECTOR_BYTES * 8 // dtype.primitive_bitwidth], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def columns_at(
    rows: gl.tensor, present: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr, cache_dtype: gl.constexpr
) -> gl.tuple:
    """Pointers to some columns of the rows that begin at `rows`, and their mask."""
    layout: gl.constexpr = copy_layout(rows.dtype.element_ty, cache_dtype)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, layout), assert_trivial=True)
    present = gl.convert_layout(present, gl.SliceLayout(1, layout), assert_trivial=True)
    pointers = rows[:, None] + FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    return gl.multiple_of(pointers, [16, 16]), present[:, None]


@gluon.jit
def opaque_zero() -> gl.tensor:
    """An index that LLVM cannot hoist. It would keep each wgmma's descriptor of a fixed buffer in registers."""
    return gl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)
