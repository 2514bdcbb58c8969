"""PyTorch's `scaled_dot_product_attention` on Octile, and Octile as PyTorch's flash attention."""

import math
from typing import Any

import torch
from torch.nn.attention import register_flash_attention_impl

from octile import Dropout, attention
from octile.compat._autocast import autocast
from octile.compat._scalars import flag, number, number_or_off
from octile.compat._torch_flash import Overrides
from octile.operands.checks import check_broadcasts, check_type

__all__ = ["register", "scaled_dot_product_attention"]


def register() -> None:
    """Offer Octile to PyTorch's flash-attention registry, as `"octile"`. Nothing changes until that is activated.

    >>> from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl
    >>> register()
    >>> activate_flash_attention_impl("octile")
    >>> restore_flash_attention_impl()
    """
    register_flash_attention_impl("octile", register_fn=Overrides)


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    Args:
        query: `[..., H, Sq, D]`. The axes before the last two may be any in number, and broadcast.
        key: `[..., Hk, Sk, D]`.
        value: `[..., Hv, Sk, Dv]`.
        attn_mask: Floats to add to the scores, or bools that are true where a key is visible. It broadcasts to
            `[..., H, Sq, Sk]`. PyTorch's `causal_upper_left` and `causal_lower_right` will do too.
        dropout_p: The share of weights to drop.
        is_causal: The diagonal starts at the first key.
        scale: `D ** -0.5` by default.
        enable_gqa: Hk and Hv need only divide H.

    Returns:
        `[..., H, Sq, Dv]`.

    >>> query, key, value = torch.randn(3, 5, 2, 8, 100, 64)
    >>> scaled_dot_product_attention(query, key, value, is_causal=True).shape
    torch.Size([5, 2, 8, 100, 64])
    """
    dropout_p, scale = number_or_off("dropout_p", dropout_p), number("scale", scale)
    is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_operand(name, tensor, 3 if enable_gqa else 2)
    check_type("attn_mask", attn_mask, torch.Tensor, "a tensor", optional=True)
    q, k, v = autocast(query, key, value)
    outer = q.shape[:-2]
    if not _fit_as_they_are(q, k, v, enable_gqa):
        outer, q, k, v = _broadcast(q, k, v, enable_gqa)

    options: dict[str, Any] = {"causal": is_causal, "align": "top_left"}
    if attn_mask is not None and (align := _causal_alignment(attn_mask, is_causal)):
        options = {"causal": True, "align": align}
    elif attn_mask is not None:
        check_broadcasts("attn_mask", attn_mask.shape, (*outer, q.shape[2], k.shape[2]), "[..., H, Sq, Sk] =")
        options["bias"] = _as_bias(attn_mask, outer[:-1])
    if dropout_p and dropout_p != 1:
        options["dropout"] = Dropout(dropout_p)

    if q.stride(1) < q.stride(2):  # as in PyTorch's fused kernels, the heads then lie side by side in the output too
        out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=scale, **options).transpose(1, 2)
    else:
        out = attention(q, k, v, layout="bhsd", scale=scale, **options)
    if dropout_p == 1:
        out = out * 0
    return out if len(outer) == 2 else out.view(*outer, *out.shape[2:])


def _check_operand(name: str, tensor: Any, least_rank: int) -> None:
    check_type(name, tensor, torch.Tensor, "a tensor")
    if tensor.is_nested:
        raise ValueError(f"{name} is a nested tensor; pass its values and offsets to octile.attention, as Sequences")
    if tensor.ndim < least_rank:
        raise ValueError(f"{name} must have at least {least_rank} axes, but has shape {list(tensor.shape)}")


def _fit_as_they_are(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grouped: bool) -> bool:
    if not q.ndim == k.ndim == v.ndim == 4:
        return False
    return k.shape[:2] == v.shape[:2] and q.shape[0] == k.shape[0] and (grouped or q.shape[1] == k.shape[1])


def _broadcast(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grouped: bool) -> tuple[Any, ...]:
    """The output's axes before the last two, and the operands as `[B, H, S, D]`."""
    shapes = [(*x.shape[:-3], q.shape[-3]) if grouped else x.shape[:-2] for x in (q, k, v)]
    try:
        outer = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        given = ", ".join(str(list(x.shape)) for x in (q, k, v))
        hint = "" if grouped else "; for fewer key and value heads, pass enable_gqa=True"
        raise ValueError(f"query, key and value must broadcast before their last two axes: {given}{hint}") from None
    q, k, v = (_one_batch_axis(x, outer[:-1]) for x in (q, k, v))
    kv_heads = k.shape[1] if k.shape[1] == v.shape[1] else math.lcm(k.shape[1], v.shape[1])
    return outer, _with_heads(q, outer[-1] if outer else 1), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _one_batch_axis(x: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    """It is a copy only if no one stride can step through the batch."""
    last = (1, *x.shape)[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _as_bias(mask: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    """One that the whole batch shares is not expanded, or its gradient would be."""
    if mask.ndim <= 3:
        return mask
    return mask.reshape(mask.shape[-3:]) if math.prod(mask.shape[:-3]) == 1 else _one_batch_axis(mask, batch)


def _with_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _causal_alignment(mask: torch.Tensor, is_causal: bool) -> str | None:
    """That of a `CausalBias`, which is a tensor in name only."""
    if type(mask) is torch.Tensor:
        return None

    from torch.nn.attention.bias import CausalBias, CausalVariant  # only now, because it imports Dynamo

    if not isinstance(mask, CausalBias):
        return None
    if is_causal:
        raise ValueError("is_causal=True conflicts with an attn_mask that is a CausalBias; give one of them")
    return "top_left" if mask.variant == CausalVariant.UPPER_LEFT else "bottom_right"
