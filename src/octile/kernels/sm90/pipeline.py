"""What warp-specialized roles need to work together: pipelines, ping-pong barriers and register reallocation.

A `Pipeline` is CUTLASS's: a circular buffer in shared memory, with a `full` and an `empty` mbarrier for each stage.

    producer   producer_acquire ─► fill the stage ─► producer_commit, or TMA completes `full`
    consumer   consumer_wait ─► read the stage ─► consumer_release

In place of CUTLASS's `PipelineState`, each role counts the stages that it has used. That count gives both the stage's
index and the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.common.types import Barriers, Smem
from octile.kernels.sm90.renames import RELEASE, barrier

_ARRIVAL_HAS_A_BARRIER = gl.constexpr(RELEASE >= (3, 8))


class Pipeline(NamedTuple):
    buffers: Smem  # a tuple of arrays, each [stages, ...]
    full: Barriers  # [stages, 1]: complete when the producer has filled a stage
    empty: Barriers  # [stages, 1]: complete when every consumer has released a stage


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate and initialize COUNT mbarriers, each of which completes after ARRIVALS arrivals.

    Some role must use them: Triton gives an unused barrier's memory to another buffer, which the barrier then corrupts.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(buffers: gl.tuple, CONSUMERS: gl.constexpr, PRODUCERS: gl.constexpr = 1) -> Pipeline:
    STAGES: gl.constexpr = buffers[0].shape[0]
    return Pipeline(buffers, make_barriers(STAGES, PRODUCERS), make_barriers(STAGES, CONSUMERS))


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
    """Wait until the stage is empty. Returns its buffers, and the `full` barrier for TMA to complete."""
    stage, phase = _position(pipeline, count)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)  # a new barrier counts the phase before its first as complete
    return stage_buffers(pipeline, count), pipeline.full.index(stage)


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> gl.tuple:
    """Wait until the stage is full, and return its buffers."""
    stage, phase = _position(pipeline, count)
    mbarrier.wait(pipeline.full.index(stage), phase, pred)
    return stage_buffers(pipeline, count)


@gluon.jit
def _arrive(pipeline: Pipeline, barriers: gl.shared_memory_descriptor, count: gl.tensor, pred: gl.tensor) -> None:
    stage, _ = _position(pipeline, count)
    if not _ARRIVAL_HAS_A_BARRIER:
        barrier()  # one thread arrives for all, so every warp must have finished with the stage
    mbarrier.arrive(barriers.index(stage), pred=pred)


@gluon.jit
def producer_commit(pipeline: Pipeline, count: gl.tensor) -> None:
    """Mark a stage as full after filling it with plain stores. A TMA load needs no commit."""
    _arrive(pipeline, pipeline.full, count, True)


@gluon.jit
def consumer_release(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    """Give a stage back to the producer."""
    _arrive(pipeline, pipeline.empty, count, pred)


@gluon.jit
def also_release(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor) -> None:
    """`consumer_release` straight after a barrier, such as that of another release."""
    mbarrier.arrive(pipeline.empty.index(_position(pipeline, count)[0]), pred=pred)


@gluon.jit
def make_own_pipeline(buffers: gl.tuple) -> Pipeline:
    """A pipeline with no `empty` barriers, for a warpgroup that is its own producer."""
    return Pipeline(buffers, make_barriers(buffers[0].shape[0], 1), ())


@gluon.jit
def own_stage(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    """`producer_acquire` without the wait. The caller puts a barrier between a stage's last read and its refill."""
    stage, _ = _position(pipeline, count)
    return stage_buffers(pipeline, count), pipeline.full.index(stage)


# --- Ping-pong: named barriers order the warpgroups' wgmmas, so that one's softmax or epilogue runs under another's.

_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0, one for each role


@gluon.constexpr_function
def _instruction(operation: str, barrier: int) -> str:
    """Its 256 threads are the group that waits and the one before."""
    return f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p bar.{operation} {barrier}, 256; mov.u32 $0, 0; }}"


@gluon.jit
def _named_barrier(OPERATION: gl.constexpr, GROUP: gl.constexpr, pred: gl.tensor) -> None:
    CODE: gl.constexpr = _instruction(OPERATION, _FIRST_BARRIER + GROUP)
    gl.inline_asm_elementwise(CODE, "=r,r", [gl.cast(pred, gl.int32)], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(GROUP: gl.constexpr, pred: gl.tensor = True) -> None:
    """Block until the previous warpgroup has called `pingpong_arrive`."""
    _named_barrier("sync", GROUP, pred)


@gluon.jit
def pingpong_arrive(GROUP: gl.constexpr, GROUPS: gl.constexpr, pred: gl.tensor = True) -> None:
    """Let the next warpgroup issue its wgmmas."""
    _named_barrier("arrive", (GROUP + 1) % GROUPS, pred)


# --- A vote among a warpgroup's threads.

_FIRST_VOTE_BARRIER = gl.constexpr(12)
_OPEN_VOTE = gl.constexpr("{ .reg .pred aye; setp.le.f32 aye, $2, $4; setp.le.and.f32 aye, $3, $4, aye;")


@gluon.constexpr_function
def _close_vote(barrier: int) -> str:
    """The warp's vote changes nothing, but tells ptxas that a branch on the result does not diverge."""
    return f"bar.red.and.pred aye, {barrier}, 128, aye; vote.sync.all.pred aye, aye, -1; selp.b32 $0, 1, 0, aye; }}"


@gluon.jit
def all_at_most(values: gl.tensor, LIMIT: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Whether all values, of which each thread holds two, are at most LIMIT. A NaN is not. This is also a barrier.

    Gluon's own reduction would go through shared memory. No one piece of inline PTX can turn a tensor into a scalar,
    so two pieces share a scope and its predicate.
    """
    gl.inline_asm_elementwise(_OPEN_VOTE, "=r,=r,r,r,r,r", [values, LIMIT], gl.int32, False, 2)
    return gl.inline_asm_elementwise(_close_vote(_FIRST_VOTE_BARRIER + GROUP), "=r", [], gl.int32, False, 1) != 0


# --- Register reallocation: warpgroups start with equal shares, and `setmaxnreg` moves the producers' to the consumers.

_GRAIN = 8
FEWEST_REGISTERS = 24


def launch_registers(consumers: int, consumer_registers: int, *helper_registers: int) -> int:
    """The registers per thread to launch with, so that every warpgroup can be given the number that it asks for."""
    groups = (consumer_registers,) * consumers + helper_registers
    return -(-sum(groups) // (_GRAIN * len(groups))) * _GRAIN


_RETIRE = gl.constexpr(f"setmaxnreg.dec.sync.aligned.u32 {FEWEST_REGISTERS}; exit; mov.u32 $0, 0;")


@gluon.jit
def retire() -> None:
    """End a worker warpgroup's role by giving back its registers and exiting.

    Triton would send it back to the loop that hands out roles. So whatever any role keeps between turns of that loop
    would hold registers throughout this role, and what this role spilt of it, all the others would have to reload.
    """
    gl.inline_asm_elementwise(_RETIRE, "=r", [], gl.int32, False, 1)
