"""GEMM's tile scheduler. A work tile is a tile of the output, or under split-K one slice of a tile's K.

Tiles are rasterized down the columns of a band a few tiles tall (the swizzle), so that those in flight form a square
and share their operands in L2.

The tiles of a last, thin wave are cut along K. Stream-K would start each CTA at a different k, and so lose that
sharing. Here all tiles are cut at the same places, and the CTAs that get no slice take the tiles' tails, several each:

    CTA 0   │ a whole tile        │ tile A              │
    CTA 1   │ a whole tile        │ tile B              │
    CTA 2   │ a whole tile        │ A's tail │ B's tail │
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.types import Int32
from octile.kernels.gemm.problem import Sizes


class Slicing(NamedTuple):
    """Split-K for the last wave: the first `whole_tiles` stay whole, and each of the others is cut along K."""

    whole_tiles: int
    slices: int
    lead: int = 0  # steps by which the first slice is longer, so that the others' partials are ready when it ends
    tail: int = 0  # steps in one more slice, for a persistent kernel's spare CTAs


class SchedulerParams(NamedTuple):
    m_tiles: Int32
    n_tiles: Int32
    steps: Int32  # blocks of K
    whole_tiles: Int32
    slices: Int32  # apart from a tail
    lead: Int32
    tail: Int32
    first_tail: Int32  # its number among the work tiles
    work_tiles: Int32
    last_row: Int32  # where the last tiles begin
    last_column: Int32


class WorkTile(NamedTuple):
    tile: Int32  # the output tile's number
    slice: Int32
    batch: Int32
    row: Int32
    column: Int32
    step: Int32  # its first block of K
    step_end: Int32


def count_blocks(sizes: Sizes, tile: tuple[int, int, int]) -> list[int]:
    """The number of tiles along M, N and K."""
    return [-(-size // block) for size, block in zip(sizes[1:], tile, strict=True)]


def scheduler_params(sizes: Sizes, tile: tuple[int, int, int], slicing: Slicing) -> SchedulerParams:
    m_tiles, n_tiles, steps = count_blocks(sizes, tile)
    cut = sizes.batch * m_tiles * n_tiles - slicing.whole_tiles
    first_tail = slicing.whole_tiles + cut * slicing.slices
    work_tiles = first_tail + cut if slicing.tail else first_tail
    last = (m_tiles - 1) * tile[0], (n_tiles - 1) * tile[1]
    return SchedulerParams(m_tiles, n_tiles, steps, *slicing, first_tail, work_tiles, *last)


def count_slices(slicing: Slicing | SchedulerParams) -> int:
    """Into how many work tiles each cut tile goes."""
    return slicing.slices + 1 if slicing.tail else slicing.slices


@triton.jit
def count_own_work(params: SchedulerParams, program: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """How many work tiles one of so many persistent programs gets."""
    count = tl.cdiv(tl.minimum(params.work_tiles, params.first_tail) - program, programs)
    spare = params.whole_tiles + programs - params.first_tail
    if params.tail > 0 and program >= programs - spare:
        count += tl.cdiv(params.work_tiles - params.whole_tiles - program, spare)
    return count


@triton.jit
def next_work(params: SchedulerParams, work: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """A persistent program's next work tile. Its first is its own number."""
    if work < params.whole_tiles or params.tail == 0:
        work += programs
    elif work < params.first_tail:
        work = params.work_tiles
    else:
        work += params.whole_tiles + programs - params.first_tail
    return work


@triton.jit
def rasterize(index: tl.tensor, tall: tl.tensor, wide: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """How far down and across a tile lies, in a grid of `tall` by `wide` tiles that is walked in bands."""
    top = 0 * index
    if index // BAND >= wide:
        top = index // BAND // wide * BAND
    height = tl.minimum(tall - top, BAND)
    index -= top * wide
    return top + index % height, index // height


@triton.jit
def locate(
    params: SchedulerParams,
    work: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BAND: tl.constexpr,
    SWAPPED: tl.constexpr = False,
) -> WorkTile:
    """The work tile with a given number.

    With SWAPPED operands the bands are turned too. Tiles that wait for the same weights then stay on neighbouring CTAs,
    which is up to an eighth faster.
    """
    tile, part, step, step_end = work, 0 * work, 0 * work, params.steps
    if work >= params.first_tail:
        tile, part, step = params.whole_tiles + work - params.first_tail, params.slices, params.steps - params.tail
    elif work >= params.whole_tiles:
        tile = params.whole_tiles + (work - params.whole_tiles) // params.slices
        part = (work - params.whole_tiles) % params.slices
        shared = params.steps - params.lead - params.tail
        each, longer = shared // params.slices, shared % params.slices  # the first slices take one step more
        step = tl.where(part == 0, 0, params.lead + part * each + tl.minimum(part, longer))
        step_end = params.lead + (part + 1) * each + tl.minimum(part + 1, longer)
    # Nothing moves until the first work tile is located, and it seldom needs these divisions.
    batch, index = 0 * tile, tile
    if index >= params.m_tiles * params.n_tiles:
        batch, index = tile // (params.m_tiles * params.n_tiles), tile % (params.m_tiles * params.n_tiles)
    tall, wide = (params.n_tiles, params.m_tiles) if SWAPPED else (params.m_tiles, params.n_tiles)
    down, across = rasterize(index, tall, wide, BAND)
    row = tl.minimum((across if SWAPPED else down) * BLOCK_M, params.last_row)
    column = tl.minimum((down if SWAPPED else across) * BLOCK_N, params.last_column)
    return WorkTile(tile, part, batch, row, column, step, step_end)
