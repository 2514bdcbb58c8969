"""Warp-specialized attention for Hopper, after FlashAttention-3: one persistent CTA on each SM, with three roles.

    scheduler ──tiles──► producer ──K, V──► consumers ──► output
        └──────────────tiles, Q────────────────┘

The scheduler is one warp. The producer is one too, or two or four over a paged cache. Each consumer is a warpgroup.
8-bit pages pass through a fourth role, the dequantizer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.attention.fwd_sm90.config import DEQUANTIZER_REGISTERS, TILE_FIELDS, Config, Pipelines, first_token
from octile.kernels.attention.fwd_sm90.dequantizer import dequantize
from octile.kernels.attention.fwd_sm90.epilogue import Outputs
from octile.kernels.attention.fwd_sm90.mainloop import consume
from octile.kernels.attention.fwd_sm90.page_producer import allocate_codes, produce_pages
from octile.kernels.attention.fwd_sm90.producer import KeysAndValues, produce
from octile.kernels.attention.kv_blocks import Lists, in_order
from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate
from octile.kernels.attention.score_mods import ScoreMods
from octile.kernels.attention.work_list import END_ITEM, WorkList, counter_of, find_column, locate_item
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.sm90.mailbox import make_mailbox, post
from octile.kernels.sm90.pipeline import FEWEST_REGISTERS, make_barriers, make_pipeline
from octile.kernels.sm90.tma import Clipped, allocate, load_into, moved, place_of
from octile.kernels.sm90.wgmma import ROWS, zero_result

_TILES_IN_FLIGHT = gl.constexpr(4)  # the consumers hold two, and the producer can be two short ones ahead
_FEWEST_REGISTERS = gl.constexpr(FEWEST_REGISTERS)
_DEQUANTIZER_REGISTERS = gl.constexpr(DEQUANTIZER_REGISTERS)


@gluon.jit
def _make_pipelines(q: Clipped, source: gl.tuple, config: Config) -> Pipelines:
    """Allocate every pipeline. `source` is one of the producers' arguments."""
    queries = [make_pipeline(allocate(q, config.q_stages), 1) for _ in (0,) * config.groups]
    k, v = source.allocator(source, queries[0].buffers[0].dtype, config)
    MORE: gl.constexpr = 2 if config.part_keys else 0  # cells for `reused_in`, and the producer's warps as readers
    tiles = make_mailbox(TILE_FIELDS + config.splitkv + MORE, _TILES_IN_FLIGHT, config.groups + MORE)
    codes = allocate_codes(source, config) if config.part_keys else ()
    return Pipelines(tiles, make_barriers(1, 1).index(0), queries, k, v, codes)


@gluon.jit
def _clear_spare_rows(queries: gl.tuple, config: Config) -> None:
    """TMA never writes the rows of Q that packed GQA leaves over. A NaN there would force a rescale at every step."""
    for group in gl.static_range(len(queries)):
        for i in gl.static_range(len(queries[group].buffers)):
            for stage in gl.static_range(config.q_stages):
                buffer = queries[group].buffers[i].index(stage)
                buffer.store(zero_result(buffer.shape[1]).to(buffer.dtype))
    fence_async_shared()


@gluon.jit
def attention_kernel(
    q: Clipped,
    source: KeysAndValues,
    outputs: Outputs,
    params: SchedulerParams,
    mods: ScoreMods,
    queue: gl.tensor,
    config: Config,
) -> None:
    """`queue` is the counter from which tiles are claimed or, with split-KV, a work list."""
    pipelines = _make_pipelines(q, source, config)
    if len(q.packing) > 0:  # noqa: SIM102  (the first is decided while compiling)
        if q.packing.tokens * q.packing.heads < ROWS:
            _clear_spare_rows(pipelines.q, config)
    staging = allocate(outputs.out, config.groups)
    MAIN: gl.constexpr = config.registers
    HELPER: gl.constexpr = config.helper_registers
    if config.part_keys:  # V's dequantizer is the lighter, so it is put on the warp schedulers that the producer uses
        gl.warp_specialize(
            [
                (consume, (pipelines, outputs, staging, params.window, mods, 0, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 1, config)),
                (dequantize, (pipelines, source, True, config)),
                (dequantize, (pipelines, source, False, config)),
                (produce_pages, (pipelines, source, False, config)),
                (produce_pages, (pipelines, source, True, config)),
                (schedule, (pipelines, q, params, mods.lists, queue, config)),
            ],
            [4, 2, 2, 1, 1, 1],
            [MAIN, _DEQUANTIZER_REGISTERS, _DEQUANTIZER_REGISTERS, HELPER, HELPER, HELPER],
        )
    elif config.producer_warps == 2:
        gl.warp_specialize(
            [
                (consume, (pipelines, outputs, staging, params.window, mods, 0, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 1, config)),
                (produce_pages, (pipelines, source, False, config)),
                (produce_pages, (pipelines, source, True, config)),
                (schedule, (pipelines, q, params, mods.lists, queue, config)),
            ],
            [4, 1, 1, 1],
            [MAIN, HELPER, HELPER, HELPER],
        )
    elif config.groups == 2:
        gl.warp_specialize(
            [
                (consume, (pipelines, outputs, staging, params.window, mods, 0, config)),
                (consume, (pipelines, outputs, staging, params.window, mods, 1, config)),
                (produce, (pipelines, source, config)),
                (schedule, (pipelines, q, params, mods.lists, queue, config)),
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
                (schedule, (pipelines, q, params, mods.lists, queue, config)),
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
def _hand_out(pipelines: Pipelines, q: Clipped, count: gl.tensor, tile: Tile, more: gl.tuple) -> None:
    """Post a tile and start to load its Q, which comes from DRAM and so must not queue behind the last tile's K."""
    post(pipelines.tiles, count, tile + more)
    place = place_of(q, tile.batch, tile.head, tile.q_start, tile.row_end)
    for group in gl.static_range(len(pipelines.q)):
        load_into(pipelines.q[group], count, q, moved(place, first_token(tile, q, group)))


@gluon.jit
def schedule(
    pipelines: Pipelines, q: Clipped, params: SchedulerParams, lists: Lists, queue: gl.tensor, config: Config
) -> None:
    pdl_wait()  # every other role waits for this one
    if config.splitkv:
        posted = _schedule_work_list(pipelines, q, params, queue)
    else:
        posted = _schedule_tiles(pipelines, q, params, lists, queue, config)
    zero = 0 * posted
    empty = Tile(*[zero for _ in (0,) * TILE_FIELDS])  # it ends the stream
    _hand_out(pipelines, q, posted, empty, (zero,) * (len(pipelines.tiles.buffers) - TILE_FIELDS))


@gluon.jit
def _schedule_work_list(pipelines: Pipelines, q: Clipped, params: SchedulerParams, work: WorkList) -> gl.tensor:
    lanes = gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))
    item, posted = gl.program_id(0), 0
    column = find_column(params, work, END_ITEM, item, posted, lanes)
    while column < params.sequences:
        _hand_out(pipelines, q, posted, *locate_item(params, work, item, column))
        mbarrier.wait(pipelines.tile_wanted, posted & 1)
        posted += 1
        item = gl.num_programs(0) + gl.atomic_add(counter_of(params, work), 1, sem="relaxed")
        column = find_column(params, work, END_ITEM, item, column, lanes)
    return posted


@gluon.jit
def _schedule_tiles(
    pipelines: Pipelines, q: Clipped, params: SchedulerParams, lists: Lists, counter: gl.tensor, config: Config
) -> gl.tensor:
    # Trimming the first tile moves the others' diagonals. That is free only if they were off the key blocks anyway.
    GRAIN: gl.constexpr = config.block_m if config.block_m % config.block_n == 0 else ROWS
    item, posted = gl.program_id(0), 0
    while item < params.items:
        tile = locate(params, in_order(lists, item), config.block_m, config.block_n, GRAIN)
        if tile.row_end > 0:
            _hand_out(pipelines, q, posted, tile, ())
            # A tile claimed early is one that an idle SM cannot take.
            mbarrier.wait(pipelines.tile_wanted, posted & 1)
            posted += 1
        item = _claim(counter, params.items)
    return posted
