"""The keys that a transformers model's indexer has chosen, as in DeepSeek-V3.2."""

import torch

from octile.compat._transformers_lazy_mask import Shape


def selected_keys(indices: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Turn `[B, Sq, n]` or `[B, H, Sq, n]` positions into bools that are true where a key is visible.

    Such a model has expanded its latent rows to a key and a value for each head by now, so there is no `LatentCache` to
    gather from. A position outside the keys names none.
    """
    batch, _, queries, keys = shape
    by_head = indices[:, None] if indices.ndim == 3 else indices
    if by_head.ndim != 4 or by_head.shape[0] != batch or by_head.shape[2] != queries:
        raise ValueError(
            f'attn_implementation="octile" does not support `indices` of shape {list(indices.shape)} in a layer that '
            f'has {batch} rows of {queries} queries; "eager" does'
        )
    # A column on each side of the keys takes the positions that name none.
    chosen = by_head.new_zeros((*by_head.shape[:3], keys + 2), dtype=torch.bool)
    return chosen.scatter_(3, by_head.long().clamp(-1, keys) + 1, True)[..., 1:-1]
