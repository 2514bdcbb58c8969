"""vLLM's MLA cache as a `LatentCache`. vLLM allocates `[pages, page_size, width]` for each layer, and writes to it."""

import torch
from torch import Tensor

from octile.ops.latent_cache import LatentCache

GROUPED = "fp8_ds_mla"  # DeepSeek-V3.2's format, which has a scale for each 128 codes
GROUPED_DIMS = 512, 64  # its latent values, and those for RoPE
LATENT_FORMATS = "auto", "float16", "bfloat16", "fp8", "fp8_e4m3", GROUPED  # the values of `--kv-cache-dtype`
_GROUPED_BYTES = 512, 16, 128  # of a row's codes, their fp32 scales, and its bf16 RoPE part
_CODES = torch.float8_e4m3fn


def row_width(cache_dtype: str, dim: int) -> int:
    """Return the elements that vLLM's tensor has for a row of `dim` values."""
    return sum(_GROUPED_BYTES) if cache_dtype == GROUPED else dim


def wrap(kv: Tensor, cache_dtype: str, v_dim: int, static_scale: Tensor) -> LatentCache:
    """Return views of vLLM's tensor, or of some pages from it. It holds bytes if the format has 8 bits."""
    if kv.dtype != torch.uint8:
        return LatentCache(kv[:], v_dim=v_dim)  # a view, so that `kv` can hold the result without a cycle
    if cache_dtype != GROUPED:
        return LatentCache(kv.view(_CODES), v_dim=v_dim, scale=static_scale)
    codes, scale, rope = kv.split(_GROUPED_BYTES, 2)
    return LatentCache(codes.view(_CODES), v_dim=v_dim, scale=scale.view(torch.float32), rope=rope.view(torch.bfloat16))


def real_rows(cache: LatentCache, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each slot's latent values and its RoPE part, as `[slots, v_dim]` and `[slots, 1, r]`."""
    rows = cache.kv
    if isinstance(cache.scale, Tensor):
        scale = cache.scale.unsqueeze(-1)
        groups = rows.float().unflatten(2, (1 if cache.group_scales is None else scale.shape[2], -1))
        rows = torch.mul(groups, scale, out=torch.empty_like(groups, dtype=dtype)).flatten(2)
    rope = rows[..., cache.v_dim :] if cache.rope is None else cache.rope
    return rows[..., : cache.v_dim].flatten(0, 1), rope.flatten(0, 1)[:, None]
