"""TMA multicast, wgmmas of any width and fewer barriers, by comments in the PTX that `runtime/compile/ptx.py` acts on.

Gluon's tensors are powers of two, but a wgmma may be any multiple of 8 wide. And Gluon has multicast only from Triton
3.7, for a program whose every tensor is spread over a whole cluster. Here each CTA stays a program of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_SYNC = gl.constexpr(
    "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
)


@gluon.constexpr_function
def _statement(*words: object) -> str:
    return " ".join(map(str, words)) + "\nmov.u32 $0, 0;"


@gluon.jit
def _emit(STATEMENT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(STATEMENT, "=r", [], gl.int32, False, 1)


@gluon.jit
def begin_narrow(WIDTH: gl.constexpr) -> None:
    """Until `end_narrow`, wgmmas read only B's first WIDTH columns. The accumulator's others must never be used."""
    _emit(_statement("// begin narrow", WIDTH))


@gluon.jit
def end_narrow() -> None:
    _emit(_statement("// end narrow"))


@gluon.jit
def begin_cluster() -> None:
    """Until `end_cluster`, a TMA load fills the buffers of both CTAs of a pair, and an arrival is at the other's."""
    _emit(_statement("// begin cluster"))


@gluon.jit
def end_cluster() -> None:
    _emit(_statement("// end cluster"))


@gluon.jit
def begin_unsynced() -> None:
    """Until `end_unsynced`, Triton's barriers are dropped. It puts one between any two uses of mbarriers."""
    _emit(_statement("// begin unsynced"))


@gluon.jit
def end_unsynced() -> None:
    _emit(_statement("// end unsynced"))


@gluon.jit
def cluster_sync() -> None:
    """Wait until the other CTA's mbarriers exist. Every warp of both must call this, so no role may leave one idle."""
    _emit(_statement(_SYNC))
