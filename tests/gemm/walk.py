"""A kernel that writes down each program's work tiles."""

import triton
import triton.language as tl

from octile.kernels.gemm.scheduler import SchedulerParams, count_own_work, locate, next_work


@triton.jit(do_not_specialize=range(2, 13))
def walk(
    found,
    counts,
    m,
    n,
    steps,
    whole,
    slices,
    lead,
    tail,
    first_tail,
    total,
    row,
    column,
    MOST: tl.constexpr,
    SWAPPED: tl.constexpr,
):
    params = SchedulerParams(m, n, steps, whole, slices, lead, tail, first_tail, total, row, column)
    program, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(counts + program, count_own_work(params, program, programs))
    index, place = program, found + program * MOST * 7
    while index < total:
        work = locate(params, index, 1, 1, 2, SWAPPED)
        for field in tl.static_range(7):
            tl.store(place + field, work[field])
        index, place = next_work(params, index, programs), place + 7
