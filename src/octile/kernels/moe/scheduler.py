"""The tile scheduler of a grouped GEMM, for portable and persistent kernels alike.

Only the device knows the groups' lengths. So an earlier kernel cuts each group into row tiles, and lists them:

    entry 0       work tiles │ row tiles │
    entry 1 + i   group      │ first row │ row end        for row tile i

A work tile is one row tile's block of columns. They are rasterized in bands, as a dense GEMM's are, and none is empty.
The list begins with their number, so `count_work_tiles`, `count_own_work` and `next_work` serve as they are.

A single token has no other to share an expert's weights with, so it needs no sort and no list. Each of its assignments
is a row tile of one row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.types import Int32, Pointer
from octile.kernels.gemm.problem import Sizes
from octile.kernels.gemm.scheduler import (
    SchedulerParams,
    Slicing,
    WorkTile,
    count_blocks,
    rasterize,
    scheduler_params,
    with_device_count,
)
from octile.kernels.moe.assignments import Assignments, local_experts
from octile.runtime.plans.slots import smaller

_FIELDS = tl.constexpr(3)
_LISTED_AT_ONCE = tl.constexpr(512)


class TileList(NamedTuple):
    entries: Pointer  # [1 + most, 3] int32
    most: Int32  # row tiles, however the rows fall into groups
    height: Int32  # rows in each; any number
    across: Int32  # work tiles for each


def schedule_groups(
    sizes: Sizes, tile: tuple[int, int, int], like: torch.Tensor, swapped: bool = False
) -> tuple[SchedulerParams, TileList]:
    """The schedule of `sizes.batch` groups with `sizes.m` rows between them, and a list for `list_tiles` to fill.

    `sizes` and `tile` are in the caller's orientation. The result is in the kernel's.
    """
    height = tile[0]
    most, across = (sizes.m + smaller(sizes.batch, sizes.m) * (height - 1)) // height, count_blocks(sizes, tile)[1]
    entries = like.new_empty(1 + most, _FIELDS.value, dtype=torch.int32)
    return with_device_count(_params(most, sizes, tile, swapped), entries), TileList(entries, most, height, across)


def schedule_one_token(sizes: Sizes, tile: tuple[int, int, int], swapped: bool = False) -> SchedulerParams:
    """The schedule of one token's `sizes.m` assignments, for `locate_assignment`."""
    return _params(sizes.m, sizes, tile, swapped)


def _params(row_tiles: int, sizes: Sizes, tile: tuple[int, int, int], swapped: bool) -> SchedulerParams:
    height, width, depth = tile
    padded = (
        Sizes(1, sizes.n, row_tiles * height, sizes.k) if swapped else Sizes(1, row_tiles * height, sizes.n, sizes.k)
    )
    unsplit = Slicing(row_tiles * count_blocks(sizes, tile)[1], 1)
    return scheduler_params(padded, (width, height, depth) if swapped else tile, unsplit)


@triton.jit
def list_tiles(tiles: TileList, starts: tl.tensor, lengths: tl.tensor) -> None:
    """Fill the list from a vector of the groups' first rows, and one of their lengths. One CTA calls this."""
    GROUPS: tl.constexpr = starts.shape[0]
    STEP: tl.constexpr = max(_LISTED_AT_ONCE // GROUPS, 1)
    counts = tl.cdiv(lengths, tiles.height)
    # Groups that overlap, from bad starts, may have more tiles than the list holds, or than an int32 does.
    ends = tl.cumsum(counts.to(tl.int64), 0)
    total = tl.minimum(tl.max(ends), tiles.most).to(tl.int32)
    tl.store(tiles.entries, total * tiles.across)
    tl.store(tiles.entries + 1, total)
    for first in range(0, tl.max(counts), STEP):
        within = first + tl.arange(0, STEP)[None, :]
        numbers, rows = (ends - counts)[:, None] + within, starts[:, None] + within * tiles.height
        entries, exists = tiles.entries + (1 + numbers) * _FIELDS, (within < counts[:, None]) & (numbers < tiles.most)
        tl.store(entries, tl.arange(0, GROUPS)[:, None] + 0 * within, exists)
        tl.store(entries + 1, rows, exists)
        tl.store(entries + 2, tl.minimum(rows + tiles.height, (starts + lengths)[:, None]), exists)


@triton.jit
def locate_in_groups(
    params: SchedulerParams,
    tiles: TileList,
    work: tl.tensor,
    WIDTH: tl.constexpr,
    BAND: tl.constexpr,
    SWAPPED: tl.constexpr = False,
) -> tl.tuple:
    """The `WorkTile` with a given number, whose batch is its group, and the end of its rows of that group.

    WIDTH is a tile's extent along the weights' N. With SWAPPED operands, the group's rows are the tile's columns.
    This creates no tensor, so Gluon kernels can call it too.
    """
    down, across = rasterize(work, tl.load(tiles.entries + 1), tiles.across, BAND)
    entry = tiles.entries + (1 + down) * _FIELDS
    return _work_tile(params, work, tl.load(entry), tl.load(entry + 1), across * WIDTH, SWAPPED), tl.load(entry + 2)


@triton.jit
def locate_assignment(
    params: SchedulerParams,
    assignments: Assignments,
    work: tl.tensor,
    WIDTH: tl.constexpr,
    SWAPPED: tl.constexpr = False,
) -> tl.tuple:
    """As `locate_in_groups`, under `schedule_one_token`. The batch is −1 if the assignment adds nothing."""
    across = params.m_tiles if SWAPPED else params.n_tiles
    row = work // across
    expert = local_experts(assignments, row, assignments.total)
    return _work_tile(params, work, expert, row, work % across * WIDTH, SWAPPED), row + 1


@triton.jit
def _work_tile(
    params: SchedulerParams, work: tl.tensor, group: tl.tensor, row: tl.tensor, column: tl.tensor, SWAPPED: tl.constexpr
) -> WorkTile:
    if SWAPPED:
        row, column = column, row
    return WorkTile(work, 0 * work, group, row, column, 0 * work, params.steps)
