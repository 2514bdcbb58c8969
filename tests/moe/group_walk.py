"""A persistent kernel that writes down the work tiles which the grouped scheduler gives its programs."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.moe.scheduler import locate_work, waves_of


class Config(NamedTuple):
    width: int


@triton.jit
def walk(found, schedule, cutting, config):
    """`found` is `[work tiles, 10]`: a `WorkTile`, its row end, and the waves' whole tiles and slices."""
    waves = waves_of(schedule, cutting, tl.num_programs(0))
    for index in range(tl.program_id(0), waves.work_tiles, tl.num_programs(0)):
        work, row_end = locate_work(schedule, waves, index, config.width)
        fields = work + (row_end, waves.whole_tiles, waves.slices)  # noqa: RUF005
        for i in tl.static_range(10):
            tl.store(found + 10 * index + i, fields[i])
