"""`octile.attention`: from Python's arguments to the torch operator's."""

import math
from typing import Any, Literal, overload

import torch

from octile.operands.checks import check_choice, check_out_dtype, check_type
from octile.operands.sequences import Sequences
from octile.ops.attention_operator import attention_into, attention_new, output_shape
from octile.ops.backends import check_backend
from octile.ops.layouts import check_layout, check_rank, lse_shape
from octile.ops.library import guard_written
from octile.ops.sequence_checks import index_tensors

_Tensor = torch.Tensor


@overload
def attention(q: _Tensor, k: _Tensor, v: _Tensor, *, return_lse: Literal[False] = ..., **options: Any) -> _Tensor: ...
@overload
def attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[_Tensor, _Tensor]: ...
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
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    lse_out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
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
        out: Receives the output, and sets its dtype. Rows of no sequence are left alone; without `out` they are 0.
        out_dtype: The output's dtype; q's by default.
        return_lse: Also return each row's log-sum-exp: fp32, `[B, H, Sq]` or `[H, tokens]`.
        lse_out: Receives the log-sum-exp.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        The output, or `(output, lse)`. A row that sees no key gives 0 and −inf.

    >>> q, k, v = torch.randn(3, 2, 100, 8, 64)
    >>> attention(q, k, v, causal=True).shape
    torch.Size([2, 100, 8, 64])
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_type(name, tensor, torch.Tensor, "a tensor")
        check_rank(name, tensor)
    check_out_dtype(out, out_dtype)
    check_type("lse_out", lse_out, torch.Tensor, "a tensor", optional=True)
    check_type("scale", scale, (int, float, torch.SymFloat), "a number", optional=True)
    check_layout(layout)
    check_choice("align", align, ("bottom_right", "top_left"))
    check_backend(backend)
    if k_seqs is None and q.ndim == 3:
        k_seqs = q_seqs

    sequences = (*index_tensors("q_seqs", q_seqs), *index_tensors("k_seqs", k_seqs))
    arguments = (q, k, v, *sequences, layout, scale, *_reach(causal, window), align == "bottom_right", backend)
    if out is None and lse_out is None:
        out, lse_out = attention_new(*arguments, out_dtype, bool(return_lse))
    else:
        if out is None:
            out = q.new_zeros(output_shape(q, v), dtype=out_dtype)
        if lse_out is None and return_lse:
            lse_out = q.new_full(lse_shape(q, layout), -math.inf, dtype=torch.float32)
        attention_into(*arguments, out, lse_out)
        for written in (out,) if lse_out is None else (out, lse_out):
            guard_written(written, q, k, v)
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
        check_type(f"window's {side} bound", bound, (int, torch.SymInt), "an int", optional=True)
    left, right = (-1 if bound is None else bound for bound in window)
    return left, 0 if causal else right
