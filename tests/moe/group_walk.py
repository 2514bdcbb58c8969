"""A persistent kernel that writes down the work tiles which the grouped scheduler gives its programs."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.gemm.scheduler import count_own_work, count_work_tiles, next_work
from octile.kernels.moe.scheduler import locate_in_groups


class Config(NamedTuple):
    width: int
    swapped: bool


@triton.jit
def walk(found, tiles, params, config):
    """`found` is `[work tiles, 4]`: a tile's group, row, column and row end."""
    work, programs = tl.program_id(0), tl.num_programs(0)
    for _ in range(count_own_work(params, count_work_tiles(params), work, programs)):
        tile, row_end = locate_in_groups(params, tiles, work, config.width, 2, config.swapped)
        fields = tile.batch, tile.row, tile.column, row_end
        for i in tl.static_range(4):
            tl.store(found + 4 * work + i, fields[i])
        work = next_work(params, work, programs)
