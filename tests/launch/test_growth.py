"""Decode steps over a growing cache share one recording, which gives the driver what the long way would."""

import random
from functools import partial

import pytest
import torch
from support.machine import DEVICE
from test_replay import assert_as_the_long_way

import octile
from octile.ops import replay
from octile.ops.replay.growth import Growth

HALF = {"dtype": torch.float16}


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def step(length, queries=1, dim=64, dtype=torch.float16, **options):
    """As transformers has them: K and V are new `[B, H, S, D]` tensors at each step."""
    k, v = (empty(2, 2, length, dim, dtype=dtype).transpose(1, 2) for _ in "kv")
    return partial(octile.attention, empty(2, queries, 8, dim, dtype=dtype), k, v, causal=True, **options)


def starts():
    return octile.Sequences(torch.zeros(2, dtype=torch.int64))


def slices(length):
    k, v = empty(2, 2, 2, 600, 64)[..., :length, :]
    return partial(octile.attention, empty(2, 8, 1, 64), k, v, layout="bhsd")


def column_major_v(length):
    return partial(octile.attention, empty(2, 1, 2, 64), empty(2, length, 2, 64), empty(2, 2, 64, length).movedim(3, 1))


STEPS = {
    "plain": step,
    "portable": partial(step, backend="portable"),
    "fp32": partial(step, dtype=torch.float32),
    "odd head": partial(step, dim=20),
    "speculative": partial(step, queries=5, return_lse=True, splits=3),
    "window": lambda length: step(length, window=(300, 0), softcap=30.0, sinks=empty(8), alibi=empty(8)),
    "padded": lambda length: step(length, k_seqs=starts(), bias=empty(2, 1, 1, length, dtype=torch.bool)),
    "padded queries": lambda length: step(length, queries=4, q_seqs=starts()),
    "bias": lambda length: step(length, bias=empty(1, 8, 1, length)),
    "slices": slices,
    "column-major v": column_major_v,
}


@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
def test_new_lengths_are_replayed_as_the_long_way(fake, make):
    for length in range(257, 321):
        make(length)()
    for length in (321, 330, 336, 368, 511):
        assert_as_the_long_way(fake, make(length))
        assert (fake.plans, fake.operators) == (0, 0)


@pytest.mark.parametrize("make", [*STEPS.values(), partial(step, splits=1), partial(step, queries=17)])
def test_no_order_of_lengths_changes_a_launch(fake, make):
    for length in random.Random(0).sample(range(1, 140), 45):
        assert_as_the_long_way(fake, make(length))


def test_steps_do_not_fill_the_tables(fake):
    for length in range(257, 357):
        for _layer in range(3):
            step(length)()
    assert len(replay._worth_recording) <= 3


def test_later_layers_of_a_step_reuse_the_first_ones_family(fake, monkeypatch):
    for length in range(257, 262):
        step(length)()
    monkeypatch.setattr(replay, "family_of", None)
    assert_as_the_long_way(fake, step(261))
    assert (fake.plans, fake.operators) == (0, 0)


def test_k_that_was_v_may_part_from_it(fake):
    for length in range(100, 105):
        q, k, _ = step(length).args
        octile.attention(q, k, k, causal=True)
    assert_as_the_long_way(fake, step(105))


def test_lengths_that_disagree_still_raise(fake):
    def masked(length, columns):
        return step(length, bias=empty(2, 1, 1, columns, dtype=torch.bool))

    for length in range(100, 105):
        step(length)()
        masked(length, length)()
    with pytest.raises(ValueError, match="bias must broadcast"):
        masked(105, 106)()
    with pytest.raises(ValueError, match="v must have shape"):
        octile.attention(*step(105).args[:2], step(106).args[2], causal=True)


def test_number_that_is_out_of_proportion_is_never_replayed(fake):
    def all_but_the_last(q, k, v):
        return octile.attention(q, k[:, :-1], v[:, :-1])

    def find_growth(args, keywords):
        return Growth(args[1].shape[1], {id(args[1]): 1, id(args[2]): 1})

    function = replay.replayed(all_but_the_last, find_growth)
    for length in range(100, 108):
        assert_as_the_long_way(fake, partial(function, *step(length).args))


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_growing_cache_gives_the_long_ways_bits(gpu_backend, padded):
    q = torch.randn(2, 1, 8, 64, device=DEVICE, **HALF)
    seqs = octile.Sequences(torch.tensor([0, 30], device=DEVICE))
    for length in range(120, 150):
        k, v = (torch.randn(2, 2, length, 64, device=DEVICE, **HALF).transpose(1, 2) for _ in "kv")
        padding = {"k_seqs": seqs, "bias": torch.rand(2, 1, 1, length, device=DEVICE) < 0.8} if padded else {}
        call = partial(octile.attention, q, k, v, causal=True, backend=gpu_backend, **padding)
        with octile.trace():
            expected = call()
        assert torch.equal(call(), expected)
