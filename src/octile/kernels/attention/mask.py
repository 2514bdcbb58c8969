"""Causal, sliding-window and length masks. Rows and keys are counted from their sequence's start."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.types import Int32, Maybe, Tensor


class Block(NamedTuple):
    """Where a block of `s` lies: score (r, c) is that of query `row + r` and key `key + c`.

    The corner stays apart from the offsets, because those are nearly constants: the compiler knows them for each
    register, but for a few bits that name the thread.

    The backward pass also has transposed blocks, in which `rows` lies along the second axis and `columns` the first.
    """

    row: Int32  # a multiple of 16
    key: Int32
    rows: Tensor  # [rows, 1] int32, from 0 up
    columns: Tensor  # [1, keys] int32, from 0 up


@triton.jit
def transposed(block: Block) -> Block:
    return Block(block.row, block.key, block.rows.T, block.columns.T)


@triton.jit
def split_keys(block: Block) -> tl.tuple:
    """Key numbers as two terms: a constant for each register of a tensor core's result, and one for each thread.

    Moving the second to the other side of a comparison or a difference saves a register for every column.
    """
    return block.columns & ~6, block.key + (block.columns & 6)


# --- The window.


class Window(NamedTuple):
    """How far a query sees on either side of its diagonal. An unlimited side is None, and compiles out."""

    left: Maybe[Int32]
    right: Maybe[Int32]
    bottom_right: Int32  # 1 aligns the last query with the last key, and 0 the first with the first


@triton.jit
def diagonal_shift(window: Window, q_length: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """The shift of the causal diagonal: query i is level with key i + shift."""
    return window.bottom_right * (k_length - q_length)


@triton.jit
def first_key(window: Window, diagonal: tl.tensor) -> tl.tensor:
    return 0 * diagonal if window.left is None else diagonal - window.left


@triton.jit
def end_key(window: Window, diagonal: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """One past the last key that the query on `diagonal` sees."""
    return k_length + 0 * diagonal if window.right is None else tl.minimum(diagonal + window.right + 1, k_length)


@triton.jit
def origin(window: Window, shift: tl.tensor) -> tl.tensor:
    """The first key that a sequence's first query sees. Blocks of keys are laid from there.

    So nothing before that key is ever read, and a row meets the same blocks however the queries are tiled.
    """
    return tl.maximum(first_key(window, shift), 0)


@triton.jit
def keys_to_visit(
    window: Window,
    shift: tl.tensor,
    row: tl.tensor,
    row_end: tl.tensor,
    k_length: tl.tensor,
    BLOCK_N: tl.constexpr,
    KEY_GRAIN: tl.constexpr,
) -> tl.tuple:
    """The first key and the end of the keys that any of the rows sees.

    The first is rounded down to a block, and blocks begin at a multiple of KEY_GRAIN.
    """
    first = origin(window, shift) & -KEY_GRAIN
    begin = first + tl.maximum(first_key(window, row + shift) - first, 0) // BLOCK_N * BLOCK_N
    return begin, tl.maximum(end_key(window, row_end - 1 + shift, k_length), begin)


@triton.jit
def rows_to_visit(
    window: Window, shift: tl.tensor, key: tl.tensor, key_end: tl.tensor, q_length: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The first row and the end of the rows that see any of the keys. The first is rounded down to a block."""
    begin = 0 * key if window.right is None else tl.maximum(key - shift - window.right, 0) // BLOCK_M * BLOCK_M
    end = q_length if window.left is None else tl.minimum(key_end - shift + window.left, q_length)
    return begin, tl.where(key < key_end, tl.maximum(end, begin), begin)


@triton.jit
def in_window(window: Window, block: Block, shift: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    diagonals = block.row + shift + block.rows
    of_register, of_thread = split_keys(block)
    end = end_key(window, diagonals, k_length) - of_thread
    if window.left is None:
        return of_register < end
    else:  # a bit for each score takes half the instructions of two comparisons, and narrow windows mask every block
        tl.static_assert(block.columns.shape[1] <= 128)
        bits = _registers_before(end) & ~_registers_before(first_key(window, diagonals) - of_thread)
        return bits & (1 << (of_register >> 2 | of_register & 1)) != 0


@triton.jit
def _registers_before(key: tl.tensor) -> tl.tensor:
    """A bit for each of a thread's 32 registers in a row, which is set if `split_keys`'s constant is under `key`."""
    key = tl.minimum(tl.maximum(key, 0), 128)
    count = (key >> 3) * 2 + tl.minimum(key & 7, 2)
    return ((1 << count.to(tl.int64)) - 1).to(tl.int32)


@triton.jit
def mask_out(s: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Set the invisible scores to −inf. It is a select, not an addition, so that a masked NaN goes too."""
    return tl.where(visible, s, -float("inf"))


@triton.jit
def mask_by_key(s: tl.tensor, window: Window, block: Block, shift: tl.tensor) -> tl.tensor:
    """Apply the window to a transposed block, where the rows are what `split_keys` would split.

    Keys past the sequence are left in: each key has sums of its own, and theirs are never stored.
    """
    of_register, of_thread = block.rows & ~6, block.row + shift + (block.rows & 6)
    level = block.key + block.columns - of_thread
    if window.right is not None:
        s = mask_out(s, of_register >= level - window.right)
    if window.left is not None:
        s = mask_out(s, of_register <= level + window.left)
    return s


@triton.jit
def needs_mask(window: Window, block: Block, shift: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """Whether any row of a block cannot see one of its keys."""
    cut = block.key + block.columns.numel > end_key(window, block.row + shift, k_length)
    if window.left is not None:
        cut |= block.key < first_key(window, block.row + shift + block.rows.numel - 1)
    return cut
