"""The cache-write kernel: apply RoPE to Q and K, quantize K and V, and scatter them to their slots.

A head is a tuple of pieces, each `(values, columns, inside)`. Blocks are powers of two and cannot be sliced, so RoPE's
two halves, and the values that it leaves alone, are loaded apart. A thread then holds both values of each of its pairs,
and so a head can be rotated in place. The Hadamard transform mixes all of a head's values, so it takes the head as one
piece.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.hadamard import hadamard
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.quant import Quantizer, dynamic_scale, encode, magnitudes, store_scale
from octile.kernels.common.strided import Strided, block_pointers
from octile.kernels.common.types import Constexpr, Float32, Int32, Long, Maybe, Pointer, Stride, Tensor


class Rows(NamedTuple):
    """A CTA's rows, each of which is one head of one token."""

    tokens: Tensor  # [rows] int32
    heads: Tensor  # [rows] int32
    present: Tensor  # [rows] bool


class Indices(NamedTuple):
    pointer: Pointer  # [tokens] int32 or int64
    stride: Stride


class Tables(NamedTuple):
    """RoPE's `[positions, pairs]` tables, and each token's position in them."""

    cos: Strided
    sin: Strided
    last: Long  # the tables' last row
    positions: Maybe[Indices]  # if `positioned`
    positioned: Constexpr[bool]
    pairs: Constexpr[int]
    interleaved: Constexpr[bool]


class HeadNorm(NamedTuple):
    """An RMS norm of each head, before RoPE (QK-norm)."""

    weight: Strided  # [dim], which all rows share
    eps: Float32
    dim: Constexpr[int]


@triton.constexpr_function
def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def load_indices(indices: Indices, rows: Rows, other: tl.constexpr) -> tl.tensor:
    return tl.load(indices.pointer + rows.tokens.to(tl.int64) * indices.stride, rows.present, other)


@triton.jit
def load_columns(x: Strided, rows: Rows, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(block_pointers(x, 0, rows.heads, rows.tokens, columns), inside, 0.0).to(tl.float32)


@triton.jit
def load_piece(x: Strided, rows: Rows, START: tl.constexpr, STOP: tl.constexpr) -> tl.tuple:
    columns = START + tl.arange(0, _padded(STOP - START))
    inside = rows.present[:, None] & (columns < STOP)[None, :]
    return load_columns(x, rows, columns, inside), columns, inside


@triton.jit
def _table_rows(tables: Tables, rows: Rows) -> Rows:
    positions = rows.tokens
    if tables.positioned:
        positions = tl.minimum(tl.maximum(load_indices(tables.positions, rows, 0), 0), tables.last)
    return Rows(positions, rows.heads, rows.present)


@triton.jit
def _rope(first: tl.tensor, second: tl.tensor, tables: Tables, rows: Rows) -> tl.tuple:
    angles = _table_rows(tables, rows)
    cos, sin = load_piece(tables.cos, angles, 0, tables.pairs)[0], load_piece(tables.sin, angles, 0, tables.pairs)[0]
    # Left to choose which product to fuse, the compiler could round one call's heads unlike another's.
    return tl.fma(first, cos, -(second * sin)), tl.fma(second, cos, first * sin)


@triton.jit
def _normalized(pieces: tl.tuple, norm: HeadNorm, rows: Rows) -> tl.tuple:
    squares = tl.sum(pieces[0][0] * pieces[0][0], 1)
    for index in tl.static_range(1, len(pieces)):
        squares += tl.sum(pieces[index][0] * pieces[index][0], 1)
    inverse_rms = tl.rsqrt(squares / norm.dim + norm.eps)[:, None]
    results: tl.tuple = ()
    for index in tl.static_range(len(pieces)):
        values, columns, inside = pieces[index]
        results += ((values * inverse_rms * load_columns(norm.weight, rows, columns, inside), columns, inside),)
    return results


@triton.jit
def load_rotated(x: Strided, norm: HeadNorm, rows: Rows, tables: Tables, DIM: tl.constexpr) -> tl.tuple:
    WIDTH: tl.constexpr = 2 * tables.pairs
    pieces: tl.tuple = (load_piece(x, rows, 0, WIDTH if tables.interleaved else tables.pairs),)
    if not tables.interleaved:
        pieces += (load_piece(x, rows, tables.pairs, WIDTH),)
    if WIDTH < DIM:
        pieces += (load_piece(x, rows, WIDTH, DIM),)
    if len(norm) > 0:
        pieces = _normalized(pieces, norm, rows)
    values, columns, inside = pieces[0]
    if tables.interleaved:
        first, second = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        first, second = _rope(first, second, tables, rows)
        return ((tl.join(first, second).reshape(values.shape), columns, inside),) + pieces[1:]
    else:
        first, second = _rope(values, pieces[1][0], tables, rows)
        return ((first, columns, inside), (second, pieces[1][1], inside)) + pieces[2:]


@triton.jit
def rope_whole(values: tl.tensor, columns: tl.tensor, x: Strided, rows: Rows, tables: Tables) -> tl.tensor:
    """RoPE on a head that is one piece. Each value's partner is loaded from x again, so x must not be written."""
    if tables.interleaved:
        is_first, pairs, partners = columns % 2 == 0, columns // 2, columns ^ 1
    else:
        is_first = columns < tables.pairs
        pairs = tl.where(is_first, columns, columns - tables.pairs)
        partners = tl.where(is_first, columns + tables.pairs, pairs)
    angles, turning = _table_rows(tables, rows), rows.present[:, None] & (columns < 2 * tables.pairs)[None, :]
    cos, sin = load_columns(tables.cos, angles, pairs, turning), load_columns(tables.sin, angles, pairs, turning)
    crossed = load_columns(x, rows, partners, turning) * sin
    return tl.where(turning, tl.fma(values, cos, tl.where(is_first[None, :], -crossed, crossed)), values)


# --- The kernel. Each CTA takes some heads of one of Q, K and V.


class Config(NamedTuple):
    rows: int  # heads to a CTA
    rotates: bool
    has_q: bool
    writes: bool  # without it, the kernel is `rotate`
    hadamard: bool
    pdl: bool


class Move(NamedTuple):
    """The heads of one tensor, and where they go. A cache's batch axis is its pages."""

    x: Strided
    out: Strided
    heads: Int32
    programs: Int32
    norm: Maybe[HeadNorm]
    quantizer: Maybe[Quantizer]
    dim: Constexpr[int]
    scaling: Constexpr[str]  # "" for floats, "all" for one number, or a scale per "token", "head" or "channel"


class Slots(NamedTuple):
    indices: Indices
    capacity: Long
    page_size: Int32


@triton.jit
def cache_kernel(q: Move, k: Move, v: Move, slots: Slots, tables: Tables, tokens: tl.tensor, config: Config) -> None:
    if config.pdl:
        pdl_wait()
    block = tl.program_id(0)
    if config.has_q:
        if block < q.programs:
            rotate_heads(q, rows_of(q, block, tokens, config), tables)
        block -= q.programs
    if config.writes:
        if block >= k.programs:
            _write(v, rows_of(v, block - k.programs, tokens, config), slots, tables, False, config.hadamard)
        elif block >= 0:
            _write(k, rows_of(k, block, tokens, config), slots, tables, config.rotates, config.hadamard)


@triton.jit
def rows_of(move: Move, block: tl.tensor, tokens: tl.tensor, config: Config) -> Rows:
    numbers = block * config.rows + tl.arange(0, config.rows)
    return Rows(numbers // move.heads, numbers % move.heads, numbers < tokens * move.heads)


@triton.jit
def rotate_heads(move: Move, rows: Rows, tables: Tables) -> None:
    pieces = load_rotated(move.x, move.norm, rows, tables, move.dim)
    for index in tl.static_range(len(pieces)):
        values, columns, inside = pieces[index]
        tl.store(block_pointers(move.out, 0, rows.heads, rows.tokens, columns), values, inside)


@triton.jit
def _write(move: Move, rows: Rows, slots: Slots, tables: Tables, ROTATES: tl.constexpr, HADAMARD: tl.constexpr) -> None:
    slot = load_indices(slots.indices, rows, -1)
    if HADAMARD:
        head, columns, inside = load_piece(move.x, rows, 0, move.dim)
        if ROTATES:
            head = rope_whole(head, columns, move.x, rows, tables)
        pieces = ((hadamard(head, columns[None, :], move.dim), columns, inside),)
    elif ROTATES:
        pieces = load_rotated(move.x, move.norm, rows, tables, move.dim)
    else:
        pieces = (load_piece(move.x, rows, 0, move.dim),)
    store_pieces(move, rows, pieces, slots, slot, rows.heads)


@triton.jit
def place_of(slots: Slots, slot: tl.tensor) -> tl.tuple:
    """Whether each slot is in the cache, its page, and its offset there."""
    return (slot >= 0) & (slot < slots.capacity), slot // slots.page_size, slot % slots.page_size


@triton.jit
def store_pieces(move: Move, rows: Rows, pieces: tl.tuple, slots: Slots, slot: tl.tensor, group: tl.tensor) -> None:
    """Quantize and store. The pieces of a row share one dynamic scale, which is number `group` of its token's."""
    kept, pages, offsets = place_of(slots, slot)
    if move.scaling == "token":
        token_scale = _token_scale(move.quantizer, pieces)
        store_scale(move.quantizer, pages, group, offsets, token_scale, kept)
    for index in tl.static_range(len(pieces)):
        values, columns, inside = pieces[index]
        if move.scaling == "token":
            values = encode(move.quantizer, values, token_scale[:, None], move.out.pointer.dtype.element_ty)
        elif move.scaling != "":
            scale = _static_scale(move, rows, columns, inside)
            values = encode(move.quantizer, values, scale, move.out.pointer.dtype.element_ty)
        tl.store(block_pointers(move.out, pages, rows.heads, offsets, columns), values, inside & kept[:, None])


@triton.jit
def _token_scale(quantizer: Quantizer, pieces: tl.tuple) -> tl.tensor:
    largest = tl.max(magnitudes(pieces[0][0]), 1)
    for index in tl.static_range(1, len(pieces)):
        largest = tl.maximum(largest, tl.max(magnitudes(pieces[index][0]), 1))
    return dynamic_scale(quantizer, largest)


@triton.jit
def _static_scale(move: Move, rows: Rows, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if move.scaling == "all":
        return tl.cast(move.quantizer.scale, tl.float32)
    else:
        pointers = move.quantizer.scale + rows.heads.to(tl.int64)[:, None] * move.quantizer.row
        if move.scaling == "head":
            return tl.load(pointers).to(tl.float32)
        else:
            return tl.load(pointers + columns.to(tl.int64)[None, :] * move.quantizer.column, inside, 1.0).to(tl.float32)
