"""The consumer warpgroups' main loop. Blocks are transposed, so that P and dS feed the next product from registers.

One step of one consumer, for 64 keys:

    tensor cores   │ s = K·Qᵀ │ dP = V·dOᵀ │ dV += p·dO │ dQ = dSᵀ·K │ dK += dS·Q │
    CUDA cores     │          │ p          │ dS, stored │            │ dQ, staged │

dQ is a sum over both consumers' keys, so dS passes through shared memory, and each takes some of dQ's pieces.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.bwd_sm90.config import (
    STRIP,
    Config,
    Pipelines,
    Sweep,
    band_of,
    count_pieces,
    has_tile,
    holds_dk,
    holds_dv,
    piece_at,
    row_of,
    take_sweep,
)
from octile.kernels.attention.bwd_sm90.shared_draws import draws_buffer, start_draws, take_draws
from octile.kernels.attention.bwd_sm90.writer import Gradients, box_in
from octile.kernels.attention.bwd_sums import in_bank_order
from octile.kernels.attention.dropout import after_dropout, dropout_derivative, kept_factor, mark_dropped
from octile.kernels.attention.fwd_sm90.mma import issue_qk
from octile.kernels.attention.mask import Block, Window
from octile.kernels.attention.q_blocks import Readers
from octile.kernels.attention.row_terms import DELTA, EXCESS, LSE
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.score_mods import (
    ScoreMods,
    TileMods,
    Variant,
    hook_scores,
    scaling_derivative,
    scores_by_key,
    tile_mods_of,
)
from octile.kernels.attention.softmax import final_exponents, softmax_derivative
from octile.kernels.common.types import Int32, Maybe, Smem
from octile.kernels.sm90.pipeline import (
    Pipeline,
    also_release,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
)
from octile.kernels.sm90.renames import reinterpreted
from octile.kernels.sm90.tma import Clipped
from octile.kernels.sm90.wgmma import ROWS, column_numbers, operand_layout, pinned, row_numbers, strips_of, zero_result


class _Keys(NamedTuple):
    """All that stays the same through a sweep."""

    count: Int32  # of the tiles before this one
    sweep: Sweep
    tile_mods: TileMods
    draws: Maybe[Smem]


@gluon.jit
def consume(
    pipelines: Pipelines,
    gradients: Gradients,
    window: Window,
    readers: Readers,
    mods: ScoreMods,
    members: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    CHUNKS: gl.constexpr = len(pipelines.q.buffers) - 1
    draws, tiles, steps, staged = draws_buffer(mods.dropout, config.block_m), 0, 0, 0
    while has_tile(pipelines, tiles * members):
        kv = consumer_wait(pipelines.kv, tiles)
        k, v = kv[:CHUNKS], kv[CHUNKS:]
        dk, dv = _zeros_for(k, holds_dk(config.block_n, GROUP)), _zeros_for(v, holds_dv(config.block_n, GROUP))
        for member in range(members):
            sweep = take_sweep(pipelines, tiles * members + member)
            keys = _Keys(tiles, sweep, tile_mods_of(mods, sweep.tile, 0), draws)
            for step in range(sweep.end - 1, sweep.begin - 1, -1):
                dk, dv = _step(pipelines, steps, staged, dk, dv, keys, window, readers, mods, step, GROUP, config)
                steps, staged = steps + 1, staged + count_pieces(config.block_n, config.strips, GROUP)
        consumer_release(pipelines.kv, tiles)
        staged = _stage_gradient(pipelines.staging[GROUP], staged, dv, kept_factor(mods.dropout), gradients.dv)
        staged = _stage_gradient(pipelines.staging[GROUP], staged, dk, scale, gradients.dk)
        tiles += 1


@gluon.jit
def _zeros_for(buffers: gl.tuple, HELD: gl.constexpr) -> gl.tuple:
    return [zero_result(buffer.shape[1]) for buffer in buffers[: len(buffers) * HELD]]


@gluon.jit
def _step(
    pipelines: Pipelines,
    count: gl.tensor,
    staged: gl.tensor,
    dk: gl.tuple,
    dv: gl.tuple,
    keys: _Keys,
    window: Window,
    readers: Readers,
    mods: ScoreMods,
    step: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Return dK and dV with a block of queries' terms added, and stage this consumer's pieces of its dQ."""
    BAND: gl.constexpr = band_of(config.block_n, GROUP)
    PIECES: gl.constexpr = count_pieces(config.block_n, config.strips, GROUP)
    EARLY_DP: gl.constexpr = config.early_dp and len(dk) > 0
    stage = consumer_wait(pipelines.q, count)
    q, terms, kv = stage[:-1], stage[-1], _anew(pipelines.kv, keys.count, count)
    k, v = kv[: len(q)], kv[len(q) :]
    like = zero_result(config.block_m)
    if config.early_lse:
        lse = _term(terms, LSE, like)
    products = _issue_transposed(k, q, BAND)

    row, key = row_of(readers, keys.sweep, step, config), keys.sweep.key + BAND * ROWS
    block = Block(row, key, column_numbers(like), row_numbers(like))
    start_draws(keys.draws, mods.dropout, keys.tile_mods.stream, block)
    if EARLY_DP:
        d_out = consumer_wait(pipelines.d_out, count)
        d_p = _issue_transposed(v, d_out, BAND)

    # P.
    if config.bias_stages:
        bias = consumer_wait(pipelines.bias, count)[BAND].permute((1, 0)).load(like.type.layout)
    else:
        bias = load_bias(mods.bias, keys.sweep.tile, block)
    products = warpgroup_mma_wait(len(v) if EARLY_DP else 0, (products,))
    scores = scores_by_key(products, bias, mods, window, keys.sweep.tile, keys.tile_mods, block)
    if mods.variant.mask is not None:
        scores = _hook(scores, mods.variant, keys.sweep.tile, block)
    exponents = final_exponents(scores, lse if config.early_lse else _term(terms, LSE, like), mods.scaling.last)
    p = gl.exp2(exponents - _term(terms, EXCESS, like) if terms.shape[0] > EXCESS else exponents)
    if len(mods.dropout) > 0:
        p = pinned(mark_dropped(p, mods.dropout, take_draws(keys.draws, like)))
    if not EARLY_DP:
        d_out = consumer_wait(pipelines.d_out, count)
        if len(dk) > 0:
            d_p = _issue_transposed(v, d_out, BAND)
    if config.early_delta:
        delta = _term(terms, DELTA, like)
    dv = _issue_sums(after_dropout(p, mods.dropout).to(q[0].dtype), d_out, dv)

    # dS. The soft cap's derivative is a factor, so it goes on `p`, and the two need only one's registers.
    if len(dk) > 0:
        p = scaling_derivative(p, products, mods.scaling)
        if len(dv) == 0:  # with no dV between, ptxas would hoist the wait above the exponentials, but not over a poll
            p = pinned(p)
            consumer_wait(pipelines.d_out, count)
        d_p = warpgroup_mma_wait(len(dv), (d_p,))
        delta = delta if config.early_delta else _term(terms, DELTA, like)
        d_scores = softmax_derivative(*dropout_derivative(p, d_p, mods.dropout), delta).to(q[0].dtype)
        producer_acquire(pipelines.d_scores, count)[0][0].slice(BAND * ROWS, ROWS).store(d_scores)
    fence_async_shared()  # for dS, and also so that TMA may refill what plain loads have read
    if len(dk) > 0:
        producer_commit(pipelines.d_scores, count)
    else:  # rather than after waiting for the other consumer's dS
        dv = _finish_dv(pipelines, count, dv, 0, config)

    # dQ, and dK to run while its last piece is staged.
    if PIECES:
        piece = _issue_dq(pipelines, count, staged, k, GROUP, config)
    if len(dk) > 0:
        dk = _issue_sums(d_scores, q, dk)
    if PIECES:
        _stage_piece(pipelines.staging[GROUP], staged + PIECES - 1, piece, len(dk))
        also_release(pipelines.d_scores, count, True)
    if len(dk) > 0:
        dv = _finish_dv(pipelines, count, dv, len(dk), config)
    dk = [warpgroup_mma_wait(0, (chunk,)) for chunk in dk]
    consumer_release(pipelines.q, count)
    return dk, dv


@gluon.jit
def _finish_dv(pipelines: Pipelines, count: gl.tensor, dv: gl.tuple, PENDING: gl.constexpr, config: Config) -> gl.tuple:
    dv = [warpgroup_mma_wait(PENDING, (chunk,)) for chunk in dv]
    consumer_release(pipelines.d_out, count)
    if config.bias_stages:
        also_release(pipelines.bias, count, True)
    return dv


@gluon.jit
def _anew(pipeline: Pipeline, count: gl.tensor, steps: gl.tensor) -> gl.tuple:
    """`stage_buffers`, at addresses that seem to change from step to step.

    Otherwise the compiler computes every wgmma's descriptors before the loop, and spills them.
    """
    zero = gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [steps], gl.int32, True, 1)
    return [buffer.index(count % buffer.shape[0] + zero) for buffer in pipeline.buffers]


@gluon.jit
def _issue_transposed(by_key: gl.tuple, by_query: gl.tuple, BAND: gl.constexpr) -> gl.tensor:
    """Issue K·Qᵀ or V·dOᵀ, as a group of wgmmas for each chunk."""
    return issue_qk([chunk.slice(BAND * ROWS, ROWS) for chunk in by_key], by_query)


@gluon.jit
def _issue_sums(block: gl.tensor, by_query: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """Issue dV += p·dO or dK += dS·Q, as a group of wgmmas for each chunk that this consumer holds."""
    issued: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        operand = gl.convert_layout(block, operand_layout(sums[i].shape[1]), assert_trivial=True)
        issued += (warpgroup_mma(operand, by_query[i], sums[i], is_async=True),)
    return issued


@gluon.jit
def _hook(scores: gl.tensor, variant: Variant, tile: Tile, block: Block) -> gl.tensor:
    """A hook sees the block turned upright. No value moves."""
    upright = scores.permute(1, 0)
    hooked = hook_scores(
        upright, variant, tile, Block(block.row, block.key, row_numbers(upright), column_numbers(upright))
    )
    return gl.convert_layout(hooked.permute(1, 0), scores.type.layout, assert_trivial=True)


@gluon.jit
def _term(terms: gl.tensor, TERM: gl.constexpr, like: gl.tensor) -> gl.tensor:
    rows = reinterpreted(terms, terms.dtype, terms.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return rows.index(TERM).load(gl.SliceLayout(0, like.type.layout))[None, :]


# --- Results, on their way to the writer.


@gluon.jit
def _issue_piece(d_scores: gl.tensor, k: gl.tuple, COLUMN: gl.constexpr) -> gl.tensor:
    strip = k[COLUMN // k[0].shape[1]].slice(COLUMN % k[0].shape[1], STRIP, 1)  # only the last chunk may be narrower
    return warpgroup_mma(d_scores.permute((1, 0)), strip, zero_result(STRIP), use_acc=False, is_async=True)


@gluon.jit
def _stage_piece(staging: Pipeline, count: gl.tensor, issued: gl.tensor, PENDING: gl.constexpr) -> None:
    buffer = producer_acquire(staging, count)[0][0]
    buffer.store(in_bank_order(warpgroup_mma_wait(PENDING, (issued,))))
    fence_async_shared()
    producer_commit(staging, count)


@gluon.jit
def _issue_dq(
    pipelines: Pipelines, count: gl.tensor, staged: gl.tensor, k: gl.tuple, GROUP: gl.constexpr, config: Config
) -> gl.tensor:
    """Issue this consumer's pieces of dQ, and stage each under the next. Returns the last."""
    consumer_wait(pipelines.d_scores, count)
    d_scores = _anew(pipelines.d_scores, 0, count)[0]
    piece = _issue_piece(d_scores, k, piece_at(config.block_n, GROUP, 0))
    for i in gl.static_range(1, count_pieces(config.block_n, config.strips, GROUP)):
        before, piece = piece, _issue_piece(d_scores, k, piece_at(config.block_n, GROUP, i))
        _stage_piece(pipelines.staging[GROUP], staged + i - 1, before, 1)
    return piece


@gluon.jit
def _stage_gradient(
    staging: Pipeline, count: gl.tensor, sums: gl.tuple, factor: gl.tensor, gradient: Clipped
) -> gl.tensor:
    """Stage dK or dV, a box at a time. Returns the new count."""
    boxes: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        boxes += strips_of(sums[i], min(sums[i].shape[1], gradient.chunks[0].block_shape[-1]))
    for i in gl.static_range(len(boxes)):
        box = box_in(producer_acquire(staging, count + i)[0][0], gradient.chunks[i])
        box.store((boxes[i] * factor).to(box.dtype))
        fence_async_shared()
        producer_commit(staging, count + i)
    return count + len(boxes)
