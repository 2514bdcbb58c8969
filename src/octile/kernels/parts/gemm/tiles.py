"""GEMM's work as a numbered list of units, each one slice of K for one tile of the output.

Tiles are walked down the columns of a band a few tiles tall, so that those in flight form a square, and share their
operands in L2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.gemm.problem import Sizes


class Grid(NamedTuple):
    m_tiles: Any
    n_tiles: Any
    steps: Any  # blocks of K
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


def grid_of(sizes: Sizes, tile: tuple[int, int, int], slices: int) -> Grid:
    m_tiles, n_tiles, steps = (-(-size // block) for size, block in zip(sizes[1:], tile, strict=True))
    units = sizes.batch * m_tiles * n_tiles * slices
    return Grid(m_tiles, n_tiles, steps, slices, units, (m_tiles - 1) * tile[0], (n_tiles - 1) * tile[1])


@triton.jit
def locate(grid: Grid, unit: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr) -> Unit:
    tile, part = unit // grid.slices, unit % grid.slices
    batch, index = tile // (grid.m_tiles * grid.n_tiles), tile % (grid.m_tiles * grid.n_tiles)
    top = index // grid.n_tiles // BAND * BAND
    height = tl.minimum(grid.m_tiles - top, BAND)
    index -= top * grid.n_tiles
    row = tl.minimum((top + index % height) * BLOCK_M, grid.last_row)
    column = tl.minimum(index // height * BLOCK_N, grid.last_column)
    each, longer = grid.steps // grid.slices, grid.steps % grid.slices  # the first slices take one step more
    step = part * each + tl.minimum(part, longer)
    return Unit(tile, part, batch, row, column, step, step + each + (part < longer).to(tl.int32))
