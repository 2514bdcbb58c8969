"""GEMM's work as a numbered list of units, each a tile of the output or one slice of a tile's K.

Tiles are walked down the columns of a band a few tiles tall, so that those in flight form a square, and share their
operands in L2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.gemm.problem import Sizes


class Slicing(NamedTuple):
    """The first tiles stay whole, and each of the others is cut along K. So a last, thin wave can fill the GPU."""

    whole_tiles: int
    slices: int


class Grid(NamedTuple):
    m_tiles: Any
    n_tiles: Any
    steps: Any  # blocks of K
    whole_tiles: Any
    slices: Any
    units: Any
    last_row: Any  # where the last tiles begin
    last_column: Any


class Unit(NamedTuple):
    tile: Any
    slice: Any
    batch: Any
    row: Any
    column: Any
    step: Any
    step_end: Any


def count_blocks(sizes: Sizes, tile: tuple[int, int, int]) -> list[int]:
    """Along M, N and K."""
    return [-(-size // block) for size, block in zip(sizes[1:], tile, strict=True)]


def grid_of(sizes: Sizes, tile: tuple[int, int, int], slicing: Slicing) -> Grid:
    m_tiles, n_tiles, steps = count_blocks(sizes, tile)
    whole_tiles, slices = slicing
    units = whole_tiles + (sizes.batch * m_tiles * n_tiles - whole_tiles) * slices
    return Grid(m_tiles, n_tiles, steps, whole_tiles, slices, units, (m_tiles - 1) * tile[0], (n_tiles - 1) * tile[1])


@triton.jit
def locate(grid: Grid, unit: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr) -> Unit:
    tile, part, step, step_end = unit, 0 * unit, 0 * unit, grid.steps
    if unit >= grid.whole_tiles:
        tile = grid.whole_tiles + (unit - grid.whole_tiles) // grid.slices
        part = (unit - grid.whole_tiles) % grid.slices
        each, longer = grid.steps // grid.slices, grid.steps % grid.slices  # the first slices take one step more
        step = part * each + tl.minimum(part, longer)
        step_end = step + each + (part < longer).to(tl.int32)
    # Nothing moves until the first unit is located, and it seldom needs these divisions.
    batch, index, top = 0 * tile, tile, 0 * tile
    if index >= grid.m_tiles * grid.n_tiles:
        batch, index = tile // (grid.m_tiles * grid.n_tiles), tile % (grid.m_tiles * grid.n_tiles)
    if index // BAND >= grid.n_tiles:
        top = index // BAND // grid.n_tiles * BAND
    height = tl.minimum(grid.m_tiles - top, BAND)
    index -= top * grid.n_tiles
    row = tl.minimum((top + index % height) * BLOCK_M, grid.last_row)
    column = tl.minimum(index // height * BLOCK_N, grid.last_column)
    return Unit(tile, part, batch, row, column, step, step_end)
