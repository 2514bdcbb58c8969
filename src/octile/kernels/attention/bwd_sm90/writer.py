"""The writer warps. Each takes what one consumer has staged in shared memory, and hands it to TMA.

dQ's pieces are added to memory, by as many tiles as there are blocks of keys. For repeatable bits those tiles take
turns, from the first keys to the last. All walk the queries in the same direction, so each follows a step or two behind
the one before it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from octile.kernels.attention.bwd_sm90.config import (
    PIECE_BYTES,
    Config,
    Pipelines,
    Sweep,
    band_of,
    count_pieces,
    has_tile,
    holds_dk,
    holds_dv,
    peek_sweep,
    piece_at,
    row_of,
)
from octile.kernels.attention.q_blocks import Readers
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Maybe
from octile.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait
from octile.kernels.sm90.renames import reinterpreted
from octile.kernels.sm90.tma import Clipped, Place, moved, place_of, start_store
from octile.kernels.sm90.wgmma import ROWS

_AWAIT_TURN = gl.constexpr(
    """{
    .reg .pred p;
    again: ld.acquire.gpu.global.s32 $0, [$1];
    setp.lt.s32 p, $0, $2;
    @p bra.uni again;
    fence.proxy.async.global;
    }"""
)
# `store_wait` waits only until TMA has read the shared memory. The maximum keeps a turn from going back, even where bad
# starts make two sequences share it.
_PASS_TURN = gl.constexpr(
    """{
    .reg .pred p;
    cp.async.bulk.wait_group 0;
    fence.proxy.async.global;
    bar.warp.sync -1;
    elect.sync _|p, -1;
    @p red.release.gpu.global.max.s32 [$1], $2;
    mov.u32 $0, 0;
    }"""
)


class Gradients(NamedTuple):
    """The first three are `[batch, heads, rows, columns]`."""

    dq: Clipped  # fp32 sums, whose columns are `in_bank_order`
    dk: Clipped
    dv: Clipped
    turns: Maybe[Strided]  # like a row's term: at a step's row plus a writer's number, the key whose turn it is


@gluon.jit
def box_in(stage: gl.tensor, descriptor: gl.tensor) -> gl.shared_memory_descriptor:
    """The first bytes of a stage, as one box of dK or dV."""
    WIDTH: gl.constexpr = descriptor.block_shape[-1]
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], descriptor.dtype)
    BOXES: gl.constexpr = PIECE_BYTES // descriptor.block_type.nbytes
    return reinterpreted(stage, descriptor.dtype, [BOXES, ROWS, WIDTH], layout).index(0)


@gluon.jit
def write(
    pipelines: Pipelines,
    gradients: Gradients,
    readers: Readers,
    members: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    staging = pipelines.staging[GROUP]
    sweeps, staged = 0, 0
    while has_tile(pipelines, sweeps):
        for member in range(members):
            sweep = peek_sweep(pipelines, sweeps)
            if count_pieces(config.block_n, config.strips, GROUP):
                staged = _add_dq(staging, staged, gradients, readers, sweep, GROUP, config)
            if member == members - 1:
                sweep = peek_sweep(pipelines, sweeps)  # again, rather than hold it in registers meanwhile
                if holds_dv(config.block_n, GROUP):
                    staged = _store(staging, staged, gradients.dv, sweep, band_of(config.block_n, GROUP))
                if holds_dk(config.block_n, GROUP):
                    staged = _store(staging, staged, gradients.dk, sweep, band_of(config.block_n, GROUP))
            consumer_release(pipelines.sweeps, sweeps)
            sweeps += 1


@gluon.jit
def _add_dq(
    staging: Pipeline,
    staged: gl.tensor,
    gradients: Gradients,
    readers: Readers,
    sweep: Sweep,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tensor:
    """Add a consumer's pieces of a sweep's dQ. Returns the new count."""
    tile = sweep.tile
    place = place_of(gradients.dq, tile.batch, tile.head, tile.q_start, tile.row_end)
    for step in range(sweep.end - 1, sweep.begin - 1, -1):
        row = row_of(readers, sweep, step, config)
        if config.deterministic:
            turn = row_pointers(gradients.turns, tile.batch, tile.head, 0) + sweep.first_term + row + GROUP
            if row < sweep.shared_end:
                gl.inline_asm_elementwise(_AWAIT_TURN, "=&r,l,r", [turn, sweep.key], gl.int32, False, 1)
        for i in gl.static_range(count_pieces(config.block_n, config.strips, GROUP)):
            _add_piece(staging, staged, gradients.dq, moved(place, row), piece_at(config.block_n, GROUP, i))
            staged += 1
        if config.deterministic:
            gl.inline_asm_elementwise(_PASS_TURN, "=r,l,r", [turn, sweep.key + config.block_n], gl.int32, False, 1)
    return staged


@gluon.jit
def _add_piece(staging: Pipeline, count: gl.tensor, dq: Clipped, place: Place, COLUMN: gl.constexpr) -> None:
    (piece,) = consumer_wait(staging, count)
    start_store(piece, dq, 0, place, COLUMN, ADDS=True)
    tma.store_wait(0)
    consumer_release(staging, count)


@gluon.jit
def _store(staging: Pipeline, count: gl.tensor, gradient: Clipped, sweep: Sweep, BAND: gl.constexpr) -> gl.tensor:
    """Store a consumer's keys of dK or dV, a box at a time. Returns the new count."""
    tile, column = sweep.tile, 0
    place = moved(place_of(gradient, tile.batch, sweep.part, tile.k_start, sweep.k_length), sweep.key + BAND * ROWS)
    for i in gl.static_range(len(gradient.chunks)):
        (stage,) = consumer_wait(staging, count)
        start_store(box_in(stage, gradient.chunks[i]), gradient, i, place, column)
        tma.store_wait(0)
        consumer_release(staging, count)
        count, column = count + 1, column + gradient.chunks[i].block_shape[-1]
    return count
