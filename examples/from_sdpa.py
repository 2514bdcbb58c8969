"""Two ways from PyTorch's attention to Octile: `python examples/from_sdpa.py`."""

import torch
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl
from torch.nn.attention.varlen import varlen_attn

import octile
from octile.compat.sdpa import register, scaled_dot_product_attention

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
q, k, v = torch.randn(3, 2, 8, 100, 64, device=device, dtype=dtype)

# Call it by PyTorch's name.
out = scaled_dot_product_attention(q, k, v, is_causal=True)
difference = (out - torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)).abs().max().item()
print(f"Octile and PyTorch differ by {difference:.1e}")

# Or leave the calls as they are, and stand in for PyTorch's flash attention.
register()
activate_flash_attention_impl("octile")
tokens = torch.randn(100, 8, 64, device=device, dtype=dtype)
starts = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
with octile.trace() as calls:
    varlen_attn(tokens, tokens, tokens, starts, starts, 70, 70)
restore_flash_attention_impl()
print("varlen_attn ran", calls[0].name)
