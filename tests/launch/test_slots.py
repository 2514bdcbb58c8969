"""A plan computes what its planner would, for every call that it accepts."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from octile.ops.core import plan_cache
from octile.runtime import gpu
from octile.runtime.plans.slots import decide, drafting, fixed, larger, perform, smaller


def with_plans(function):
    """The function with a plan cache in front, and a list that counts its own runs."""
    runs = []

    def counted(*arguments):
        runs.append(drafting.get() is not None)
        return function(*arguments)

    return plan_cache.planned(counted), runs


def mixed(a, b, c):
    tiles = -(-a // 64) * larger(b, 1)
    if tiles > 5 and (a | b) % 2:
        return smaller(tiles, 9) << 2, (a - 1).bit_length(), abs(b - c) / 2, 1 - c
    return decide(lambda a: a > 100, a), fixed(b % 3), min(a, b), 2**3 * a >> 1


def test_formulas_and_guards():
    planned, runs = with_plans(mixed)
    for a in range(0, 400, 7):
        for b, c in ((0, 0.5), (3, -2.0), (8, 1e30), (1000, 0.25)):
            assert planned(a, b, c) == mixed(a, b, c)
    assert len(runs) < 25
    assert all(runs)


def test_effects_happen_once_and_only_after_every_guard():
    seen = []

    def log_then_branch(n):
        perform(seen.append, n)
        return "odd" if n % 2 else "even"

    planned, runs = with_plans(log_then_branch)
    assert [planned(n) for n in range(5)] == ["even", "odd", "even", "odd", "even"]
    assert (seen, len(runs)) == ([0, 1, 2, 3, 4], 2)


def test_a_slot_never_enters_a_cache():
    table = {}
    planned, _ = with_plans(lambda n: table.setdefault(n, 2 * n))
    assert [planned(n) for n in (1, 2, 1)] == [2, 4, 2]
    assert table == {1: 2, 2: 4}


def test_a_nan_that_is_compiled_in_makes_no_plans():
    planned, _ = with_plans(lambda x: math.isnan(x))
    assert [planned(x) for x in (math.nan, math.nan, 1.0, math.nan)] == [True, True, False, True]
    assert plan_cache.cache.plans == 1


VIEWS = [
    lambda x: x.mT[None, ..., :2],
    lambda x: x.unsqueeze(1).permute([2, 0, 3, 1]),
    lambda x: x[:, :1].expand(2, 1, x.shape[0], 5, x.shape[2]),
    lambda x: x.flatten(1),
    lambda x: x.flatten(0, 1).unflatten(0, (x.shape[1], x.shape[0])),
    lambda x: x.reshape(1, x.shape[0] * x.shape[1], x.shape[2]),
    lambda x: x.reshape(x.shape[2], 1, x.shape[0] * x.shape[1]),
    lambda x: x.contiguous(),
    lambda x: x.new_full(x.shape, 3).transpose(0, 2),
]
layouts = st.tuples(st.tuples(*[st.integers(1, 3)] * 3), st.permutations(range(3)), st.tuples(*[st.integers(0, 1)] * 3))


@pytest.mark.parametrize("view", VIEWS)
def test_views_have_pytorchs_strides(monkeypatch, view):
    monkeypatch.setattr(gpu, "installed", lambda device: gpu.NAMED["sm_90"])
    planned, runs = with_plans(view)

    @settings(max_examples=80, derandomize=True, deadline=None)
    @given(layouts)
    def check(layout):
        shape, order, padding = layout
        x = torch.randn([size + more for size, more in zip(shape, padding, strict=True)])
        x = x[tuple(map(partial(slice, 0), shape))].permute(order)
        actual, expected = planned(x), view(x)
        assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
        assert torch.equal(actual, expected)
        assert (actual.data_ptr() == x.data_ptr()) == (expected.data_ptr() == x.data_ptr())

    check()
    assert all(runs)
