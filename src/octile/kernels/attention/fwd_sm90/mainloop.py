"""The consumer warpgroups' main loop. Each consumer computes 64 query rows of every tile.

Step j issues Q·Kⱼ and the previous block's P·V, and runs its softmax under the latter (intra-warpgroup overlap):

                   │ step j                                            │ step j + 1
    producer       │ Kⱼ₊₁, Vⱼ and later stages                         │ Kⱼ₊₂, Vⱼ₊₁
    tensor cores   │ s = Q·Kⱼ │ acc += pⱼ₋₁·Vⱼ₋₁    │                  │ s = Q·Kⱼ₊₁ │ acc += pⱼ·Vⱼ
    CUDA cores     │          │ mods, softmax ─► pⱼ │ acc *= acc_scale │            │ mods, softmax ─► pⱼ₊₁
    released       │          Kⱼ                    Vⱼ₋₁               │            Kⱼ₊₁

A tile's blocks go from its last to its first. The steps of all tiles form one stream: a tile's first step carries the
previous tile's last P·V, and is followed by that tile's epilogue, so the pipeline drains only once. An empty tile ends
the stream. Its one step carries the last P·V. With split-KV, whose calls can be short, `_drain` does so 1.3 µs sooner.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from octile.kernels.attention.fwd_sm90.config import TILE_FIELDS, Config, Pipelines, first_token, packed_rows, tile_in
from octile.kernels.attention.fwd_sm90.epilogue import Outputs, epilogue, load_out_scale, store_split
from octile.kernels.attention.fwd_sm90.mma import issue_pv, issue_qk, pack_p, promote, take_queries, zero_output
from octile.kernels.attention.fwd_sm90.scores import (
    Queries,
    await_bias,
    bias_buffer,
    exponents_of,
    init_softmax,
    prefetch_mods,
    scores_of,
    update_row_sum,
)
from octile.kernels.attention.kv_blocks import KVBlocks, block_at, last_cursor, listed_blocks
from octile.kernels.attention.mask import Window
from octile.kernels.attention.score_mods import ScoreMods, tile_mods_of
from octile.kernels.common.types import Tensor
from octile.kernels.sm90.mailbox import read
from octile.kernels.sm90.pipeline import (
    also_release,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    pingpong_wait,
    retire,
    stage_buffers,
)
from octile.kernels.sm90.wgmma import ROWS, pinned, side_by_side, strips_of, times_rows_unless_ones, zero_result

# A loop that never repeats, since no count is −1. The profiler's event keeps ptxas from deleting it.
_BARE_BRANCH = gl.constexpr(
    "{ .reg .pred p; setp.eq.s32 p, $1, -1; again: pmevent 0; @p bra.uni again; mov.u32 $0, 0; }"
)


class _Softmax(NamedTuple):
    """The online softmax's state between two steps."""

    p: Tensor  # [64, block_n] as `pack_p` packs it: the previous block's, for the next step's P·V
    acc_scale: Tensor  # [64] fp32: the rescale of `acc` that goes with `p`
    row_max: Tensor  # [64] fp32
    row_sum: Tensor  # [64, 4] fp32: a partial sum in each of a row's four threads


@gluon.jit
def consume(
    pipelines: Pipelines,
    outputs: Outputs,
    staging: gl.tuple,
    window: Window,
    mods: ScoreMods,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    acc, softmax = zero_output(pipelines, config), _fresh_softmax(pipelines, config)
    if config.pingpong and config.groups - 1 == GROUP:
        pingpong_arrive(GROUP, config.groups)
    buffer = bias_buffer(mods.bias, config.block_n)
    tiles, steps, begun = 0, 0, False
    more = _has_rows(pipelines, tiles) if config.splitkv else True
    while more:
        tile = tile_in(consumer_wait(pipelines.tiles, tiles))
        more = tile.row_end > 0
        row = first_token(tile, outputs.out, GROUP)
        tile_mods = tile_mods_of(
            mods, *packed_rows(tile, outputs.out, GROUP, gl.arange(0, ROWS, softmax.row_max.type.layout))
        )
        q = take_queries(pipelines, tiles, mods, tile, GROUP, config)
        queries = Queries(q, row, tile, tile_mods, window, buffer, outputs.out.packing)
        blocks = listed_blocks(mods.lists, tile)
        last = last_cursor(blocks, config.block_n)
        first = gl.where(row < tile.row_end, blocks.begin, last) if config.splitkv and GROUP > 0 else blocks.begin

        out_scale = load_out_scale(outputs)
        previous, fresh = softmax, _fresh_softmax(pipelines, config)
        softmax = _Softmax(previous.p, previous.acc_scale, fresh.row_max, fresh.row_sum)
        if config.peels_first_step:
            acc, softmax = _step(
                pipelines, steps, acc, begun, softmax, queries, mods, blocks, last, last == first, tiles, GROUP, config
            )
            steps, begun = steps + 1, False
            acc = _finish_previous(pipelines, outputs, staging, mods, tiles, acc, previous, out_scale, GROUP, config)
        for cursor in range(last - config.peels_first_step * config.block_n, first - 1, -config.block_n):
            acc, softmax = _step(
                pipelines,
                steps,
                acc,
                begun,
                softmax,
                queries,
                mods,
                blocks,
                cursor,
                cursor == first,
                tiles,
                GROUP,
                config,
            )
            if not config.peels_first_step and cursor == last:
                acc = _finish_previous(
                    pipelines, outputs, staging, mods, tiles, acc, previous, out_scale, GROUP, config
                )
            elif not config.promoted:
                acc = [times_rows_unless_ones(chunk, softmax.acc_scale) for chunk in acc]
            steps, begun = steps + 1, config.peels_first_step or cursor != last
        if config.splitkv and GROUP > 0:  # a consumer with no rows leaves the SM to the other
            for _ in range(blocks.begin, first, config.block_n):
                _skip_step(pipelines, steps, GROUP, config)
                steps += 1
        if config.held_chunks < len(q) and not config.splitkv:
            consumer_release(pipelines.q[GROUP], tiles)
        tiles += 1
        if config.splitkv:
            more = _has_rows(pipelines, tiles)
    if config.splitkv:
        _drain(pipelines, outputs, staging, mods, tiles, steps, acc, begun, softmax, GROUP, config)
    tma.store_wait(0)
    if config.splitkv and GROUP > 0:
        retire()


@gluon.jit
def _has_rows(pipelines: Pipelines, count: gl.tensor) -> gl.tensor:
    return tile_in(consumer_wait(pipelines.tiles, count)).row_end > 0


@gluon.jit
def _step(
    pipelines: Pipelines,
    count: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    softmax: _Softmax,
    queries: Queries,
    mods: ScoreMods,
    blocks: KVBlocks,
    cursor: gl.tensor,
    ends_tile: gl.tensor,
    tiles: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Run one step. Returns `acc` with the previous block's P·V in it, and the softmax with this block in it.

    Until a tile's output has `begun`, `acc` holds anything, and P·V overwrites it.
    """
    # Issue both wgmmas.
    key, step = block_at(mods.lists, queries.tile, blocks, cursor, config.block_n)
    started = prefetch_mods(queries, mods, step, key, config.block_n)
    k = consumer_wait(pipelines.k, count)
    if config.pingpong:
        pingpong_wait(GROUP)
    s = issue_qk(queries.q, k)
    pv = zero_output(pipelines, config) if config.promoted else acc
    v = consumer_wait(pipelines.v, count)
    pv = issue_pv(softmax.p, v, pv, (not config.promoted) if config.clears_output else begun, config)
    if config.pingpong:
        pingpong_arrive(GROUP, config.groups)

    # Unless a mod has prefetched, a list's entry is loaded only here, where the wgmmas hide the wait for it.
    key, step = block_at(mods.lists, queries.tile, blocks, cursor, config.block_n)

    # Wait for Q·K alone, and run as much of the softmax under P·V as `overlapped_keys` says.
    s = warpgroup_mma_wait(len(acc), (s,))
    await_bias(mods.bias)
    consumer_release(pipelines.k, count)
    if config.held_chunks < len(k) and config.splitkv:  # with no room for a second Q, the next must start early
        also_release(pipelines.q[GROUP], tiles, ends_tile)
    scores = scores_of(s, started, queries, mods, step, key)
    if config.overlapped_keys == 0:
        pv = _wait_pv(pv, pipelines, count, config)
    exponents, acc_scale, row_max = exponents_of(scores, softmax.row_max, queries, mods)
    if config.overlapped_keys == config.block_n // 2:
        early, late = strips_of(exponents, config.overlapped_keys)
        early = pinned(gl.exp2(early))
        pv = _wait_pv(pv, pipelines, count, config)
        p = side_by_side(early, gl.exp2(late))
    else:
        p = gl.exp2(exponents)
    p, row_sum = update_row_sum(p, acc_scale, softmax.row_sum, scores, queries, mods)
    if len(mods.dropout) > 0:
        p = pinned(p)
    if config.overlapped_keys == config.block_n:
        row_sum = pinned(row_sum)
        pv = _wait_pv(pv, pipelines, count, config)
    if config.promoted:
        pv = promote(acc, softmax.acc_scale, pv)
    return pv, _Softmax(pack_p(p, pipelines.v.buffers[0].dtype, config.splitkv), acc_scale, row_max, row_sum)


@gluon.jit
def _skip_step(pipelines: Pipelines, count: gl.tensor, GROUP: gl.constexpr, config: Config) -> None:
    if config.pingpong:
        pingpong_wait(GROUP)
        pingpong_arrive(GROUP, config.groups)
    consumer_wait(pipelines.k, count)
    consumer_release(pipelines.k, count)
    consumer_wait(pipelines.v, count)
    consumer_release(pipelines.v, count)


@gluon.jit
def _finish_previous(
    pipelines: Pipelines,
    outputs: Outputs,
    staging: gl.tuple,
    mods: ScoreMods,
    tiles: gl.tensor,
    acc: gl.tuple,
    softmax: _Softmax,
    out_scale: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Store the result of the previous tile, whose `acc` this tile's first step has completed. Returns a new `acc`."""
    if tiles > 0:
        cells = stage_buffers(pipelines.tiles, tiles - 1)
        tile = tile_in(cells)
        if not config.splitkv:
            epilogue(outputs, staging, mods, tile, acc, softmax.row_max, softmax.row_sum, out_scale, GROUP, config)
        elif first_token(tile, outputs.out, GROUP) < tile.row_end:
            slot = read(cells[TILE_FIELDS:])[0]
            if slot < 0:
                epilogue(outputs, staging, mods, tile, acc, softmax.row_max, softmax.row_sum, out_scale, GROUP, config)
            else:
                store_split(outputs, slot, tile, acc, softmax.row_max, softmax.row_sum, GROUP)
        consumer_release(pipelines.tiles, tiles - 1)
    return zero_output(pipelines, config) if config.clears_output else acc


@gluon.jit
def _drain(
    pipelines: Pipelines,
    outputs: Outputs,
    staging: gl.tuple,
    mods: ScoreMods,
    tiles: gl.tensor,
    steps: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    softmax: _Softmax,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    """Run the last P·V and the last epilogue, with no Q·K or softmax on the empty tile."""
    out_scale = load_out_scale(outputs)
    acc = issue_pv(softmax.p, consumer_wait(pipelines.v, steps), acc, begun, config)
    acc = [warpgroup_mma_wait(0, (chunk,)) for chunk in acc]
    _finish_previous(pipelines, outputs, staging, mods, tiles, acc, softmax, out_scale, GROUP, config)
    consumer_wait(pipelines.q[GROUP], tiles)  # the empty tile's copies must not outlive the CTA
    consumer_wait(pipelines.k, steps)


@gluon.jit
def _wait_pv(pv: gl.tuple, pipelines: Pipelines, count: gl.tensor, config: Config) -> gl.tuple:
    """Wait for P·V, here and no sooner, and release its V.

    ptxas would hoist the wait above the softmax, but hoists nothing over a branch. So this polls a barrier that is
    already complete. Triton synchronizes the warps before a poll, which amid the exponentials would stall them, so
    there a bare branch serves.
    """
    if config.overlapped_keys == config.block_n // 2:
        gl.inline_asm_elementwise(_BARE_BRANCH, "=r,r", [count], gl.int32, False, 1)
    else:
        consumer_wait(pipelines.v, count)
    pv = [warpgroup_mma_wait(0, (chunk,)) for chunk in pv]
    consumer_release(pipelines.v, count)
    return pv


@gluon.jit
def _fresh_softmax(pipelines: Pipelines, config: Config) -> _Softmax:
    row_max, row_sum = init_softmax(config.block_n)
    p = pack_p(zero_result(config.block_n), pipelines.v.buffers[0].dtype, config.splitkv)
    return _Softmax(p, gl.zeros_like(row_max), row_max, row_sum)
