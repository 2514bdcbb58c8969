"""Sizes that a process has never seen run from the plans that it has, and launch exactly what their planner would."""

import itertools
import random
from functools import partial

import pytest
import torch
from stress import launches
from support.attention import back_to_back
from support.plans import assert_as_without_a_plan
from support.tensors import indices

import octile
from octile.ops.core import plan_cache

INT8 = octile.Quant(torch.int8)


def new(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype)


def codes(*shape):
    return octile.Quantized(new(*shape, dtype=torch.int8), new(*shape[:-1], 1, dtype=torch.float32))


def batched(size):
    batch, queries, keys = size(5), size(3000), size(3000)
    return partial(octile.attention, new(batch, queries, 8, 64), *new(2, batch, keys, 2, 64), causal=True)


def heads_first_into_out(size):
    q, (k, v) = new(size(3), 4, size(300), 64), new(2, 1, 4, 4096, 64)[..., : size(4096), :]
    return partial(
        octile.attention, q, k, v, layout="bhsd", out=torch.empty_like(q), window=(size(99), 0), scale=1 / size(99)
    )


def ragged(size):
    lengths = [size(500) for _ in range(size(9))]
    seqs = octile.Sequences(back_to_back(lengths).starts, max_length=max(lengths))
    return partial(octile.packed_attention, new(sum(lengths), 3, 4, 64), seqs, quant=INT8)


def serving_step(size, cache=octile.PagedCache.empty(64, 16, 2, 128, dtype=torch.int8)):  # noqa: B008
    lengths = [size(200) for _ in range(size(40))]
    seqs = octile.Sequences(back_to_back(lengths).starts, max_length=max(lengths))
    table = new(len(lengths), 512, dtype=torch.int32)[:, : size(512)]
    return partial(
        octile.paged_attention, new(sum(lengths), 8, 128), cache, table, indices(lengths), q_seqs=seqs, causal=True
    )


def cache_write(size, cache=octile.PagedCache.empty(64, 16, 2, 128, dtype=torch.int8)):  # noqa: B008
    q, k, v = new(tokens := size(900), 12, 128).split((8, 2, 2), 1)
    rotary = octile.Rotary(*new(2, 4096, 64), new(tokens, dtype=torch.int64))
    return partial(octile.PagedCache.write, cache, k, v, new(tokens, dtype=torch.int64), rotary=rotary, q=q)


def sparse_step(size, cache=octile.LatentCache.empty(64, 16, dtype=torch.int8)):  # noqa: B008
    lengths = [size(200) for _ in range(size(40))]
    seqs = octile.Sequences(back_to_back(lengths).starts, max_length=max(lengths))
    table, named = new(len(lengths), size(512), dtype=torch.int32), new(sum(lengths), size(2048), dtype=torch.int32)
    operands = new(sum(lengths), 16, 576), cache, table, indices(lengths)
    return partial(octile.paged_attention, *operands, q_seqs=seqs, indices=named)


def latent_write(size, cache=octile.LatentCache.empty(64, 16, dtype=torch.int8)):  # noqa: B008
    slots = new(tokens := size(900), dtype=torch.int64)
    options = {"rotary": octile.Rotary(*new(2, 4096, 32), slots), "q": new(tokens, 16, 576)}
    return partial(octile.LatentCache.write, cache, new(tokens, 576), slots, **options)


def block_sparse(size):
    batch, queries, keys = size(5), size(3000), size(3000)
    lists = new(batch, 1, -(-queries // 128), size(24), dtype=torch.int32)
    blocks = octile.Blocks(lists, lists[..., 0])
    return partial(octile.attention, new(batch, queries, 8, 64), *new(2, batch, keys, 2, 64), blocks=blocks)


def linear(size):
    return partial(octile.gemm, new(size(3), size(3000), 1024), new(2048, 1024).T, bias=new(2048), alpha=1 / size(50))


def any_product(size):
    k = 8 * size(200)
    return partial(octile.gemm, new(size(2000), k), new(8 * size(300), k).T)


def quantized_linear(size):
    return partial(octile.gemm, codes(size(5000), 1024), codes(1024, 1024).T, quant=INT8)


def norm(size):
    x, residual = new(2, size(4), size(900), 512)
    return partial(octile.rms_norm, x, new(512), residual=residual, quant=octile.Quant(torch.int8, scale=size(99) / 50))


@pytest.mark.parametrize(
    ("make", "most_plans"),
    [
        *((batched, 35), (heads_first_into_out, 25), (ragged, 25), (serving_step, 25), (cache_write, 3)),
        *((sparse_step, 30), (latent_write, 5), (block_sparse, 35)),
        *((linear, 50), (any_product, 60), (quantized_linear, 20), (norm, 6)),
    ],
)
def test_random_sizes(fake, make, most_plans):
    rng, unplanned = random.Random(0), 0
    for _ in range(200):
        assert_as_without_a_plan(fake, make(lambda most: round(most ** rng.random())))
        unplanned += fake.plans > 0
        assert fake.operators == 0
    assert unplanned == plan_cache.cache.plans <= most_plans


@pytest.mark.parametrize("family", launches.FAMILIES)
def test_every_kernel_runs_from_a_plan(fake, family):
    for size in (1, 2):
        for call in itertools.islice(launches.FAMILIES[family](size=size, bad=False), 8):
            for _ in range(2):
                assert_as_without_a_plan(fake, call)
            assert (fake.plans, fake.operators) == (0, family.startswith("backward"))  # autograd calls an operator
