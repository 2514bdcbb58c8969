"""Seeded random mixes of the features, to find the interactions that nobody thought to list."""

import itertools
import random

import pytest
from support.attention import batched_qkv, check_attention, packed_qkv, sequences
from support.machine import HAS_GPU
from support.tensors import stored_as

SEEDS = range(60 if HAS_GPU else 12)


def random_length(rng):
    near_a_tile_edge = rng.choice([16, 64, 128, 192, 256]) + rng.randint(-1, 1)
    return rng.choice([rng.randint(0, 3), rng.randint(1, 300), near_a_tile_edge])


def random_heads(rng):
    heads, kv_heads = rng.choice([(1, 1), (2, 1), (2, 2), (3, 1), (4, 2)])
    return {"heads": heads, "kv_heads": kv_heads}


def random_options(rng):
    return {
        "causal": rng.random() < 0.4,
        "window": (rng.choice([None, random_length(rng)]), random_length(rng)),
        "align": rng.choice(["bottom_right", "top_left"]),
        "scale": rng.choice([None, rng.uniform(0.01, 0.5)]),
    }


def in_random_order(rng, tensor):
    outer = tensor.ndim - 1
    return stored_as(tensor, (*rng.sample(range(outer), outer), outer))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_packed(backend, seed):
    rng = random.Random(seed)
    count = rng.randint(1, 4)

    def side():
        lengths = [random_length(rng) for _ in range(count)]
        slots = (length + rng.choice([0, 1, 50]) for length in lengths)
        starts = list(itertools.accumulate(slots, initial=rng.choice([0, 3])))
        return starts[-1] + rng.choice([1, 70]), sequences(starts, lengths)

    (queries, q_seqs), (keys, k_seqs) = side(), side()
    qkv = (in_random_order(rng, x) for x in packed_qkv(queries, keys, **random_heads(rng)))
    check_attention(*qkv, backend, q_seqs=q_seqs, k_seqs=k_seqs, **random_options(rng))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_batched(backend, seed):
    rng = random.Random(seed)
    batch, kv_batch = rng.choice([(1, 1), (2, 1), (3, 3), (4, 2)])

    def side():
        lengths = [random_length(rng) for _ in range(batch)]
        rows = max(1, *lengths) + rng.choice([0, 1, 70])
        return rows, sequences([rng.randint(0, rows - length) for length in lengths], lengths)

    (queries, q_seqs), (keys, k_seqs) = side(), side()
    layout = rng.choice(["bshd", "bhsd"])
    qkv = batched_qkv(queries, keys, batch=batch, kv_batch=kv_batch, **random_heads(rng))
    qkv = (in_random_order(rng, x if layout == "bshd" else x.transpose(1, 2)) for x in qkv)
    check_attention(*qkv, backend, layout=layout, q_seqs=q_seqs, k_seqs=k_seqs, **random_options(rng))
