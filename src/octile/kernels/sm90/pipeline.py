"""A ring of shared-memory buffers that one role fills and others read. Buffers travel with their barriers.

Each side counts the slots that it has used so far. The count gives the slot, and the phase of its barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.sm90.renames import RELEASE, barrier

_ARRIVAL_HAS_A_BARRIER = gl.constexpr(RELEASE >= (3, 8))


class Pipeline(NamedTuple):
    buffers: Any  # a tuple of arrays, each with the slots as its first axis
    full: Any
    empty: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Some role must use them: Triton gives an unused barrier's memory to another buffer, which it then corrupts."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(buffers: gl.tuple, CONSUMERS: gl.constexpr) -> Pipeline:
    STAGES: gl.constexpr = buffers[0].shape[0]
    return Pipeline(buffers, make_barriers(STAGES, 1), make_barriers(STAGES, CONSUMERS))


@gluon.jit
def _position(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    unsigned = gl.cast(count, gl.uint32)  # divides in fewer instructions
    return (unsigned % pipeline.full.shape[0]).to(gl.int32), (unsigned // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def stage_buffers(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    stage, _ = _position(pipeline, count)
    return [buffer.index(stage) for buffer in pipeline.buffers]


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    """The writer waits until a slot is free. Returns its buffers, and the barrier that says that they are full."""
    stage, phase = _position(pipeline, count)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)  # a new barrier counts the phase before its first as complete
    return stage_buffers(pipeline, count), pipeline.full.index(stage)


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> gl.tuple:
    """A reader waits until a slot is full. Returns its buffers."""
    stage, phase = _position(pipeline, count)
    mbarrier.wait(pipeline.full.index(stage), phase, pred)
    return stage_buffers(pipeline, count)


@gluon.jit
def _arrive(pipeline: Pipeline, barriers: gl.shared_memory_descriptor, count: gl.tensor, pred: gl.tensor) -> None:
    stage, _ = _position(pipeline, count)
    if not _ARRIVAL_HAS_A_BARRIER:
        barrier()  # one thread arrives for all, so every warp must have finished with the slot
    mbarrier.arrive(barriers.index(stage), pred=pred)


@gluon.jit
def producer_commit(pipeline: Pipeline, count: gl.tensor) -> None:
    """For a writer that has filled a slot with plain stores."""
    _arrive(pipeline, pipeline.full, count, True)


@gluon.jit
def consumer_release(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    _arrive(pipeline, pipeline.empty, count, pred)


@gluon.jit
def make_own_pipeline(buffers: gl.tuple) -> Pipeline:
    """For a role that fills its own buffers, and so knows when they are free."""
    return Pipeline(buffers, make_barriers(buffers[0].shape[0], 1), ())


@gluon.jit
def own_stage(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    """As `producer_acquire`. A barrier must stand between the slot's last read and its refilling."""
    stage, _ = _position(pipeline, count)
    return stage_buffers(pipeline, count), pipeline.full.index(stage)


# --- Warpgroups take turns to issue their wgmmas, so that one's arithmetic runs under another's matrix products.

_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0, one for each role


@gluon.constexpr_function
def _instruction(operation: str, barrier: int) -> str:
    return f"bar.{operation} {barrier}, 256; mov.u32 $0, 0;"  # 256 threads: the group that waits and the one before


@gluon.jit
def _named_barrier(OPERATION: gl.constexpr, GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_instruction(OPERATION, _FIRST_BARRIER + GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(GROUP: gl.constexpr) -> None:
    _named_barrier("sync", GROUP)


@gluon.jit
def pingpong_arrive(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    _named_barrier("arrive", (GROUP + 1) % GROUPS)


# --- Warpgroups start with equal shares of the registers, and then the helpers' group gives most of its own away.

_GRAIN = 8
FEWEST_REGISTERS = 24


def launch_registers(consumers: int, consumer_registers: int, *helper_registers: int) -> int:
    """The share, for each thread, that covers what the consumers and each group of helpers end up with."""
    groups = (consumer_registers,) * consumers + helper_registers
    return -(-sum(groups) // (_GRAIN * len(groups))) * _GRAIN
