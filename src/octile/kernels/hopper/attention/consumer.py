"""The role that does the arithmetic, for 64 query rows of each tile.

A step issues Q·K for one block of keys and P·V for the block before, and runs its softmax under the latter. The steps
of all tiles form one stream: a tile's first step carries the previous tile's last P·V, so the pipeline never drains.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from octile.kernels.hopper.attention.epilogue import Outputs, finish, load_given
from octile.kernels.hopper.attention.shared import Channels, Config, last_block
from octile.kernels.hopper.fragments import (
    ROWS,
    for_carrying,
    from_carrying,
    operand_layout,
    pinned,
    row_numbers,
    split_columns,
    thread_sums,
    times_rows,
    zero_result,
)
from octile.kernels.hopper.mailbox import read
from octile.kernels.hopper.ring import acquire, contents, release
from octile.kernels.hopper.turns import await_turn, pass_turn
from octile.kernels.parts.attention.mask import Window, end_key, first_key, hide_keys, needs_mask
from octile.kernels.parts.attention.softmax import Scoring, apply_terms, softmax_step
from octile.kernels.parts.attention.tiles import Tile


class _Softmax(NamedTuple):
    weights: Any  # of the last block, which the next step multiplies by V
    peak: Any
    total: Any  # each thread's share


class _Queries(NamedTuple):
    """What stays the same through a tile's steps."""

    q: Any
    diagonal: Any  # the key that is level with the first row
    key_end: Any
    window: Any
    scoring: Any


@gluon.jit
def consume(
    channels: Channels,
    outputs: Outputs,
    staging: gl.tuple,
    window: Window,
    scoring: Scoring,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    acc, softmax = _zero_output(channels), _fresh_softmax(channels)
    if config.take_turns and config.groups - 1 == GROUP:
        pass_turn(GROUP, config.groups)
    tiles, steps, more = 0, 0, True
    while more:
        tile = Tile(*read(acquire(channels.tiles, tiles)))
        more = tile.row_end > 0
        q = _take_q(channels, tiles, GROUP, config)
        queries = _Queries(q, tile.row + GROUP * ROWS + tile.shift, tile.key_end, window, scoring)
        last = last_block(tile, config.block_n)

        given = load_given(outputs)
        previous, fresh = softmax, _fresh_softmax(channels)
        softmax = _Softmax(previous.weights, fresh.peak, fresh.total)
        acc, softmax, _ = _step(channels, steps, acc, softmax, queries, last, GROUP, config)
        steps += 1
        if tiles > 0:
            finished = Tile(*read(contents(channels.tiles, tiles - 1)))
            finish(outputs, staging, finished, acc, previous.peak, previous.total, given, GROUP, config)
            release(channels.tiles, tiles - 1)

        acc = _zero_output(channels)
        for key in range(last - config.block_n, tile.key - 1, -config.block_n):
            acc, softmax, shrink = _step(channels, steps, acc, softmax, queries, key, GROUP, config)
            acc = [times_rows(chunk, shrink) for chunk in acc]
            steps += 1
        if not config.q_in_registers:
            release(channels.q[GROUP], tiles)
        tiles += 1
    tma.store_wait(0)


@gluon.jit
def _step(
    channels: Channels,
    count: gl.tensor,
    acc: gl.tuple,
    softmax: _Softmax,
    queries: _Queries,
    key: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Returns the output so far, the softmax with this block in it, and the factor that brings the one to the other."""
    k = acquire(channels.k, count)
    if config.take_turns:
        await_turn(GROUP)
    scores = _issue_scores(queries.q, k)
    acc = _issue_output(softmax.weights, acquire(channels.v, count), acc)
    if config.take_turns:
        pass_turn(GROUP, config.groups)

    scores = warpgroup_mma_wait(len(acc), (scores,))
    release(channels.k, count)
    scores = _mask(apply_terms(scores, queries.scoring), queries, key)
    weights, shrink, peak = softmax_step(scores, queries.scoring, softmax.peak)
    total = times_rows(softmax.total, shrink) + thread_sums(weights)
    total = _finish_first(total, channels, count)

    acc = [warpgroup_mma_wait(0, (chunk,)) for chunk in acc]
    release(channels.v, count)
    return acc, _Softmax(for_carrying(weights, channels.v.buffers[0].dtype), peak, total), shrink


@gluon.jit
def _issue_scores(q: gl.tuple, k: gl.tuple) -> gl.tensor:
    scores = zero_result(k[0].shape[0])
    for i in gl.static_range(len(k)):
        scores = warpgroup_mma(q[i], k[i].permute((1, 0)), scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def _issue_output(weights: gl.tensor, v: gl.tuple, acc: gl.tuple) -> gl.tuple:
    issued: gl.tuple = ()
    for i in gl.static_range(len(v)):
        p = gl.convert_layout(from_carrying(weights, v[i].dtype), operand_layout(v[i].shape[1]), assert_trivial=True)
        issued += (warpgroup_mma(p, v[i], acc[i], is_async=True),)
    return issued


@gluon.jit
def _mask(scores: gl.tensor, queries: _Queries, key: gl.tensor) -> gl.tensor:
    window = queries.window
    if needs_mask(window, queries.diagonal, key, queries.key_end, ROWS, scores.shape[1]):
        diagonals = queries.diagonal + row_numbers(scores)
        in_thread, of_thread = split_columns(scores)
        first, end = first_key(window, diagonals) - key, end_key(window, diagonals, queries.key_end) - key
        scores = hide_keys(scores, window, in_thread, first - of_thread, end - of_thread)
    return scores


@gluon.jit
def _finish_first(total: gl.tensor, channels: Channels, count: gl.tensor) -> gl.tensor:
    """Keep the wait for P·V below the softmax, above which ptxas would hoist it.

    It hoists nothing over a branch, so pin the softmax's last result here and poll a barrier that is already complete.
    """
    total = pinned(total)
    acquire(channels.v, count)
    return total


@gluon.jit
def _take_q(channels: Channels, count: gl.tensor, GROUP: gl.constexpr, config: Config) -> gl.tuple:
    q = acquire(channels.q[GROUP], count)
    if config.q_in_registers:
        q = [chunk.load(operand_layout(config.block_n)) for chunk in q]
        fence_async_shared()  # a barrier alone lets TMA overwrite the buffer under loads that are still queued
        release(channels.q[GROUP], count)
    return q


@gluon.jit
def _zero_output(channels: Channels) -> gl.tuple:
    return [zero_result(v.shape[2]) for v in channels.v.buffers]


@gluon.jit
def _fresh_softmax(channels: Channels) -> _Softmax:
    v = channels.v.buffers[0]
    zeros = zero_result(v.shape[1])
    peak = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, zeros.type.layout))
    return _Softmax(for_carrying(zeros, v.dtype), peak, gl.zeros_like(thread_sums(zeros)))
