"""Seeded random shapes, strides and masks, to find the interactions that nobody thought to list."""

import random

import pytest
from support.attention import check_attention
from support.draws import random_batched, random_length, random_packed
from support.machine import HAS_GPU


def random_options(rng):
    return {
        "causal": rng.random() < 0.4,
        "window": (rng.choice([None, random_length(rng)]), random_length(rng)),
        "align": rng.choice(["bottom_right", "top_left"]),
        "scale": rng.choice([None, rng.uniform(0.01, 0.5)]),
    }


@pytest.mark.parametrize("seed", range(60 if HAS_GPU else 12))
@pytest.mark.parametrize("draw", [random_packed, random_batched], ids=["packed", "batched"])
def test_random(backend, draw, seed):
    rng = random.Random(seed)
    qkv, options = draw(rng)
    check_attention(*qkv, backend, **options, **random_options(rng))
