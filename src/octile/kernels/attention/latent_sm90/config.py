"""What the three roles of Hopper's latent kernel share: its configuration, its pipelines and its walk over the tiles.

A row is held in pieces: the left and the right half of its value, and the tail that only the key has.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate, with_head
from octile.kernels.attention.split_kv import GqaTiling, Progress, Split, SplitKV, WorkRange, has_more, next_split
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
    producer_registers: int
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
