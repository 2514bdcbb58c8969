"""All that a call does to its scores, in order: from q·k to the softmax, and from its sums to the output's divisor."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.bias import as_fp32, by_score
from octile.kernels.parts.attention.block import Block, split_keys
from octile.kernels.parts.attention.by_head import by_head, load_by_head
from octile.kernels.parts.attention.dropout import dropout_of, stream_of
from octile.kernels.parts.attention.mask import Window, hide, in_window, is_cut
from octile.kernels.parts.attention.scales import key_and_value_scales, of_kv_head, of_rows, scale_of, varies
from octile.kernels.parts.attention.scaling import apply_scaling, scaling_of, scores_per_logit
from octile.kernels.parts.attention.softmax import add_sink, as_column, log_sum_exp, natural, softmax_step
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.attention.variant import hook_scores, variant_of
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu

_SMALLEST_FOLDED = tl.constexpr(1e-25)  # in place of a scale of 0, which would make NaN of a hidden score


class Factors(NamedTuple):
    """Whatever is None compiles out."""

    lift: Any  # the logit that a row's largest score is given, so that 8-bit weights use their whole range
    divisor: Any  # of the output
    scaled_rows: Any  # a tensor's scale applies to each row of scores
    folded: Any  # and its size waits for the softmax, whose factor must be positive
    folded_page: Any  # as does the scale of a block's keys


class Terms(NamedTuple):
    """A feature that is off is empty, and compiles out."""

    q_scale: Any
    k_scale: Any
    v_scale: Any
    scaling: Any
    bias: Any
    slopes: Any
    variant: Any
    lost_logits: Any  # what each row's logits lost with K's mean
    sinks: Any
    dropout: Any
    factors: Any


class Head(NamedTuple):
    """What the terms need that is the same all through a tile."""

    row_scales: Any
    any_negative: Any
    slope: Any
    stream: Any


def terms_of(args: AttentionArgs, gpu: Gpu, fp8_unit: float | None) -> Terms:
    """`fp8_unit` is the value of one unit of the weights, if the kernel rounds them to fp8."""
    scaling, scales = scaling_of(args, gpu), args.scales
    scaled_rows = scales.q is not None or (scales.k is not None and not varies(scales.k, 2))
    folded = scaled_rows and all(
        term is None for term in (scaling.first, args.scores.alibi, args.scores.bias, args.hooks.mask)
    )
    lift = fp8_unit and -(math.log if scaling.last is None else math.log2)(fp8_unit)
    kept = 1 - args.dropout.p if args.dropout else 1.0
    divisor = kept / scales.v_factor if abs(scales.v_factor) >= torch.finfo(torch.float32).tiny else math.inf
    divides = args.dropout is not None or scales.v is not None or divisor != 1
    k_scale, v_scale = key_and_value_scales(args)
    return Terms(
        scale_of(scales.q),
        k_scale,
        v_scale,
        scaling,
        by_score(args.scores.bias, args),
        by_head(args.scores.alibi, scores_per_logit(scaling)),
        variant_of(args.hooks),
        scale_of(args.lost_logits),
        by_head(args.scores.sinks),
        dropout_of(args),
        Factors(lift, divisor if divides else None, *map(Const, (scaled_rows, folded, folded and args.pages_keys))),
    )


@triton.jit
def head_of(terms: Terms, tile: Tile, rows: tl.tensor) -> Head:
    row_scales, any_negative = of_kv_head(terms.k_scale, tile), False
    if len(terms.q_scale) > 0:
        row_scales *= of_rows(terms.q_scale, tile, rows)
    if terms.factors.folded:
        any_negative = (tl.min(row_scales, 0) if len(row_scales.shape) else row_scales) < 0
    slope = load_by_head(terms.slopes, tile.sequence, tile.head) if len(terms.slopes) > 0 else 0.0
    return Head(row_scales, any_negative, slope, stream_of(terms.dropout, tile) if len(terms.dropout) > 0 else 0)


@triton.jit
def _apply_window(scores: tl.tensor, terms: Terms, window: Window, tile: Tile, head: Head, block: Block) -> tl.tuple:
    """Most blocks are seen whole, and a branch round the mask lets one loop serve all.

    A folded scale's sign is as rare, and shares the branch. No instruction moves over it, so under a soft cap the
    maxima are guessed before it, where the slow tanhs leave slots free.
    """
    EAGER: tl.constexpr = terms.scaling.tanh is not None
    if EAGER:
        largest = tl.max(scores, 1)
    if is_cut(window, block, tile.shift, tile.key_end) | head.any_negative:
        if terms.factors.folded:
            scores *= as_column(tl.where(head.row_scales < 0, -1.0, 1.0))
        scores = hide(scores, in_window(window, block, tile.shift, tile.key_end))
        if EAGER:
            largest = tl.max(scores, 1)
    return scores, largest if EAGER else tl.max(scores, 1)


@triton.jit
def apply_terms(
    products: tl.tensor,
    key_scales: tl.tensor,
    bias: tl.tensor,
    terms: Terms,
    window: Window,
    tile: Tile,
    head: Head,
    block: Block,
) -> tl.tuple:
    """A block's scores, and each row's largest. A kernel loads `key_scales` and `bias` well before."""
    scores = products.to(tl.float32)
    if not terms.factors.folded_page:
        scores *= key_scales
    if terms.factors.scaled_rows and not terms.factors.folded:
        scores *= as_column(head.row_scales)
    scores = apply_scaling(scores, terms.scaling)
    if len(terms.bias) > 0 and not terms.bias.is_mask:
        scores += as_fp32(bias)
    if len(terms.slopes) > 0:
        of_register, of_thread = split_keys(block)
        ahead = of_register.to(tl.float32) + (of_thread - (block.row + tile.shift + block.rows)).to(tl.float32)
        scores -= as_column(head.slope) * tl.abs(ahead)
    scores = hook_scores(scores, terms.variant, tile, block)
    if len(terms.bias) > 0 and terms.bias.is_mask:
        scores = hide(scores, bias != 0)
    return _apply_window(scores, terms, window, tile, head, block)


@triton.jit
def to_exponents(
    scores: tl.tensor,
    largest: tl.tensor,
    peak: tl.tensor,
    key_scales: tl.tensor,
    terms: Terms,
    head: Head,
    SLACK: tl.constexpr = 0,
) -> tl.tuple:
    """`softmax_step`, with the factors that have waited for it."""
    if terms.factors.folded:
        factor = terms.scaling.last * tl.abs(head.row_scales) * (key_scales if terms.factors.folded_page else 1.0)
        factor = tl.maximum(factor, _SMALLEST_FOLDED, tl.PropagateNan.ALL)
        return softmax_step(scores, largest, factor, terms.factors.lift, peak, SLACK)
    else:
        return softmax_step(scores, largest, terms.scaling.last, terms.factors.lift, peak, SLACK)


@triton.jit
def conclude(peak: tl.tensor, total: tl.tensor, terms: Terms, tile: Tile, rows: tl.tensor) -> tl.tuple:
    """What each row's weights add up to, which is 0 if it saw no key; and its log-sum-exp."""
    peak = natural(peak, terms.scaling.last)
    if len(terms.lost_logits) > 0:
        peak += of_rows(terms.lost_logits, tile, rows)
    if len(terms.sinks) > 0:
        return add_sink(peak, total, load_by_head(terms.sinks, tile.sequence, tile.head))
    else:
        return total, log_sum_exp(peak, total)


@triton.jit
def output_divisor(total: tl.tensor, terms: Terms, tile: Tile) -> tl.tensor:
    """`total`, with dropout's and V's factors in it."""
    if terms.factors.divisor is not None:
        total = tl.where(total == 0, 0.0, total * (terms.factors.divisor / of_kv_head(terms.v_scale, tile)))
    return total
