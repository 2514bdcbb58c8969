"""The launch suite: every case passes its own check, and is timed on the host."""

import functools
import math

import pytest
import torch
from support.machine import DEVICE
from typer.testing import CliRunner

import octile
from octile.bench import read_report
from octile.bench.harness import timing
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.suites import launch
from octile.bench.suites.launch import _NEW_LENGTHS, SUITE
from octile.cli import _bench, app
from octile.runtime.trace import kernels_in

RACE_CALLS = timing._HOST_ROUNDS * timing._HOST_CALLS
CASES = {(group.name, case.name): case for group in SUITE.groups for case in group.cases}
each_workload = pytest.mark.parametrize("name", launch._WORKLOADS)


@pytest.fixture
def _short_races(monkeypatch):
    monkeypatch.setattr(timing, "_HOST_ROUNDS", 1)
    monkeypatch.setattr(timing, "_HOST_BATCH", 2)
    monkeypatch.setattr(timing, "_HOST_CALLS", 2)
    monkeypatch.setattr(launch, "_MOST_SIZE", 128)
    monkeypatch.setattr(launch, "_WARM_UP_SIZES", [1, 128])
    monkeypatch.setattr(launch, "_UNSEEN_STEPS", 20)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def test_no_size_comes_twice_in_a_race():
    assert len(_NEW_LENGTHS) > RACE_CALLS + 10
    sizes = launch._unseen_sizes()
    assert len(set(sizes)) == len(sizes) > RACE_CALLS + launch._CHECKED_STEPS + 10
    assert not set(sizes) & set(launch._WARM_UP_SIZES)


@each_workload
def test_each_size_gives_other_shapes(name):
    steps = map(launch._WORKLOADS[name](torch.device("meta")), range(1, launch._MOST_SIZE + 1, 7))
    shapes = [tuple(x.shape for x in step.call.args if isinstance(x, torch.Tensor)) for step in steps]
    assert len(set(shapes)) == len(shapes)


@pytest.mark.thorough
@each_workload
def test_warming_up_compiles_every_kernel_of_the_race(name):
    pytest.importorskip("triton")
    step_of = launch._WORKLOADS[name](torch.device("meta"))

    def kernels(sizes):
        with octile.trace() as calls:
            assert all(octile.support(step_of(size).call, arch="sm_90") for size in sizes)
        return set(kernels_in(calls))

    assert kernels(launch._unseen_sizes()) <= kernels(launch._WARM_UP_SIZES)


@pytest.mark.usefixtures("_short_races")
@each_workload
def test_the_call_that_proves_a_pack_is_checked(name):
    trial = CASES["unseen", name].prepare_ours(DEVICE)
    results = trial.ours()
    assert trial.error(results) < launch.TOLERANCE
    if results[-1] is not None:
        results[-1].fill_(math.nan)
        assert math.isnan(trial.error(results))


@pytest.mark.usefixtures("_short_races")
def test_a_write_that_does_nothing_after_warming_up_stops_the_race(monkeypatch):
    write = octile.PagedCache.write
    monkeypatch.setattr(
        octile.PagedCache, "write", lambda cache, k, *rest: write(cache, k, *rest) if len(k) == 128 else None
    )
    with pytest.raises(WrongResultError, match=r"octile is wrong on cache\.write"):
        measure(CASES["unseen", "cache.write"], DEVICE)


@pytest.mark.usefixtures("_short_races")
@pytest.mark.parametrize(
    ("name", "ours"), [("nn.Parameter, gradients on", (True, True, False)), ("with torch.device", (False, False, True))]
)
def test_only_our_calls_are_timed_inside_the_context(monkeypatch, name, ours):
    states = []

    def gemm(a, b, **options):
        states.append((torch.is_grad_enabled(), b.requires_grad, torch.overrides.has_torch_function((a,))))
        return octile.gemm(a, b, **options)

    monkeypatch.setattr(launch, "gemm", gemm)
    measure(CASES["contexts", name], DEVICE)
    assert states[-4:] == [ours] * 2 + [(False, False, False)] * 2


@pytest.mark.usefixtures("_short_races")
def test_every_case_is_checked_timed_and_reported(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(_bench, "_gpu", lambda: DEVICE)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    result = CliRunner().invoke(app, ["bench", "launch", "--json", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.output
    groups = read_report(tmp_path / "report.json").groups
    assert [group.name for group in groups] == [group.name for group in SUITE.groups]
    assert f"{groups[1].measurements[0].microseconds['torch.mm']:.1f}" in result.stdout
