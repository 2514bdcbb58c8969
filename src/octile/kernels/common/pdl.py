"""Programmatic dependent launch (PDL) on sm_90: a kernel runs its prologue while the one before it is finishing."""

import triton
import triton.language as tl

# Under PDL a kernel inherits the previous one's split of L1 and shared memory, which slows one that streams through L1.
# Such a kernel uses PDL only if it is over in about a wave, so that the gap before it is most of its time.
FEW_CTAS = 512


@triton.jit
def pdl_wait(LAUNCH_DEPENDENTS: tl.constexpr = True) -> None:
    """Wait for the previous kernel's results. This must come before the first access to global memory.

    With LAUNCH_DEPENDENTS the next kernel may then start its prologue. That is a loss if this kernel fills the GPU and
    its CTAs end at different times, because the next one's CTAs crowd onto the first SMs that come free.
    """
    tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    if LAUNCH_DEPENDENTS:
        pdl_launch_dependents()


@triton.jit
def pdl_launch_dependents() -> None:
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
