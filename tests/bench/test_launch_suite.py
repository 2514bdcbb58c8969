"""The launch suite: every case passes its own check, and is timed on the host."""

import pytest
import torch
from support.machine import DEVICE
from typer.testing import CliRunner

from octile.bench import read_report
from octile.bench.harness import timing
from octile.bench.suites.launch import _NEW_LENGTHS, SUITE
from octile.cli import _bench, app


def test_no_length_comes_twice_in_a_race():
    assert len(_NEW_LENGTHS) > timing._HOST_ROUNDS * timing._HOST_CALLS + 10


def test_every_case_is_checked_timed_and_reported(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(timing, "_HOST_ROUNDS", 1)
    monkeypatch.setattr(timing, "_HOST_CALLS", 2)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(_bench, "_gpu", lambda: DEVICE)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    result = CliRunner().invoke(app, ["bench", "launch", "--json", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.output
    groups = read_report(tmp_path / "report.json").groups
    assert [group.name for group in groups] == [group.name for group in SUITE.groups]
    assert f"{groups[1].measurements[0].microseconds['torch.mm']:.1f}" in result.stdout
