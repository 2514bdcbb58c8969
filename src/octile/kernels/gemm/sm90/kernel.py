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
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile, count_own_work, count_work_tiles, locate, next_work
from octile.kernels.gemm.sm90.amax import clear_workspace, leave, wait_workspace_clear
from octile.kernels.gemm.sm90.config import Config, Corner, Operands, Pipelines, load_block
from octile.kernels.gemm.sm90.epilogue import Outputs, load_edges, run_epilogue
from octile.kernels.gemm.sm90.mainloop import mainloop, promoted_mainloop, register_mainloop
from octile.kernels.gemm.sm90.weights import copy_groups, group_maps
from octile.kernels.sm90.mailbox import make_mailbox, post, read
from octile.kernels.sm90.marks import begin_cluster, cluster_sync, end_cluster
from octile.kernels.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_pipeline,
    pingpong_arrive,
    pingpong_wait,
    producer_acquire,
)
from octile.kernels.sm90.tma import allocate_boxes, bytes_in

PRODUCER_REGISTERS = gl.constexpr(24)
_WORK_FIELDS = gl.constexpr(len(WorkTile._fields))
_TILES_IN_FLIGHT = gl.constexpr(2)  # even, so that consumers on alternate tiles never share a stage


@gluon.jit
def _count_work_tiles(params: SchedulerParams) -> gl.tensor:
    if params.device_count is not None:
        pdl_wait()  # the previous kernel may still be writing the count
    return count_work_tiles(params)


@gluon.jit
def _cluster_of(config: Config) -> gl.tuple:
    """The number of this CTA's cluster, and how many there are. The scheduler sees each as one program."""
    return gl.program_id(0) // config.cluster, gl.num_programs(0) // config.cluster


@gluon.jit
def consume(
    pipelines: Pipelines,
    operands: Operands,
    outputs: Outputs,
    staging: gl.tensor,
    params: SchedulerParams,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    TILES_AT_ONCE: gl.constexpr = config.consumers // config.cooperating
    REDUCES_AMAX: gl.constexpr = len(outputs.quant) > 0 and len(outputs.quant.reduction) > 0
    if config.cluster > 1:
        cluster_sync()
    if REDUCES_AMAX:
        clear_workspace(outputs.quant.reduction, GROUP, config)
    if TILES_AT_ONCE == 2 and GROUP == 1:
        pingpong_arrive(GROUP, 2)
    own_tiles = count_own_work(params, _count_work_tiles(params), *_cluster_of(config))
    for index in range(GROUP // config.cooperating, own_tiles, TILES_AT_ONCE):
        fields = read(consumer_wait(pipelines.work_tiles, index))
        consumer_release(pipelines.work_tiles, index)
        work, count = WorkTile(*fields[:_WORK_FIELDS]), fields[_WORK_FIELDS]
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
        run_epilogue(outputs, staging, acc, edges, work, corner, GROUP % config.cooperating, config)
    if REDUCES_AMAX:
        leave(outputs.quant.reduction, config)
    tma.store_wait(0)


@gluon.jit
def gemm_kernel(operands: Operands, outputs: Outputs, params: SchedulerParams, config: Config) -> None:
    left = allocate_boxes(operands.left.descriptor, config.stages)
    right: gl.tuple = [allocate_boxes(piece.descriptor, config.stages) for piece in operands.right]
    groups: gl.tuple = [allocate_boxes(descriptor, config.stages) for descriptor in group_maps(operands.weights)]
    mailbox = make_mailbox(_WORK_FIELDS + 1, _TILES_IN_FLIGHT, config.cooperating)
    pipelines = Pipelines(mailbox, make_pipeline((left,) + right + groups, config.cluster * config.cooperating))
    staging = [allocate_boxes(outputs.out.descriptor, config.staging) for _ in (0,) * config.consumers]
    PRODUCER_WARPS: gl.constexpr = 4 if config.cluster > 1 else 1  # `cluster_sync` waits for idle warps too
    if config.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], params, 0, config)),
                (produce, (pipelines, operands, params, config)),
            ],
            [PRODUCER_WARPS],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], params, 0, config)),
                (consume, (pipelines, operands, outputs, staging[1], params, 1, config)),
                (produce, (pipelines, operands, params, config)),
            ],
            [4, PRODUCER_WARPS],
            [config.registers, PRODUCER_REGISTERS],
        )


# --- The producer warp, which is also the tile scheduler: it posts each work tile, and loads its operands with TMA.


@gluon.jit
def produce(pipelines: Pipelines, operands: Operands, params: SchedulerParams, config: Config) -> None:
    if config.cluster > 1:
        cluster_sync()
    (index, clusters), work_tiles, posted, count = _cluster_of(config), _count_work_tiles(params), 0, 0
    while index < work_tiles:
        tile, part, batch, row, column, step, step_end = locate(
            params, index, config.cluster * config.block_m, config.block_n, config.swizzle, config.swapped
        )
        row += gl.program_id(0) % config.cluster * config.block_m
        work = WorkTile(tile, part, batch, row, column, step, step_end)
        if posted == 0:
            pdl_wait()  # the consumers wait for this role
        post(pipelines.work_tiles, posted, work + (count,))
        for k in range(step * config.block_k, step_end * config.block_k, config.block_k):
            _load_step(pipelines.stages, count, operands, work, k, config)
            count += 1
        index, posted = next_work(params, index, clusters), posted + 1
    if config.cluster > 1:  # the other CTA's last releases must still find this one there
        for ahead in range(config.stages):
            producer_acquire(pipelines.stages, count + ahead)


@gluon.jit
def _load_step(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, k: gl.tensor, config: Config
) -> None:
    PIECES: gl.constexpr = len(operands.right)
    COPIED: gl.constexpr = bytes_in((operands.left.descriptor,)) + bytes_in(
        [each.descriptor for each in operands.right]
    )
    buffers, full = producer_acquire(pipeline, count)
    mbarrier.expect(full, COPIED - operands.right[-1].skipped_bytes + bytes_in(group_maps(operands.weights)))
    CODES_IN_ELEMENT: gl.constexpr = 8 // operands.weights.bits if len(operands.weights) > 0 else 1
    load_block(operands.left, work.batch, work.row, k // CODES_IN_ELEMENT, buffers[0], full)
    copy_groups(operands.weights, work, k, buffers[1 + PIECES :], full)
    if config.cluster > 1:
        begin_cluster()
    column, own_turn = work.column, count % config.cluster == gl.program_id(0) % config.cluster
    for i in gl.static_range(PIECES):
        load_block(operands.right[i], work.batch, column, k, buffers[1 + i], full, own_turn)
        column += operands.right[i].rows
    if config.cluster > 1:
        end_cluster()
