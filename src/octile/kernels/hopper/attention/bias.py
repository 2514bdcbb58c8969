"""A consumer's way to its block of the bias.

TMA would want aligned rows, and a fragment's own layout would fetch four bytes from each of eight lines. So a warp
reads along rows, while Q·K runs, and the block then changes hands through shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.fragments import ROWS
from octile.kernels.parts.attention.bias import ByScore, load_bias
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.tiles import Tile


@gluon.constexpr_function
def _along_rows(keys: int, vector: int, one_row: bool) -> gl.BlockedLayout:
    threads = min(keys // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // threads, threads], [1, 4] if one_row else [4, 1], [1, 0])


@gluon.jit
def start_bias(bias: ByScore, tile: Tile, row: gl.tensor, key: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    if len(bias) == 0:
        return 0.0
    else:
        layout: gl.constexpr = _along_rows(KEYS, bias.vector, bias.one_row)
        rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, KEYS, gl.SliceLayout(0, layout))
        return load_bias(bias, tile, Block(row, key, rows[:, None], columns[None, :]))
