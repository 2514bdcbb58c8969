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

There are two kinds of step, in `steps.py`. An exact one finds each row's maximum. A speculative one trusts the maxima
that it was left, and then checks that `p` did not grow too large. If it did, an exact step does that block again:

    blocks    │ n: masked │ n − 1       │ n − 2       │ n − 3       │ n − 3 again │ n − 4 │ …
    steps     │ exact     │ speculative │ speculative │ fails       │ exact       │ exact │

An exact step moves a row's maximum only where a speculative one would have failed, so both give the same bits.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from octile.kernels.attention.fwd_sm90.config import TILE_FIELDS, Config, Pipelines, first_token, packed_rows, tile_in
from octile.kernels.attention.fwd_sm90.epilogue import Outputs, epilogue, load_out_scale, store_split
from octile.kernels.attention.fwd_sm90.mma import issue_pv, take_queries, zero_output
from octile.kernels.attention.fwd_sm90.scores import Queries, bias_buffer
from octile.kernels.attention.fwd_sm90.steps import (
    Softmax,
    Walk,
    can_speculate,
    exact_step,
    fresh_softmax,
    skip_step,
    speculative_step,
)
from octile.kernels.attention.kv_blocks import last_cursor, listed_blocks
from octile.kernels.attention.mask import Window
from octile.kernels.attention.score_mods import ScoreMods, tile_mods_of
from octile.kernels.sm90.mailbox import read
from octile.kernels.sm90.pipeline import (
    all_at_most,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    retire,
    stage_buffers,
)
from octile.kernels.sm90.wgmma import ROWS, times_rows_unless_ones

_FP32_MAX = gl.constexpr(torch.finfo(torch.float32).max)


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
    acc, softmax = zero_output(pipelines, config), fresh_softmax(pipelines, config)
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
        walk = Walk(blocks, first, tiles)

        out_scale = load_out_scale(outputs)
        previous, fresh = softmax, fresh_softmax(pipelines, config)
        softmax = Softmax(previous.p, previous.acc_scale, fresh.row_max, fresh.row_sum)
        cursor, failed = last, last + config.block_n  # the cursor of the one speculative step that a tile may waste
        if config.peels_first_step:
            acc, softmax = exact_step(pipelines, steps, acc, begun, softmax, queries, mods, walk, cursor, GROUP, config)
            acc = _finish_previous(pipelines, outputs, staging, mods, tiles, acc, previous, out_scale, GROUP, config)
            steps, cursor, begun = steps + 1, cursor - config.block_n, False
        while cursor >= first:
            repeats = cursor == failed if config.speculates else False
            acc, softmax = exact_step(
                pipelines, steps, acc, begun, softmax, queries, mods, walk, cursor, GROUP, config, repeats
            )
            if not config.peels_first_step and cursor == last:
                acc = _finish_previous(
                    pipelines, outputs, staging, mods, tiles, acc, previous, out_scale, GROUP, config
                )
            elif not config.promoted:
                acc = [times_rows_unless_ones(chunk, softmax.acc_scale) for chunk in acc]
            steps, cursor, begun = steps + 1, cursor - config.block_n, config.peels_first_step or cursor != last
            if config.speculates:  # noqa: SIM102  (the first is decided while compiling)
                if (failed > last) & can_speculate(queries, mods, walk, cursor, config):
                    steps, cursor, begun, failed, acc, softmax = _speculate(
                        pipelines, steps, cursor, begun, failed, acc, softmax, queries, mods, walk, GROUP, config
                    )
        if config.splitkv and GROUP > 0:  # a consumer with no rows leaves the SM to the other
            for _ in range(blocks.begin, first, config.block_n):
                skip_step(pipelines, steps, GROUP, config)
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
def _speculate(
    pipelines: Pipelines,
    steps: gl.tensor,
    cursor: gl.tensor,
    begun: gl.tensor,
    failed: gl.tensor,
    acc: gl.tuple,
    softmax: Softmax,
    queries: Queries,
    mods: ScoreMods,
    walk: Walk,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Take speculative steps up to a masked block or a failure. Returns the new values of `steps` to `softmax`.

    A step that fails has done its P·V, so it leaves a `p` of zeros to the exact step that repeats it.
    """
    p, row_sum = softmax.p, softmax.row_sum
    if all_at_most(gl.abs(softmax.row_max), _FP32_MAX, GROUP):  # until then some row has seen no key
        fits, goes_on = True, True
        while goes_on:
            acc, p, row_sum, fits, goes_on = speculative_step(
                pipelines, steps, acc, begun, p, softmax.row_max, row_sum, queries, mods, walk, cursor, GROUP, config
            )
            steps, cursor, begun = steps + 1, cursor - config.block_n, True
        if not fits:
            steps, cursor, p = steps - 1, cursor + config.block_n, gl.zeros_like(p)
            failed = cursor
    return steps, cursor, begun, failed, acc, Softmax(p, softmax.acc_scale, softmax.row_max, row_sum)


@gluon.jit
def _finish_previous(
    pipelines: Pipelines,
    outputs: Outputs,
    staging: gl.tuple,
    mods: ScoreMods,
    tiles: gl.tensor,
    acc: gl.tuple,
    softmax: Softmax,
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
    return zero_output(pipelines, config) if config.promoted else acc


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
    softmax: Softmax,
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
