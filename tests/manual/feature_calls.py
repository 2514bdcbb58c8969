"""The calls that stand for each row of docs/features.md. Each lacks only its `backend`."""

from functools import partial
from itertools import product

import torch
import triton
import triton.language as tl
from support.hooks import HOOKS, plus_1001

import octile
from octile import Gated, GemmConfig, PagedCache, Quant, Quantized, Sequences, Variant

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
INT8, INT32, E4M3, E5M2 = torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2


def empty(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device="meta")


def operand(*shape, dtype=FP16):
    data = empty(*shape, dtype=dtype)
    return Quantized(data, 0.5) if dtype.itemsize == 1 else data


def heads(dtype=FP16, dim=64, count=4):
    return operand(2, 300, count, dim, dtype=dtype)


def attention(q=None, k=None, v=None, **options):
    q = heads() if q is None else q
    k = q if k is None else k
    return partial(octile.attention, q, k, k if v is None else v, **options)


def packed(*shape, dtype=FP16, **options):
    return partial(octile.packed_attention, operand(*shape, dtype=dtype), **options)


def cache(dtype=FP16, page_size=16, **layouts):
    return PagedCache.empty(64, page_size, 2, 64, dtype=dtype, device="meta", **layouts)


def paged(pages, q_shape=(2, 1, 4, 64), **options):
    q = empty(*q_shape, dtype=BF16 if pages.k.itemsize == 1 else pages.k.dtype)
    return partial(octile.paged_attention, q, pages, empty(2, 32, dtype=INT32), empty(2, dtype=INT32), **options)


def in_blocks(size, **options):
    lists = empty(1, 1, -(-300 // size), 2, dtype=INT32)
    return attention(blocks=octile.Blocks(lists, lists[..., 0], size), **options)


def latent_cache(dtype=FP16, dim=576):
    return octile.LatentCache.empty(64, 16, dim, dtype=dtype, device="meta")


def latent(rows, queries=1, **options):
    q = empty(2, queries, 16, rows.dim, dtype=BF16 if rows.kv.itemsize == 1 else rows.kv.dtype)
    return partial(octile.paged_attention, q, rows, empty(2, 32, dtype=INT32), empty(2, dtype=INT32), **options)


def matrix(dtype=FP16):
    return operand(256, 256, dtype=dtype)


def gemm(a, b=None, **options):
    return partial(octile.gemm, a, a.T if b is None else b, **options)


def scaled(*shape, block=None):
    return Quantized(matrix(INT8).data, empty(*shape, dtype=FP32), block)


def experts(x, weight, **options):
    """`weight` serves as both matrices of two experts."""
    choices = empty(256, 2, dtype=INT32), empty(256, 2)
    return [
        partial(octile.moe, x, weight, weight, *choices, activation="gelu", **options),
        partial(octile.grouped_gemm, x, weight, SEQS),
    ]


def experts_in_8_bits(dtype):
    weight = operand(2, 256, 256, dtype=dtype).T
    return [*experts(matrix(), weight), *experts(matrix(dtype), weight, inputs=Quant(dtype, group=128))]


def row_operations(dtype):
    x, weight = matrix(dtype), empty(256, dtype=dtype)
    return [
        *(partial(octile.quantize, x, Quant(INT8), activation=each) for each in (None, *GATES)),
        *(partial(f, x, weight) for f in (octile.rms_norm, octile.layer_norm)),
    ]


def quantizing(*dtypes):
    scales = {}, {"group": 64}, {"scale": 0.5}
    quants = [Quant(dtype, **scale) for dtype, scale in product(dtypes, scales)]
    return [partial(producer, quant=quant) for producer, quant in product((attention(), gemm(matrix())), quants)]


def mixes(*dtypes):
    return [attention(*map(heads, mix)) for x in dtypes for mix in ((x, x, x), (x, x, BF16), (BF16, x, x))]


@triton.jit
def creates_a_tensor(s, b, h, i, j):
    return s + tl.zeros(s.shape, tl.float32)


SEQS = Sequences(empty(3, dtype=INT32))
TOKENS = empty(300, 2, 64)
ROTARY = octile.Rotary(empty(512, 32), empty(512, 32))
ACTIVATIONS = "relu", "gelu", "gelu_tanh", "silu", "swiglu", (plus_1001, lambda x: x + 1001)
GATES = Gated(), Gated(ACTIVATIONS[-1]), Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)
PAGE_LAYOUTS = "pshd", "phsd", "phds", "phdsx"

CALLS = {
    "attention in fp16 and bf16": [attention(heads(dtype)) for dtype in (FP16, BF16)],
    "Attention in fp32": [attention(heads(FP32))],
    "Attention in fp64": [attention(heads(FP64))],
    "Heads that are multiples of 8, up to 256": [attention(heads(dim=dim)) for dim in (8, 72, 256)],
    "Heads of 512": [attention(heads(dim=512))],
    "Other heads, up to 512": [attention(heads(dim=dim)) for dim in (1, 60, 264, 504)],
    "Grouped heads, and a V head of its own size": [attention(heads(), heads(count=2), heads(dim=32, count=2))],
    "A column-major V": [attention(v=empty(2, 4, 64, 300).permute(0, 3, 1, 2))],
    "Misaligned or strided heads, outside decode": [
        attention(heads(dim=128)[..., part]) for part in (slice(1, 65), slice(0, 128, 2))
    ],
    "Packed and padded sequences": [
        attention(TOKENS, q_seqs=SEQS),
        attention(k_seqs=Sequences(lengths=empty(2, dtype=INT32))),
    ],
    "causal, window and align": [attention(causal=True, window=(64, None), align="top_left")],
    "A float or bool bias": [attention(bias=empty(300, 300, dtype=dtype)) for dtype in (FP32, torch.bool)],
    "alibi, softcap and sinks": [attention(alibi=empty(4), softcap=30.0, sinks=empty(4))],
    "A tree of drafts": [
        attention(tree=empty(300, 300, dtype=torch.bool)),
        packed(100, 3, 4, 64, tree=empty(100, 100, dtype=torch.bool)),
        paged(cache(), (2, 5, 4, 64), tree=empty(2, 5, 5, dtype=torch.bool)),
    ],
    "Dropout": [attention(dropout=octile.Dropout(0.1, seed=1))],
    "splits": [attention(splits=splits) for splits in (1, 4)],
    "Hooks with PyTorch reference functions": [attention(variant=Variant(**HOOKS, tensors=(empty(2), 7)))],
    "Hooks that create tensors": [attention(variant=Variant(score=(creates_a_tensor, lambda s, *_: s)))],
    "packed_attention in every layout": [
        packed(100, 3, 4, 64),
        packed(100, 4, 3, 64, layout="th3d"),
        packed(3, 4, 2, 100, 32, dtype=INT8, layout="interleaved"),
    ],
    "merge_attention": [partial(octile.merge_attention, empty(2, 300, 4, 64), empty(2, 4, 300, dtype=FP32))],
    "int8 and e5m2 operands, in each mix": mixes(INT8, E5M2),
    "e4m3 operands": mixes(E4M3),
    "8-bit Q and K heads that are no multiple of 16": [attention(heads(INT8, 72))],
    "compute in int8": [attention(compute=INT8)],
    "compute in e4m3": [attention(compute=E4M3)],
    "hadamard with compute": [attention(compute=INT8, hadamard=True)],
    "probs_scale with an e4m3 V of up to 128": [attention(heads(E4M3, 128), probs_scale=1 / 256)],
    "probs_scale with a wider e4m3 V": [attention(heads(E4M3, 144), probs_scale=1 / 256)],
    "probs_scale with int8, in packed_attention": [packed(100, 3, 4, 64, dtype=INT8, probs_scale=1 / 127)],
    "probs_scale with int8, elsewhere": [attention(heads(INT8), probs_scale=1 / 127)],
    "paged_attention over fp16, bf16, int8 and e5m2": [paged(cache(dtype)) for dtype in (FP16, BF16, INT8, E5M2)],
    "An e4m3 cache": [paged(cache(E4M3))],
    "An fp32 cache": [paged(cache(FP32))],
    "Every layout and page size": [
        paged(cache(page_size=size, k_layout=name, v_layout=name)) for name, size in product(PAGE_LAYOUTS, (1, 24))
    ],
    "Scales stored by page": [paged(cache(INT8, scale_layout=name)) for name in ("phs", "psh")],
    "A cache with hadamard": [
        paged(cache(dtype, hadamard=True), (2, queries, 4, 64)) for dtype, queries in product((FP16, INT8), (1, 40))
    ],
    "Prefill and decode in one batch": [paged(cache(), (300, 4, 64), q_seqs=SEQS, causal=True)],
    "compute over a cache": [paged(cache(), compute=INT8)],
    "PagedCache.write and rotate": [
        partial(cache(INT8).write, TOKENS, TOKENS, empty(300, dtype=INT32), rotary=ROTARY),
        partial(octile.rotate, TOKENS, ROTARY),
    ],
    "A LatentCache in fp16, bf16, int8 and e5m2, with the usual rows": [
        latent(latent_cache(dtype, dim), queries)
        for dtype, dim, queries in product((FP16, BF16, INT8, E5M2), (576, 512), (1, 40))
    ],
    "A LatentCache in e4m3": [latent(latent_cache(E4M3))],
    "A LatentCache in fp32, or with other rows": [latent(latent_cache(FP32)), latent(latent_cache(dim=544))],
    "indices": [latent(latent_cache(), queries, indices=empty(2, queries, 64, dtype=INT32)) for queries in (1, 40)],
    "LatentCache.write": [partial(latent_cache(INT8).write, empty(300, 576), empty(300, dtype=INT32), rotary=ROTARY)],
    "Blocks of 128": [in_blocks(128), in_blocks(128, compute=INT8), in_blocks(128, q=heads(E5M2), window=(99, 0))],
    "Blocks of 64": [in_blocks(64)],
    "gemm in fp16, bf16, int8 and e5m2": [gemm(matrix(dtype)) for dtype in (FP16, BF16, INT8, E5M2)],
    "gemm in e4m3": [gemm(matrix(E4M3))],
    "gemm in fp32 and fp64": [gemm(matrix(dtype)) for dtype in (FP32, FP64)],
    "Scales per tensor, row, column or block": [
        gemm(a) for a in (scaled(), scaled(256, 1), scaled(256, 2, block=(1, 128)))
    ],
    "8-bit weights under a 16-bit a": [gemm(matrix(), matrix(INT8).T)],
    "4-bit weights": [
        gemm(matrix(), octile.Quantized4.from_float(matrix(), **options).T)
        for options in ({}, {"group": 256, "symmetric": False}, {"format": "mxfp4"}, {"format": "nvfp4"})
    ],
    "Row- and column-major 16-bit matrices": [
        gemm(a, b, out=out) for a, b, out in product(*((matrix(), matrix().T) for _ in range(3)))
    ],
    "8-bit operands that are not contiguous along K": [gemm(matrix(INT8), matrix(INT8))],
    "Misaligned or strided matrices": [gemm(matrix()[:, 1:]), gemm(matrix()[:, ::2])],
    "The interleaved layout": [gemm(*[operand(8, 256, 32, dtype=INT8)] * 2, layout="interleaved")],
    "c, bias and activations": [gemm(matrix(), c=matrix(), bias=empty(256), activation=each) for each in ACTIVATIONS],
    "Gated activations": [gemm(matrix(), bias=empty(256), activation=each) for each in GATES],
    "Gates in halves, if b is not contiguous along K or N is no multiple of 16": [
        gemm(matrix(), matrix(), activation=Gated()),
        gemm(matrix(), matrix()[:24].T, activation=Gated(), out_dtype=FP32),
    ],
    "split_k": [gemm(matrix(), split_k=2)],
    'unit="simt"': [gemm(matrix(dtype), config=GemmConfig(unit="simt")) for dtype in (FP16, INT8)],
    "route": [partial(octile.route, matrix(), 8, groups=(8, 4))],
    "moe and grouped_gemm in fp16 and bf16": [
        call for dtype in (FP16, BF16) for call in experts(matrix(dtype), empty(2, 256, 256, dtype=dtype))
    ],
    "moe and grouped_gemm in fp32": list(experts(matrix(FP32), empty(2, 256, 256, dtype=FP32))),
    "Experts in int8, e5m2 and 4 bits": [
        *experts_in_8_bits(INT8),
        *experts_in_8_bits(E5M2),
        *experts(matrix(), octile.Quantized4.from_float(empty(2, 256, 256), "mxfp4").T),
    ],
    "Experts in e4m3": experts_in_8_bits(E4M3),
    "route and moe in fp64": [
        partial(octile.route, matrix(FP64), 8),
        experts(matrix(FP64), empty(2, 256, 256, dtype=FP64))[0],
    ],
    "quantize, rms_norm and layer_norm": row_operations(FP16),
    "Row operations in fp64": row_operations(FP64),
    "quant to int8 and e5m2, with each kind of scale": quantizing(INT8, E5M2),
    "quant to e4m3": quantizing(E4M3),
    "quant of an fp64 product": [gemm(matrix(FP64), quant=Quant(INT8))],
    "AMD's fnuz types, on an NVIDIA GPU": [gemm(matrix(torch.float8_e4m3fnuz)), *quantizing(torch.float8_e5m2fnuz)],
}
