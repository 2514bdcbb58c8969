"""Warpgroups take turns to issue their wgmmas, so that one's arithmetic runs under another's matrix products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0, one for each role


@gluon.constexpr_function
def _instruction(operation: str, barrier: int) -> str:
    return f"bar.{operation} {barrier}, 256; mov.u32 $0, 0;"  # 256 threads: the group that waits and the one before


@gluon.jit
def _named_barrier(OPERATION: gl.constexpr, GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_instruction(OPERATION, _FIRST_BARRIER + GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def await_turn(GROUP: gl.constexpr) -> None:
    _named_barrier("sync", GROUP)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    _named_barrier("arrive", (GROUP + 1) % GROUPS)
