"""From flash-attn's arguments to Octile's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from octile import Dropout, PagedCache, Sequences, attention, packed_attention, paged_attention
from octile.compat._scalars import flag, integer, length_hint, number, number_or_off
from octile.operands.checks import INDICES, check_dtype, check_type

Window = tuple[int, int]


def score_options(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any) -> dict[str, Any]:
    """Return the options that all seven functions share, as `attention`'s keywords."""
    options = {"scale": number("softmax_scale", softmax_scale), "causal": flag("causal", causal)}
    window, cap = _window(window_size), number_or_off("softcap", softcap)
    check_type("alibi_slopes", alibi_slopes, torch.Tensor, "a tensor", optional=True)
    return options | {"window": window, "softcap": None if cap <= 0 else cap, "alibi": alibi_slopes}


def _window(size: Any) -> Window:
    if size is None:
        return -1, -1
    if not isinstance(size, (tuple, list)) and getattr(size, "ndim", 0) != 1:
        raise TypeError(f"window_size must be a pair (left, right), not {type(size).__name__}")
    if len(size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), not {size!r}")
    left, right = integer("window_size's left bound", size[0]), integer("window_size's right bound", size[1])
    return -1 if left is None else left, -1 if right is None else right


class Tail(NamedTuple):
    """The options in which six of the functions end."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Window
    softcap: float
    alibi_slopes: torch.Tensor | None
    deterministic: bool
    return_attn_probs: bool

    def run(self, attend: Callable[..., Any], q: torch.Tensor, scores: tuple[Any, ...], paged: bool = False) -> Any:
        """`scores` is the shape of a dropout record."""
        p = number_or_off("dropout_p", self.dropout_p)
        options = score_options(self.softmax_scale, self.causal, self.window_size, self.softcap, self.alibi_slopes)
        if flag("deterministic", self.deterministic) and not paged:  # a cache has no gradient
            options["deterministic"] = True
        if not flag("return_attn_probs", self.return_attn_probs):
            return attend(**options, dropout=Dropout(p) if p else None)
        if p and scores[-1] is None:
            raise ValueError("max_seqlen sizes the record of return_attn_probs=True with dropout, so it must be an int")
        record = q.new_zeros(scores if p else 0, dtype=torch.uint8)
        return *attend(**options, dropout=Dropout(p, record=record) if p else None, return_lse=True), record


def check_axes(name: str, tensor: Any, *axes: str) -> None:
    check_type(name, tensor, torch.Tensor, "a tensor")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {list(tensor.shape)}")


def check_indices(name: str, tensor: Any, *axes: str) -> None:
    check_axes(name, tensor, *axes)
    check_dtype(name, tensor.dtype, INDICES)


def sequences(suffix: str, starts: torch.Tensor, longest: Any) -> Sequences:
    check_indices(f"cu_seqlens{suffix}", starts, "B + 1")
    return Sequences(starts, max_length=length_hint(f"max_seqlen{suffix}", longest))


def keys_and_values(kv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_type("kv", kv, torch.Tensor, "a tensor")
    if kv.ndim < 4 or kv.shape[-3] != 2:
        raise ValueError(f"kv must be [B, S, 2, H, D] or [T, 2, H, D], but has shape {list(kv.shape)}")
    return kv.select(-3, 0), kv.select(-3, 1)


def batched(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tail: Tail) -> Any:
    check_axes("q", q, "B", "Sq", "H", "D")
    check_axes("k", k, "B", "Sk", "Hk", "D")
    batch, queries, heads, _ = q.shape
    return tail.run(partial(attention, q, k, v), q, (batch, heads, queries, k.shape[1]))


def fused(qkv: torch.Tensor, seqs: Sequences | None, tail: Tail) -> Any:
    check_axes("qkv", qkv, *(("B", "S") if seqs is None else ("T",)), "3", "H", "D")
    tokens, heads = qkv.shape[-4], qkv.shape[-2]
    scores = (qkv.shape[0], heads, tokens, tokens) if seqs is None else (heads, tokens, seqs.max_length)
    return tail.run(partial(packed_attention, qkv, seqs), qkv, scores)


def varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_seqs: Sequences,
    k_seqs: Sequences,
    tail: Tail,
    block_table: torch.Tensor | None = None,
) -> Any:
    check_axes("q", q, "Tq", "H", "D")
    scores = q.shape[1], q.shape[0], k_seqs.max_length
    return tail.run(bound(q, k, v, q_seqs, k_seqs, block_table), q, scores, paged=block_table is not None)


def bound(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_seqs: Sequences | None,
    k_seqs: Sequences,
    block_table: torch.Tensor | None,
) -> Callable[..., Any]:
    """Attention on these operands, waiting for its options. With a table, k and v are blocks."""
    if block_table is None:
        return partial(attention, q, k, v, q_seqs=q_seqs, k_seqs=k_seqs)
    check_indices("block_table", block_table, "B", "width")
    lengths = k_seqs.starts.diff() if k_seqs.lengths is None and k_seqs.starts is not None else k_seqs.lengths
    return partial(paged_attention, q, PagedCache(k, v), block_table, lengths, q_seqs=q_seqs)
