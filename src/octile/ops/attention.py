"""`octile.attention`: from Python's arguments to the torch operator's."""

import inspect
import math
from typing import Any, Literal, overload

import torch

from octile.operands.checks import check_choice, check_int, check_number, check_positive, check_type
from octile.operands.dropout import Dropout
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention_checks import new_output
from octile.ops.attention_features import Features
from octile.ops.attention_growth import growing_keys
from octile.ops.attention_operator import attention_into, attention_new
from octile.ops.backends import check_backend
from octile.ops.dropout_arguments import dropout_arguments
from octile.ops.eight_bit_arguments import Operand, eight_bit_arguments, operand_of
from octile.ops.layouts import INTERLEAVED, check_layout, check_rank, lse_shape
from octile.ops.library import guard_written
from octile.ops.paged_arguments import NOT_PAGED, PagedArguments
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.replay import replayed_with
from octile.ops.score_arguments import score_arguments
from octile.ops.sequence_checks import index_tensors, sequence_names
from octile.ops.variant_arguments import variant_arguments

_Tensor = torch.Tensor
_Operand = torch.Tensor | Quantized


@overload
def attention(
    q: _Operand, k: _Operand, v: _Operand, *, quant: None = ..., return_lse: Literal[False] = ..., **options: Any
) -> _Tensor: ...
@overload
def attention(
    q: _Operand, k: _Operand, v: _Operand, *, quant: None = ..., return_lse: Literal[True], **options: Any
) -> tuple[_Tensor, _Tensor]: ...
@overload
def attention(
    q: _Operand, k: _Operand, v: _Operand, *, quant: Quant, return_lse: Literal[False] = ..., **options: Any
) -> Quantized: ...
@overload
def attention(
    q: _Operand, k: _Operand, v: _Operand, *, quant: Quant, return_lse: Literal[True], **options: Any
) -> tuple[Quantized, _Tensor]: ...
@replayed_with(growing_keys)  # type: ignore[misc]
def attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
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
    splits: int | None = None,
    compute: torch.dtype | None = None,
    probs_scale: float | None = None,
    quant: Quant | None = None,
    out: torch.Tensor | Quantized | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    lse_out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor | Quantized | tuple[torch.Tensor | Quantized, torch.Tensor]:
    """softmax(scale · q·kᵀ) · v, without storing the scores.

    All three operands may be `Quantized`, or q and k alone, or k and v alone. A scale is per tensor, batch entry, head
    or token, and v's may instead be per channel.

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
        splits: About how many programs share the keys of each sequence and KV head; `None` chooses. With 1, a
            sequence's result does not depend on the rest of the batch.
        compute: `torch.int8` or `torch.float8_e4m3fn`: quantizes 16-bit q and k on the fly, for a faster product.
        probs_scale: Rounds the probabilities to v's 8-bit dtype, in units of this. All three operands are Quantized.
        quant: Quantizes each token's H × Dv values as one row. The output, and `out`, are then a `Quantized`
            `[B, Sq, H * Dv]` in either layout, or `[tokens, H * Dv]`.
        out: Receives the output, and sets its dtype. Rows of no sequence are left alone; without `out` they are 0.
        out_dtype: The output's dtype; by default q's, or bf16 for a Quantized q. fp8 is a saturating cast.
        return_lse: Also return each row's log-sum-exp: fp32, `[B, H, Sq]` or `[H, tokens]`.
        lse_out: Receives the log-sum-exp.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        The output, or `(output, lse)`. A row that sees no key gives 0 and −inf, or its sink's logit.

    >>> q, k, v = torch.randn(3, 2, 100, 8, 64)
    >>> attention(q, k, v, causal=True).shape
    torch.Size([2, 100, 8, 64])
    """
    operands = operand_of("q", q), operand_of("k", k), operand_of("v", v)
    for name, operand in zip("qkv", operands, strict=True):
        check_rank(name, operand.data)
    check_layout(layout)
    if k_seqs is None and q.ndim == 3:
        k_seqs = q_seqs
    return attend(
        *operands,
        layout=layout,
        q_seqs=q_seqs,
        k_seqs=k_seqs,
        scale=scale,
        causal=causal,
        window=window,
        align=align,
        bias=bias,
        alibi=alibi,
        softcap=softcap,
        sinks=sinks,
        variant=variant,
        dropout=dropout,
        skip_short=skip_short,
        splits=splits,
        compute=compute,
        probs_scale=probs_scale,
        quant=quant,
        out=out,
        out_dtype=out_dtype,
        return_lse=return_lse,
        lse_out=lse_out,
        backend=backend,
    )


_DEFAULTS = {
    name: default
    for name, default in (inspect.unwrap(attention).__kwdefaults__ or {}).items()
    if name not in ("layout", "q_seqs", "k_seqs")
}


def with_defaults(function: str, own: str, options: dict[str, Any]) -> dict[str, Any]:
    """All of `attention`'s options, for a function that takes them as keywords beside its `own`."""
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"{function} has no option {name!r}; it takes {own}, {', '.join(_DEFAULTS)}")
    return {**_DEFAULTS, **options}


def attend(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    layout: str,
    q_seqs: Any,
    k_seqs: Any,
    encoder: bool = False,
    paged: PagedArguments | None = None,
    scale: Any,
    causal: Any,
    window: Any,
    align: Any,
    bias: Any,
    alibi: Any,
    softcap: Any,
    sinks: Any,
    variant: Any,
    dropout: Any,
    skip_short: Any,
    splits: Any,
    compute: Any,
    probs_scale: Any,
    quant: Any,
    out: Any,
    out_dtype: Any,
    return_lse: Any,
    lse_out: Any,
    backend: Any,
) -> Any:
    """What `attention`, `packed_attention` and `paged_attention` do once they have their three operands."""
    check_type("lse_out", lse_out, torch.Tensor, "a tensor", optional=True)
    check_number("scale", scale, optional=True)
    check_int("skip_short", skip_short, least=0)
    check_choice("align", align, ("bottom_right", "top_left"))
    check_backend(backend)
    if splits is not None:
        _check_splits(splits, layout, compute, probs_scale)

    q_name, k_name = sequence_names(encoder)
    inputs: tuple[Any, ...] = q.data, k.data, v.data
    quant_args = quant_arguments(quant, q.data.device, out, out_dtype)
    common = (
        *(*inputs, *index_tensors(q_name, q_seqs), *index_tensors(k_name, k_seqs)),
        *(layout, scale, *_reach(causal, window), align == "bottom_right"),
        *(None if q_seqs is None else q_seqs.max_length, splits, encoder, backend, *quant_args),
    )
    optional: tuple[Any, ...] = () if paged is None else tuple(paged)
    featured = skip_short or any(option is not None for option in (bias, alibi, softcap, sinks, variant, dropout))
    if featured or q.quantized or k.quantized or v.quantized or compute is not None or probs_scale is not None:
        optional = (*(optional or NOT_PAGED), *eight_bit_arguments(q, k, v, compute, probs_scale))
        inputs = (*inputs, q.scale, k.scale, v.scale)
    if featured:
        scores = score_arguments(bias, alibi, sinks, softcap)
        features = Features(skip_short, scores, variant_arguments(variant), dropout_arguments(dropout, q.data.device))
        optional, inputs = (*optional, *features.flat()), (*inputs, *features.tensors().values())

    if out is None and lse_out is None and (dropout is None or dropout.record is None):
        values, out_scale, lse_out = attention_new(*common, out_dtype, bool(return_lse), *optional)
        out = new_result(values, out_scale, quant_args, *inputs)
    else:
        if out is None:
            values, out_scale = new_output(q.data, v.data, paged, layout, quant_args, out_dtype)
            zero_scale = out_scale.fill_(torch.finfo(quant_args.scale_dtype).tiny)
            out = new_result(values.zero_(), zero_scale, quant_args, *inputs)
        if lse_out is None and return_lse:
            lse_out = q.data.new_full(lse_shape(q.data, layout), -math.inf, dtype=torch.float32)
        attention_into(*common, *out_tensors(out, quant_args), lse_out, *optional)
        out = written_result(out, quant_args, *inputs)
        if lse_out is not None:
            guard_written(lse_out, *inputs)
    return (out, lse_out) if return_lse else out


def _check_splits(splits: Any, layout: str, compute: Any, probs_scale: Any) -> None:
    check_positive("splits", splits)
    conflicts = {
        "compute": compute is not None,
        "probs_scale": probs_scale is not None,
        "layout='interleaved'": layout == INTERLEAVED,
    }
    for name, given in conflicts.items():
        if given and splits > 1:
            raise ValueError(f"splits={splits} conflicts with {name}, which never divides keys; use 1 or None")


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
