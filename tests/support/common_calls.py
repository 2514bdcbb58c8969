"""The calls that a model makes again and again. Each function returns one, on new tensors."""

from functools import partial

import torch

import octile
from support.attention import back_to_back, batched_qkv, packed_qkv
from support.machine import DEVICE
from support.tensors import indices, randn

PER_ROW = octile.Quant(torch.int8)


def int8(rows, columns):
    return octile.Quantized(randn(rows, columns).mul(30).to(torch.int8), torch.rand(rows, 1, device=DEVICE) / 100)


def attention():
    return partial(octile.attention, *batched_qkv(40, 70), causal=True, return_lse=True)


def attention_on_one_tensor():
    return partial(octile.attention, *[randn(1, 40, 2, 64)] * 3, causal=True, return_lse=True)


def attention_on_fused_views():
    return partial(octile.attention, *randn(1, 40, 3, 2, 64).unbind(2), causal=True, return_lse=True)


def attention_into_out():
    outputs = {"out": randn(1, 40, 2, 64), "lse_out": randn(1, 2, 40, dtype=torch.float32)}
    return partial(octile.attention, *batched_qkv(40, 70), causal=True, **outputs)


def attention_in_two_passes():
    return partial(octile.attention, *packed_qkv(40, 40), q_seqs=back_to_back([30, 10]), quant=PER_ROW)


def packed_attention():
    return partial(octile.packed_attention, randn(40, 3, 2, 64), back_to_back([30, 10]), return_lse=True)


def pages(dtype, **options):
    cache = octile.PagedCache.empty(40, 16, 2, 64, dtype=dtype, device=DEVICE, **options)
    cache.write(*randn(2, 640, 2, 64), torch.arange(640, device=DEVICE))
    return cache


def paged_decode(dtype=torch.half, **options):
    table = torch.randperm(40, dtype=torch.int32, device=DEVICE).view(2, 20)
    return partial(
        octile.paged_attention, randn(2, 1, 8, 64), pages(dtype, **options), table, indices([300, 17]), causal=True
    )


def paged_decode_in_8_bits():
    return paged_decode(torch.int8)


def paged_decode_with_hadamard():
    return paged_decode(torch.int8, scale_layout="psh", hadamard=True)


def attention_with_a_tree():
    return partial(octile.attention, *batched_qkv(5, 70), tree=randn(5, 5) > 0)


def attention_in_blocks():
    blocks = octile.Blocks.from_mask(randn(1, 2, 2, 3) > 0)
    return partial(octile.attention, *batched_qkv(140, 270, batch=2), blocks=blocks, causal=True)


def latent_rows(dtype):
    cache = octile.LatentCache.empty(40, 16, dtype=dtype, device=DEVICE)
    cache.write(randn(640, 576), torch.arange(640, device=DEVICE))
    return cache


def latent_decode(dtype=torch.half, queries=1, **options):
    table = torch.randperm(40, dtype=torch.int32, device=DEVICE).view(2, 20)
    arguments = randn(2, queries, 8, 576), latent_rows(dtype), table, indices([300, 17])
    return partial(octile.paged_attention, *arguments, causal=True, **options)


def sparse_decode_in_8_bits(queries=1):
    return latent_decode(torch.int8, queries, indices=torch.rand(2, queries, 300, device=DEVICE).argsort()[..., :30])


def sparse_prefill_in_8_bits():
    return sparse_decode_in_8_bits(queries=17)


def latent_write():
    options = {"rotary": octile.Rotary(*randn(2, 50, 32), indices([7, 0, 49])), "q": randn(3, 8, 576)}
    return partial(octile.LatentCache.write, latent_rows(torch.int8), randn(3, 576), indices([5, -1, 600]), **options)


def cache_write():
    q, k, v = randn(3, 12, 64).split((8, 2, 2), 1)
    rotary = octile.Rotary(*randn(2, 50, 32), indices([7, 0, 49]))
    return partial(octile.PagedCache.write, pages(torch.int8), k, v, indices([5, -1, 600]), rotary=rotary, q=q)


def rotate():
    return partial(octile.rotate, randn(9, 2, 64), octile.Rotary(*randn(2, 9, 32)))


def merge():
    return partial(octile.merge_attention, list(randn(2, 9, 2, 64)), randn(2, 2, 9, dtype=torch.float32))


def gemm():
    return partial(octile.gemm, randn(80, 64), torch.nn.Parameter(randn(128, 64), requires_grad=False).T)


def gemm_in_slices():
    return partial(octile.gemm, randn(80, 1024), randn(128, 1024).T, split_k=4)


def gemm_in_place():
    c = randn(200, 128)
    return partial(octile.gemm, randn(200, 64), randn(128, 64).T, c, out=c)


def gemm_in_8_bits():
    return partial(octile.gemm, int8(80, 128), int8(128, 128).T, quant=PER_ROW)


def gemm_into_quantized():
    return partial(octile.gemm, int8(80, 128), int8(128, 128).T, quant=PER_ROW, out=int8(80, 128))


def gated_gemm():
    return partial(octile.gemm, randn(80, 64), randn(128, 64).T, activation=octile.Gated(limit=7.0, alpha=1.702))


def gated_quantize():
    return partial(octile.quantize, randn(9, 256), PER_ROW, activation=octile.Gated("gelu_tanh"))


def gemm_in_4_bits():
    return partial(octile.gemm, randn(80, 256), octile.Quantized4.from_float(randn(70, 256), symmetric=False).T)


def gemm_of_4_bit_experts():
    return partial(octile.gemm, randn(2, 5, 48), octile.Quantized4.from_float(randn(3, 24, 48), "nvfp4")[1:].T)


def route():
    return partial(octile.route, randn(9, 24), 3, scoring="sigmoid", bias=randn(24), groups=(4, 2), scale=2.5)


def grouped_gemm():
    return partial(octile.grouped_gemm, randn(40, 64), randn(2, 128, 64).mT, back_to_back([30, 7]), quant=PER_ROW)


def moe(tokens=9, **options):
    weights = [randn(4 * rows, columns) for rows, columns in ((64, 128), (128, 32))]
    if "inputs" in options:
        weights = [int8(*each.shape) for each in weights]
    gate_up, down = (each.unflatten(0, (4, -1)) for each in weights)
    gate_up, down = (each.T if "inputs" in options else each.mT for each in (gate_up, down))
    experts = torch.randint(4, (tokens, 2), device=DEVICE)
    return partial(octile.moe, randn(tokens, 128), gate_up, down, experts, randn(tokens, 2), **options)


def moe_in_8_bits():
    return moe(inputs=PER_ROW, expert_map=indices([3, -1, 0, 1, 2]), quant=octile.Quant(torch.int8, group=64))


def quantize_by_a_float():
    return partial(octile.quantize, randn(9, 256), octile.Quant(torch.int8, scale=0.02))


def quantize_by_a_tensor():
    return partial(octile.quantize, randn(9, 256), octile.Quant(torch.int8, scale=torch.rand(1, device=DEVICE) + 0.01))


def residual_norm():
    return partial(octile.rms_norm, randn(9, 256), randn(256), residual=randn(9, 256), quant=PER_ROW)


def norm_that_keeps():
    return partial(octile.layer_norm, randn(9, 256), randn(256), randn(256), keep=randn(9, 256), quant=PER_ROW)


COMMON_CALLS = [
    *(attention, attention_on_one_tensor, attention_on_fused_views, attention_into_out, attention_in_two_passes),
    *(packed_attention, paged_decode, paged_decode_in_8_bits, cache_write, rotate, merge),
    *(paged_decode_with_hadamard, attention_with_a_tree),
    *(attention_in_blocks, latent_decode, sparse_decode_in_8_bits, sparse_prefill_in_8_bits, latent_write),
    *(gemm, gemm_in_slices, gemm_in_place, gemm_in_8_bits, gemm_into_quantized),
    *(gemm_in_4_bits, gemm_of_4_bit_experts, gated_gemm, gated_quantize),
    *(route, grouped_gemm, moe, moe_in_8_bits),
    *(quantize_by_a_float, quantize_by_a_tensor, residual_norm, norm_that_keeps),
]


def tensors_in(value):
    """Those of a result, or of a call's arguments."""
    if isinstance(value, partial):
        return tensors_in((value.args, tuple(value.keywords.values())))
    if isinstance(value, (tuple, list)):
        return tuple(tensor for item in value for tensor in tensors_in(item))
    if type(value).__module__.startswith("octile."):
        return tensors_in(tuple(vars(value).values()))
    return (value,) if isinstance(value, torch.Tensor) else ()
