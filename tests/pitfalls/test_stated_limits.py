"""One past each stated limit is refused at once: by name, with nothing launched and no memory for the input."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE
from support.refusals import assert_refused

import octile

HEAD, TOKENS, EXTENT, WIDTH = 512, 2**29, 2**30, 131_072


def of_one_value(device, *shape, dtype=torch.half):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def attention(x, queries=1, keys=1, dim=1, v_dim=1):
    return partial(octile.attention, x(1, queries, 1, dim), x(1, keys, 1, dim), x(1, keys, 1, v_dim))


def packed_attention(x, tokens=1, dim=1):
    return partial(octile.packed_attention, x(tokens, 3, 1, dim))


def paged_attention(x, keys=1, dim=1):
    def call():
        cache = octile.PagedCache(x(1, 1, 1, dim), x(1, 1, 1, dim))
        return octile.paged_attention(x(1, 1, 1, dim), cache, x(1, keys, dtype=torch.int32), x(1, dtype=torch.int32))

    return call


def write(x, tokens):
    cache = octile.PagedCache.empty(1, 1, 1, 2, dtype=torch.half, device=x().device)
    return partial(cache.write, x(tokens, 1, 2), x(tokens, 1, 2), x(tokens, dtype=torch.int32))


def rotate(x, tokens=1, dim=2):
    return partial(octile.rotate, x(tokens, 1, dim), octile.Rotary(x(tokens, 1), x(tokens, 1)))


def gemm(x, m=1, n=1, k=1):
    return partial(octile.gemm, x(m, k), x(k, n))


def quantize(x, width):
    return partial(octile.quantize, x(1, width), octile.Quant(torch.int8))


def rms_norm(x, width):
    return partial(octile.rms_norm, x(1, width), x(width))


def layer_norm(x, width):
    return partial(octile.layer_norm, x(1, width), x(width))


LIMITS = [
    *((attention, name, HEAD) for name in ("dim", "v_dim")),
    *((attention, name, TOKENS) for name in ("queries", "keys")),
    *((packed_attention, "dim", HEAD), (packed_attention, "tokens", TOKENS)),
    *((paged_attention, "dim", HEAD), (paged_attention, "keys", TOKENS)),
    *((write, "tokens", TOKENS), (rotate, "tokens", TOKENS), (rotate, "dim", HEAD)),
    *((gemm, name, EXTENT) for name in "mnk"),
    *((operation, "width", WIDTH) for operation in (quantize, rms_norm, layer_norm)),
]
each_limit = pytest.mark.parametrize(("operation", "name", "limit"), LIMITS)


@each_limit
def test_one_more_is_refused(operation, name, limit):
    assert_refused(operation(partial(of_one_value, DEVICE), **{name: limit + 1}), {}, str(limit))


@each_limit
def test_the_limit_itself_is_taken(operation, name, limit):
    pytest.importorskip("triton")
    answer = octile.support(operation(partial(of_one_value, "meta"), **{name: limit}), arch="sm_90")
    assert answer, answer.reason
