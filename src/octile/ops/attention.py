"""`octile.attention`: from Python's arguments to the torch operator's."""

import math
from typing import Any, Literal, overload

import torch

from octile.operands.checks import FLOATS, check_choice, check_dtype, check_int, check_number, check_type
from octile.operands.dropout import Dropout
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention_features import Features
from octile.ops.attention_operator import attention_into, attention_new, output_shape
from octile.ops.backends import check_backend
from octile.ops.dropout_arguments import dropout_arguments
from octile.ops.layouts import check_layout, check_rank, lse_shape
from octile.ops.library import guard_written
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.score_arguments import score_arguments
from octile.ops.sequence_checks import index_tensors
from octile.ops.variant_arguments import variant_arguments

_Tensor = torch.Tensor


@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, quant: None = ..., return_lse: Literal[False] = ..., **options: Any
) -> _Tensor: ...
@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, quant: None = ..., return_lse: Literal[True], **options: Any
) -> tuple[_Tensor, _Tensor]: ...
@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, quant: Quant, return_lse: Literal[False] = ..., **options: Any
) -> Quantized: ...
@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, quant: Quant, return_lse: Literal[True], **options: Any
) -> tuple[Quantized, _Tensor]: ...
def attention(  # type: ignore[misc]
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    layout: str = "bshd",
    q_seqs: Sequences | None = None,
    k_seqs: Sequences | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    bias: torch.Tensor | None = None,
    alibi: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    variant: Variant | None = None,
    dropout: Dropout | None = None,
    skip_short: int = 0,
    quant: Quant | None = None,
    out: torch.Tensor | Quantized | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    lse_out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor | Quantized | tuple[torch.Tensor | Quantized, torch.Tensor]:
    """softmax(scale · q·kᵀ) · v, without storing the scores.

    Args:
        q: `[B, Sq, H, D]`, `[B, H, Sq, D]` under `layout="bhsd"`, or packed `[tokens, H, D]`.
        k: Like q. It may have fewer heads and fewer batch entries, if they divide q's.
        v: Like k, with a last axis of its own.
        layout: The axis order of 4-D tensors, the output included.
        q_seqs: Where each sequence's queries lie. Packed tensors need it.
        k_seqs: The same for keys and values. For packed tensors it defaults to `q_seqs`.
        scale: `D ** -0.5` by default.
        causal: A query sees no key past its diagonal.
        window: `(left, right)`: how many keys a query sees on either side of its diagonal. `None` or a negative
            bound is unlimited.
        align: Whether the diagonal ends at the last key (`"bottom_right"`) or starts at the first (`"top_left"`).
        bias: Floats to add to the scores, or bools that are true where a key is visible. It broadcasts to
            `[B, H, Sq, Sk]`, or packed to `[H, tokens, max Sk]`.
        alibi: Slopes `[H]` or `[B, H]`. A score loses its slope times the key's distance from the diagonal.
        softcap: Scores become `softcap · tanh(s / softcap)`, before the bias. `None` or 0 is off.
        sinks: `[H]`: a logit for each head, which takes its share of the softmax but has no value.
        variant: The caller's own query, score and mask functions.
        dropout: Drops weights at random.
        skip_short: The rows of a sequence with at most this many queries count as rows of no sequence.
        quant: Quantizes each token's H × Dv values as one row. The output, and `out`, are then a `Quantized`
            `[B, Sq, H * Dv]` in either layout, or `[tokens, H * Dv]`.
        out: Receives the output, and sets its dtype. Rows of no sequence are left alone; without `out` they are 0.
        out_dtype: The output's dtype; q's by default.
        return_lse: Also return each row's log-sum-exp: fp32, `[B, H, Sq]` or `[H, tokens]`.
        lse_out: Receives the log-sum-exp.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        The output, or `(output, lse)`. A row that sees no key gives 0 and −inf, or its sink's logit.

    >>> q, k, v = torch.randn(3, 2, 100, 8, 64)
    >>> attention(q, k, v, causal=True).shape
    torch.Size([2, 100, 8, 64])
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_type(name, tensor, torch.Tensor, "a tensor")
        check_rank(name, tensor)
    check_type("lse_out", lse_out, torch.Tensor, "a tensor", optional=True)
    check_number("scale", scale, optional=True)
    check_int("skip_short", skip_short, least=0)
    check_layout(layout)
    check_choice("align", align, ("bottom_right", "top_left"))
    check_backend(backend)
    if k_seqs is None and q.ndim == 3:
        k_seqs = q_seqs

    sequences = (*index_tensors("q_seqs", q_seqs), *index_tensors("k_seqs", k_seqs))
    quant_args = quant_arguments(quant, q.device, out, out_dtype)
    options = (layout, scale, *_reach(causal, window), align == "bottom_right", backend, *quant_args)
    flat_features: tuple[Any, ...] = ()
    inputs: tuple[Any, ...] = q, k, v
    if skip_short or any(option is not None for option in (bias, alibi, softcap, sinks, variant, dropout)):
        scores = score_arguments(bias, alibi, sinks, softcap)
        features = Features(skip_short, scores, variant_arguments(variant), dropout_arguments(dropout, q.device))
        flat_features, inputs = features.flat(), (*inputs, *features.tensors().values())

    if out is None and lse_out is None and (dropout is None or dropout.record is None):
        values, out_scale, lse_out = attention_new(
            q, k, v, *sequences, *options, out_dtype, bool(return_lse), *flat_features
        )
        out = new_result(values, out_scale, quant_args, *inputs)
    else:
        if out is None:
            if out_dtype is not None:
                check_dtype("out_dtype", out_dtype, FLOATS)
            zeros = q.new_zeros(output_shape(q, v, layout, quant_args), dtype=out_dtype or quant_args.dtype)
            zero_scale = quant_args.new_scale(q, zeros.shape).fill_(torch.finfo(quant_args.scale_dtype).tiny)
            out = new_result(zeros, zero_scale, quant_args, *inputs)
        if lse_out is None and return_lse:
            lse_out = q.new_full(lse_shape(q, layout), -math.inf, dtype=torch.float32)
        attention_into(q, k, v, *sequences, *options, *out_tensors(out, quant_args), lse_out, *flat_features)
        out = written_result(out, quant_args, *inputs)
        if lse_out is not None:
            guard_written(lse_out, *inputs)
    return (out, lse_out) if return_lse else out  # type: ignore[return-value]


def _reach(causal: Any, window: Any) -> tuple[int, int]:
    """How many keys a query sees to the left and to the right of its diagonal; negative is unlimited."""
    check_type("causal", causal, (int, torch.SymBool), "a bool")
    check_type("window", window, (tuple, list), "a pair (left, right)", optional=True)
    if window is None:
        window = None, None
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}")
    for side, bound in zip(("left", "right"), window, strict=True):
        if bound is not None:
            check_int(f"window's {side} bound", bound)
    left, right = (-1 if bound is None else bound for bound in window)
    return left, 0 if causal else right
