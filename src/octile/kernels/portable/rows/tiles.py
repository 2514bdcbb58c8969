"""Which elements a program owns, and how it reaches them.

A row is a run of groups: those that share a scale, or else a single one. Triton's blocks are powers of two, so a tile
is cut into pieces `[rows, groups, columns]`. A band is `groups` groups, and it takes `chunks` pieces to cross them:

    |            band 0             |            band 1             |     width 1,536 in groups of 384,
    |    group 0    |    group 1    |    group 2    |    group 3    |     with groups=2, columns=128,
    |  0    1    2  |  0    1    2  |  3    4    5  |  3    4    5  |     chunks=3 and bands=2
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.strided import Strided, row_pointers


class Config(NamedTuple):
    rows: int
    groups: int
    columns: int
    chunks: int
    bands: int
    held: bool  # in registers, from the first pass to the last
    warps: int
    cut: bool = False  # a row that has one scale, or none, is cut into groups only to share it among programs
    pdl: bool = False


class Grid(NamedTuple):
    rows: Any  # in each batch entry
    width: Any  # of the result
    group: Any  # columns in each group but perhaps the last
    row_blocks: Any
    sections: Any  # programs that share a row
    items: Any


class Tile(NamedTuple):
    block: Any  # of rows, counted through the whole batch
    section: Any
    sections: Any
    batch: Any
    rows: Any  # [rows, 1, 1]
    groups: Any  # [1, groups, 1]: those of the first band
    width: Any  # [rows, 1, 1]: 0 for rows past the last
    group: Any


@triton.jit
def locate(grid: Grid, item: tl.tensor, config: Config) -> Tile:
    block, section = item // grid.sections, item % grid.sections
    rows = (block % grid.row_blocks).to(tl.int64) * config.rows + tl.arange(0, config.rows)[:, None, None]
    groups = section * config.bands * config.groups + tl.arange(0, config.groups)[None, :, None]
    width = (rows < grid.rows).to(tl.int32) * grid.width
    return Tile(block, section, grid.sections, block // grid.row_blocks, rows, groups, width, grid.group)


@triton.jit
def groups_of(tile: Tile, band: int, config: Config) -> tl.tuple:
    """A band's groups, and how many columns each has in each row: none or fewer if it does not exist."""
    groups = tile.groups + band * config.groups
    return groups, tl.minimum(tile.width - groups * tile.group, tile.group)


@triton.jit
def columns_of(tile: Tile, piece: int, config: Config, spread: tl.constexpr = 1) -> tl.tuple:
    """A piece's columns, and which of its elements exist, in a tensor `spread` times as wide as the result.

    Both have the whole piece's shape. So has whatever is loaded with them, which spares Triton a change of layout.
    """
    band = piece // config.chunks
    chunk = piece - band * config.chunks  # the interpreter has no `int % constexpr`
    groups, sizes = groups_of(tile, band, config)
    within = chunk * config.columns * spread + tl.arange(0, config.columns * spread)[None, None, :]
    return tl.broadcast(groups * tile.group * spread + within, within < sizes * spread)


@triton.jit
def zeros(dtype: tl.constexpr, config: Config) -> tl.tensor:
    return tl.zeros([config.rows, config.groups, config.columns], dtype)


@triton.jit
def _pointers(tensor: Strided, tile: Tile, columns: tl.tensor) -> tl.tensor:
    return row_pointers(tensor, tile.batch, 0, tile.rows) + columns.to(tl.int64) * tensor.column


@triton.jit
def load(tensor: Strided, tile: Tile, piece: int, config: Config, spread: tl.constexpr = 1) -> tl.tensor:
    columns, inside = columns_of(tile, piece, config, spread)
    return tl.load(_pointers(tensor, tile, columns), inside, 0.0)


@triton.jit
def store(tensor: Strided, values: tl.tensor, tile: Tile, piece: int, config: Config) -> None:
    columns, inside = columns_of(tile, piece, config)
    tl.store(_pointers(tensor, tile, columns), values, inside)
