"""Octile in place of the operators behind PyTorch's flash attention."""

from typing import Any, NoReturn

import torch

from octile import Dropout, Sequences
from octile.compat._flash_calls import bound


class Overrides:
    """The registry's handle. The operators are Octile's for as long as it holds its library."""

    def __init__(self) -> None:
        library = torch.library.Library("aten", "IMPL")
        for name, function in _OPERATORS.items():
            if hasattr(torch.ops.aten, name):  # older versions have fewer
                for device in ("CUDA", "CPU"):
                    library.impl(name, function, device)
        self._library: torch.library.Library | None = library

    def remove(self) -> None:
        self._library = None


def _forward_into(
    out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cum_seq_q: torch.Tensor | None,
    cum_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> torch.Tensor:
    """Tensors are `[B, S, H, D]` or packed, and the diagonal ends at the last key. Returns the LSE."""
    if return_debug_mask:
        raise ValueError("return_debug_mask=True needs the attention weights, which Octile never stores")
    q_seqs = None if cum_seq_q is None else Sequences(cum_seq_q, max_length=max_q)
    *batch, tokens, heads, _ = query.shape
    lse = query.new_empty((*batch, heads, tokens), dtype=torch.float32)
    with torch.no_grad():  # autograd has already seen the operator that this stands in for
        bound(query, key, value, q_seqs, Sequences(cum_seq_k, seqused_k), block_table)(
            scale=scale,
            causal=is_causal,
            window=(window_size_left, window_size_right),
            alibi=alibi_slopes,
            dropout=Dropout(dropout_p) if dropout_p else None,
            splits=num_splits or None,
            out=out,
            lse_out=lse,
        )
    return lse


def _forward(query: torch.Tensor, *arguments: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    out = torch.empty_like(query)  # Inductor counts on these strides
    return out, _forward_into(out, query, *arguments, **options), *_unused_results(query)


def _forward_by_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, longest = torch.empty_like(query), (query.shape[2], key.shape[2])
    o, q, k, v = (x.transpose(1, 2) for x in (out, query, key, value))
    lse = _forward_into(o, q, k, v, None, None, *longest, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out, lse, None, None, *longest, *_unused_results(query)


def _unused_results(query: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The generator's state and offset, which only a backward pass would read, and the debug mask."""
    return query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _backward(*_: Any, **__: Any) -> NoReturn:
    """PyTorch's own would draw other dropout than the forward pass did, and be wrong in silence."""
    raise RuntimeError("Octile is forward-only: call torch.nn.attention.restore_flash_attention_impl() before training")


_OPERATORS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_scaled_dot_product_flash_attention": _forward_by_heads,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention_backward": _backward,
}
