"""From flash-attn's arguments to Octile's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from octile import Dropout, PagedCache, Sequences, attention, packed_attention, paged_attention
from octile.operands.checks import INDICES, check_dtype, check_type

Window = tuple[int, int]


class Tail(NamedTuple):
    """The options in which six of the functions end."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Window
    softcap: float
    alibi_slopes: torch.Tensor | None
    return_attn_probs: bool

    def run(self, attend: Callable[..., Any], q: torch.Tensor, scores: tuple[Any, ...]) -> Any:
        """`scores` is the shape of a dropout record."""
        recorded = self.return_attn_probs and self.dropout_p
        record = q.new_zeros(scores if recorded else 0, dtype=torch.uint8) if self.return_attn_probs else None
        result = attend(
            scale=self.softmax_scale,
            causal=self.causal,
            window=self.window_size,
            softcap=self.softcap or None,
            alibi=self.alibi_slopes,
            dropout=Dropout(self.dropout_p, record=record if recorded else None) if self.dropout_p else None,
            return_lse=bool(self.return_attn_probs),
        )
        return (*result, record) if self.return_attn_probs else result


def check_axes(name: str, tensor: Any, *axes: str) -> None:
    check_type(name, tensor, torch.Tensor, "a tensor")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {list(tensor.shape)}")


def check_indices(name: str, tensor: Any, *axes: str) -> None:
    check_axes(name, tensor, *axes)
    check_dtype(name, tensor.dtype, INDICES)


def sequences(suffix: str, starts: torch.Tensor, longest: Any) -> Sequences:
    check_indices(f"cu_seqlens{suffix}", starts, "B + 1")
    # Callers often pass `lengths.max()`, which flash-attn reads back from the device too.
    return Sequences(starts, max_length=int(longest) if isinstance(longest, torch.Tensor) else longest)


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
    return tail.run(bound(q, k, v, q_seqs, k_seqs, block_table), q, (q.shape[1], q.shape[0], k_seqs.max_length))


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
