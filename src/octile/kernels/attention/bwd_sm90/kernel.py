"""Attention's backward pass for Hopper, after FlashAttention-3: one persistent CTA on each SM, whose tiles are keys.

    scheduler ──sweeps──► producer ──Q, dO, terms, bias──► consumers ──dQ's pieces, dK, dV──► writers ──► memory
        └────────────────────────K, V─────────────────────────┘

Each of two consumers is a warpgroup, and has a writer. The other roles are one warp each. dK and dV stay in registers
for a whole tile, while each step's dQ is added to fp32 sums in memory. So a call is three kernels:

    the rows' terms, and zeros for the sums ─► this kernel ─► dQ from the sums
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.attention.bwd_sm90.config import (
    GROUPS,
    STRIP,
    SWEEP_FIELDS,
    Config,
    Pipelines,
    count_pieces,
    has_tile,
    row_of,
    take_sweep,
)
from octile.kernels.attention.bwd_sm90.mainloop import consume
from octile.kernels.attention.bwd_sm90.writer import Gradients, write
from octile.kernels.attention.q_blocks import Readers, query_blocks
from octile.kernels.attention.row_terms import first_term
from octile.kernels.attention.scheduler import (
    SchedulerParams,
    Tile,
    has_all_tiles,
    locate_keys,
    tile_at,
    with_head,
)
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.types import Constexpr, Descriptor, Maybe
from octile.kernels.sm90.mailbox import make_mailbox, post
from octile.kernels.sm90.pipeline import (
    Pipeline,
    consumer_wait,
    make_barriers,
    make_pipeline,
    producer_acquire,
)
from octile.kernels.sm90.renames import reinterpreted, tma_load
from octile.kernels.sm90.tma import (
    Clipped,
    allocate,
    allocate_boxes,
    allocate_matrices,
    load_into,
    moved,
    place_of,
    start_load,
)
from octile.kernels.sm90.wgmma import ROWS

_SWEEPS_IN_FLIGHT = gl.constexpr(4)
# `inc` wraps by itself. With the forward kernel's addition and reset both before a loop and inside it, ptxas never
# makes the warp's lanes meet again, and the kernel hangs.
_TAKE_TICKET = gl.constexpr(
    """{
    .reg .pred p;
    .reg .b32 leader;
    elect.sync leader|p, -1;
    @p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;
    shfl.sync.idx.b32 $0, $0, leader, 31, -1;
    }"""
)


class Operands(NamedTuple):
    """The first five are `[batch, heads, rows, columns]`."""

    q: Clipped
    k: Clipped
    v: Clipped
    d_out: Clipped
    bias: Maybe[Clipped]  # if TMA can load it
    terms: Descriptor  # [batch, heads, terms, padded rows]
    packed: Constexpr[bool]


@gluon.jit
def _make_pipelines(operands: Operands, config: Config) -> Pipelines:
    dtype: gl.constexpr = operands.q.chunks[0].dtype
    kv = allocate(operands.k, config.kv_stages) + allocate(operands.v, config.kv_stages)
    q = allocate(operands.q, config.q_stages) + (allocate_boxes(operands.terms, config.q_stages),)
    bias = make_pipeline(allocate(operands.bias, config.bias_stages), GROUPS) if config.bias_stages else ()
    d_scores = make_pipeline(
        (allocate_matrices(dtype, 1, config.block_n, config.block_m),),
        CONSUMERS=2 if count_pieces(config.block_n, config.strips, 1) else 1,
        PRODUCERS=config.block_n // ROWS,
    )
    return Pipelines(
        make_mailbox(SWEEP_FIELDS, _SWEEPS_IN_FLIGHT, 1 + 2 * GROUPS),
        make_barriers(1, 1).index(0),
        make_pipeline(kv, GROUPS, PRODUCERS=2),  # each tensor's copy arrives for itself
        make_pipeline(q, GROUPS, PRODUCERS=2),
        make_pipeline(allocate(operands.d_out, config.d_out_stages), GROUPS),
        bias,
        d_scores,
        (_staging(0, config), _staging(1, config)),
    )


@gluon.jit
def _staging(GROUP: gl.constexpr, config: Config) -> Pipeline:
    PIECES: gl.constexpr = count_pieces(config.block_n, config.strips, GROUP)
    return make_pipeline((allocate_matrices(gl.float32, config.staging_stages if PIECES else 1, ROWS, STRIP),), 1)


@gluon.jit
def backward_kernel(
    operands: Operands,
    gradients: Gradients,
    params: SchedulerParams,
    by_keys: SchedulerParams,
    readers: Readers,
    mods: ScoreMods,
    members: gl.tensor,
    scale: gl.tensor,
    queue: gl.tensor,
    config: Config,
) -> None:
    """A tile takes `members` heads of its GQA group, one sweep for each. `queue` is the counter of claimed tiles."""
    pipelines = _make_pipelines(operands, config)
    gl.warp_specialize(
        [
            (consume, (pipelines, gradients, params.window, readers, mods, members, scale, 0, config)),
            (consume, (pipelines, gradients, params.window, readers, mods, members, scale, 1, config)),
            (write, (pipelines, gradients, readers, members, 0, config)),
            (write, (pipelines, gradients, readers, members, 1, config)),
            (produce, (pipelines, operands, readers, members, config)),
            (schedule, (pipelines, operands, params, by_keys, readers, members, queue, config)),
        ],
        [4, 1, 1, 1, 1],
        [config.registers] + [config.helper_registers] * 4,
    )


# --- The scheduler warp: it claims tiles of keys, loads their K and V, and posts their sweeps.


@gluon.jit
def schedule(
    pipelines: Pipelines,
    operands: Operands,
    params: SchedulerParams,
    by_keys: SchedulerParams,
    readers: Readers,
    members: gl.tensor,
    queue: gl.tensor,
    config: Config,
) -> None:
    """Even a CTA's first tile is claimed, so a writer that waits for an earlier tile waits for a running CTA."""
    pdl_wait()  # every other role waits for this one
    tickets = by_keys.items + gl.num_programs(0)
    item, tiles = _take_ticket(queue, tickets), 0
    while item < by_keys.items:
        sequence, part, key = locate_keys(params, by_keys, item, config.block_n)
        if key < sequence.k_length:
            first = tile_at(params, sequence, part * members, 0 * key, sequence.q_length, config.block_n)
            # The producer starts on a sweep while K and V wait for their buffer, unless those need mending first.
            mends = key < first.key if params.window.left is not None else False
            if mends:
                _load_keys(pipelines, operands, tiles, first, key)
                _clear_keys(consumer_wait(pipelines.kv, tiles), first.key - key)
            shared_end = _shared_end(params, by_keys, first, key, config) if config.deterministic else 0
            for member in range(members):
                tile = with_head(first, first.head + member)
                begin, end = _steps(params, readers, tile, key, config)
                fields = key, begin, end, first_term(params, tile), shared_end, part, sequence.k_length
                post(pipelines.sweeps, tiles * members + member, tile + fields)
                if member == 0 and not mends:
                    _load_keys(pipelines, operands, tiles, first, key)
            mbarrier.wait(pipelines.tile_wanted, tiles & 1)  # a tile claimed early is one that an idle SM cannot take
            tiles += 1
        item = _take_ticket(queue, tickets)
    post(pipelines.sweeps, tiles * members, (0 * item - 1,) * SWEEP_FIELDS)


@gluon.jit
def _take_ticket(counter: gl.tensor, tickets: gl.tensor) -> gl.tensor:
    """The next number from a queue's counter, for one warp. The last of all the grid's `tickets` leaves it at zero."""
    return gl.inline_asm_elementwise(_TAKE_TICKET, "=&r,l,r", [counter, tickets - 1], gl.int32, False, 1)


@gluon.jit
def _steps(params: SchedulerParams, readers: Readers, tile: Tile, key: gl.tensor, config: Config) -> gl.tuple:
    blocks = query_blocks(readers, params.window, tile, key, config.block_m, config.block_n)
    return (blocks.begin // config.block_m).to(gl.int32), gl.cdiv(blocks.end, config.block_m).to(gl.int32)


@gluon.jit
def _shared_end(
    params: SchedulerParams, by_keys: SchedulerParams, tile: Tile, key: gl.tensor, config: Config
) -> gl.tensor:
    """The end of the rows that the tile before this one visits. A tile that no CTA will take visits none."""
    before = query_blocks((), params.window, tile, key - config.block_n, config.block_m, config.block_n)
    return gl.where((before.begin < before.end) & has_all_tiles(by_keys, tile.sequence, config.block_n), before.end, 0)


@gluon.jit
def _load_keys(pipelines: Pipelines, operands: Operands, count: gl.tensor, tile: Tile, key: gl.tensor) -> None:
    buffers, full = producer_acquire(pipelines.kv, count)
    CHUNKS: gl.constexpr = len(operands.k.chunks)
    k = place_of(operands.k, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
    v = place_of(operands.v, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
    start_load(buffers[:CHUNKS], full, operands.k, moved(k, key), True)
    start_load(buffers[CHUNKS:], full, operands.v, moved(v, key), True)


@gluon.jit
def _clear_keys(buffers: gl.tuple, count: gl.tensor) -> None:
    """Zero the keys before the window of a sequence's first query, which may hold NaN. TMA clips only those after it.

    Swizzling keeps a strip's row in its own 128 bytes.
    """
    KEYS: gl.constexpr = buffers[0].shape[0]
    zeros = gl.zeros([STRIP], buffers[0].dtype, gl.BlockedLayout([2], [32], [1], [0]))
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    for row in range(gl.minimum(count, KEYS)):
        for i in gl.static_range(len(buffers)):
            rows = reinterpreted(buffers[i], zeros.dtype, [buffers[i].numel // STRIP, STRIP], layout)
            for strip in gl.static_range(buffers[i].shape[1] // STRIP):
                rows.index(strip * KEYS + row).store(zeros)
    fence_async_shared()


# --- The producer warp.


@gluon.jit
def produce(pipelines: Pipelines, operands: Operands, readers: Readers, members: gl.tensor, config: Config) -> None:
    sweeps, steps = 0, 0
    while has_tile(pipelines, sweeps):
        for _ in range(members):
            sweep = take_sweep(pipelines, sweeps)
            tile = sweep.tile
            q = place_of(operands.q, tile.batch, tile.head, tile.q_start, tile.row_end)
            d_out = place_of(operands.d_out, tile.batch, tile.head, tile.q_start, tile.row_end)
            for step in range(sweep.end - 1, sweep.begin - 1, -1):
                row = row_of(readers, sweep, step, config)
                buffers, full = producer_acquire(pipelines.q, steps)
                start_load(buffers[:-1], full, operands.q, moved(q, row), True)
                mbarrier.expect(full, operands.terms.block_type.nbytes)
                terms = buffers[-1].reshape(operands.terms.block_shape)
                tma_load(operands.terms, (tile.batch, tile.head, 0, sweep.first_term + row), full, terms)
                load_into(pipelines.d_out, steps, operands.d_out, moved(d_out, row))
                if config.bias_stages:
                    bias = moved(place_of(operands.bias, tile.batch, tile.head, tile.q_start, tile.row_end), row)
                    column = sweep.key if operands.packed else tile.k_start + sweep.key
                    start_load(*producer_acquire(pipelines.bias, steps), operands.bias, bias, True, column)
                steps += 1
            sweeps += 1
        mbarrier.arrive(pipelines.tile_wanted)
