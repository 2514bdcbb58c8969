"""All that a call does to its scores, in order: from q·k to the softmax, and from its sums to the output's divisor."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.bias import by_score
from octile.kernels.parts.attention.block import Block, split_keys
from octile.kernels.parts.attention.dropout import dropout_of, stream_of
from octile.kernels.parts.attention.mask import Window, apply_window, hide
from octile.kernels.parts.attention.scaling import apply_scaling, scaling_of, scores_per_logit
from octile.kernels.parts.attention.softmax import add_sink, log_sum_exp, natural
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.attention.variant import hook_scores, variant_of
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Int64
from octile.runtime.gpu import Gpu

_FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


class ByHead(NamedTuple):
    """A number for each head of each sequence, and a factor to read it with."""

    pointer: Any
    sequence: Any
    head: Any
    factor: Any


class Terms(NamedTuple):
    """A feature that is off is empty, and compiles out."""

    scaling: Any
    bias: Any
    slopes: Any
    variant: Any
    sinks: Any
    dropout: Any


class Head(NamedTuple):
    """What the terms need that is the same all through a tile."""

    slope: Any
    stream: Any


def by_head(tensor: torch.Tensor | None, factor: float = 1.0) -> ByHead | tuple[()]:
    """`tensor` is `[sequences, heads]` or `[heads]`."""
    if tensor is None:
        return ()
    return ByHead(tensor, Int64(tensor.stride(0) if tensor.ndim == 2 else 0), Int64(tensor.stride(-1)), factor)


def terms_of(call: AttentionCall, gpu: Gpu) -> Terms:
    scaling = scaling_of(call, gpu)
    return Terms(
        scaling,
        by_score(call.bias, call),
        by_head(call.alibi, scores_per_logit(scaling)),
        variant_of(call.hooks),
        by_head(call.sinks),
        dropout_of(call),
    )


@triton.jit
def load_by_head(values: ByHead, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    pointer = values.pointer + sequence.to(tl.int64) * values.sequence + head.to(tl.int64) * values.head
    return tl.load(pointer).to(tl.float32) * values.factor


@triton.jit
def head_of(terms: Terms, tile: Tile) -> Head:
    slope = load_by_head(terms.slopes, tile.sequence, tile.head) if len(terms.slopes) > 0 else 0.0
    return Head(slope, stream_of(terms.dropout, tile) if len(terms.dropout) > 0 else 0)


@triton.jit
def _as_fp32(bias: tl.tensor) -> tl.tensor:
    """What was finite stays so."""
    if bias.dtype == tl.float64:
        bias = tl.where(tl.abs(bias) < float("inf"), tl.minimum(tl.maximum(bias, -_FP32_MAX), _FP32_MAX), bias)
    return bias.to(tl.float32)


@triton.jit
def apply_terms(
    products: tl.tensor, bias: tl.tensor, terms: Terms, window: Window, tile: Tile, head: Head, block: Block
) -> tl.tuple:
    """A block's scores, and each row's largest. `bias` is what `load_bias` gave, which a kernel asks for well before."""
    scores = apply_scaling(products, terms.scaling)
    if len(terms.bias) > 0 and not terms.bias.is_mask:
        scores += _as_fp32(bias)
    if len(terms.slopes) > 0:
        of_register, of_thread = split_keys(block)
        ahead = of_register.to(tl.float32) + (of_thread - (block.row + tile.shift + block.rows)).to(tl.float32)
        scores -= head.slope * tl.abs(ahead)
    scores = hook_scores(scores, terms.variant, tile, block)
    if len(terms.bias) > 0 and terms.bias.is_mask:
        scores = hide(scores, bias != 0)
    return apply_window(scores, window, block, tile.shift, tile.key_end, terms.scaling.tanh is not None)


@triton.jit
def conclude(peak: tl.tensor, total: tl.tensor, terms: Terms, tile: Tile) -> tl.tuple:
    """What to divide each row's output by, which is 0 if it saw no key; and its log-sum-exp."""
    peak = natural(peak, terms.scaling.last)
    if len(terms.sinks) > 0:
        total, lse = add_sink(peak, total, load_by_head(terms.sinks, tile.sequence, tile.head))
    else:
        lse = log_sum_exp(peak, total)
    if len(terms.dropout) > 0:
        total *= terms.dropout.kept
    return total, lse
