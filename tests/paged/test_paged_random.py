"""The property that any lengths, pages, heads and mix of queries equal the oracle. Draws keep to kernels in use."""

import random

import pytest
from support.draws import random_length
from support.machine import HAS_GPU, INTERPRETED
from support.paged import filled, packed_queries
from support.paged_stores import both_widths

DRAWS = 60 if HAS_GPU else 2 if INTERPRETED else 15


@both_widths
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_random_calls(backend, store, packed):
    rng = random.Random(f"{store.dtype} {packed}")
    page_sizes = 1, 2, 5, 16, 32, 80, 100, 128, 256
    for draw in range(DRAWS):
        lengths = [random_length(rng) * rng.choice([1, 1 + 6 * HAS_GPU]) for _ in range(rng.randint(1, 4))]
        queries = [rng.choice([1, rng.randint(0, 18), random_length(rng)]) for _ in lengths]
        page_size, kv_heads, group = rng.choice(page_sizes), rng.randint(1, 2), rng.randint(1, 2)
        options = {"splits": rng.choice([None, None, 1, rng.randint(2, 9)]), "scale": rng.uniform(0.02, 0.15)}
        if packed:
            q, options["q_seqs"] = packed_queries(store, queries, heads=kv_heads * group)
        else:
            q = store.random_q(len(lengths), queries[0], heads=kv_heads * group)
        print(f"draw {draw}: {queries} queries, {lengths} keys, pages of {page_size}, {options}")  # shown on a failure
        filled(store, lengths, page_size, kv_heads=kv_heads).check(q, backend, into=rng.random() < 0.5, **options)
