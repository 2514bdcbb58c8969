"""A prompt and three decode steps, written for flash-attn: `python examples/from_flash_attn.py`."""

import torch

from octile.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache  # was: from flash_attn import ...

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
q = torch.randn(2, 103, 8, 64, device=device, dtype=dtype)
k, v = torch.randn(2, 2, 103, 2, 64, device=device, dtype=dtype)

k_cache, v_cache = torch.zeros(2, 2, 256, 2, 64, device=device, dtype=dtype)
pieces = [
    flash_attn_with_kvcache(q[:, a:b], k_cache, v_cache, k[:, a:b], v[:, a:b], cache_seqlens=a, causal=True)
    for a, b in ((0, 100), (100, 101), (101, 102), (102, 103))
]

at_once = flash_attn_func(q, k, v, causal=True)
difference = (torch.cat(pieces, dim=1) - at_once).abs().max().item()
print(f"Step by step and all at once differ by {difference:.1e}")
