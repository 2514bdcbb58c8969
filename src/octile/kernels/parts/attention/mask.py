"""Which keys a query sees. Rows and keys are counted from their sequence's start."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Window(NamedTuple):
    """How far a query sees on either side of its diagonal. An unlimited side is None, and compiles out."""

    left: Any
    right: Any
    bottom_right: Any  # 1 or 0


@triton.jit
def diagonal_shift(window: Window, q_length: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """Query i is level with key i + shift."""
    return window.bottom_right * (k_length - q_length)


@triton.jit
def first_key(window: Window, diagonal: tl.tensor) -> tl.tensor:
    return 0 * diagonal if window.left is None else diagonal - window.left


@triton.jit
def end_key(window: Window, diagonal: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """One past the last visible key."""
    return k_length + 0 * diagonal if window.right is None else tl.minimum(diagonal + window.right + 1, k_length)


@triton.jit
def keys_to_visit(
    window: Window, shift: tl.tensor, row: tl.tensor, row_end: tl.tensor, k_length: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The keys that some of the rows see, widened at the front to a whole block.

    Blocks are laid from the first key that the sequence's first query sees. So nothing before that key is ever read,
    and a row meets the same blocks however the queries are tiled.
    """
    origin = tl.maximum(first_key(window, shift), 0)
    begin = origin + tl.maximum(first_key(window, row + shift) - origin, 0) // BLOCK_N * BLOCK_N
    return begin, tl.maximum(end_key(window, row_end - 1 + shift, k_length), begin)


@triton.jit
def needs_mask(
    window: Window, diagonal: tl.tensor, key: tl.tensor, k_length: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Whether any row of a block misses any of its keys. A branch on this lets one loop serve all blocks."""
    cut = key + KEYS > end_key(window, diagonal, k_length)
    if window.left is not None:
        cut |= key < first_key(window, diagonal + ROWS - 1)
    return cut


@triton.jit
def hide_keys(scores: tl.tensor, window: Window, keys: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Set scores outside `first <= key < end` to −inf. A select, so that a NaN there goes too."""
    visible = keys < end
    if window.left is not None:
        visible &= keys >= first
    return tl.where(visible, scores, -float("inf"))
