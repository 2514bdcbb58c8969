"""`route` against its oracle."""

import pytest
import torch
from support.machine import HAS_GPU
from support.moe_oracle import SCORINGS, naive_route
from support.refusals import assert_refused
from support.tensors import randn

import octile


def assert_routes(logits, top_k, backend, **options):
    experts, weights = octile.route(logits, top_k, backend=backend, **options)
    expected_experts, expected_weights = naive_route(logits, top_k, **options)
    assert (experts.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert experts.tolist() == expected_experts
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (8, 8), (60, 4), (1024, 16)])
def test_scorings(backend, scoring, count, top_k):
    assert_routes(randn(3, count, dtype=torch.bfloat16), top_k, backend, scoring=scoring, renormalize=count != 60)


@pytest.mark.parametrize(("count", "groups"), [(256, (8, 4)), (60, (5, 2)), (12, (6, 3)), (16, (2, 2))])
def test_bias_and_groups(backend, count, groups):
    logits, bias = randn(count, 5, dtype=torch.float32).T, randn(2 * count)[::2] - 3  # every choice is below 0
    assert_routes(logits, 6, backend, scoring="sigmoid", bias=bias, groups=groups, scale=2.5)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("groups", [None, (10, 3)])
def test_ties_go_to_the_lower_index(backend, device, scoring, groups):
    logits = torch.randint(3, (4, 40), device=device).half()
    logits[0] = 0
    assert_routes(logits, 7, backend, scoring=scoring, groups=groups)


def test_very_low_logits_keep_their_precision(backend):
    assert_routes(randn(3, 16, dtype=torch.float32) - 20, 4, backend, scoring="sqrt_softplus", renormalize=False)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_and_infinities_still_choose_distinct_experts(backend, scoring):
    logits = randn(5, 12)
    clean = octile.route(logits, 4, scoring=scoring, groups=(3, 2), backend=backend)
    logits[0, 9], logits[1], logits[2], logits[3, 5] = torch.nan, torch.nan, -torch.inf, torch.inf
    experts, weights = octile.route(logits, 4, scoring=scoring, groups=(3, 2), backend=backend)
    assert all(len(set(row) & set(range(12))) == 4 for row in experts.tolist())
    assert weights[:2].isnan().all()
    assert weights[2].isnan().all() if scoring == "softmax" else weights[2].eq(0).all()
    assert torch.equal(experts[4], clean[0][4])
    assert torch.equal(weights[4], clean[1][4])


def test_more_tokens_than_programs(backend):
    assert_routes(randn(2500 if HAS_GPU else 70, 8, dtype=torch.float32), 2, backend)


def test_no_tokens(backend):
    assert [each.shape for each in octile.route(randn(0, 8), 2, backend=backend)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logits": torch.zeros(2, 1025)}, "1024"),
        ({"logits": torch.zeros(32)}, "logits"),
        ({"logits": torch.zeros(2, 32, dtype=torch.int32)}, "logits"),
        ({"logits": torch.zeros(2, 3)}, "top_k"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 17}, "16"),
        ({"scoring": "tanh"}, "scoring"),
        ({"bias": torch.zeros(31)}, "bias"),
        ({"scale": torch.inf}, "scale"),
        ({"groups": (5, 2)}, "groups"),
        ({"groups": (0, 0)}, "groups"),
        ({"groups": (4, 5)}, "groups"),
        ({"groups": (32, 8)}, "groups"),
        ({"groups": (16, 1)}, "top_k"),
    ],
)
def test_refusals(changes, words):
    assert_refused(octile.route, {"logits": torch.zeros(2, 32), "top_k": 4} | changes, words)
