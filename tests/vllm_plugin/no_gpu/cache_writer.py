"""What vLLM's CUDA kernel writes to an MLA cache, in plain PyTorch."""

import torch


def concat_and_cache_mla(latent, rope, cache, slots, cache_dtype, scale, *others):
    (kept,) = (slots >= 0).nonzero(as_tuple=True)
    latent, rope, slots = latent[kept], rope[kept], slots[kept]
    rows = torch.cat([latent, rope], 1)
    if cache_dtype == "fp8_ds_mla":
        groups = latent.float().unflatten(1, (4, 128))
        scales = groups.abs().amax(2) / 448
        codes = (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
        rows = torch.cat([part.view(torch.uint8) for part in (codes, scales, rope)], 1)
    elif cache_dtype.startswith("fp8"):
        rows = (rows.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
