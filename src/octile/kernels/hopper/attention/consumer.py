"""The role that does the arithmetic, for 64 query rows of each tile.

A step issues Q·K for one block of keys and P·V for the block before, and runs its softmax under the latter. The steps
of all tiles form one stream: a tile's first step carries the previous tile's last P·V, so the pipeline never drains.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from octile.kernels.hopper.attention.bias import await_bias, bias_buffer
from octile.kernels.hopper.attention.epilogue import Outputs, finish, load_given
from octile.kernels.hopper.attention.products import issue_output, issue_scores, promote, take_queries, zero_output
from octile.kernels.hopper.attention.scores import Queries, exponents_of, no_keys_yet, scores_of, start_terms, tally
from octile.kernels.hopper.attention.shared import Channels, Config, last_block
from octile.kernels.hopper.attention.weights import for_carrying
from octile.kernels.hopper.fragments import ROWS, pinned, side_by_side, strips_of, times_rows_unless_ones, zero_result
from octile.kernels.hopper.mailbox import read
from octile.kernels.hopper.ring import acquire, contents, release
from octile.kernels.hopper.turns import await_turn, pass_turn
from octile.kernels.parts.attention.mask import Window
from octile.kernels.parts.attention.terms import Terms, head_of
from octile.kernels.parts.attention.tiles import Tile

# A loop that never repeats, since no count is −1. The profiler's event keeps ptxas from deleting it.
_BARE_BRANCH = gl.constexpr(
    "{ .reg .pred p; setp.eq.s32 p, $1, -1; again: pmevent 0; @p bra.uni again; mov.u32 $0, 0; }"
)


class _Softmax(NamedTuple):
    weights: Any  # of the last block, which the next step multiplies by V
    shrink: Any  # what that block did to the earlier ones' weights
    peak: Any
    total: Any  # each thread's share


@gluon.jit
def consume(
    channels: Channels,
    outputs: Outputs,
    staging: gl.tuple,
    window: Window,
    terms: Terms,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    acc, softmax = zero_output(channels, config), _fresh_softmax(channels, config)
    if config.take_turns and config.groups - 1 == GROUP:
        pass_turn(GROUP, config.groups)
    buffer = bias_buffer(terms.bias, config.block_n)
    tiles, steps, more, begun = 0, 0, True, False
    while more:
        tile = Tile(*read(acquire(channels.tiles, tiles)))
        more = tile.row_end > 0
        row = tile.row + GROUP * ROWS
        head = head_of(terms, tile, row + gl.arange(0, ROWS, softmax.peak.type.layout))
        q = take_queries(channels, tiles, terms.variant, tile, GROUP, config)
        queries = Queries(q, row, tile, head, window, buffer)
        last = last_block(tile, config.block_n)

        given = load_given(outputs)
        previous, fresh = softmax, _fresh_softmax(channels, config)
        softmax = _Softmax(previous.weights, previous.shrink, fresh.peak, fresh.total)
        acc, softmax = _step(channels, steps, acc, begun, softmax, queries, terms, last, GROUP, config)
        steps += 1
        if tiles > 0:
            finished = Tile(*read(contents(channels.tiles, tiles - 1)))
            finish(outputs, staging, terms, finished, acc, previous.peak, previous.total, given, GROUP, config)
            release(channels.tiles, tiles - 1)

        begun = False
        if config.clears_output:
            acc = zero_output(channels, config)
        for key in range(last - config.block_n, tile.key - 1, -config.block_n):
            acc, softmax = _step(channels, steps, acc, begun, softmax, queries, terms, key, GROUP, config)
            if not config.promoted:
                acc = [times_rows_unless_ones(chunk, softmax.shrink) for chunk in acc]
            steps, begun = steps + 1, True
        if config.held_chunks < len(q):
            release(channels.q[GROUP], tiles)
        tiles += 1
    tma.store_wait(0)


@gluon.jit
def _step(
    channels: Channels,
    count: gl.tensor,
    acc: gl.tuple,
    begun: gl.tensor,
    softmax: _Softmax,
    queries: Queries,
    terms: Terms,
    key: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Returns the output up to the block before, and the softmax with this block in it.

    Until a tile's output has `begun`, `acc` holds anything, and the product replaces it.
    """
    started = start_terms(queries, terms, key, config.block_n)
    k = acquire(channels.k, count)
    if config.take_turns:
        await_turn(GROUP)
    products = issue_scores(queries.q, k)
    sums = zero_output(channels, config) if config.promoted else acc
    v = acquire(channels.v, count)
    sums = issue_output(softmax.weights, v, sums, (not config.promoted) if config.clears_output else begun, config)
    if config.take_turns:
        pass_turn(GROUP, config.groups)

    products = warpgroup_mma_wait(len(acc), (products,))
    await_bias(terms.bias)
    release(channels.k, count)
    scores = scores_of(products, started, queries, terms, key)
    if config.overlapped_keys == 0:
        sums = _await_output(sums, channels, count, config)
    exponents, shrink, peak = exponents_of(scores, softmax.peak, queries, terms)
    if config.overlapped_keys == config.block_n // 2:
        early, late = strips_of(exponents, config.overlapped_keys)
        early = pinned(gl.exp2(early))
        sums = _await_output(sums, channels, count, config)
        weights = side_by_side(early, gl.exp2(late))
    else:
        weights = gl.exp2(exponents)
    weights, total = tally(weights, shrink, softmax.total, scores, queries, terms)
    if len(terms.dropout) > 0:
        weights = pinned(weights)
    if config.overlapped_keys == config.block_n:
        total = pinned(total)
        sums = _await_output(sums, channels, count, config)
    if config.promoted:
        sums = promote(acc, softmax.shrink, sums)
    return sums, _Softmax(for_carrying(weights, channels.v.buffers[0].dtype), shrink, peak, total)


@gluon.jit
def _await_output(sums: gl.tuple, channels: Channels, count: gl.tensor, config: Config) -> gl.tuple:
    """Wait for P·V, here and no sooner.

    ptxas would hoist the wait above the softmax, but hoists nothing over a branch. So poll a barrier that is complete.
    Triton makes the warps meet before a poll, which amid the exponentials would hold them up.
    """
    if config.overlapped_keys == config.block_n // 2:
        gl.inline_asm_elementwise(_BARE_BRANCH, "=r,r", [count], gl.int32, False, 1)
    else:
        acquire(channels.v, count)
    sums = [warpgroup_mma_wait(0, (chunk,)) for chunk in sums]
    release(channels.v, count)
    return sums


@gluon.jit
def _fresh_softmax(channels: Channels, config: Config) -> _Softmax:
    peak, total = no_keys_yet(config.block_n)
    weights = for_carrying(zero_result(config.block_n), channels.v.buffers[0].dtype)
    return _Softmax(weights, gl.zeros_like(peak), peak, total)
