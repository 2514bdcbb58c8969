"""`octile.attention`, whose options the other attention functions take too."""

import inspect
from typing import Any, Literal, overload

import torch

from octile.operands.dropout import Dropout
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attend import attend
from octile.ops.attention_growth import growing_keys
from octile.ops.attention_operands import operand_of
from octile.ops.layouts import check_layout, check_rank
from octile.ops.replay import replayed_with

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
