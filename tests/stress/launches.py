"""Calls that between them launch every kernel: `python -m stress.launches FAMILY...`, from `tests`.

Each family takes a back end and a size, and yields calls. Size 1 is for a sanitizer, and 8 fills a GPU. Every tensor
has an allocation of its own with no guards, so that a sanitizer sees the first byte past it.
"""

import sys
from functools import partial

import torch
from support.attention import back_to_back, batched_qkv, make_loud, ragged, sequences
from support.blocks import random_blocks
from support.eight_bit import INT8, MIXES
from support.encoder import HINTS, TENSORRT, hinted, in_layout
from support.features import random_sinks, random_slopes, random_tree
from support.gradients import backward_call
from support.latent import FORMATS, VLLM, parts_by_slot, random_lists
from support.machine import DEVICE
from support.moe import layer
from support.paged import dealt_pages
from support.quant import PER_ROW, Form
from support.quant_oracle import E4M3
from support.tensors import indices, randn

import octile

MOST = 2**31 - 1
BAD_INDICES = [-2, 10_000_000, MOST, -MOST - 1]
BY_PAGE_WITH_HADAMARD = {"scale_layout": "psh", "hadamard": True}


def bad_sequences(tokens):
    """Four packed sequences each: wrong starts, and wrong lengths."""
    yield sequences([-40, tokens + 1, 30, MOST, -MOST], [60, 60, 60, 60])
    yield sequences([0, 10, 20, 30, tokens], BAD_INDICES)


def prefill(backend, size, bad):
    lengths = [150 * size, 0, 270 * size, 33]
    qkv, _ = ragged(lengths, lengths, heads=2 * size, kv_heads=size, dim=128)
    good = sequences(back_to_back(lengths).starts.tolist(), lengths)
    attend = partial(octile.attention, *qkv, causal=True, return_lse=True, splits=1, backend=backend)
    yield partial(attend, q_seqs=good)
    q, k, v = batched_qkv(70 * size, 600 * size, heads=size, dim=128)
    make_loud(q, k, {200: 50})  # a speculative step fails there
    yield partial(octile.attention, q, k, v, splits=1, backend=backend)
    for seqs in bad_sequences(len(qkv[0])) if bad else ():
        yield partial(attend, q_seqs=seqs, k_seqs=good)
        yield partial(attend, q_seqs=good, k_seqs=seqs)


def prefill_features(backend, size, bad):
    heads, queries, keys = 2 * size, 140 * size, 270 * size
    record = torch.zeros(1, heads, queries, keys, dtype=torch.uint8, device=DEVICE)
    terms = {"bias": randn(queries, keys), "alibi": random_slopes(heads), "sinks": random_sinks(heads), "softcap": 4.0}
    attend = partial(octile.attention, *batched_qkv(queries, keys, heads=heads), **terms, splits=1, backend=backend)
    attend = partial(attend, window=(200, 9), dropout=octile.Dropout(0.2, 7, record=record), return_lse=True)
    for start, length in [(5, keys - 5), *bad * [(-9, MOST), (keys + 1, 9), (9, keys)]]:
        yield partial(attend, k_seqs=sequences([start], [length]))


def backward(backend, size, bad):
    lengths, heads = [150 * size, 0, 270 * size, 33], 2 * size
    qkv, _ = ragged(lengths, lengths, heads=heads, kv_heads=size, dim=128)
    good = sequences(back_to_back(lengths).starts.tolist(), lengths)
    spans = [(good, good)]
    for seqs in bad_sequences(len(qkv[0])) if bad else ():
        spans += (seqs, good), (good, seqs)
    for q_seqs, k_seqs in spans:
        yield backward_call(*qkv, q_seqs=q_seqs, k_seqs=k_seqs, causal=True, deterministic=True, backend=backend)

    # By default tiles add to dQ in any order. Two give the same bits either way, and these have no more.
    for dim, keys in ((64, 250), (256, 120)):
        qkv = batched_qkv(140 * size, keys, batch=2 * size, heads=heads, dim=dim)
        yield backward_call(*qkv, bias=randn(140 * size, 256)[:, :keys], window=(40, 9), backend=backend)
    qkv, blocks = batched_qkv(140 * size, 250, heads=heads), random_blocks((1, heads, -(-140 * size // 128)), 2)
    for lists in (blocks, *bad * [octile.Blocks(indices([[[BAD_INDICES] * 2]]), indices([[BAD_INDICES[2:]]]))]):
        yield backward_call(*qkv, blocks=lists, dropout=octile.Dropout(0.2, 7), backend=backend)

    queries, keys = 140 * size, 270 * size
    blocks = random_blocks((2, 1, -(-queries // 128)), -(-keys // 128))
    if bad:
        blocks.indices[0, 0, 0, :4], blocks.counts[1] = indices(BAD_INDICES), MOST
    terms = {"bias": randn(queries, keys), "sinks": random_sinks(heads), "wants_bias": True, "wants_sinks": True}
    terms |= {"window": (200, 9), "dropout": octile.Dropout(0.2, 7), "blocks": blocks, "deterministic": True}
    for start, length in [(5, keys - 5), *bad * [(-9, MOST), (keys + 1, 9)]]:
        k_seqs = sequences([start, 0], [length, keys])
        yield backward_call(*batched_qkv(queries, keys, batch=2, heads=heads), k_seqs=k_seqs, **terms, backend=backend)


def prefill_in_8_bits(backend, size, bad):
    sizes, attend = (140 * size, 270 * size), partial(octile.attention, causal=True, return_lse=True, backend=backend)
    for name in ("e4m3 by tensor", "int8 by token"):
        yield partial(attend, *MIXES[name].batched(*sizes, heads=2 * size))
    yield partial(attend, *MIXES["e4m3 by tensor"].batched(*sizes, heads=2 * size), probs_scale=1 / 256)
    qkv = batched_qkv(*sizes, heads=2 * size)
    yield partial(attend, *qkv, compute=INT8, quant=PER_ROW.quant(128 * size))
    yield partial(attend, *qkv, compute=INT8, hadamard=True)


def encoder(backend, size, bad):
    lengths, heads = [130, 0, 70, 9] * size**2, 2 * size
    seqs = sequences(back_to_back(lengths).starts.tolist(), lengths)
    attend = partial(octile.packed_attention, return_lse=True, backend=backend)
    plain = partial(attend, randn(sum(lengths), 3, heads, 64))
    codes = in_layout(TENSORRT.fused(sum(lengths), heads=heads), "interleaved")
    options = TENSORRT._replace(form=Form(static="float")).options(heads)  # each result then has its own scale
    for each in (seqs, *(bad_sequences(sum(lengths)) if bad else ())):
        yield partial(plain, hinted(each, HINTS["unrolled"]))
        yield partial(attend, codes, hinted(each, HINTS["looped"]), **options)


def random_cache(dtype, pages, page_size, heads, **layouts):
    cache = octile.PagedCache.empty(pages, page_size, heads, 128, dtype=dtype, device=DEVICE, **layouts)
    for codes in (cache.k, cache.v):
        codes.copy_(randn(*codes.shape) * (1 if dtype == torch.half else 30))
    for scale in () if dtype == torch.half else (cache.k_scale, cache.v_scale):
        scale.uniform_(0.01, 0.03)
    return cache


def paged(queries, backend, size, bad):
    lengths = [300 * size, 0, 17, 90] * size
    q = randn(len(lengths), queries, 4 * size, 128)
    kinds = [(torch.half, 16, {}), (INT8, 16, {}), (E4M3, 5, {"v_layout": "phds"}), (INT8, 16, BY_PAGE_WITH_HADAMARD)]
    for dtype, page_size, options in kinds:
        table, pages, _ = dealt_pages(lengths, page_size)
        cache = random_cache(dtype, pages, page_size, size, **options)
        attend = partial(octile.paged_attention, q, cache, causal=True, return_lse=True, backend=backend)
        yield partial(attend, table.int(), indices(lengths))
        if bad:
            yield partial(attend, indices([*BAD_INDICES, pages])[table % 5], indices(lengths))
            yield partial(attend, table.clamp(0, pages - 1).int(), indices(BAD_INDICES))


def paged_turn(backend, size, bad):
    """Hopper's prefill kernel splits a few tiles' long keys, and dequantizes first what many tiles read."""
    lengths = [2_000 * size, 0, 17, 900]
    table, pages, _ = dealt_pages(lengths, 16)
    for dtype, tokens, heads in [(torch.half, 60, 3), (INT8, 60, 3), (INT8, 360, 48)]:
        operands = randn(tokens, heads, 128), random_cache(dtype, pages, 16, 1), table.int(), indices(lengths)
        for seqs in (sequences([0, 30, 35, 36, tokens]), *(bad_sequences(tokens) if bad else ())):
            yield partial(octile.paged_attention, *operands, q_seqs=seqs, causal=True, backend=backend)


def tree(backend, size, bad):
    """The bad starts make sequences with more queries than the tree has columns."""
    lengths = [300 * size, 40, 17, 90]
    table, pages, _ = dealt_pages(lengths, 16)
    operands = randn(64, 4 * size, 128), random_cache(torch.half, pages, 16, size), table.int(), indices(lengths)
    for columns, starts in [(40, [0, 16, 56, 56, 64]), *bad * [(3, [0, 16, 56, 56, 64]), (3, [-40, 65, 3, MOST, 0])]]:
        mask = random_tree(64, columns)
        yield partial(octile.paged_attention, *operands, q_seqs=sequences(starts), tree=mask, backend=backend)


def dense_decode(backend, size, bad):
    qkv = batched_qkv(3, 300 * size, batch=4, heads=4 * size, kv_heads=size)
    attend = partial(octile.attention, *qkv, causal=True, splits=3, return_lse=True, backend=backend)
    yield partial(attend, k_seqs=sequences([0, 7, 0, 9], [300 * size, 150, 0, 1]))
    if bad:
        yield partial(attend, k_seqs=sequences(BAD_INDICES, [100] * 4))
        yield partial(attend, k_seqs=sequences([0, 7, 0, 9], BAD_INDICES))


def block_sparse(backend, size, bad):
    qkv, blocks = batched_qkv(300 * size, 400 * size, heads=2 * size, dim=128), -(-300 * size // 128)
    attend = partial(octile.attention, *qkv, window=(333, 50), return_lse=True, backend=backend)
    good = random_blocks((1, 2 * size, blocks), 4 * size)
    yield partial(attend, blocks=good)
    if bad:
        yield partial(attend, blocks=octile.Blocks(indices([[[BAD_INDICES] * blocks]]), indices([[BAD_INDICES[:3]]])))
        packed = [x[0] for x in qkv]  # with a list for the first query block alone
        for seqs in (sequences([0, 300]), *bad_sequences(300)):
            yield partial(attend.func, *packed, q_seqs=seqs, blocks=random_blocks((1, 1, 1), 3), backend=backend)


def latent_cache(form, pages):
    parts = parts_by_slot(form.random_cache(pages, 16))
    fields = dict(zip(("kv", "scale", "rope"), (part.clone() for part in parts), strict=False))
    return octile.LatentCache(**fields, v_dim=form.v_dim)


def latent(backend, size, bad):
    lengths = [300 * size, 0, 17, 90]
    table, pages, _ = dealt_pages(lengths, 16)
    for form in (FORMATS["fp16"], VLLM):
        cache, q = latent_cache(form, pages), form.random_q(40, heads=12)
        for named in (None, random_lists((40,), 300 * size, 70), *bad * [indices([BAD_INDICES] * 40)]):
            options = {"q_seqs": sequences([0, 1, 3, 20, 40]), "indices": named, "causal": True, "backend": backend}
            attend = partial(octile.paged_attention, q, cache, return_lse=True, **options)
            yield partial(attend, table.int(), indices(lengths))
            yield partial(attend, table.int(), indices(lengths), splits=1)  # so few tokens would never reach prefill
            if bad:
                yield partial(attend, indices([*BAD_INDICES, pages])[table % 5], indices(lengths))
                yield partial(attend, table.clamp(0, pages - 1).int(), indices(BAD_INDICES))
                yield from (partial(attend, table.int(), indices(lengths), q_seqs=seqs) for seqs in bad_sequences(40))


def latent_write(backend, size, bad):
    for form in (FORMATS["fp16"], VLLM):
        for values in [[79, 1, 0, 17], *bad * [BAD_INDICES, [80, -1, 80, -1]]]:  # as slots, and as positions
            options = {"rotary": octile.Rotary(randn(80, 32), randn(80, 32), indices(values)), "q": form.random_q(4)}
            yield partial(octile.LatentCache.write, latent_cache(form, 5), randn(4, 576), indices(values), **options)


def heads_of_512(backend, size, bad):
    qkv = batched_qkv(70 * size, 200 * size, batch=4, heads=6, kv_heads=2, dim=512)
    for values in [[200 * size, 150, 0, 1], *bad * [BAD_INDICES]]:
        yield partial(octile.attention, *qkv, k_seqs=sequences([0, 7, 0, 9], values), causal=True, backend=backend)
    lengths = [300 * size, 0, 17, 90]
    table, pages, _ = dealt_pages(lengths, 16)
    codes, scale = randn(pages, 16, 2, 512).mul(30).to(INT8), torch.rand(2, 16 * pages, device=DEVICE) / 100
    cache = octile.PagedCache(codes, codes.clone(), k_scale=scale, v_scale=scale.clone(), scale_layout="hs")
    attend = partial(octile.paged_attention, randn(4, 2, 6, 512), cache, causal=True, backend=backend)
    yield partial(attend, table.int(), indices(lengths))
    if bad:
        yield partial(attend, indices([*BAD_INDICES, pages])[table % 5], indices(lengths))
        yield partial(attend, table.clamp(0, pages - 1).int(), indices(BAD_INDICES))


def int8_matrix(rows, columns):
    return octile.Quantized(randn(rows, columns).mul(30).to(INT8), torch.rand(rows, 1, device=DEVICE) / 100)


def fp8_blocks(rows, columns, height):
    scale = torch.rand(-(-rows // height), -(-columns // 128), device=DEVICE)
    return octile.Quantized(randn(rows, columns).to(E4M3), scale, (height, 128))


def gemm(backend, size, bad):
    m, n, k = 200 * size, 288 * size, 400 * size
    multiply, weight = partial(octile.gemm, backend=backend), randn(n, k).T
    yield partial(multiply, randn(m, k), weight, randn(m, n), bias=randn(n), activation="gelu", split_k=1)
    yield partial(multiply, randn(m, k), weight, split_k=3)
    yield partial(multiply, randn(5, k), weight, split_k=2)
    yield partial(multiply, randn(200, 2048), randn(4096, 2048).T)  # on Hopper, pairs of CTAs that share loads
    yield partial(multiply, randn(270, 8192), randn(1024, 8192).T)  # and narrowed wgmmas, with tails of K


def gemm_in_8_bits(backend, size, bad):
    m, n, k = 200 * size, 288 * size, 400 * size
    multiply, weight = partial(octile.gemm, backend=backend), int8_matrix(n, k).T
    for form in (PER_ROW, Form(group=48)):  # on Hopper a cooperative launch, and two passes
        yield partial(multiply, int8_matrix(m, k), weight, quant=form.quant(n))
    yield partial(multiply, randn(m, k), weight)
    yield partial(multiply, randn(m, k).to(E4M3), randn(n, k).to(E4M3).T)
    wide = octile.GemmConfig(tile=(128, 192, 128)) if backend == "hopper" else None  # its consumers take turns
    yield partial(multiply, fp8_blocks(m, k, 1), fp8_blocks(n, k, 128).T, config=wide)
    yield partial(multiply, int8_matrix(m, k), weight, bias=randn(n), activation=octile.Gated())
    nvfp4 = octile.Quantized4.from_float(randn(n - (3 if backend == "portable" else 8), k), "nvfp4")
    yield from (partial(multiply, randn(rows, k), nvfp4.T) for rows in (5, m))


def merge(backend, size, bad):
    outs, lses = ([randn(*shape, dtype=torch.float32) for _ in range(3)] for shape in ((2, 45, 3, 72), (2, 3, 45)))
    yield partial(octile.merge_attention, outs, lses, sinks=random_sinks(3), backend=backend)


def cache(backend, size, bad):
    q, k, v = randn(4, 6, 128), randn(4, 2, 128), randn(4, 2, 128)
    for values in [[79, 1, 0, 17], *bad * [BAD_INDICES, [80, -1, 80, -1]]]:  # as slots, and as positions
        rotary = octile.Rotary(randn(80, 32), randn(80, 32), indices(values))
        yield from (partial(octile.rotate, k, rotary, norm_weight=w, backend=backend) for w in (None, randn(128)))
        for dtype, options in ((torch.half, {}), (INT8, {}), (INT8, BY_PAGE_WITH_HADAMARD)):
            write = partial(octile.PagedCache.write, random_cache(dtype, 5, 16, 2, **options), backend=backend)
            yield partial(write, k, v, indices(values), rotary=rotary, q=q)


def rows(backend, size, bad):
    x, wide = randn(9, 578), randn(3, 70_000)  # several programs share a wide row, and meet
    yield partial(octile.quantize, x, Form(E4M3, group=48).quant(289), activation="swiglu", backend=backend)
    yield partial(octile.quantize, x, PER_ROW.quant(289), activation=octile.Gated(), backend=backend)
    yield partial(octile.rms_norm, x, randn(578), residual=randn(9, 578), quant=PER_ROW.quant(578), backend=backend)
    yield partial(octile.layer_norm, wide, randn(70_000), quant=PER_ROW.quant(70_000), backend=backend)


def experts(backend, size, bad):
    yield partial(octile.route, randn(9, 60), 6, bias=randn(60), groups=(5, 2), backend=backend)
    by_rows, in_groups = octile.Quant(INT8), octile.Quant(INT8, group=128)
    for tokens, inputs in ((1, None), (5, in_groups), (40 * size, by_rows), (800 * size, in_groups)):
        # At this hidden size Hopper cuts a thin wave's tiles along K.
        arguments = layer(tokens, count=5, top_k=3, hidden=2064 if tokens < 10 else 208, width=80, kind=INT8)
        if bad:
            arguments["experts"].view(-1)[:3] = indices(BAD_INDICES[1:])
        yield partial(octile.moe, **arguments, inputs=inputs, backend=backend)
    gate = octile.Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)  # as in gpt-oss
    biases = {"gate_up_bias": randn(4, 320, dtype=torch.bfloat16), "down_bias": randn(4, 256, dtype=torch.bfloat16)}
    yield partial(octile.moe, **layer(128, 4, 2, 256, 160, "mxfp4", torch.bfloat16, gate), **biases, backend=backend)
    a, b = randn(100, 72), randn(4, 72, 48)
    for groups in [sequences([3, 3, 40, 41, 90], [0, 35, 1, 17]), *bad * list(bad_sequences(100))]:
        yield partial(octile.grouped_gemm, a, b, groups, quant=PER_ROW.quant(48), backend=backend)


_ON_BOTH = {
    **{x.__name__: x for x in (prefill, prefill_features, prefill_in_8_bits, encoder, dense_decode, paged_turn, tree)},
    **{"paged_decode": partial(paged, 1), "paged_prefill": partial(paged, 150)},
    **{"gemm": gemm, "gemm_in_8_bits": gemm_in_8_bits, "experts": experts, "block_sparse": block_sparse},
    **{"latent": latent, "heads_of_512": heads_of_512, "backward": backward},
}
FAMILIES = {
    **{f"{name}-{backend}": partial(x, backend) for backend in ("hopper", "portable") for name, x in _ON_BOTH.items()},
    **{f"{x.__name__}-portable": partial(x, "portable") for x in (merge, cache, latent_write, rows)},
}


def launch(name):
    torch.manual_seed(0)
    for call in FAMILIES[name](size=1, bad=True):
        call()
        torch.cuda.synchronize()
    print(f"launched {name}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        launch(name)
