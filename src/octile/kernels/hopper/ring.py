"""A ring of shared-memory buffers that one role fills and others read. Buffers travel with their barriers.

Each side counts the slots that it has used so far. The count gives the slot, and the phase of its barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.hopper.renames import RELEASE, barrier

_ARRIVAL_HAS_A_BARRIER = gl.constexpr(RELEASE >= (3, 8))


class Ring(NamedTuple):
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
def make_ring(buffers: gl.tuple, READERS: gl.constexpr) -> Ring:
    SLOTS: gl.constexpr = buffers[0].shape[0]
    return Ring(buffers, make_barriers(SLOTS, 1), make_barriers(SLOTS, READERS))


@gluon.jit
def _position(ring: Ring, count: gl.tensor) -> gl.tuple:
    unsigned = gl.cast(count, gl.uint32)  # divides in fewer instructions
    return (unsigned % ring.full.shape[0]).to(gl.int32), (unsigned // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def contents(ring: Ring, count: gl.tensor) -> gl.tuple:
    slot, _ = _position(ring, count)
    return [buffer.index(slot) for buffer in ring.buffers]


@gluon.jit
def reserve(ring: Ring, count: gl.tensor) -> gl.tuple:
    """The writer waits until a slot is free. Returns its buffers, and the barrier that says that they are full."""
    slot, phase = _position(ring, count)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)  # a new barrier counts the phase before its first as complete
    return contents(ring, count), ring.full.index(slot)


@gluon.jit
def acquire(ring: Ring, count: gl.tensor, pred: gl.tensor = True) -> gl.tuple:
    """A reader waits until a slot is full. Returns its buffers."""
    slot, phase = _position(ring, count)
    mbarrier.wait(ring.full.index(slot), phase, pred)
    return contents(ring, count)


@gluon.jit
def _arrive(ring: Ring, barriers: gl.shared_memory_descriptor, count: gl.tensor, pred: gl.tensor) -> None:
    slot, _ = _position(ring, count)
    if not _ARRIVAL_HAS_A_BARRIER:
        barrier()  # one thread arrives for all, so every warp must have finished with the slot
    mbarrier.arrive(barriers.index(slot), pred=pred)


@gluon.jit
def publish(ring: Ring, count: gl.tensor) -> None:
    """For a writer that has filled a slot with plain stores."""
    _arrive(ring, ring.full, count, True)


@gluon.jit
def release(ring: Ring, count: gl.tensor, pred: gl.tensor = True) -> None:
    _arrive(ring, ring.empty, count, pred)


@gluon.jit
def make_own_ring(buffers: gl.tuple) -> Ring:
    """For a role that fills its own buffers, and so knows when they are free."""
    return Ring(buffers, make_barriers(buffers[0].shape[0], 1), ())


@gluon.jit
def own_slot(ring: Ring, count: gl.tensor) -> gl.tuple:
    """As `reserve`. A barrier must stand between the slot's last read and its refilling."""
    slot, _ = _position(ring, count)
    return contents(ring, count), ring.full.index(slot)
