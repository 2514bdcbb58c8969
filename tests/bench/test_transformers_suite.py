"""The transformers suite, on a small Llama."""

import pytest
import torch
from support.machine import DEVICE

import octile
from octile.bench.harness import timing
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.suites.transformers import _MOST_STEPS, SUITE, Llama, decode_case, prefill_case

pytest.importorskip("transformers")

SMALL = Llama(heads=4, kv_heads=1, intermediate=64)
CASES = {"prefill": prefill_case(SMALL, 130), "decode": decode_case(SMALL, 130)}


@pytest.fixture(autouse=True)
def _short_races(monkeypatch, raced):
    monkeypatch.setattr(timing, "_HOST_ROUNDS", 1)
    monkeypatch.setattr(timing, "_HOST_CALLS", 2)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.mark.parametrize("name", CASES)
def test_both_sides_are_checked_and_timed(name):
    result = measure(CASES[name], DEVICE)
    assert list(result.microseconds) == ["octile", "sdpa"]
    assert all(0 < error < 0.03 for error in result.errors.values())
    assert len(result.kernels) == SMALL.layers


def test_attention_to_the_wrong_keys_stops_the_race(monkeypatch):
    def recent_keys_only(*qkv, **options):
        return octile.attention(*qkv, **options | {"window": (100, 0), "backend": "reference"})

    monkeypatch.setattr("octile.compat.transformers.attention", recent_keys_only)
    with pytest.raises(WrongResultError, match="octile is wrong"):
        measure(CASES["decode"], DEVICE)


@torch.no_grad()
def test_every_step_has_one_more_key(monkeypatch):
    trial = CASES["decode"].prepare(DEVICE)
    for step in (trial.ours, trial.peers["sdpa"]):
        assert [step()[0] for _ in range(3)] == [131, 132, 133]
    monkeypatch.undo()
    assert _MOST_STEPS > timing._HOST_ROUNDS * timing._HOST_CALLS + 10


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_stand_in_for_planning_takes_the_models_kernels(name):
    pytest.importorskip("triton")
    from octile.runtime.arguments import flatten
    from octile.runtime.gpu import NAMED
    from octile.runtime.offline import dry_run

    def kernels(trial):
        with dry_run(NAMED["sm_90"]) as state:
            trial.ours()
        return {(launch.kernel, flatten(launch.arguments, [])) for launch in state.launches}

    in_model = kernels(CASES[name].prepare(DEVICE))
    assert in_model == kernels(CASES[name].prepare_ours(torch.device("meta"))) != set()


def test_the_suite_is_planned_without_a_gpu():
    pytest.importorskip("triton")
    cases = [case for group in SUITE.groups for case in group.cases]
    found = [octile.support(case.prepare_ours(torch.device("meta")).ours, arch="sm_90") for case in cases]
    assert [each.backend for each in found] == ["hopper", "hopper"]
