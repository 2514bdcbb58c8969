"""Seeded random mixes of the features, to find the interactions that nobody thought to list."""

import random

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, RECIPES
from support.machine import HAS_GPU, INTERPRETED


def random_size(rng):
    near_a_tile_edge = rng.choice([16, 64, 128, 256]) + rng.randint(-1, 1)
    return rng.choice([rng.randint(1, 4), rng.randint(1, 1500 if HAS_GPU else 200), near_a_tile_edge])


def random_schedule(rng, recipe):
    batch = () if recipe.width else rng.choice([(), (), (3,), (2, 1)])
    return recipe.but(batch=batch, b_batched=rng.random() < 0.5, split_k=rng.choice([1, 1, 2, 5]))


@pytest.mark.parametrize("seed", range(16 if HAS_GPU else 6))
def test_random_sizes(backend, seed):
    rng = random.Random(seed)
    recipe = random_schedule(rng, rng.choice([FIXED_FP16, FIXED_INT8]))
    m, n, k = (random_size(rng) for _ in "mnk")
    check_gemm(backend, **recipe.arguments(m, n + -n % 8, k))


@pytest.mark.skipif(HAS_GPU, reason="every mix would be another compilation")
@pytest.mark.parametrize("seed", range(20 if INTERPRETED else 100))
def test_random_features(backend, seed):
    rng = random.Random(seed)
    recipe = random_schedule(rng, rng.choice(list(RECIPES.values())))
    recipe = recipe.but(
        out=rng.choice([torch.half, torch.bfloat16, torch.float32, torch.int8, torch.int32]),
        orders="".join(rng.choices("rc", k=4)),
        scalars=rng.choice(["value", "device"]),
        c=rng.random() < 0.5,
        bias=rng.random() < 0.5,
        activation=rng.choice([None, "relu", "gelu", "gelu_tanh", "silu", "swiglu"]),
    )
    m, n, k = (random_size(rng) for _ in "mnk")
    if recipe.activation == "swiglu":
        n += -n % (2 * (recipe.width or 1))
    check_gemm(backend, **recipe.arguments(m, n, k))
