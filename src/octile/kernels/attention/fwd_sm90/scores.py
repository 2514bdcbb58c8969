"""From a block's Q·K to its P, in wgmma's fragments. What the score mods read is prefetched before Q·K is issued."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.attention.bias import ByScore, elements_of, load_bias
from octile.kernels.attention.dropout import apply_dropout
from octile.kernels.attention.mask import Block, Window
from octile.kernels.attention.scales import of_keys
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.score_mods import (
    ScoreMods,
    TileMods,
    apply_score_mods,
    before_window,
    needs_window,
    to_exponents,
    to_stale_exponents,
)
from octile.kernels.attention.softmax import LAZY_RESCALE
from octile.kernels.common.fast_divmod import quotient
from octile.kernels.common.packed_gqa import Packing
from octile.kernels.common.types import Int32, Maybe, Smem, Tensor
from octile.kernels.sm90.renames import copy_async
from octile.kernels.sm90.wgmma import (
    ROWS,
    column_each,
    column_numbers,
    row_numbers,
    spread,
    strips_of,
    thread_sums,
    times_rows,
    zero_result,
)


class Queries(NamedTuple):
    """A tile's Q, and all else that stays the same through its steps."""

    q: tuple[Tensor | Smem, ...]  # [64, chunk] for each chunk of the head
    row: Int32  # this warpgroup's first row
    tile: Tile
    tile_mods: TileMods
    window: Window
    bias_buffer: Maybe[Smem]  # [64, block_n], in the bias's dtype
    packing: Maybe[Packing]


class Scores(NamedTuple):
    """One block's scores, with every mod applied."""

    each: Tensor  # [64, block_n] fp32
    block_max: Tensor  # [64] fp32
    key_scales: Tensor  # [1, block_n] fp32, or a scalar
    block: Block


@gluon.jit
def init_softmax(KEYS: gl.constexpr) -> gl.tuple:
    """`row_max` and each thread's partial `row_sum`, before any key."""
    zeros = zero_result(KEYS)
    row_max = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, zeros.type.layout))
    return row_max, gl.zeros_like(thread_sums(zeros))


@gluon.jit
def prefetch_mods(queries: Queries, mods: ScoreMods, tile: Tile, key: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """Start to load a block's bias and K's per-token scales. `scores_of` takes the result.

    Here and there, `tile` is that of the step, which a block-sparse list cuts short.
    """
    bias = start_bias(mods.bias, queries.bias_buffer, tile, queries.row, key, KEYS)
    return bias, of_keys(mods.k_scale, tile, key, column_each(KEYS))


@gluon.jit
def _block_of(s: gl.tensor, queries: Queries, key: gl.tensor) -> Block:
    tokens = quotient(row_numbers(s), queries.packing.by_heads) if len(queries.packing) > 0 else row_numbers(s)
    return Block(queries.row, key, tokens, column_numbers(s))


@gluon.jit
def scores_of(s: gl.tensor, started: gl.tuple, queries: Queries, mods: ScoreMods, tile: Tile, key: gl.tensor) -> Scores:
    (s,) = strips_of(s, s.shape[1])  # 8-bit products have the same layout by another name
    block, bias, key_scales = _block_of(s, queries, key), take_bias(mods.bias, started[0], s), spread(started[1], s)
    each, block_max = apply_score_mods(s, key_scales, bias, mods, queries.window, tile, queries.tile_mods, block)
    return Scores(each, block_max, key_scales, block)


@gluon.jit
def exponents_of(
    scores: Scores, row_max: gl.tensor, queries: Queries, mods: ScoreMods, THRESHOLD: gl.constexpr
) -> gl.tuple:
    """Return the base-2 exponents of the block's P, `acc_scale` and the new `row_max`."""
    return to_exponents(scores.each, scores.block_max, row_max, scores.key_scales, mods, queries.tile_mods, THRESHOLD)


@gluon.jit
def update_row_sum(
    p: gl.tensor, acc_scale: gl.tensor, row_sum: gl.tensor, scores: Scores, queries: Queries, mods: ScoreMods
) -> gl.tuple:
    """Return `p` after dropout, and `row_sum` with the undropped `p` added."""
    row_sum = times_rows(row_sum, acc_scale) + thread_sums(p)
    return apply_dropout(p, mods.dropout, queries.tile_mods.stream, scores.block), row_sum


@gluon.jit
def is_masked(queries: Queries, mods: ScoreMods, tile: Tile, key: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return needs_window(mods, queries.window, tile, queries.tile_mods, _block_of(zero_result(KEYS), queries, key))


@gluon.jit
def stale_softmax(
    s: gl.tensor, started: gl.tuple, row_max: gl.tensor, queries: Queries, mods: ScoreMods, tile: Tile, key: gl.tensor
) -> gl.tuple:
    """Exponentiate a block that is not `is_masked`, against a finite `row_max` from earlier blocks.

    Returns `p` after dropout, and each thread's row sums of the undropped `p`. Either may have overflowed.
    """
    (s,) = strips_of(s, s.shape[1])
    block, bias, key_scales = _block_of(s, queries, key), take_bias(mods.bias, started[0], s), spread(started[1], s)
    s = before_window(s, key_scales, bias, mods, tile, queries.tile_mods, block)
    p = gl.exp2(to_stale_exponents(s, row_max, key_scales, mods, queries.tile_mods))
    return apply_dropout(p, mods.dropout, queries.tile_mods.stream, block), thread_sums(p)


@gluon.jit
def online_softmax(
    scores: Scores, row_max: gl.tensor, row_sum: gl.tensor, queries: Queries, mods: ScoreMods
) -> gl.tuple:
    """A whole softmax step. Returns `p`, `acc_scale`, `row_max` and `row_sum`."""
    THRESHOLD: gl.constexpr = LAZY_RESCALE if mods.factors.max_offset is None else 0
    exponents, acc_scale, row_max = exponents_of(scores, row_max, queries, mods, THRESHOLD)
    p, row_sum = update_row_sum(gl.exp2(exponents), acc_scale, row_sum, scores, queries, mods)
    return p, acc_scale, row_max, row_sum


# --- A consumer's block of the bias.
#
# TMA would need aligned rows, and loading in a fragment's layout would fetch four bytes from each of eight cache lines.
# So the warps copy along rows into their own buffer while Q·K runs, and read it back as a fragment.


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
    """Start to load a block of the bias. Returns what `take_bias` needs."""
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
    """Wait for this thread's copies of the bias. A barrier must follow, to cover the other threads'."""
    if len(bias) > 0 and bias.vector > 1:
        async_copy.wait_group(0)


@gluon.jit
def take_bias(bias: ByScore, started: gl.tensor, scores: gl.tensor) -> gl.tensor:
    if len(bias) == 0 or bias.one_row:
        return spread(started, scores)
    else:
        return started.load(scores.type.layout)
