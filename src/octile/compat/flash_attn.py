"""flash-attn 2's functions, with its argument order, defaults and results.

All but `flash_attn_with_kvcache` are differentiable, and end in the same options:

    dropout_p: The share of weights to drop.
    softmax_scale: `D ** -0.5` by default.
    causal: The diagonal ends at the last key.
    window_size: `(left, right)`; −1 is unlimited.
    softcap: 0 or less is off.
    alibi_slopes: `[H]` or `[B, H]`.
    deterministic: The gradients have the same bits every time, as the results always do.
    return_attn_probs: Return `(out, lse, record)`. The record is empty without dropout; see `octile.Dropout`.
"""

from typing import Any

import torch

from octile.compat._flash_cache import flash_attn_with_kvcache
from octile.compat._flash_calls import Tail, Window, batched, fused, keys_and_values, sequences, varlen

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[B, Sq, H, D]`, and k and v are `[B, Sk, Hk, D]`. The output is like q, and the LSE is `[B, H, Sq]`.

    >>> flash_attn_func(*torch.randn(3, 2, 100, 8, 64), causal=True).shape
    torch.Size([2, 100, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return batched(q, k, v, tail)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for a kv of `[B, Sk, 2, Hk, D]`.

    >>> flash_attn_kvpacked_func(torch.randn(2, 5, 8, 64), torch.randn(2, 100, 2, 4, 64)).shape
    torch.Size([2, 5, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return batched(q, *keys_and_values(kv), tail)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for a qkv of `[B, S, 3, H, D]`.

    >>> flash_attn_qkvpacked_func(torch.randn(2, 100, 3, 8, 64)).shape
    torch.Size([2, 100, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return fused(qkv, None, tail)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """q is `[Tq, H, D]`, and k and v are `[Tk, Hk, D]`. The output is like q, and the LSE is `[H, Tq]`.

    Each `cu_seqlens` holds B + 1 cumulative positions. With a `block_table`, `[B, width]`, k and v are
    `[blocks, block_size, Hk, D]`.

    >>> starts = torch.tensor([0, 9, 30], dtype=torch.int32)
    >>> flash_attn_varlen_func(*torch.randn(3, 30, 8, 64), starts, starts, 21, 21).shape
    torch.Size([30, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q_seqs = sequences("_q", cu_seqlens_q, max_seqlen_q)
    return varlen(q, k, v, q_seqs, sequences("_k", cu_seqlens_k, max_seqlen_k), tail, block_table)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for a kv of `[Tk, 2, Hk, D]`.

    >>> q, kv, starts = torch.randn(30, 8, 64), torch.randn(30, 2, 4, 64), torch.tensor([0, 9, 30])
    >>> flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 21, 21).shape
    torch.Size([30, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q_seqs = sequences("_q", cu_seqlens_q, max_seqlen_q)
    return varlen(q, *keys_and_values(kv), q_seqs, sequences("_k", cu_seqlens_k, max_seqlen_k), tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for a qkv of `[T, 3, H, D]`.

    >>> flash_attn_varlen_qkvpacked_func(torch.randn(30, 3, 8, 64), torch.tensor([0, 9, 30]), 21).shape
    torch.Size([30, 8, 64])
    """
    tail = Tail(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return fused(qkv, sequences("", cu_seqlens, max_seqlen), tail)
