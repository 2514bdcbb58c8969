"""Warp-specialized attention for Hopper, after FlashAttention-3: one persistent CTA on each SM, with three roles.

    scheduler ──tiles──► producer ──K, V──► consumers ──► output
        └──────────────tiles, Q────────────────┘

The scheduler is one warp. So is the producer, unless it gathers from a paged cache. Each consumer is a warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.attention.fwd_sm90.config import Config, Pipelines
from octile.kernels.attention.fwd_sm90.epilogue import Outputs
from octile.kernels.attention.fwd_sm90.mainloop import consume
from octile.kernels.attention.fwd_sm90.producer import KeysAndValues, make_paged_pipeline, produce
from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.sm90.mailbox import make_mailbox, post
from octile.kernels.sm90.pipeline import FEWEST_REGISTERS, make_barriers, make_pipeline
from octile.kernels.sm90.tma import Clipped, allocate, load_into, moved, place_of
from octile.kernels.sm90.wgmma import ROWS

_TILE_FIELDS = gl.constexpr(len(Tile._fields))
_TILES_IN_FLIGHT = gl.constexpr(4)  # the consumers hold two, and the producer can be two short ones ahead
_FEWEST_REGISTERS = gl.constexpr(FEWEST_REGISTERS)


@gluon.jit
def _make_pipelines(q: Clipped, source: gl.tuple, config: Config) -> Pipelines:
    """Allocate every pipeline. `source` is `KeysAndValues`, or a paged `Cache`."""
    queries = [make_pipeline(allocate(q, config.q_stages), 1) for _ in (0,) * config.groups]
    if config.producer_warps == 1:
        keys, values = allocate(source.k, config.k_stages), allocate(source.v, config.v_stages)
        k, v = make_pipeline(keys, config.groups), make_pipeline(values, config.groups)
    else:
        dtype: gl.constexpr = queries[0].buffers[0].dtype
        k = make_paged_pipeline(source.k, source.k_widths, dtype, config.k_stages, config)
        v = make_paged_pipeline(source.v, source.v_widths, dtype, config.v_stages, config)
    return Pipelines(
        make_mailbox(_TILE_FIELDS, _TILES_IN_FLIGHT, config.groups), make_barriers(1, 1).index(0), queries, k, v
    )


@gluon.jit
def attention_kernel(
    q: Clipped,
    source: KeysAndValues,
    outputs: Outputs,
    params: SchedulerParams,
    mods: ScoreMods,
    counter: gl.tensor,
    config: Config,
) -> None:
    pipelines = _make_pipelines(q, source, config)
    staging = allocate(outputs.out, config.groups)
    MAIN: gl.constexpr = config.registers
    HELPER: gl.constexpr = config.helper_registers
    if config.groups == 2:
        gl.warp_specialize(
            [
                (consume, (pipelines, outputs, staging, params.window, mods, 0, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 1, config)),
                (produce, (pipelines, source, config)),
                (schedule, (pipelines, q, params, counter, config)),
            ],
            [4, config.producer_warps, 1],
            [MAIN, HELPER, _FEWEST_REGISTERS if config.producer_warps == 4 else HELPER],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipelines, outputs, staging, params.window, mods, 0, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 1, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 2, config)),
                (produce, (pipelines, source, config)),
                (schedule, (pipelines, q, params, counter, config)),
            ],
            [4, 4, 1, 1],
            [MAIN, MAIN, HELPER, HELPER],
        )


# --- The scheduler warp: it claims work tiles from a global counter, posts them to the other roles and loads their Q.


@gluon.jit
def _claim(counter: gl.tensor, items: gl.tensor) -> gl.tensor:
    """Claim the next work tile's number.

    Each tile is followed by exactly one claim, so the last claim resets the counter.
    """
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    if ticket == items - 1:
        gl.store(counter, 0)
    return gl.num_programs(0) + ticket


@gluon.jit
def _hand_out(pipelines: Pipelines, q: Clipped, count: gl.tensor, tile: Tile) -> None:
    """Post a tile and start to load its Q, which comes from DRAM and so must not queue behind the last tile's K."""
    post(pipelines.tiles, count, tile)
    place = place_of(q, tile.batch, tile.head, tile.q_start, tile.row_end)
    for group in gl.static_range(len(pipelines.q)):
        load_into(pipelines.q[group], count, q, moved(place, tile.row + group * ROWS))


@gluon.jit
def schedule(pipelines: Pipelines, q: Clipped, params: SchedulerParams, counter: gl.tensor, config: Config) -> None:
    # Trimming the first tile moves the others' diagonals. That is free only if they were off the key blocks anyway.
    GRAIN: gl.constexpr = config.block_m if config.block_m % config.block_n == 0 else ROWS
    pdl_wait()  # every other role waits for this one
    item, posted = gl.program_id(0), 0
    while item < params.items:
        tile = locate(params, item, config.block_m, config.block_n, GRAIN)
        if tile.row_end > 0:
            _hand_out(pipelines, q, posted, tile)
            # A tile claimed early is one that an idle SM cannot take.
            mbarrier.wait(pipelines.tile_wanted, posted & 1)
            posted += 1
        item = _claim(counter, params.items)
    _hand_out(pipelines, q, posted, Tile(*[0 * item for _ in pipelines.tiles.buffers]))  # an empty tile ends the stream
