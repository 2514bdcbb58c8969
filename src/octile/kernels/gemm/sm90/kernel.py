"""Warp-specialized GEMM for Hopper: one persistent CTA on each SM, with a producer warp and one or two consumers.

Two consumers either split each tile's rows (cooperative), or take alternate tiles (ping-pong):

    producer     tile 0's A and B │ tile 1's A and B  │ tile 2's A and B  │
    consumer 0     main loop 0      │ epilogue 0        │ main loop 2       │ epilogue 2
    consumer 1                      │ main loop 1       │ epilogue 1        │ main loop 3

Cooperative consumers drift out of step too, so one has the tensor cores while the other is in its epilogue. Each
consumer has its own copy of the code, and two copies of a long epilogue overflow the instruction cache. In that case
the two warpgroups run as one consumer, and no main loop overlaps the epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from octile.kernels.common.pdl import pdl_wait
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile, count_work_tiles, locate
from octile.kernels.gemm.sm90.amax import clear_workspace, leave, wait_workspace_clear
from octile.kernels.gemm.sm90.config import Config, Corner, Operands, Pipelines, load_block
from octile.kernels.gemm.sm90.epilogue import Outputs, load_edges, run_epilogue
from octile.kernels.gemm.sm90.mainloop import mainloop, promoted_mainloop
from octile.kernels.sm90.mailbox import make_mailbox, post, read
from octile.kernels.sm90.pipeline import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    pingpong_arrive,
    pingpong_wait,
    producer_acquire,
)
from octile.kernels.sm90.tma import allocate_boxes, bytes_in

CONSUMER_REGISTERS = gl.constexpr(240)
PRODUCER_REGISTERS = gl.constexpr(24)
_WORK_FIELDS = gl.constexpr(len(WorkTile._fields))
_TILES_IN_FLIGHT = gl.constexpr(2)  # even, so that consumers on alternate tiles never share a stage


@gluon.jit
def _count_work_tiles(params: SchedulerParams) -> gl.tensor:
    if params.device_count is not None:
        pdl_wait()  # the previous kernel may still be writing the count
    return count_work_tiles(params)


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
    if REDUCES_AMAX:
        clear_workspace(outputs.quant.reduction, GROUP, config)
    if TILES_AT_ONCE == 2 and GROUP == 1:
        pingpong_arrive(GROUP, 2)
    own_tiles = gl.cdiv(_count_work_tiles(params) - gl.program_id(0), gl.num_programs(0))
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
    mailbox = make_mailbox(_WORK_FIELDS + 1, _TILES_IN_FLIGHT, config.cooperating)
    pipelines = Pipelines(mailbox, make_pipeline((left,) + right, config.cooperating))
    staging = [allocate_boxes(outputs.out.descriptor, config.staging) for _ in (0,) * config.consumers]
    if config.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], params, 0, config)),
                (produce, (pipelines, operands, params, config)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipelines, operands, outputs, staging[0], params, 0, config)),
                (consume, (pipelines, operands, outputs, staging[1], params, 1, config)),
                (produce, (pipelines, operands, params, config)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )


# --- The producer warp, which is also the tile scheduler: it posts each work tile, and loads its operands with TMA.


@gluon.jit
def produce(pipelines: Pipelines, operands: Operands, params: SchedulerParams, config: Config) -> None:
    BYTES: gl.constexpr = bytes_in((operands.left.descriptor,)) + bytes_in(
        [piece.descriptor for piece in operands.right]
    )
    posted, steps = 0, 0
    for index in range(gl.program_id(0), _count_work_tiles(params), gl.num_programs(0)):
        work = locate(params, index, config.block_m, config.block_n, config.swizzle)
        if posted == 0:
            pdl_wait()  # the consumers wait for this role
        post(pipelines.work_tiles, posted, work + (steps,))
        for k in range(work.step * config.block_k, work.step_end * config.block_k, config.block_k):
            buffers, full = producer_acquire(pipelines.stages, steps)
            mbarrier.expect(full, BYTES)
            load_block(operands.left, work.batch, work.row, k, buffers[0], full)
            column = work.column
            for i in gl.static_range(len(operands.right)):
                load_block(operands.right[i], work.batch, column, k, buffers[1 + i], full)
                column += operands.right[i].rows
            steps += 1
        posted += 1
