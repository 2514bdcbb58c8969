"""From a block's q·k to its weights, in registers. What the terms read is asked for before the product."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.attention.bias import start_bias, take_bias
from octile.kernels.hopper.fragments import (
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
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.dropout import apply_dropout
from octile.kernels.parts.attention.scales import of_keys
from octile.kernels.parts.attention.terms import Terms, apply_terms, to_exponents

_SLACK = gl.constexpr(4)  # weights then reach 16 or 55, by the logits' base, which fp16 holds with ease


class Queries(NamedTuple):
    """What stays the same through a tile's steps."""

    q: Any
    row: Any  # this warpgroup's first
    tile: Any
    head: Any
    window: Any
    bias_buffer: Any


class Scores(NamedTuple):
    """One block's, with every term in them."""

    each: Any
    largest: Any  # of each row
    key_scales: Any
    block: Any


@gluon.jit
def no_keys_yet(KEYS: gl.constexpr) -> gl.tuple:
    """Each row's peak logit, and each thread's share of its total."""
    zeros = zero_result(KEYS)
    peak = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, zeros.type.layout))
    return peak, gl.zeros_like(thread_sums(zeros))


@gluon.jit
def start_terms(queries: Queries, terms: Terms, key: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    bias = start_bias(terms.bias, queries.bias_buffer, queries.tile, queries.row, key, KEYS)
    return bias, of_keys(terms.k_scale, queries.tile, key, column_each(KEYS))


@gluon.jit
def scores_of(products: gl.tensor, started: gl.tuple, queries: Queries, terms: Terms, key: gl.tensor) -> Scores:
    (products,) = strips_of(products, products.shape[1])  # 8-bit products have the same layout by another name
    block = Block(queries.row, key, row_numbers(products), column_numbers(products))
    bias, key_scales = take_bias(terms.bias, started[0], products), spread(started[1], products)
    each, largest = apply_terms(products, key_scales, bias, terms, queries.window, queries.tile, queries.head, block)
    return Scores(each, largest, key_scales, block)


@gluon.jit
def exponents_of(scores: Scores, peak: gl.tensor, queries: Queries, terms: Terms) -> gl.tuple:
    """Those of the block's weights, what it does to the earlier ones, and the new peak."""
    SLACK: gl.constexpr = _SLACK if terms.factors.lift is None else 0
    return to_exponents(scores.each, scores.largest, peak, scores.key_scales, terms, queries.head, SLACK)


@gluon.jit
def tally(
    weights: gl.tensor, shrink: gl.tensor, total: gl.tensor, scores: Scores, queries: Queries, terms: Terms
) -> gl.tuple:
    """The weights that dropout leaves, and the total with all of them in it."""
    total = times_rows(total, shrink) + thread_sums(weights)
    return apply_dropout(weights, terms.dropout, queries.head.stream, scores.block), total


@gluon.jit
def weights_of(scores: Scores, peak: gl.tensor, total: gl.tensor, queries: Queries, terms: Terms) -> gl.tuple:
    """Both of the above, and the exponentials between them."""
    exponents, shrink, peak = exponents_of(scores, peak, queries, terms)
    weights, total = tally(gl.exp2(exponents), shrink, total, scores, queries, terms)
    return weights, shrink, peak, total
