"""The inputs behind the released files, for the script that wrote them and the tests that read them."""

from pathlib import Path

import torch

import octile

FILES = Path(__file__).with_name("files")
TEXTS = ["the cat sleeps on the sofa", "a dog", "the dog sleeps on a cat all day"]


def wave(*shape):
    """Values from −1 to 1 that do not depend on a random generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).mul(0.7).sin().float().view(shape)


def traced_calls():
    """The calls of trace.json, on meta tensors."""

    def empty(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, x = empty(1, 512, 4, 64), empty(256, 256)
    table, lengths = empty(1, 8, dtype=torch.int32), empty(1, dtype=torch.int32)
    for dtype in (torch.float16, torch.int8):
        cache = octile.PagedCache.empty(8, 16, 4, 64, dtype=dtype, device="meta")
        octile.paged_attention(q[:, :1], cache, table, lengths, causal=True)
    cache.write(q[0], q[0], empty(512, dtype=torch.int32))
    octile.attention(q, q, q, causal=True)
    octile.gemm(x, x.T)
    codes = octile.Quantized(empty(256, 256, dtype=torch.int8), empty(256, 1, dtype=torch.float32))
    octile.gemm(codes, codes.T, out_dtype=torch.float16)
    octile.rms_norm(x, x[0])
