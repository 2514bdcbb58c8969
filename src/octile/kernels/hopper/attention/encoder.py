"""Attention over short sequences: a program is one warpgroup, which starts its own loads and never waits for a queue.

Tiles of a few steps give a pipeline no time to fill. So a program is kept small instead, and a processor hides one's
latency under the others' work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from octile.kernels.hopper.attention.bias import await_bias, bias_buffer
from octile.kernels.hopper.attention.epilogue import Outputs, finish, load_given
from octile.kernels.hopper.attention.products import issue_output, issue_scores, take_queries
from octile.kernels.hopper.attention.scores import Queries, no_keys_yet, start_terms, weights_of
from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.attention.weights import for_carrying
from octile.kernels.hopper.clipped import Clipped, allocate, moved, place_of, start_load
from octile.kernels.hopper.fragments import ROWS, times_rows_unless_ones, zero_result
from octile.kernels.hopper.overlap import await_previous_kernel
from octile.kernels.hopper.renames import barrier
from octile.kernels.hopper.ring import Ring, acquire, make_own_ring, own_slot
from octile.kernels.parts.attention.encoder import Deal, own_sequence, share_of_program, stretch_of
from octile.kernels.parts.attention.scales import Scale, of_keys
from octile.kernels.parts.attention.terms import Terms, head_of
from octile.kernels.parts.attention.tiles import Tile, Work, tile_at
from octile.kernels.parts.rounding import widened


@gluon.jit
def encoder_kernel(
    q: Clipped, k: Clipped, v: Clipped, outputs: Outputs, work: Work, terms: Terms, deal: Deal, config: Config
) -> None:
    rings = make_own_ring(allocate(k, config.k_stages)), make_own_ring(allocate(v, config.v_stages))
    channels = Channels((), (), (make_own_ring(allocate(q, 1)),), *rings)
    staging, buffer = allocate(outputs.out, 1), bias_buffer(terms.bias, config.block_n)
    wide = _wide_buffer(channels.v, terms.v_scale)
    number, head, part = share_of_program(work, deal)
    await_previous_kernel()
    sequence, given = own_sequence(work, number), load_given(outputs)

    tiles, steps = 0, 0
    for index in range(deal.stretches):
        stretch = stretch_of(work, sequence, index)
        for row in range(part * ROWS, stretch.q_length, deal.parts * ROWS):
            tile = tile_at(work, stretch, head, row, ROWS, config.block_n)
            place = place_of(q, tile.batch, head, tile.q_start, tile.row_end)
            start_load(*own_slot(channels.q[0], tiles), q, moved(place, row), True)
            for ahead in gl.static_range(max(config.k_stages, config.v_stages)):
                if ahead < config.k_stages:
                    _load_block(channels.k, steps + ahead, k, tile, tile.key + ahead * config.block_n)
                if ahead < config.v_stages:
                    _load_block(channels.v, steps + ahead, v, tile, tile.key + ahead * config.block_n)

            peak, total = no_keys_yet(config.block_n)
            of_head = head_of(terms, tile, row + gl.arange(0, ROWS, peak.type.layout))
            queries = Queries(
                take_queries(channels, tiles, terms.variant, tile, 0, config), row, tile, of_head, work.window, buffer
            )
            acc = zero_result(channels.v.buffers[0].shape[2])
            for key in range(tile.key, tile.key_end, config.block_n):
                started = start_terms(queries, terms, key, config.block_n)
                products = issue_scores(queries.q, acquire(channels.k, steps))
                values = _as_16_bits(acquire(channels.v, steps)[0], wide, terms.v_scale, tile, key)
                products = warpgroup_mma_wait(0, (products,))
                if values.dtype != channels.v.buffers[0].dtype:
                    fence_async_shared()  # not before the wait, where it crashes ptxas
                await_bias(terms.bias)
                barrier()
                _load_block(channels.k, steps + config.k_stages, k, tile, key + config.k_stages * config.block_n)

                weights, shrink, peak, total = weights_of(products, started, peak, total, queries, terms, key)
                acc = times_rows_unless_ones(acc, shrink)
                (acc,) = issue_output(for_carrying(weights, values.dtype), (values,), (acc,), True, config)
                acc = warpgroup_mma_wait(0, (acc,))
                barrier()
                _load_block(channels.v, steps + config.v_stages, v, tile, key + config.v_stages * config.block_n)
                steps += 1
            finish(outputs, staging, terms, tile, (acc,), peak, total, given, 0, config)
            tiles += 1
    tma.store_wait(0)


@gluon.jit
def _load_block(ring: Ring, count: gl.tensor, tensor: Clipped, tile: Tile, key: gl.tensor) -> None:
    place = place_of(tensor, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
    start_load(*own_slot(ring, count), tensor, moved(place, key), key < tile.key_end)


@gluon.jit
def _wide_buffer(ring: Ring, scale: Scale) -> gl.shared_memory_descriptor:
    """For an 8-bit V. fp16 holds every code exactly, but not every code times its token's scale."""
    if ring.buffers[0].dtype.primitive_bitwidth == 16:
        return 0
    else:
        dtype: gl.constexpr = gl.bfloat16 if len(scale) > 0 and scale.by_token else gl.float16
        KEYS: gl.constexpr = ring.buffers[0].shape[1]
        WIDTH: gl.constexpr = ring.buffers[0].shape[2]
        return gl.allocate_shared_memory(
            dtype, [KEYS, WIDTH], gl.NVMMASharedLayout.get_default_for([KEYS, WIDTH], dtype)
        )


@gluon.jit
def _as_16_bits(codes: gl.tensor, wide: gl.tensor, scale: Scale, tile: Tile, key: gl.tensor) -> gl.tensor:
    """8-bit probabilities would lose too much, so V is widened to meet them, while Q·K runs."""
    if codes.dtype.primitive_bitwidth == 16:
        return codes
    else:
        THREADS: gl.constexpr = codes.shape[1] // 16
        layout: gl.constexpr = gl.BlockedLayout([1, 16], [32 // THREADS, THREADS], [4, 1], [1, 0])
        values = widened(codes.load(layout), gl.float16, True)
        if len(scale) > 0 and scale.by_token:
            values = values.to(gl.float32) * of_keys(
                scale, tile, key, gl.arange(0, codes.shape[0], gl.SliceLayout(1, layout))[:, None]
            )
        wide.store(values.to(wide.dtype))
        return wide
