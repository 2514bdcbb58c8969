"""Loading a block of heads, and rotating them.

A head is a tuple of pieces, each `(values, columns, inside)`. Blocks are powers of two and cannot be sliced, so the
halves that turn together, and the values that do not turn, are loaded apart. A thread then holds both values of each
of its pairs, and so a head can be rotated in place.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.strided import Strided, block_pointers


class Rows(NamedTuple):
    """One head of one token each."""

    tokens: Any
    heads: Any
    present: Any


class Indices(NamedTuple):
    pointer: Any
    stride: Any


class Tables(NamedTuple):
    cos: Strided
    sin: Strided
    last: Any  # row
    positions: Any  # `Indices`, if `positioned`
    positioned: Any
    pairs: Any
    interleaved: Any


@triton.constexpr_function
def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def load_indices(indices: Indices, rows: Rows, other: tl.constexpr) -> tl.tensor:
    return tl.load(indices.pointer + rows.tokens.to(tl.int64) * indices.stride, rows.present, other)


@triton.jit
def load_piece(x: Strided, rows: Rows, START: tl.constexpr, STOP: tl.constexpr) -> tl.tuple:
    columns = START + tl.arange(0, _padded(STOP - START))
    inside = rows.present[:, None] & (columns < STOP)[None, :]
    values = tl.load(block_pointers(x, 0, rows.heads, rows.tokens, columns), inside, 0.0)
    return values.to(tl.float32), columns, inside


@triton.jit
def _turned(first: tl.tensor, second: tl.tensor, tables: Tables, rows: Rows) -> tl.tuple:
    positions = rows.tokens
    if tables.positioned:
        positions = tl.minimum(tl.maximum(load_indices(tables.positions, rows, 0), 0), tables.last)
    angles = Rows(positions, rows.heads, rows.present)
    cos, sin = load_piece(tables.cos, angles, 0, tables.pairs)[0], load_piece(tables.sin, angles, 0, tables.pairs)[0]
    # Left to choose which product to fuse, the compiler could round one call's heads unlike another's.
    return tl.fma(first, cos, -(second * sin)), tl.fma(second, cos, first * sin)


@triton.jit
def load_rotated(x: Strided, rows: Rows, tables: Tables, DIM: tl.constexpr) -> tl.tuple:
    WIDTH: tl.constexpr = 2 * tables.pairs
    if tables.interleaved:
        values, columns, inside = load_piece(x, rows, 0, WIDTH)
        first, second = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        first, second = _turned(first, second, tables, rows)
        pieces = ((tl.join(first, second).reshape(values.shape), columns, inside),)
    else:
        first, first_columns, inside = load_piece(x, rows, 0, tables.pairs)
        second, second_columns, _ = load_piece(x, rows, tables.pairs, WIDTH)
        first, second = _turned(first, second, tables, rows)
        pieces = (first, first_columns, inside), (second, second_columns, inside)  # type: ignore[assignment]
    if WIDTH < DIM:
        pieces = pieces + (load_piece(x, rows, WIDTH, DIM),)  # type: ignore[assignment]
    return pieces
