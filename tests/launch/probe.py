"""A kernel that reports how it was launched."""

from typing import NamedTuple

import triton
import triton.language as tl


class Config(NamedTuple):
    clustered: bool


@triton.jit
def probe_kernel(out, first, second, config):
    """Each program stores the bytes between its two counters, the sum of their values, and its cluster's size."""
    row = out + 3 * tl.program_id(0)
    tl.store(row, second.to(tl.int64) - first.to(tl.int64))
    tl.store(row + 1, tl.load(first + 2) + tl.load(second + 1))
    if config.clustered:
        tl.store(row + 2, tl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], tl.int32, False, 1))
    else:
        tl.store(row + 2, 1)
