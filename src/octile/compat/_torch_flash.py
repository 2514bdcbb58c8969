"""Octile in place of the operators behind PyTorch's flash attention."""

from typing import Any

import torch

from octile import Dropout, Sequences
from octile.compat._flash_calls import bound
from octile.ops.attention import backward

# PyTorch does not pass these options on to the backward operator. The shape of the unused result tells it to raise.
_NOT_IN_BACKWARD = "alibi_slopes", "seqused_k", "block_table"
_FORWARD_ONLY = (1, 0)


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
    seed: torch.Tensor | None = None,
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
            dropout=Dropout(dropout_p, seed) if dropout_p else None,
            splits=num_splits or None,
            out=out,
            lse_out=lse,
        )
    return lse


def _forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cum_seq_q: torch.Tensor | None,
    cum_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    *flags: bool,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    """The results after the LSE are the generator's state, an unused offset and the debug mask."""
    out = torch.empty_like(query)  # Inductor counts on these strides
    state = query.new_empty(2, dtype=torch.int64)
    seed = state.random_()[0] if dropout_p else None
    lse = _forward_into(
        out, query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, *flags, **options, seed=seed
    )
    is_forward_only = any(options.get(name) is not None for name in _NOT_IN_BACKWARD)
    unused = query.new_empty(_FORWARD_ONLY if is_forward_only else (), dtype=torch.uint64)
    return out, lse, state.view(torch.uint64), unused, query.new_empty(0)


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
    longest, (q, k, v) = (query.shape[2], key.shape[2]), (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *others = _forward(q, k, v, None, None, *longest, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, None, None, *longest, *others


def _backward(
    grad_out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    cum_seq_q: torch.Tensor | None,
    cum_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: torch.Tensor,
    unused: torch.Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[torch.Tensor, ...]:
    if unused.shape == _FORWARD_ONLY:
        raise RuntimeError(f"Octile is forward-only for flash attention with any of {', '.join(_NOT_IN_BACKWARD)}")
    arguments: dict[str, Any] = {
        "q": query,
        "k": key,
        "v": value,
        "output": out,
        "lse": logsumexp,
        "d_output": grad_out,
    }
    arguments |= {"scale": scale, "causal": is_causal, "window": (window_size_left, window_size_right)}
    if cum_seq_q is not None:
        arguments |= {"q_seqs": Sequences(cum_seq_q), "k_seqs": Sequences(cum_seq_k)}
    if dropout_p:
        arguments["dropout"] = Dropout(dropout_p, rng_state.view(torch.int64)[0])
    with torch.no_grad():
        gradients = backward.DENSE(arguments)[:3]
    return tuple(map(_laid_out_like, gradients, (query, key, value)))


def _laid_out_like(gradient: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
    """Inductor counts on the strides of `empty_like`."""
    same = torch.empty_like(operand, device="meta").stride() == gradient.stride()
    return gradient if same else torch.empty_like(operand).copy_(gradient)


def _backward_by_heads(*arguments: Any, scale: float | None = None) -> tuple[torch.Tensor, ...]:
    by_token = [*(x.transpose(1, 2) for x in arguments[:5]), *arguments[5:]]
    return tuple(x.transpose(1, 2) for x in _backward(*by_token, scale=scale))


_OPERATORS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_scaled_dot_product_flash_attention": _forward_by_heads,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention_backward": _backward_by_heads,
}
