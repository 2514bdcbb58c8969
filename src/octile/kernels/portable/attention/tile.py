"""One tile of queries in plain Triton, looping over the keys that it can see. Three kernels deal out such tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.attention.bias import load_bias
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.dropout import apply_dropout
from octile.kernels.parts.attention.lookup import PageTable, pages_of, rows_in
from octile.kernels.parts.attention.mask import Window
from octile.kernels.parts.attention.scales import of_channels, of_keys
from octile.kernels.parts.attention.softmax import normalizer
from octile.kernels.parts.attention.terms import Head, Terms, apply_terms, conclude, head_of, to_exponents
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.attention.variant import hook_query
from octile.kernels.parts.rounding import converted, widened
from octile.kernels.parts.strided import Strided, block_pointers
from octile.kernels.portable.attention.output import Results, store_results


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    v_dim: int
    padded_dim: int  # blocks are powers of two, and `dot` needs 16 columns, or 32 of 8 bits
    padded_v_dim: int
    ptx: bool  # NVIDIA's own conversions may be used
    pdl: bool


class Operands(NamedTuple):
    """Tensors are `Strided`."""

    q: Any
    k: Any
    v: Any
    table: Any  # empty unless K and V are paged
    int8_unit: Any  # the value of one unit of int8 weights, or None
    weights: Any  # the float dtype that they and V are multiplied in


@triton.jit
def _load(pointers: tl.tensor, in_rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Zero stands for rows outside the sequence, which may hold NaN, and for columns past the head."""
    return tl.load(pointers, in_rows[:, None] & (tl.arange(0, pointers.shape[1]) < DIM)[None, :], 0.0)


@triton.jit
def _load_keys(
    tensor: Strided,
    table: PageTable,
    tile: Tile,
    key: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    keys, columns = tl.arange(0, KEYS), tl.arange(0, WIDTH)
    if len(table) == 0:  # only a scalar then changes from step to step
        first_block = block_pointers(tensor, tile.kv_batch, tile.kv_head, tile.k_start + keys, columns)
        return _load(first_block + tl.cast(key, tl.int64) * tensor.row, key + keys < tile.key_end, DIM)
    else:
        pages = pages_of(table, tile, key + keys)
        rows, present = rows_in(table, tile, key + keys, pages)
        return _load(block_pointers(tensor, pages, tile.kv_head, rows, columns), present, DIM)


@triton.jit
def load_queries(q: Strided, terms: Terms, tile: Tile, rows: tl.tensor, config: Config) -> tl.tensor:
    dims = tl.arange(0, config.padded_dim)
    pointers = block_pointers(q, tile.batch, tile.head, tile.q_start + rows, dims)
    queries = _load(pointers, rows < tile.row_end, config.dim)
    return hook_query(queries, terms.variant, tile, rows[:, None], dims[None, :], config.dim)


@triton.jit
def _softmax_step(
    queries: tl.tensor,
    operands: Operands,
    peak: tl.tensor,
    terms: Terms,
    window: Window,
    tile: Tile,
    head: Head,
    block: Block,
    config: Config,
) -> tl.tuple:
    bias, key_scales = load_bias(terms.bias, tile, block), of_keys(terms.k_scale, tile, block.key, block.columns)
    keys = _load_keys(operands.k, operands.table, tile, block.key, config.block_n, config.dim, config.padded_dim)
    if len(terms.k_scale) > 0 and terms.k_scale.by_channel:
        keys = keys.to(tl.float32) * of_channels(terms.k_scale, tile, tl.arange(0, keys.shape[1])[None, :], config.dim)
    products = tl.dot(queries, widened(keys, queries.dtype, config.ptx).T, input_precision="ieee")
    scores, largest = apply_terms(products, key_scales, bias, terms, window, tile, head, block)
    exponents, shrink, peak = to_exponents(scores, largest, peak, key_scales, terms, head)
    return tl.exp2(exponents), shrink, peak


@triton.jit
def _add_values(
    acc: tl.tensor, weights: tl.tensor, operands: Operands, terms: Terms, tile: Tile, key: tl.tensor, config: Config
) -> tl.tensor:
    values = _load_keys(operands.v, operands.table, tile, key, config.block_n, config.v_dim, config.padded_v_dim)
    if terms.factors.lift is not None:
        weights = weights.to(values.dtype)
    else:
        weights *= of_keys(terms.v_scale, tile, key, tl.arange(0, config.block_n)[None, :])
    values = widened(values, operands.weights, config.ptx)
    return tl.dot(weights.to(operands.weights), values, acc, input_precision="ieee")


@triton.jit
def sweep(
    queries: tl.tensor,
    operands: Operands,
    terms: Terms,
    window: Window,
    tile: Tile,
    head: Head,
    row: tl.tensor,
    offsets: tl.tensor,
    config: Config,
) -> tl.tuple:
    """The sums, peaks and totals over a tile's keys. Its queries are those of the tokens `row + offsets`."""
    acc = tl.zeros([config.block_m, config.padded_v_dim], tl.float32)
    peak, total = tl.full([config.block_m], -float("inf"), tl.float32), tl.zeros([config.block_m], tl.float32)
    for key in range(tile.key, tile.key_end, config.block_n):
        block = Block(row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        weights, shrink, peak = _softmax_step(queries, operands, peak, terms, window, tile, head, block, config)
        total = total * shrink + tl.sum(weights, 1)
        if operands.int8_unit is None:
            weights = apply_dropout(weights, terms.dropout, head.stream, block)
            acc = _add_values(acc * shrink[:, None], weights, operands, terms, tile, key, config)
    return acc, peak, total


@triton.jit
def attend(operands: Operands, results: Results, terms: Terms, window: Window, tile: Tile, config: Config) -> None:
    offsets = tl.arange(0, config.block_m)
    rows = tile.row + offsets
    queries, head = load_queries(operands.q, terms, tile, rows, config), head_of(terms, tile, rows)
    acc, peak, total = sweep(queries, operands, terms, window, tile, head, tile.row, offsets, config)
    total, lse = conclude(peak, total, terms, tile, rows)
    if operands.int8_unit is not None:
        factors = normalizer(total * operands.int8_unit)
        acc = _integer_output(queries, peak, factors, operands, terms, window, tile, head, config) * operands.int8_unit
        total = tl.full([config.block_m], 1.0, tl.float32)
    store_results(results, acc, total, lse, terms, tile, rows, config.v_dim, config.ptx)


@triton.jit
def _integer_output(
    queries: tl.tensor,
    peak: tl.tensor,
    factors: tl.tensor,
    operands: Operands,
    terms: Terms,
    window: Window,
    tile: Tile,
    head: Head,
    config: Config,
) -> tl.tensor:
    """TensorRT's arithmetic rounds probabilities that are already normalized, so it sweeps the keys again."""
    sums = tl.zeros([config.block_m, config.padded_v_dim], tl.int32)
    for key in range(tile.key, tile.key_end, config.block_n):
        block = Block(tile.row, key, tl.arange(0, config.block_m)[:, None], tl.arange(0, config.block_n)[None, :])
        weights, _, _ = _softmax_step(queries, operands, peak, terms, window, tile, head, block, config)
        weights = apply_dropout(weights, terms.dropout, head.stream, block)
        values = _load_keys(operands.v, operands.table, tile, key, config.block_n, config.v_dim, config.padded_v_dim)
        sums = tl.dot(converted(weights * factors[:, None], tl.int8), values, sums, out_dtype=tl.int32)
    return sums.to(tl.float32)
