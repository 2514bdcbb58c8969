"""A consumer's way to its block of the bias.

TMA would want aligned rows, and a fragment's own layout would fetch four bytes from each of eight lines. So the warps
copy along rows into a buffer of their own, while Q·K runs, and read it back as a fragment.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.hopper.fragments import ROWS, column_each, spread
from octile.kernels.hopper.renames import copy_async
from octile.kernels.parts.attention.bias import ByScore, elements_of, load_bias
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.tiles import Tile


@gluon.constexpr_function
def _along_rows(keys: int, vector: int) -> gl.BlockedLayout:
    threads = min(keys // vector, 16)  # more would give each thread too many rows to keep pointers to
    return gl.BlockedLayout([1, vector], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def bias_buffer(bias: ByScore, KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    if len(bias) == 0 or bias.one_row:
        return 0
    else:
        dtype: gl.constexpr = bias.tensor.pointer.dtype.element_ty
        layout: gl.constexpr = gl.SwizzledSharedLayout(128 // dtype.primitive_bitwidth, 1, 8, [1, 0])
        return gl.allocate_shared_memory(dtype, [ROWS, KEYS], layout)


@gluon.jit
def start_bias(
    bias: ByScore, buffer: gl.tensor, tile: Tile, row: gl.tensor, key: gl.tensor, KEYS: gl.constexpr
) -> gl.tensor:
    """Returns what `take_bias` needs."""
    if len(bias) == 0:
        return buffer
    elif bias.one_row:
        return load_bias(bias, tile, Block(row, key, 0, column_each(KEYS)))
    else:
        layout: gl.constexpr = _along_rows(KEYS, bias.vector)
        rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, KEYS, gl.SliceLayout(0, layout))
        block = Block(row, key, rows[:, None], columns[None, :])
        if bias.vector == 1:
            buffer.store(load_bias(bias, tile, block))
        else:
            copy_async(buffer, *elements_of(bias, tile, block))
            async_copy.commit_group()
        return buffer


@gluon.jit
def await_bias(bias: ByScore) -> None:
    """A barrier must follow, since each thread waits only for its own copies."""
    if len(bias) > 0 and bias.vector > 1:
        async_copy.wait_group(0)


@gluon.jit
def take_bias(bias: ByScore, started: gl.tensor, scores: gl.tensor) -> gl.tensor:
    if len(bias) == 0 or bias.one_row:
        return spread(started, scores)
    else:
        return started.load(scores.type.layout)
