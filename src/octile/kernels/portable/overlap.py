"""Programmatic dependent launch on sm_90: a kernel is set up while the one before it is still finishing."""

import triton
import triton.language as tl

# A kernel that starts early inherits the last one's split of L1 and shared memory. That slows one that streams through
# L1, so such a kernel starts early only if it is over in about a wave, and the gap before it is most of its time.
FEW_PROGRAMS = 512


@triton.jit
def await_previous_kernel() -> None:
    """Must come before the first access to global memory. It also lets the next kernel start to set up."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
