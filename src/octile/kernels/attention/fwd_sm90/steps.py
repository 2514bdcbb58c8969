"""A consumer's steps. Each takes one block of keys through Q·K and the softmax, and the block before it through P·V.

The CUDA cores' instructions run slowly beside the wgmmas, and an exact step's take longer than both consumers' wgmmas.
A speculative step has a quarter fewer, because it finds no maxima, masks nothing and rescales nothing. That is sound
because any `row_max` gives the same softmax, and a floating-point `p` is as precise at 2²⁰ as at 1.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from octile.kernels.attention.fwd_sm90.config import Config, Pipelines
from octile.kernels.attention.fwd_sm90.mma import issue_pv, issue_qk, pack_p, promote, zero_output
from octile.kernels.attention.fwd_sm90.scores import (
    Queries,
    await_bias,
    exponents_of,
    init_softmax,
    is_masked,
    prefetch_mods,
    scores_of,
    stale_softmax,
    update_row_sum,
)
from octile.kernels.attention.kv_blocks import KVBlocks, block_at
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.common.types import Int32, Tensor
from octile.kernels.sm90.marks import begin_unsynced, end_unsynced
from octile.kernels.sm90.pipeline import (
    all_at_most,
    also_release,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    pingpong_wait,
)
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.wgmma import pinned, zero_result


class Softmax(NamedTuple):
    """The online softmax's state between two steps."""

    p: Tensor  # [64, block_n] as `pack_p` packs it: the previous block's, for the next step's P·V
    acc_scale: Tensor  # [64] fp32: the rescale of `acc` that goes with `p`
    row_max: Tensor  # [64] fp32
    row_sum: Tensor  # [64, 4] fp32: a partial sum in each of a row's four threads


class Walk(NamedTuple):
    """A consumer's way through one tile's blocks."""

    blocks: KVBlocks
    first: Int32  # the lowest cursor, whose step ends the tile
    tiles: Int32  # that came before this one


@gluon.constexpr_function
def _headroom(dtype: gl.dtype) -> float:
    """How large a speculative step lets `p` grow. bf16 could hold more, but `acc` must hold that times V."""
    return 2.0**14 if dtype.is_fp16() else 2.0**24


@gluon.constexpr_function
def _rescale_threshold(dtype: gl.dtype, natural: bool) -> float:
    """It lies just above the headroom, so that no `row_max` moves where a speculative step would fit."""
    return 0 if dtype.is_fp8() else (math.log if natural else math.log2)(1.5 * _headroom(dtype))


@gluon.jit
def fresh_softmax(pipelines: Pipelines, config: Config) -> Softmax:
    row_max, row_sum = init_softmax(config.block_n)
    p = pack_p(zero_result(config.block_n), pipelines.v.buffers[0].dtype, config.splitkv)
    return Softmax(p, gl.zeros_like(row_max), row_max, row_sum)


@gluon.jit
def _issue(
    pipelines: Pipelines,
    count: gl.tensor,
    q: gl.tuple,
    k: gl.tuple,
    p: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    repeats: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Issue both wgmmas. Until a tile's output has `begun`, `acc` holds anything, and P·V overwrites it.

    A step that `repeats` a failed one has had its turn in the ping-pong.
    """
    if config.pingpong:
        pingpong_wait(GROUP, not repeats)
    s = issue_qk(q, k)
    pv = zero_output(pipelines, config) if config.promoted else acc
    pv = issue_pv(p, consumer_wait(pipelines.v, count), pv, False if config.promoted else begun, config)
    if config.pingpong:
        pingpong_arrive(GROUP, config.groups, not repeats)
    return s, pv


@gluon.jit
def exact_step(
    pipelines: Pipelines,
    count: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    mods: ScoreMods,
    walk: Walk,
    cursor: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
    repeats: gl.tensor = False,
) -> gl.tuple:
    """Return `acc` with the previous block's P·V in it, and the softmax with this block in it."""
    DTYPE: gl.constexpr = pipelines.v.buffers[0].dtype
    key, step = block_at(mods.lists, queries.tile, walk.blocks, cursor, config.block_n)
    started = prefetch_mods(queries, mods, step, key, config.block_n)
    k = consumer_wait(pipelines.k, count)
    s, pv = _issue(pipelines, count, queries.q, k, softmax.p, acc, begun, repeats, GROUP, config)

    # Unless a mod has prefetched, a list's entry is loaded only here, where the wgmmas hide the wait for it.
    key, step = block_at(mods.lists, queries.tile, walk.blocks, cursor, config.block_n)

    # Wait for Q·K alone, and run the softmax under P·V.
    s = warpgroup_mma_wait(len(acc), (s,))
    await_bias(mods.bias)
    consumer_release(pipelines.k, count)
    if config.held_chunks < len(k) and config.splitkv:  # with no room for a second Q, the next must start early
        also_release(pipelines.q[GROUP], walk.tiles, cursor == walk.first)
    scores = scores_of(s, started, queries, mods, step, key)
    if not config.overlaps_exponentials:
        pv = _finish_pv(pv, pipelines, count)
    THRESHOLD: gl.constexpr = _rescale_threshold(DTYPE, mods.scaling.last is None)
    exponents, acc_scale, row_max = exponents_of(scores, softmax.row_max, queries, mods, THRESHOLD)
    p, row_sum = update_row_sum(gl.exp2(exponents), acc_scale, softmax.row_sum, scores, queries, mods)
    if len(mods.dropout) > 0:
        p = pinned(p)
    if config.overlaps_exponentials:
        row_sum = pinned(row_sum)
        pv = _finish_pv(pv, pipelines, count)
    if config.promoted:
        pv = promote(acc, softmax.acc_scale, pv)
    return pv, Softmax(pack_p(p, DTYPE, config.splitkv), acc_scale, row_max, row_sum)


@gluon.jit
def _hold_back(pipelines: Pipelines, count: gl.tensor) -> None:
    """ptxas would hoist the wait for P·V above the softmax, but hoists nothing over a branch, such as this poll."""
    consumer_wait(pipelines.v, count)


@gluon.jit
def _finish_pv(pv: gl.tuple, pipelines: Pipelines, count: gl.tensor) -> gl.tuple:
    """Wait for P·V, here and no sooner, and release its V."""
    _hold_back(pipelines, count)
    pv = [warpgroup_mma_wait(0, (chunk,)) for chunk in pv]
    consumer_release(pipelines.v, count)
    return pv


@gluon.jit
def can_speculate(queries: Queries, mods: ScoreMods, walk: Walk, cursor: gl.tensor, config: Config) -> gl.tensor:
    """Whether the tile has a block at this cursor, and one that needs no mask."""
    key, step = block_at(mods.lists, queries.tile, walk.blocks, gl.maximum(cursor, walk.first), config.block_n)
    return (cursor >= walk.first) & ~is_masked(queries, mods, step, key, config.block_n)


@gluon.jit
def speculative_step(
    pipelines: Pipelines,
    count: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    p: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    queries: Queries,
    mods: ScoreMods,
    walk: Walk,
    cursor: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Return the new `acc`, `p` and `row_sum`, whether `p` fits, and whether the next step may speculate too.

    The row sums, which are needed anyway, show whether it fits. If not, the step keeps its K and V for another try.
    The vote on that is the only barrier that the stages need, so Triton's are dropped.
    """
    DTYPE: gl.constexpr = pipelines.v.buffers[0].dtype
    key, step = block_at(mods.lists, queries.tile, walk.blocks, cursor, config.block_n)
    started = prefetch_mods(queries, mods, step, key, config.block_n)
    begin_unsynced()
    k = consumer_wait(pipelines.k, count)
    end_unsynced()
    s, pv = _issue(pipelines, count, queries.q, k, p, acc, begun, False, GROUP, config)
    goes_on = can_speculate(queries, mods, walk, cursor - config.block_n, config)

    s = warpgroup_mma_wait(len(acc), (s,))
    if len(mods.bias) > 0:
        await_bias(mods.bias)
        barrier()
    if not config.overlaps_exponentials:
        pv = [warpgroup_mma_wait(0, (chunk,)) for chunk in pv]
    p, sums = stale_softmax(s, started, row_max, queries, mods, step, key)
    if len(mods.dropout) > 0:
        p = pinned(p)
    if config.overlaps_exponentials:
        sums = pinned(sums)
        begin_unsynced()
        _hold_back(pipelines, count)
        end_unsynced()
        pv = [warpgroup_mma_wait(0, (chunk,)) for chunk in pv]

    fits = all_at_most(sums, _headroom(DTYPE), GROUP)
    begin_unsynced()
    also_release(pipelines.k, count, fits)
    also_release(pipelines.v, count, fits)
    if config.held_chunks < len(k) and config.splitkv:
        also_release(pipelines.q[GROUP], walk.tiles, fits & (cursor == walk.first))
    end_unsynced()
    return pv, pack_p(p, DTYPE, config.splitkv), gl.where(fits, row_sum + sums, row_sum), fits, fits & goes_on


@gluon.jit
def skip_step(pipelines: Pipelines, count: gl.tensor, GROUP: gl.constexpr, config: Config) -> None:
    if config.pingpong:
        pingpong_wait(GROUP)
        pingpong_arrive(GROUP, config.groups)
    consumer_wait(pipelines.k, count)
    consumer_release(pipelines.k, count)
    consumer_wait(pipelines.v, count)
    consumer_release(pipelines.v, count)
