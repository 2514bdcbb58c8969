"""Warp-specialized GEMM for Hopper: one persistent CTA on each SM, with a producer warp and one or two consumers.

Two consumers either split each tile's rows (cooperative), or take alternate tiles (ping-pong):

    producer     tile 0's A and B │ tile 1's A and B  │ tile 2's A and B  │
    consumer 0     main loop 0      │ epilogue 0        │ main loop 2       │ epilogue 2
    consumer 1                      │ main loop 1       │ epilogue 1        │ main loop 3

Cooperative consumers drift out of step too, so one has the tensor cores while the other is in its epilogue. Each
consumer has its own copy of the code, and two copies of a long epilogue overflow the instruction cache. In that case
the two warpgroups run as one consumer, and no main loop overlaps the epilogue.

In a cluster, two CTAs take tiles that lie one above the other. They load the right operand in turn, each for both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from octile.kernels.common.pdl import pdl_wait
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile, count_own_work, locate, next_work
from octile.kernels.gemm.sm90.amax import clear_workspace, leave, wait_workspace_clear
from octile.kernels.gemm.sm90.config import Config, Corner, Operands, Pipelines, Ragged, load_block
from octile.kernels.gemm.sm90.epilogue import Outputs, load_edges, run_epilogue
from octile.kernels.gemm.sm90.mainloop import mainloop, promoted_mainloop, register_mainloop
from octile.kernels.gemm.sm90.weights import copy_groups, group_maps
from octile.kernels.sm90.mailbox import make_mailbox, post, read
from octile.kernels.sm90.marks import begin_cluster, cluster_sync, end_cluster
from octile.kernels.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_barriers,
    pingpong_arrive,
    pingpong_wait,
    producer_acquire,
)
from octile.kernels.sm90.tma import allocate_boxes, bytes_in

_WORK_FIELDS = gl.constexpr(len(WorkTile._fields))
_RAGGED_FIELDS = gl.constexpr(len(Ragged._fields))
_TILES_IN_FLIGHT = gl.constexpr(2)


@gluon.jit
def consume(
    pipelines: Pipelines,
    operands: Operands,
    outputs: Outputs,
    staging: gl.tensor,
    schedule: gl.tuple,
    count_own: gl.constexpr,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    TILES_AT_ONCE: gl.constexpr = config.consumers // config.cooperating
    REDUCES_AMAX: gl.constexpr = len(outputs.quant) > 0 and len(outputs.quant.reduction) > 0
    if config.cluster > 1:
        cluster_sync()
    if REDUCES_AMAX:
        clear_workspace(outputs.quant.reduction, GROUP, config)
    if (TILES_AT_ONCE == 2 or config.takes_turns) and GROUP == 1:
        pingpong_arrive(GROUP, 2)
    for index in range(GROUP // config.cooperating, count_own(schedule, config), TILES_AT_ONCE):
        fields = read(consumer_wait(pipelines.work_tiles, index))
        consumer_release(pipelines.work_tiles, index)
        work, count = WorkTile(*fields[:_WORK_FIELDS]), fields[_WORK_FIELDS]
        ragged = Ragged(*fields[_WORK_FIELDS + 1 :]) if len(fields) > _WORK_FIELDS + 1 else ()
        corner = Corner(work.batch, work.row + GROUP % config.cooperating * config.bands * config.band, work.column)
        edges = load_edges(outputs.epilogue, corner, config)
        if TILES_AT_ONCE == 2:
            pingpong_wait(GROUP)
        if config.promoted:
            acc = promoted_mainloop(pipelines.stages, count, operands, work, GROUP, config)
        elif config.part_k:
            acc = register_mainloop(pipelines.stages, count, operands, work, GROUP, config)
        else:
            acc = mainloop(pipelines.stages, count, operands, work, GROUP, config)
        if REDUCES_AMAX:  # noqa: SIM102  (the first is decided while compiling)
            if index < TILES_AT_ONCE:
                wait_workspace_clear(outputs.quant.reduction, config)
        run_epilogue(outputs, staging, acc, edges, work, ragged, corner, GROUP % config.cooperating, config)
    if REDUCES_AMAX:
        leave(outputs.quant.reduction, config)
    tma.store_wait(0)


@gluon.jit
def _produce_by(
    producer: gl.constexpr, pipelines: Pipelines, operands: Operands, schedule: gl.tuple, config: Config
) -> None:
    """`warp_specialize` does not take a role that came as an argument."""
    producer(pipelines, operands, schedule, config)


@gluon.jit
def run_roles(
    operands: Operands,
    outputs: Outputs,
    schedule: gl.tuple,
    producer: gl.constexpr,
    count_own: gl.constexpr,
    TILES_IN_FLIGHT: gl.constexpr,  # even, so that consumers on alternate tiles never share a stage of the mailbox
    RAGGED: gl.constexpr,
    config: Config,
) -> None:
    """A whole kernel. Only its `producer` and `count_own`, which counts this CTA's work tiles, read the schedule."""
    left = allocate_boxes(operands.left.descriptor, config.stages)
    right: gl.tuple = [allocate_boxes(piece.descriptor, config.stages) for piece in operands.right]
    groups: gl.tuple = [allocate_boxes(descriptor, config.stages) for descriptor in group_maps(operands.weights)]
    mailbox = make_mailbox(_WORK_FIELDS + 1 + RAGGED * _RAGGED_FIELDS, TILES_IN_FLIGHT, config.cooperating)
    WARPS: gl.constexpr = 4 if config.gathers or config.cluster > 1 else 1  # `cluster_sync` waits for idle warps too
    full = make_barriers(config.stages, 1 + config.gathers * 32 * WARPS)  # TMA, and each thread that gathers
    empty = make_barriers(config.stages, config.cluster * config.cooperating)
    pipelines = Pipelines(mailbox, Pipeline((left,) + right + groups, full, empty))
    box = outputs.out.chunks[0] if RAGGED else outputs.out.descriptor
    staging = [allocate_boxes(box, config.staging) for _ in (0,) * config.consumers]
    if config.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], schedule, count_own, 0, config)),
                (_produce_by, (producer, pipelines, operands, schedule, config)),
            ],
            [WARPS],
            [config.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], schedule, count_own, 0, config)),
                (consume, (pipelines, operands, outputs, staging[1], schedule, count_own, 1, config)),
                (_produce_by, (producer, pipelines, operands, schedule, config)),
            ],
            [4, WARPS],
            [config.registers, config.producer_registers],
        )


@gluon.jit
def gemm_kernel(operands: Operands, outputs: Outputs, params: SchedulerParams, config: Config) -> None:
    run_roles(operands, outputs, params, produce, _count_own, _TILES_IN_FLIGHT, False, config)


# --- The producer warp, which is also the tile scheduler: it posts each work tile, and loads its operands with TMA.


@gluon.jit
def _cluster_of(config: Config) -> gl.tuple:
    """The number of this CTA's cluster, and how many there are. The scheduler sees each as one program."""
    return gl.program_id(0) // config.cluster, gl.num_programs(0) // config.cluster


@gluon.jit
def _count_own(params: SchedulerParams, config: Config) -> gl.tensor:
    return count_own_work(params, *_cluster_of(config))


@gluon.jit
def produce(pipelines: Pipelines, operands: Operands, params: SchedulerParams, config: Config) -> None:
    if config.cluster > 1:
        cluster_sync()
    index, clusters = _cluster_of(config)
    posted, count = 0, 0
    while index < params.work_tiles:
        tile, part, batch, row, column, step, step_end = locate(
            params, index, config.cluster * config.block_m, config.block_n, config.swizzle, config.swapped
        )
        row += gl.program_id(0) % config.cluster * config.block_m
        work = WorkTile(tile, part, batch, row, column, step, step_end)
        if posted == 0:
            pdl_wait()  # the consumers wait for this role
        post(pipelines.work_tiles, posted, work + (count,))
        for k in range(step * config.block_k, step_end * config.block_k, config.block_k):
            load_step(pipelines.stages, count, operands, work, k, config)
            count += 1
        index, posted = next_work(params, index, clusters), posted + 1
    if config.cluster > 1:  # the other CTA's last releases must still find this one there
        for ahead in range(config.stages):
            producer_acquire(pipelines.stages, count + ahead)


@gluon.jit
def load_step(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, k: gl.tensor, config: Config
) -> gl.tuple:
    """Acquire a stage and start TMA's copies, which leave out gathered tokens. Returns what `producer_acquire` does."""
    COPIES_LEFT: gl.constexpr = config.swapped or not config.gathers
    PIECES: gl.constexpr = 0 if config.swapped and config.gathers else len(operands.right)
    LEFT: gl.constexpr = bytes_in((operands.left.descriptor,)) if COPIES_LEFT else 0
    RIGHT: gl.constexpr = bytes_in([each.descriptor for each in operands.right]) - operands.right[-1].skipped_bytes
    buffers, full = producer_acquire(pipeline, count)
    mbarrier.expect(full, LEFT + (RIGHT if PIECES else 0) + bytes_in(group_maps(operands.weights)))
    if COPIES_LEFT:
        CODES_IN_ELEMENT: gl.constexpr = 8 // operands.weights.bits if len(operands.weights) > 0 else 1
        load_block(operands.left, work.batch, work.row, k // CODES_IN_ELEMENT, buffers[0], full)
    copy_groups(operands.weights, work, k, buffers[1 + len(operands.right) :], full)
    if config.cluster > 1:
        begin_cluster()
    column, own_turn = work.column, count % config.cluster == gl.program_id(0) % config.cluster
    for i in gl.static_range(PIECES):
        load_block(operands.right[i], work.batch, column, k, buffers[1 + i], full, own_turn)
        column += operands.right[i].rows
    if config.cluster > 1:
        end_cluster()
    return buffers, full
