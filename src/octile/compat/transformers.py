"""Octile as an attention back end of Hugging Face transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from octile import attention
from octile.compat._transformers_mask import Mask, build_mask, refuse

__all__ = ["register"]

# Keywords by which a model asks for more than plain attention.
_UNSUPPORTED = {
    "softcap": "a soft cap on the scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "cu_seq_lens_q": "packed batches",
    "cu_seq_lens_k": "packed batches",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def register() -> None:
    """Make `attn_implementation="octile"` available to every transformers model. Calling it again does no harm.

    >>> from transformers import AutoModel, BertConfig
    >>> register()
    >>> model = AutoModel.from_config(BertConfig(num_hidden_layers=1), attn_implementation="octile")
    """
    AttentionInterface.register("octile", _attend)
    AttentionMaskInterface.register("octile", build_mask)  # without it, transformers drops the padding silently


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The attention interface: `[B, H, S, D]` in, `[B, S, H, D]` out, and no attention weights."""
    for keyword, feature in _UNSUPPORTED.items():
        if options.get(keyword) is not None:
            refuse(f"{feature} (`{keyword}`)")
    if dropout:
        refuse(f"dropout={dropout}, which `model.eval()` turns off")
    if options.get("output_attentions"):
        refuse("output_attentions=True")

    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    mask = _implied_mask(module, shape, options) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        refuse(f"a ready-made {len(mask.shape)}-D attention_mask, here of shape {list(mask.shape)}")
    if mask.key_lengths is not None and mask.shape[-1] != shape[-1]:
        refuse(f"a mask over {mask.shape[-1]} keys in a layer that has {shape[-1]}")

    q, k, v = (_autocast(tensor).transpose(1, 2) for tensor in (query, key, value))
    out = attention(q, k, v, q_seqs=mask.q_seqs, k_seqs=mask.k_seqs, scale=scaling, window=mask.window)
    return out, None


def _implied_mask(module: torch.nn.Module, shape: tuple[int, int, int, int], options: dict[str, Any]) -> Mask:
    """Return the mask of a layer that was given none: its keywords decide, and then its module."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    size = options.get("sliding_window")
    reach = None if size is None else size - 1  # the size counts the query's own position
    return Mask((reach, 0 if causal else reach), shape)


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Cast as SDPA would: under autocast, rotary embeddings leave Q and K in fp32 beside a 16-bit V."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
