"""Attention over short sequences: a program is one warpgroup, which starts its own loads and never waits for a queue.

Tiles of a few steps give a pipeline no time to fill. So a program is kept small instead, and a processor hides one's
latency under the others' work.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from octile.kernels.hopper.attention.bias import await_bias, bias_buffer
from octile.kernels.hopper.attention.encoder_values import as_int8_codes, wide_buffers, widen_into
from octile.kernels.hopper.attention.epilogue import Outputs, conclusion, finish, load_given
from octile.kernels.hopper.attention.products import issue_output, issue_scores, take_queries
from octile.kernels.hopper.attention.scores import Queries, Scores, no_keys_yet, scores_of, start_terms, weights_of
from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.attention.weights import for_carrying
from octile.kernels.hopper.clipped import Clipped, allocate, moved, place_of, start_load
from octile.kernels.hopper.fragments import ROWS, by_row, times_rows, times_rows_unless_ones, zero_result
from octile.kernels.hopper.renames import barrier
from octile.kernels.hopper.ring import Ring, acquire, make_own_ring, own_slot
from octile.kernels.parts.attention.encoder import Deal, own_sequence, share_of_program, stretch_of, stretches_of
from octile.kernels.parts.attention.softmax import normalizer
from octile.kernels.parts.attention.terms import Terms, head_of
from octile.kernels.parts.attention.tiles import Tile, Work, tile_at
from octile.kernels.parts.overlap import await_previous_kernel


class Sources(NamedTuple):
    q: Any
    k: Any
    v: Any


@gluon.jit
def encoder_kernel(
    sources: Sources, outputs: Outputs, work: Work, terms: Terms, deal: Deal, int8_unit: float, config: Config
) -> None:
    """With an `int8_unit`, the arithmetic is TensorRT's."""
    rings = make_own_ring(allocate(sources.k, config.k_stages)), make_own_ring(allocate(sources.v, config.v_stages))
    channels = Channels((), (), (make_own_ring(allocate(sources.q, 1)),), *rings)
    staging, buffer = allocate(outputs.out, 1), bias_buffer(terms.bias, config.block_n)
    wide = wide_buffers(channels.v, terms.v_scale)
    number, head, part = share_of_program(work, deal)
    await_previous_kernel()
    sequence, given = own_sequence(work, number), load_given(outputs)

    tiles, k_steps, v_steps = 0, 0, 0
    for index in range(stretches_of(work, deal, sequence)):
        stretch = stretch_of(work, sequence, index)
        for row in range(part * ROWS, stretch.q_length, deal.parts * ROWS):
            tile = tile_at(work, stretch, head, row, ROWS, config.block_n)
            place = place_of(sources.q, tile.batch, head, tile.q_start, tile.row_end)
            start_load(*own_slot(channels.q[0], tiles), sources.q, moved(place, row), True)
            _fill(channels.k, k_steps, sources.k, tile)
            _fill(channels.v, v_steps, sources.v, tile)
            peak, total = no_keys_yet(config.block_n)
            of_head = head_of(terms, tile, row + gl.arange(0, ROWS, peak.type.layout))
            q = take_queries(channels, tiles, terms.variant, tile, 0, config)
            queries = Queries(q, row, tile, of_head, work.window, buffer)

            if int8_unit is not None:  # it rounds probabilities that are already normalized, so it needs their total
                for key in range(tile.key, tile.key_end, config.block_n):
                    scores = _scores(channels, k_steps, v_steps, sources, (), queries, terms, key, config)
                    _, _, peak, total = weights_of(scores, peak, total, queries, terms)
                    k_steps += 1
                _fill(channels.k, k_steps, sources.k, tile)
                whole = conclusion(peak, total, terms, tile, row)[0] * int8_unit

            acc = [zero_result(slots.shape[2]) for slots in channels.v.buffers]
            for key in range(tile.key, tile.key_end, config.block_n):
                step = k_steps if int8_unit is None else v_steps
                scores = _scores(channels, k_steps, step, sources, wide, queries, terms, key, config)
                if int8_unit is None:
                    weights, shrink, peak, total = weights_of(scores, peak, total, queries, terms)
                    acc = [times_rows_unless_ones(chunk, shrink) for chunk in acc]
                else:
                    weights = weights_of(scores, peak, total, queries, terms)[0]
                    weights = as_int8_codes(weights, by_row(normalizer(whole), weights))
                if terms.factors.lift is not None:
                    weights = weights.to(channels.v.buffers[0].dtype).to(gl.float32)
                acc = _add_values(acc, weights, channels.v, step, sources.v, wide, tile, key, config)
                k_steps, v_steps = k_steps + 1, step + 1
            if int8_unit is None:
                v_steps = k_steps
            else:
                acc = [times_rows(chunk, whole) for chunk in acc]  # for `finish` to divide by the total
            finish(outputs, staging, terms, tile, acc, peak, total, given, 0, config)
            tiles += 1
    tma.store_wait(0)


@gluon.jit
def _load_block(ring: Ring, count: gl.tensor, tensor: Clipped, tile: Tile, key: gl.tensor, AHEAD: gl.constexpr) -> None:
    key += AHEAD * tensor.chunks[0].block_shape[3]
    place = place_of(tensor, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
    start_load(*own_slot(ring, count + AHEAD), tensor, moved(place, key), key < tile.key_end)


@gluon.jit
def _fill(ring: Ring, count: gl.tensor, tensor: Clipped, tile: Tile) -> None:
    STAGES: gl.constexpr = ring.full.shape[0]
    for ahead in gl.static_range(STAGES):
        _load_block(ring, count, tensor, tile, tile.key, ahead)


@gluon.jit
def _scores(
    channels: Channels,
    k_step: gl.tensor,
    v_step: gl.tensor,
    sources: Sources,
    wide: gl.tuple,
    queries: Queries,
    terms: Terms,
    key: gl.tensor,
    config: Config,
) -> Scores:
    """Under a block's q·k, its V is widened if there is a `wide`. What has been read is refilled at once."""
    started = start_terms(queries, terms, key, config.block_n)
    products = issue_scores(queries.q, acquire(channels.k, k_step))
    if len(wide) > 0:
        widen_into(wide, acquire(channels.v, v_step), terms.v_scale, queries.tile, key)
    products = warpgroup_mma_wait(0, (products,))
    if len(wide) > 0:
        fence_async_shared()  # not before the wait, where it crashes ptxas
    await_bias(terms.bias)
    barrier()
    _load_block(channels.k, k_step, sources.k, queries.tile, key, config.k_stages)
    if len(wide) > 0:
        _load_block(channels.v, v_step, sources.v, queries.tile, key, config.v_stages)
    return scores_of(products, started, queries, terms, key)


@gluon.jit
def _add_values(
    acc: gl.tuple,
    weights: gl.tensor,
    ring: Ring,
    step: gl.tensor,
    v: Clipped,
    wide: gl.tuple,
    tile: Tile,
    key: gl.tensor,
    config: Config,
) -> gl.tuple:
    values = wide if len(wide) > 0 else acquire(ring, step)
    acc = issue_output(for_carrying(weights, values[0].dtype), values, acc, True, config)
    acc = [warpgroup_mma_wait(0, (chunk,)) for chunk in acc]
    barrier()
    if len(wide) == 0:
        _load_block(ring, step, v, tile, key, config.v_stages)
    return acc
