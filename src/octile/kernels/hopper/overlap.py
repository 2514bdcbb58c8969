"""Programmatic dependent launch: a kernel sets itself up while the one before it on the stream is still finishing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def await_previous_kernel() -> None:
    """Must come before the first access to global memory. It also lets the next kernel start to set up."""
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1
    )
