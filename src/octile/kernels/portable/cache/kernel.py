"""Rotate Q and K, quantize K and V, and scatter them to their slots. Each program takes heads of one of the three."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.parts.quant import Quantizer, dynamic_scale, encode, magnitudes, store_scale
from octile.kernels.parts.strided import Strided, block_pointers
from octile.kernels.portable.cache.heads import Indices, Rows, Tables, load_indices, load_piece, load_rotated


class Config(NamedTuple):
    rows: int  # heads to a program
    rotates: bool
    has_q: bool
    writes: bool  # without it, the kernel is `rotate`
    pdl: bool


class Move(NamedTuple):
    """The heads of one tensor, and where they go. A cache's batch axis is its pages."""

    x: Strided
    out: Strided
    heads: Any
    programs: Any
    quantizer: Any
    dim: Any
    scaling: Any  # "" for floats; or what a scale is for: "token", "head", "channel", or "all" if it is a number


class Slots(NamedTuple):
    indices: Indices
    capacity: Any
    page_size: Any


@triton.jit
def cache_kernel(q: Move, k: Move, v: Move, slots: Slots, tables: Tables, tokens: tl.tensor, config: Config) -> None:
    if config.pdl:
        await_previous_kernel()
    block = tl.program_id(0)
    if config.has_q:
        if block < q.programs:
            _rotate(q, _rows_of(q, block, tokens, config), tables)
        block -= q.programs
    if config.writes:
        if block >= k.programs:
            _write(v, _rows_of(v, block - k.programs, tokens, config), slots, tables, False)
        elif block >= 0:
            _write(k, _rows_of(k, block, tokens, config), slots, tables, config.rotates)


@triton.jit
def _rows_of(move: Move, block: tl.tensor, tokens: tl.tensor, config: Config) -> Rows:
    numbers = block * config.rows + tl.arange(0, config.rows)
    return Rows(numbers // move.heads, numbers % move.heads, numbers < tokens * move.heads)


@triton.jit
def _rotate(move: Move, rows: Rows, tables: Tables) -> None:
    pieces = load_rotated(move.x, rows, tables, move.dim)
    for index in tl.static_range(len(pieces)):
        values, columns, inside = pieces[index]
        tl.store(block_pointers(move.out, 0, rows.heads, rows.tokens, columns), values, inside)


@triton.jit
def _write(move: Move, rows: Rows, slots: Slots, tables: Tables, ROTATES: tl.constexpr) -> None:
    slot = load_indices(slots.indices, rows, -1)
    if ROTATES:  # noqa: SIM108
        pieces = load_rotated(move.x, rows, tables, move.dim)
    else:
        pieces = (load_piece(move.x, rows, 0, move.dim),)
    kept, pages, offsets = (slot >= 0) & (slot < slots.capacity), slot // slots.page_size, slot % slots.page_size
    if move.scaling == "token":
        token_scale = _token_scale(move.quantizer, pieces)
        store_scale(move.quantizer, pages, rows.heads, offsets, token_scale, kept)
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
