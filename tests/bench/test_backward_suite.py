"""The backward suite checks every contender's gradients before it races them."""

import math

import pytest
from support.machine import DEVICE

from octile import Dropout, trace
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape
from octile.bench.harness.backward import BackwardPeer, backward_case
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.peers.backward import CUDNN, FLASH_ATTENTION_2, OUR_DEFAULT, VARLEN
from octile.bench.suites.backward import SUITE
from octile.bench.suites.features import dense_bias

BATCHED = Shape((192, 192), heads=4, kv_heads=2, dim=64, causal=True)
PACKED = Shape((30, 200, 100), heads=4, kv_heads=2, dim=64, causal=True)
FULL = Shape((128, 128), heads=2, kv_heads=2, dim=64, causal=False)


def dropout(q):
    return {"dropout": Dropout(0.125, seed=1)}


def test_a_backward_pass_counts_two_and_a_half_forward_ones():
    work = {case.name: case.work for case in SUITE.groups[0].cases}
    assert work["4×4096 h16 d128"] == 10 * 4 * 16 * 4096 * 4096 * 128


@pytest.mark.parametrize(
    ("shape", "peers", "more"),
    [
        (BATCHED, FLASH_ATTENTION_2, {}),
        (PACKED, OUR_DEFAULT, {"with_forward": True, "deterministic": True}),
        (FULL, OUR_DEFAULT, {"options": dense_bias}),
        (BATCHED, OUR_DEFAULT, {"options": dropout}),
    ],
)
def test_every_contender_is_checked_and_raced(raced, shape, peers, more):
    result = measure(backward_case(shape, peers, **more), DEVICE)
    assert list(result.errors) == list(raced) == ["octile", *peers]
    assert all(0 < error < 0.01 for error in result.errors.values())


def test_all_contenders_share_one_reference():
    def passes(peers):
        with trace() as calls:
            trial = backward_case(PACKED, OUR_DEFAULT).prepare(DEVICE)
            gradients, before = trial.ours(), len(calls)
            assert len({trial.error(gradients) for _ in range(1 + peers)}) == 1
        return len(calls) - before

    assert passes(peers=2) == passes(peers=0) > 0


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("token", [5, -60])
def test_one_wrong_token_stops_the_race(raced, which, token):
    def faulty(step):
        gradients = step.backward(step.forward())
        gradients[which][token] *= -1
        return BackwardPeer(step.forward, lambda: gradients)

    with pytest.raises(WrongResultError, match="faulty is wrong"):
        measure(backward_case(PACKED, {"faulty": faulty}), DEVICE)
    assert not raced


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "peers", "more"),
    [
        (BATCHED, CUDNN | FLASH_ATTENTION_2, {}),
        (PACKED, VARLEN, {"with_forward": True}),
        (FULL, CUDNN, {"options": dense_bias}),
        (FULL, CUDNN, {"options": dropout}),
    ],
)
def test_contenders_replay_in_cuda_graphs(monkeypatch, shape, peers, more):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    monkeypatch.setattr(timing, "buffer_sets", lambda input_bytes, device: 2)
    assert math.isfinite(measure(backward_case(shape, peers, **more), DEVICE).ratio)
