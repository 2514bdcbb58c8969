"""Attention in plain Triton: one program for each tile of queries, looping over the keys that it can see."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.attention.bias import load_bias
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.dropout import apply_dropout
from octile.kernels.parts.attention.softmax import normalizer, softmax_step
from octile.kernels.parts.attention.terms import Terms, apply_terms, conclude, head_of
from octile.kernels.parts.attention.tiles import Work, locate
from octile.kernels.parts.attention.variant import hook_query
from octile.kernels.parts.quant import Quantizer
from octile.kernels.parts.strided import Strided, block_pointers, row_pointers
from octile.kernels.portable.attention.output import store_head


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
    return tl.load(pointers, in_rows[:, None] & (tl.arange(0, pointers.shape[1]) < DIM)[None, :], 0.0)


@triton.jit
def attention_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    quantizer: Quantizer,
    lse: Strided,
    work: Work,
    terms: Terms,
    config: Config,
) -> None:
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = config.block_n
    tile = locate(work, tl.program_id(0), BLOCK_M, BLOCK_N, BLOCK_M)
    if tile.row_end <= 0:
        return
    rows, keys = tile.row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    dims, v_dims = tl.arange(0, config.padded_dim), tl.arange(0, config.padded_v_dim)
    in_rows = rows < tile.row_end
    queries = _load(block_pointers(q, tile.batch, tile.head, tile.q_start + rows, dims), in_rows, config.dim)
    queries = hook_query(queries, terms.variant, tile, rows[:, None], dims[None, :], config.dim)
    head = head_of(terms, tile)
    k_block = block_pointers(k, tile.kv_batch, tile.kv_head, tile.k_start + keys, dims)
    v_block = block_pointers(v, tile.kv_batch, tile.kv_head, tile.k_start + keys, v_dims)

    acc = tl.zeros([BLOCK_M, config.padded_v_dim], tl.float32)
    peak, total = tl.full([BLOCK_M], -float("inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for key in range(tile.key, tile.key_end, BLOCK_N):
        present, offset = key + keys < tile.key_end, tl.cast(key, tl.int64)
        block = Block(tile.row, key, tl.arange(0, BLOCK_M)[:, None], keys[None, :])
        bias = load_bias(terms.bias, tile, block)
        products = tl.dot(queries, _load(k_block + offset * k.row, present, config.dim).T, input_precision="ieee")
        scores, largest = apply_terms(products, bias, terms, work.window, tile, head, block)
        weights, shrink, peak = softmax_step(scores, largest, terms.scaling.last, peak)
        total = total * shrink + tl.sum(weights, 1)
        weights = apply_dropout(weights, terms.dropout, head.stream, block)
        values = _load(v_block + offset * v.row, present, config.v_dim)
        acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None], input_precision="ieee")

    divisor, logs = conclude(peak, total, terms, tile)
    acc *= normalizer(divisor)[:, None]
    store_head(out, quantizer, acc, tile.batch, tile.head, tile.q_start + rows, in_rows, config.v_dim)
    if lse is not None:
        tl.store(row_pointers(lse, tile.batch, tile.head, tile.q_start + rows), logs, in_rows)
