"""One past each stated limit is refused at once: by name, with nothing launched and no memory for the input."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE, thorough_case
from support.refusals import assert_refused

import octile

HEAD, TOKENS, EXTENT, WIDTH, EXPERTS, TOP_K = 512, 2**29, 2**30, 131_072, 1024, 16


def of_one_value(device, *shape, dtype=torch.half):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def attention(x, queries=1, keys=1, dim=1, v_dim=1):
    return partial(octile.attention, x(1, queries, 1, dim), x(1, keys, 1, dim), x(1, keys, 1, v_dim))


def attention_with_lse_out(x, **sizes):
    return partial(attention(x, **sizes), lse_out=x(1, 1, sizes.get("queries", 1), dtype=torch.float32))


def packed_attention(x, tokens=1, dim=1):
    return partial(octile.packed_attention, x(tokens, 3, 1, dim))


def paged_attention(x, keys=1, dim=1):
    q, table, lengths = x(1, 1, 1, dim), x(1, keys, dtype=torch.int32), x(1, dtype=torch.int32)
    return lambda: octile.paged_attention(q, octile.PagedCache(q, q), table, lengths)


def empty_cache(x, page_size=1, dim=1, v_dim=1):
    return partial(octile.PagedCache.empty, 1, page_size, 1, dim, v_dim=v_dim, dtype=torch.half, device=x().device)


def write(x, tokens):
    cache = octile.PagedCache.empty(1, 1, 1, 2, dtype=torch.half, device=x().device)
    return partial(cache.write, x(tokens, 1, 2), x(tokens, 1, 2), x(tokens, dtype=torch.int32))


def latent_attention(x, keys=1, v_dim=1, entries=None):
    q, table, lengths = x(1, 1, 1, v_dim), x(1, keys, dtype=torch.int32), x(1, dtype=torch.int32)
    named = entries and x(1, 1, entries, dtype=torch.int32)
    return lambda: octile.paged_attention(q, octile.LatentCache(q[0], v_dim=v_dim), table, lengths, indices=named)


def latent_write(x, tokens):
    cache = octile.LatentCache.empty(1, 1, 2, v_dim=2, dtype=torch.half, device=x().device)
    return partial(cache.write, x(tokens, 2), x(tokens, dtype=torch.int32))


def attention_in_blocks(x, keys):
    return partial(attention(x), blocks=octile.Blocks(x(1, 1, 1, -(-keys // 128), dtype=torch.int32)))


def rotate(x, tokens=1, dim=2):
    return partial(octile.rotate, x(tokens, 1, dim), octile.Rotary(x(tokens, 1), x(tokens, 1)))


def gemm(x, m=1, n=1, k=1):
    return partial(octile.gemm, x(m, k), x(k, n))


def route(x, tokens=1, experts=TOP_K + 1, top_k=1):
    return partial(octile.route, x(tokens, experts), top_k)


def grouped_gemm(x, m=1, n=1, k=1, experts=1):
    groups = octile.Sequences(x(experts + 1, dtype=torch.int32))
    return partial(octile.grouped_gemm, x(m, k), x(experts, k, n), groups)


def moe(x, tokens=1, hidden=1, width=1, experts=1, top_k=1):
    choices = x(tokens, top_k, dtype=torch.int32), x(tokens, top_k)
    weights = x(experts, hidden, width), x(experts, width, hidden)
    return partial(octile.moe, x(tokens, hidden), *weights, *choices, activation="relu")


def moe_with_inputs(x, hidden):
    weights = (octile.Quantized(x(1, *shape, dtype=torch.int8), 1.0) for shape in ((hidden, 2), (1, hidden)))
    choices = x(1, 1, dtype=torch.int32), x(1, 1)
    return partial(octile.moe, x(1, hidden), *weights, *choices, inputs=octile.Quant(torch.int8))


def quantize(x, width):
    return partial(octile.quantize, x(1, width), octile.Quant(torch.int8))


def rms_norm(x, width):
    return partial(octile.rms_norm, x(1, width), x(width))


def layer_norm(x, width):
    return partial(octile.layer_norm, x(1, width), x(width))


def norm_that_keeps(x, width):
    return partial(rms_norm(x, width), keep=x(1, width))


LIMITS = [
    *((attention, name, HEAD) for name in ("dim", "v_dim")),
    *((attention, name, TOKENS) for name in ("queries", "keys")),
    *((packed_attention, "dim", HEAD), (packed_attention, "tokens", TOKENS)),
    *((paged_attention, "dim", HEAD), (paged_attention, "keys", TOKENS)),
    *((latent_attention, "v_dim", HEAD), (latent_attention, "keys", TOKENS), (latent_attention, "entries", TOKENS)),
    *((latent_write, "tokens", TOKENS), (attention_in_blocks, "keys", TOKENS)),
    *((write, "tokens", TOKENS), (rotate, "tokens", TOKENS), (rotate, "dim", HEAD)),
    *((operation, name, EXTENT) for operation in (gemm, grouped_gemm) for name in "mnk"),
    *((moe, name, EXTENT) for name in ("tokens", "hidden", "width")),
    *((operation, "experts", EXPERTS) for operation in (route, grouped_gemm, moe)),
    *((route, "tokens", EXTENT), (route, "top_k", TOP_K), (moe, "top_k", TOP_K), (moe_with_inputs, "hidden", WIDTH)),
    *((operation, "width", WIDTH) for operation in (quantize, rms_norm, layer_norm)),
]
each_limit = pytest.mark.parametrize(  # `moe` plans 16,384 chunks for its most tokens
    ("operation", "name", "limit"), [thorough_case(*each) if each[:2] == (moe, "tokens") else each for each in LIMITS]
)
OTHER_WAYS_TO_ALLOCATE = [
    *((attention_with_lse_out, "queries", TOKENS), (attention_with_lse_out, "v_dim", HEAD)),
    *((empty_cache, "dim", HEAD), (empty_cache, "v_dim", HEAD), (norm_that_keeps, "width", WIDTH)),
]


def assert_refused_at_once(call, *mentions):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_refused(call, {}, *mentions)
    assert not [event.name for event in profile.events() if "empty" in event.name]


@pytest.mark.parametrize(("operation", "name", "limit"), LIMITS + OTHER_WAYS_TO_ALLOCATE)
def test_one_more_is_refused(operation, name, limit):
    assert_refused_at_once(operation(partial(of_one_value, DEVICE), **{name: limit + 1}), str(limit))


def test_what_no_memory_could_hold_is_refused():
    x = partial(of_one_value, DEVICE)
    q, few = x(2**20, 2**20, 64, 128), x(1, 1, 1, 128)
    assert_refused_at_once(partial(octile.attention, q, few, few), "tiles")
    assert_refused_at_once(partial(octile.attention, q, few, few, out=q, return_lse=True), "tiles")
    assert_refused_at_once(partial(octile.merge_attention, [q], [x(1, dtype=torch.float32)]), "lses")
    assert_refused_at_once(empty_cache(x, page_size=2**50), "pages")


@each_limit
def test_the_limit_itself_is_taken(operation, name, limit):
    pytest.importorskip("triton")
    answer = octile.support(operation(partial(of_one_value, "meta"), **{name: limit}), arch="sm_90")
    assert answer, answer.reason
