"""Programmatic dependent launch on sm_90: a kernel is set up while the one before it is still finishing."""

import triton
import triton.language as tl

# A kernel that starts early inherits the last one's split of L1 and shared memory. That slows one that streams through
# L1, so such a kernel starts early only if it is over in about a wave, and the gap before it is most of its time.
FEW_CTAS = 512


@triton.jit
def pdl_wait(LAUNCH_DEPENDENTS: tl.constexpr = True) -> None:
    """Must come before the first access to global memory. It may also let the next kernel start to set up.

    That is a loss if this one fills the GPU and ends raggedly: the next one's programs crowd onto the first processors
    that come free.
    """
    tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    if LAUNCH_DEPENDENTS:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
