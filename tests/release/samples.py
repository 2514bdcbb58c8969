"""The inputs behind the released files, for the script that wrote them and the tests that read them."""

from functools import partial
from pathlib import Path

import torch

import octile

FILES_OF_0_1, FILES_OF_0_2 = (Path(__file__).with_name("files") / release for release in ("0.1.0", "0.2.0"))
TEXTS = ["the cat sleeps on the sofa", "a dog", "the dog sleeps on a cat all day"]


def wave(*shape):
    """Values from −1 to 1 that do not depend on a random generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).mul(0.7).sin().float().view(shape)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def calls_of_0_1():
    """The calls of its trace.json."""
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


def calls_of_0_2():
    """Likewise, with each operation, operand type and kind of argument that 0.1.0's traces lacked."""
    q, x, index = empty(1, 512, 4, 64), empty(256, 256), partial(empty, dtype=torch.int32)
    table, lengths, rotary = index(1, 8), index(1), octile.Rotary(empty(512, 32), empty(512, 32))
    cache = octile.PagedCache.empty(8, 16, 4, 64, dtype=torch.int8, scale_layout="phs", hadamard=True, device="meta")
    cache.write(q[0], q[0], index(512), rotary=rotary)
    octile.paged_attention(q[:, :4], cache, table, lengths, tree=empty(4, 4, dtype=torch.bool))
    octile.rotate(q[0], rotary, norm_weight=empty(64))
    latent = octile.LatentCache.empty(8, 16, dtype=torch.float16, device="meta")
    latent.write(empty(512, 576), index(512))
    octile.paged_attention(empty(1, 1, 16, 576), latent, table, lengths, scale=0.1, indices=index(1, 1, 64))

    trained, qkv = empty(1, 512, 4, 64).requires_grad_(), empty(1, 512, 3, 4, 64).requires_grad_()
    with torch.enable_grad():
        octile.attention(trained, q, q, blocks=octile.Blocks(index(1, 1, 4, 2))).backward(q)
        octile.packed_attention(qkv).backward(q)

    weights = octile.Quantized4(empty(4, 256, 128, dtype=torch.uint8), empty(4, 256, 2), format="int4")
    octile.gemm(x, weights[0].T, activation=octile.Gated("silu", interleaved=True, limit=7.0))
    octile.grouped_gemm(x, weights.T, octile.Sequences(index(5)))
    octile.moe(x, empty(4, 256, 256), empty(4, 128, 256), *octile.route(x[:, :4], 2))


def routed_tokens():
    """Arguments for a module of 4 experts."""
    return wave(3, 32), torch.tensor([[0, 1], [3, 2], [1, 3]]), wave(3, 2).abs()
