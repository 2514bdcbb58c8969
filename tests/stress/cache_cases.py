"""Random cases of `cache.write` and `rotate`."""

import torch
from paged.test_cache_write import assert_holds
from paged.test_rotate import check_rotate
from stress.families import family
from support.draws import in_random_order, random_length
from support.guards import Guarded
from support.machine import DEVICE
from support.paged_stores import STORES, shuffled
from support.rotary import FP32_ERROR, assert_rounded_once, naive_rotate, random_rotary
from support.tensors import misaligned, randn

ROTATIONS = {"share": [1, 2, 4], "interleaved": [False, True], "index_dtype": [None, torch.int32, torch.int64]}


def draw_rotary(rng, traits, tokens, dim):
    rows = tokens + rng.randint(1, 50)
    positions = traits.index_dtype and torch.randint(rows, (tokens,), dtype=traits.index_dtype, device=DEVICE)
    return random_rotary(rows, dim // traits.share // 2 * 2, positions, traits.interleaved)


@family({**ROTATIONS, "store": list(STORES.values()), "rotates": ["", "k", "kq", "kq"]}, portable=8)
def cache_write(rng, backend, traits):
    store, tokens, heads = traits.store, 2 + random_length(rng), rng.randint(2, 4)
    page_size = rng.choice([2, 5, 16, 32, 100])
    pages = tokens // page_size + rng.randint(2, 4)
    cache, parts = store.poisoned(pages, page_size, heads, store.random_static_scales(heads))
    k, v = (in_random_order(rng, randn(tokens, heads, dim, dtype=store.float_dtype)) for dim in store.dims)
    slots = shuffled(pages * page_size)[:tokens].to(traits.index_dtype or torch.int32)
    slots[1 :: rng.randint(2, 20)] = -1
    rotary = draw_rotary(rng, traits, tokens, store.dims[0]) if traits.rotates else None
    q = Guarded((tokens, 3 * heads, store.dims[0]), store.float_dtype, lambda fused: fused[:, : 2 * heads])
    q_rotary = rotary if "q" in traits.rotates else None
    expected_q = naive_rotate(q.tensor.normal_(), q_rotary)

    cache.write(k, v, slots, rotary=rotary, q=q_rotary and q.tensor, backend=backend)
    for guarded in (*parts, q):
        guarded.assert_guards_intact()
    assert_holds(store, cache, "k", slots, naive_rotate(k, rotary), FP32_ERROR if rotary else 0)
    assert_holds(store, cache, "v", slots, v.double(), 0)
    assert_rounded_once(q.tensor, expected_q)


@family(
    {
        **ROTATIONS,
        "dim": [21, 64, 80, 128],
        "dtype": [torch.half, torch.bfloat16, torch.float32],
        "offset": [0, 0, 1],
        "norm": [False, True],
    },
    portable=6,
)
def rotate(rng, backend, traits):
    tokens = 2 + random_length(rng)
    x = in_random_order(rng, randn(tokens, rng.randint(1, 9), traits.dim, dtype=traits.dtype))
    x = misaligned(x, rng.randint(1, 3)) if traits.offset else x
    weight = randn(traits.dim, dtype=traits.dtype).clamp(-1, 1) if traits.norm else None
    check_rotate(x, draw_rotary(rng, traits, tokens, traits.dim), backend, norm_weight=weight)


FAMILIES = [cache_write, rotate]
