"""Attention in plain Triton: one program for each tile of queries, looping over the keys that it can see."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.attention_tiles import Tile, Work, locate
from octile.kernels.parts.mask import end_key, first_key, hide_keys
from octile.kernels.parts.softmax import Scoring, apply_terms, log_sum_exp, normalizer, softmax_step
from octile.kernels.parts.strided import Strided, block_pointers, row_pointers


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    v_dim: int
    padded_dim: int  # blocks are powers of two, and `dot` needs 16 columns
    padded_v_dim: int


@triton.jit
def _load(pointers: tl.tensor, in_rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Zero stands for rows outside the sequence, which may hold NaN, and for columns past the head."""
    inside = tl.arange(0, pointers.shape[1])[None, :] < DIM
    if in_rows is not None:
        inside &= in_rows[:, None]
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _attend(state: tl.tuple, inputs: tl.tuple, key: tl.tensor, config: Config, MASKED: tl.constexpr) -> tl.tuple:
    """Fold one block of keys into the running output."""
    acc, peak, total = state
    q, k, v, k_block, v_block, rows, tile, window, scoring = inputs
    keys = key + tl.arange(0, config.block_n)
    present = keys < tile.key_end if MASKED else None
    offset = tl.cast(key, tl.int64)
    scores = tl.dot(q, _load(k_block + offset * k.row, present, config.dim).T, input_precision="ieee")
    scores = apply_terms(scores, scoring)
    if MASKED:
        diagonals = rows[:, None] + tile.shift
        first, end = first_key(window, diagonals), end_key(window, diagonals, tile.key_end)
        scores = hide_keys(scores, window, keys[None, :], first, end)
    weights, shrink, peak = softmax_step(scores, scoring, peak)
    values = _load(v_block + offset * v.row, present, config.v_dim)
    acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None], input_precision="ieee")
    return acc, peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def _clear_keys(work: Work, tile: Tile, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The run of whole blocks that every row of the tile sees. They need no mask."""
    hidden = tl.maximum(first_key(work.window, tile.row_end - 1 + tile.shift) - tile.key, 0)
    begin = tile.key + tl.cdiv(tl.minimum(hidden, tile.key_end - tile.key), BLOCK_N) * BLOCK_N
    seen = tl.maximum(end_key(work.window, tile.row + tile.shift, tile.key_end) - begin, 0)
    return begin, begin + seen // BLOCK_N * BLOCK_N


@triton.jit
def attention_kernel(
    q: Strided, k: Strided, v: Strided, out: Strided, lse: Strided, work: Work, scoring: Scoring, config: Config
) -> None:
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = config.block_n
    tile = locate(work, tl.program_id(0), BLOCK_M, BLOCK_N, BLOCK_M)
    if tile.row_end <= 0:
        return
    rows, keys = tile.row + tl.arange(0, BLOCK_M), tile.k_start + tl.arange(0, BLOCK_N)
    dims, v_dims = tl.arange(0, config.padded_dim), tl.arange(0, config.padded_v_dim)
    in_rows = rows < tile.row_end
    queries = _load(block_pointers(q, tile.batch, tile.head, tile.q_start + rows, dims), in_rows, config.dim)
    k_block = block_pointers(k, tile.kv_batch, tile.kv_head, keys, dims)
    v_block = block_pointers(v, tile.kv_batch, tile.kv_head, keys, v_dims)
    inputs = queries, k, v, k_block, v_block, rows, tile, work.window, scoring

    zeros = tl.zeros([BLOCK_M], tl.float32)
    state = tl.zeros([BLOCK_M, config.padded_v_dim], tl.float32), zeros - float("inf"), zeros
    clear_begin, clear_end = _clear_keys(work, tile, BLOCK_N)
    for key in range(clear_begin, clear_end, BLOCK_N):
        state = _attend(state, inputs, key, config, False)
    skipped = clear_end - clear_begin
    for key in range(tile.key, tile.key_end - skipped, BLOCK_N):  # both edges, so that the masked loop exists once
        state = _attend(state, inputs, tl.where(key < clear_begin, key, key + skipped), config, True)

    acc, peak, total = state
    results = block_pointers(out, tile.batch, tile.head, tile.q_start + rows, v_dims)
    tl.store(results, acc * normalizer(total)[:, None], in_rows[:, None] & (v_dims < config.v_dim)[None, :])
    if lse is not None:
        tl.store(row_pointers(lse, tile.batch, tile.head, tile.q_start + rows), log_sum_exp(peak, total), in_rows)
