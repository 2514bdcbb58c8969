"""The kernel behind `quantize` and the norms: read rows, normalize or activate them, find their scales, write codes.

Each of those passes runs over a tile's pieces. If the tile is held in registers, its loops are unrolled, since only a
constant can index them. A row too wide for one CTA's registers is cut into sections, whose CTAs reduce across a
workspace. Where that cannot be, the loops are true loops, and each reads the tile again, from L2.

A row is a run of groups: those that share a scale, or else a single one. Triton's blocks are powers of two, so a tile
is cut into pieces `[rows, groups, columns]`. A band is `groups` groups, and it takes `chunks` pieces to cross them:

    |            band 0             |            band 1             |     width 1,536 in groups of 384,
    |    group 0    |    group 1    |    group 2    |    group 3    |     with groups=2, columns=128,
    |  0    1    2  |  0    1    2  |  3    4    5  |  3    4    5  |     chunks=3 and bands=2
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.activations import Gating, activate
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Constexpr, Float32, Function, Int32, Long, Maybe, Pointer, Tensor


class Config(NamedTuple):
    rows: int
    groups: int
    columns: int
    chunks: int
    bands: int
    held: bool  # in registers, from the first pass to the last
    warps: int
    cut: bool = False  # a row that has one scale, or none, is cut into groups only to share it among CTAs
    pdl: bool = False


class Grid(NamedTuple):
    rows: Long  # in each batch entry
    width: Int32  # of the result
    group: Int32  # columns in each group but perhaps the last
    row_blocks: Int32
    sections: Int32  # CTAs that share a row
    items: Int32


class Tile(NamedTuple):
    block: Int32  # of rows, counted through the whole batch
    section: Int32
    sections: Int32
    batch: Int32
    rows: Tensor  # [rows, 1, 1] int64
    groups: Tensor  # [1, groups, 1] int32: those of the first band
    width: Tensor  # [rows, 1, 1] int32: 0 for rows past the last
    group: Int32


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


# --- The cross-CTA reduction of a very wide row's sums and amax.
#
# Each CTA posts its value with a flag beside it, and reads the others' once all have landed. The launch is cooperative,
# and its grid is a multiple of a row's sections, so those always run side by side and the wait cannot deadlock.

MOST_SECTIONS = tl.constexpr(32)
MEAN, VARIANCE, MAXIMUM = map(tl.constexpr, range(3))
_TOPICS = tl.constexpr(3)
_POSTED = tl.constexpr(1 << 32)


def empty_workspace(items: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(items * _TOPICS.value, dtype=torch.int64)


@triton.jit
def all_gather(workspace: tl.tensor, tile: Tile, ours: tl.tensor, TOPIC: tl.constexpr) -> tl.tensor:
    """Every section's value, and then zeros, as `[1, 1, MOST_SECTIONS]`. `ours` is `[1, 1, 1]`, of 32 bits."""
    sections = tl.arange(0, MOST_SECTIONS)[None, None, :]
    posts = workspace + (tile.block.to(tl.int64) * _TOPICS + TOPIC) * tile.sections + sections
    tl.store(posts, ours.to(tl.uint32, bitcast=True).to(tl.int64) | _POSTED, sections == tile.section)
    theirs = tl.load(posts, sections < tile.sections, _POSTED, volatile=True)
    while tl.min(theirs) == 0:
        theirs = tl.load(posts, sections < tile.sections, _POSTED, volatile=True)
    return theirs.to(tl.uint32).to(ours.dtype, bitcast=True)


# --- The kernel and its passes.


class Operands(NamedTuple):
    """The kernel's tensors and options. Whatever is None compiles out."""

    x: Strided  # [batch, rows, spread × width]
    up: Maybe[Strided]  # [batch, rows, width]: the second half of a gated input, of which x is then the first
    residual: Maybe[Strided]  # [batch, rows, width]
    sum: Maybe[Strided]  # [batch, rows, width]
    weight: Maybe[Strided]  # [width]
    bias: Maybe[Strided]  # [width]
    keep: Maybe[Strided]  # [batch, rows, width]
    out: Strided  # [batch, rows, width]
    workspace: Maybe[Pointer]  # [row blocks, 3, sections] int64, for `all_gather`
    eps: Maybe[Float32]
    quantizer: Maybe[Quantizer]
    gating: Maybe[Gating]
    centered: Constexpr[bool]
    activation: Maybe[Function]
    spread: Constexpr[int]  # columns of x for each column of the result: 2 if gates and ups are interleaved


@triton.jit
def rows_kernel(operands: Operands, grid: Grid, config: Config) -> None:
    if config.pdl:
        pdl_wait()
    if operands.workspace is None:
        _process(operands, locate(grid, tl.program_id(0), config), grid, config)
    else:
        for item in range(tl.program_id(0), grid.items, tl.num_programs(0)):
            _process(operands, locate(grid, item, config), grid, config)


@triton.jit
def _process(operands: Operands, tile: Tile, grid: Grid, config: Config) -> None:
    HELD: tl.constexpr = config.bands * config.chunks if config.held else 0
    inputs: tl.tuple = ()
    for piece in tl.static_range(HELD):
        inputs += (_read(operands, tile, piece, config),)

    moments = () if operands.weight is None else _moments(inputs, operands, tile, grid.width, config)
    results: tl.tuple = ()
    for piece in tl.static_range(HELD):
        results += (_finish(inputs[piece], moments, operands, operands.keep, tile, piece, config),)

    for band in (tl.static_range if config.held else range)(config.bands):
        if operands.quantizer is not None:
            scale = _scale(results, moments, operands, tile, band, config)
        for piece in (tl.static_range if config.held else range)(band * config.chunks, (band + 1) * config.chunks):
            z = _result(results, moments, operands, operands.keep, tile, piece, config).to(tl.float32)
            if operands.quantizer is not None:
                z = encode(operands.quantizer, z, scale, operands.out.pointer.dtype.element_ty)
            store(operands.out, z, tile, piece, config)


@triton.jit
def _read(operands: Operands, tile: Tile, piece: int, config: Config) -> tl.tensor:
    """A piece of x, plus the residual. Gates and ups come out interleaved, in whichever order they are stored."""
    x = load(operands.x, tile, piece, config, operands.spread)
    if operands.up is not None:
        x = tl.interleave(x, load(operands.up, tile, piece, config))
    if operands.residual is not None:
        x = x.to(tl.float32) + load(operands.residual, tile, piece, config).to(tl.float32)
    return x


@triton.jit
def _input(inputs: tl.tuple, operands: Operands, tile: Tile, piece: int, config: Config) -> tl.tensor:
    return (inputs[piece] if config.held else _read(operands, tile, piece, config)).to(tl.float32)


@triton.jit
def _result(
    results: tl.tuple, moments: tl.tuple, operands: Operands, keep: Strided, tile: Tile, piece: int, config: Config
) -> tl.tensor:
    if config.held:
        return results[piece]
    else:
        return _finish(_input((), operands, tile, piece, config), moments, operands, keep, tile, piece, config)


@triton.jit
def _row_mean(terms: tl.tensor, width: tl.tensor, workspace: tl.tensor, tile: Tile, TOPIC: tl.constexpr) -> tl.tensor:
    total = tl.sum(tl.sum(terms, 2, keep_dims=True), 1, keep_dims=True)
    if workspace is not None:
        total = tl.sum(all_gather(workspace, tile, total, TOPIC), 2, keep_dims=True)
    return tl.div_rn(total, tl.cast(width, tl.float32))


@triton.jit
def _moments(inputs: tl.tuple, operands: Operands, tile: Tile, width: tl.tensor, config: Config) -> tl.tuple:
    """Each row's center, and the inverse of its deviation from that. This pass also writes x + residual.

    The mean has a pass to itself, because mean(x²) − mean(x)² loses the variance's digits to a large mean.
    """
    center = tl.cast(0, tl.float32)
    if operands.centered:
        terms = zeros(tl.float32, config)
        for piece in (tl.static_range if config.held else range)(config.bands * config.chunks):
            terms += _input(inputs, operands, tile, piece, config)
        center = _row_mean(terms, width, operands.workspace, tile, MEAN)

    squares = zeros(tl.float32, config)
    for piece in (tl.static_range if config.held else range)(config.bands * config.chunks):
        x = _input(inputs, operands, tile, piece, config)
        if operands.sum is not None:
            store(operands.sum, x, tile, piece, config)
        if operands.centered:
            x = tl.where(columns_of(tile, piece, config)[1], x - center, 0.0)
        squares += x * x
    return center, tl.rsqrt(_row_mean(squares, width, operands.workspace, tile, VARIANCE) + operands.eps)


@triton.jit
def _finish(
    x: tl.tensor, moments: tl.tuple, operands: Operands, keep: Strided, tile: Tile, piece: int, config: Config
) -> tl.tensor:
    """Normalize or activate a piece, and smooth it. With none of these to do, it keeps its dtype."""
    columns, inside = columns_of(tile, piece, config)
    if operands.weight is not None:
        center, inverse_deviation = moments
        x = (x.to(tl.float32) - center) * inverse_deviation * load(operands.weight, tile, piece, config).to(tl.float32)
        if operands.bias is not None:
            x += load(operands.bias, tile, piece, config).to(tl.float32)
        if keep is not None:
            store(keep, x, tile, piece, config)
    if operands.activation is not None:  # it takes a matrix, as in a GEMM
        x = x.to(tl.float32).reshape([config.rows * config.groups, x.shape[2]])
        x = activate(x, operands.activation, operands.gating).reshape(inside.shape)
    if operands.quantizer is not None:
        if operands.quantizer.smoothed:
            x = x.to(tl.float32) * smoothing(operands.quantizer, columns, tile.width)
        if operands.quantizer.smoothed or operands.centered or operands.activation is not None:
            x = tl.where(inside, x, 0.0)  # the padding is no longer zero, and must not reach a scale
    return x


@triton.jit
def _larger_magnitudes(largest: tl.tensor, z: tl.tensor) -> tl.tensor:
    """The elementwise amax. 16-bit values are compared as they are, since upcasting would double their registers."""
    bits: tl.constexpr = tl.int32 if z.dtype == tl.float32 else tl.int16
    unsigned = magnitudes(z) if bits == tl.int32 else z.to(bits, bitcast=True) & 0x7FFF
    return tl.maximum(largest.to(bits, bitcast=True), unsigned).to(z.dtype, bitcast=True)


@triton.jit
def _scale(
    results: tl.tuple, moments: tl.tuple, operands: Operands, tile: Tile, band: int, config: Config
) -> tl.tensor:
    """The scales of a band's groups. Dynamic ones are also written."""
    if operands.quantizer.static:
        return static_scale(operands.quantizer)
    else:
        largest = zeros(results[0].dtype if config.held else tl.float32, config)
        for piece in (tl.static_range if config.held else range)(band * config.chunks, (band + 1) * config.chunks):
            largest = _larger_magnitudes(largest, _result(results, moments, operands, None, tile, piece, config))
        largest = tl.max(magnitudes(largest.to(tl.float32)), 2, keep_dims=True)
        groups, sizes = groups_of(tile, band, config)
        if config.cut:
            largest = tl.max(all_gather(operands.workspace, tile, largest, MAXIMUM), 2, keep_dims=True)
            sizes = tl.where(groups == 0, sizes, 0)
        scale = dynamic_scale(operands.quantizer, largest)
        store_scale(operands.quantizer, tile.batch, tile.rows, groups, scale, sizes > 0)
        return scale
