"""The tile scheduler of a grouped GEMM, for portable and persistent kernels alike.

Only the device knows the groups' lengths. So an earlier kernel cuts each group into row tiles, gathers those into bands
of about equal height, and lists them:

    entry 0       row tiles │
    entry 1 + i   group     │ first row tile │ row tiles │ first row │ row end of the group      of row tile i's band

A tile is one row tile's block of columns, and none is empty. They are numbered down each band and then across it, as a
dense GEMM's are, so tiles that read the same weights run together. A persistent kernel cuts the tiles of a last, thin
wave along K, and that too is decided on the device.

A single token has no other to share an expert's weights with, so it needs no sort and no list. Each of its assignments
is a row tile of one row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.types import Int32, Maybe, Pointer
from octile.kernels.gemm.problem import Sizes
from octile.kernels.gemm.scheduler import WorkTile, count_blocks
from octile.kernels.moe.assignments import Assignments, local_experts
from octile.runtime.plans.slots import smaller

_FIELDS = tl.constexpr(5)
_LISTED_AT_ONCE = tl.constexpr(512)


class TileList(NamedTuple):
    entries: Pointer  # [1 + most, 5] int32
    most: Int32  # row tiles, however the rows fall into groups
    height: Int32  # rows in each; any number
    band: Int32  # row tiles, at most


class Schedule(NamedTuple):
    tiles: Maybe[TileList]  # or None, for one token's `assignments`
    assignments: Maybe[Assignments]
    across: Int32  # tiles for each row tile
    steps: Int32  # blocks of K

    @property
    def most_row_tiles(self) -> int:
        return self.assignments.total if self.tiles is None else self.tiles.most


def schedule_of(
    sizes: Sizes, tile: tuple[int, int, int], band: int, one_token: Assignments | None, like: torch.Tensor
) -> Schedule:
    """The schedule of `sizes.batch` groups with `sizes.m` rows between them. `list_tiles` must fill its list."""
    height, (_, across, steps) = tile[0], count_blocks(sizes, tile)
    if one_token is not None:
        return Schedule(None, one_token, across, steps)
    most = (sizes.m + smaller(sizes.batch, sizes.m) * (height - 1)) // height
    entries = like.new_empty(1 + most, _FIELDS.value, dtype=torch.int32)
    return Schedule(TileList(entries, most, height, band), None, across, steps)


@triton.jit
def list_tiles(tiles: TileList, starts: tl.tensor, lengths: tl.tensor) -> None:
    """Fill the list from a vector of the groups' first rows, and one of their lengths. One CTA calls this."""
    GROUPS: tl.constexpr = starts.shape[0]
    STEP: tl.constexpr = max(_LISTED_AT_ONCE // GROUPS, 1)
    counts = tl.cdiv(lengths, tiles.height)
    # Groups that overlap, from bad starts, may have more tiles than the list holds, or than an int32 does.
    ends = tl.cumsum(counts.to(tl.int64), 0)
    tl.store(tiles.entries, tl.minimum(tl.max(ends), tiles.most).to(tl.int32))
    in_band = tl.cdiv(tl.maximum(counts, 1), tl.cdiv(tl.maximum(counts, 1), tiles.band))[:, None]
    for first in range(0, tl.max(counts), STEP):
        within = first + tl.arange(0, STEP)[None, :]
        numbers, top = (ends - counts)[:, None] + within, within // in_band * in_band
        entries, exists = tiles.entries + (1 + numbers) * _FIELDS, (within < counts[:, None]) & (numbers < tiles.most)
        tl.store(entries, tl.arange(0, GROUPS)[:, None] + 0 * within, exists)
        tl.store(entries + 1, numbers.to(tl.int32) - within + top, exists)
        tl.store(entries + 2, tl.minimum(counts[:, None] - top, in_band), exists)
        tl.store(entries + 3, starts[:, None] + top * tiles.height, exists)
        tl.store(entries + 4, (starts + lengths)[:, None] + 0 * within, exists)


# --- These create no tensor, so Gluon kernels can call them too. Under PDL they must come after `pdl_wait`.


@triton.jit
def count_tiles(schedule: Schedule) -> tl.tensor:
    return (schedule.assignments.total if schedule.tiles is None else tl.load(schedule.tiles.entries)) * schedule.across


@triton.jit
def locate_tile(schedule: Schedule, tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A whole tile as a `WorkTile` whose batch is its group, and the end of its rows.

    An assignment that adds nothing has no rows, and one step of group 0.
    """
    down = tile // schedule.across
    if schedule.tiles is None:
        expert, across = local_experts(schedule.assignments, down, down + 1), tile % schedule.across
        group, row, row_end = tl.maximum(expert, 0), down, tl.where(expert < 0, down, down + 1)
        steps = tl.where(expert < 0, 1, schedule.steps)
    else:
        entry = schedule.tiles.entries + (1 + down) * _FIELDS
        group, within, tall = tl.load(entry), tile - tl.load(entry + 1) * schedule.across, tl.load(entry + 2)
        row, across = tl.load(entry + 3) + within % tall * schedule.tiles.height, within // tall
        row_end, steps = tl.minimum(row + schedule.tiles.height, tl.load(entry + 4)), schedule.steps
    return WorkTile(tile, 0 * tile, group, row, across * WIDTH, 0 * tile, steps), row_end


class Cutting(NamedTuple):
    """When to cut a last wave's tiles along K."""

    most_tiles: Int32  # in such a wave; at most half of the programs
    most_slices: Int32  # no more than there are steps


class Waves(NamedTuple):
    """The work tiles of a persistent kernel: the whole tiles, and then each slice of the others."""

    whole_tiles: Int32
    slices: Int32
    work_tiles: Int32


@triton.jit
def waves_of(schedule: Schedule, cutting: Cutting, programs: tl.tensor) -> Waves:
    """Without a `Cutting`, no tile is cut."""
    tiles = count_tiles(schedule)
    cut, slices = 0 * tiles, 1 + 0 * tiles
    if len(cutting) > 0:
        last = tiles % programs
        if last > 0 and last <= cutting.most_tiles:
            cut, slices = last, tl.minimum(programs // last, cutting.most_slices)
    return Waves(tiles - cut, slices, tiles - cut + cut * slices)


@triton.jit
def locate_work(schedule: Schedule, waves: Waves, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """As `locate_tile`, for the work tile with a given number."""
    tile, part, step, step_end = index, 0 * index, 0 * index, schedule.steps
    if index >= waves.whole_tiles:
        tile = waves.whole_tiles + (index - waves.whole_tiles) // waves.slices
        part = (index - waves.whole_tiles) % waves.slices
        step, step_end = part * schedule.steps // waves.slices, (part + 1) * schedule.steps // waves.slices
    whole, row_end = locate_tile(schedule, tile, WIDTH)
    step_end = tl.minimum(step_end, step + whole.step_end)
    return WorkTile(tile, part, whole.batch, whole.row, whole.column, step, step_end), row_end
