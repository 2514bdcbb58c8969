"""`octile bench SUITE`, with a stand-in for the GPU."""

import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from octile.bench import read_report
from octile.bench.harness.measure import WrongResultError
from octile.bench.harness.report import Measurement
from octile.cli import _bench, app


def prefill(*arguments):
    return CliRunner().invoke(app, ["bench", "prefill", *arguments])


@pytest.fixture(autouse=True)
def _empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """Answer for the GPU, and collect the names of the cases that reach it."""
    names = []

    def measure(case, device):
        names.append(case.name)
        return Measurement(case.name, case.work, ["a_kernel"], {"octile": 1000.0, "peer": 1250.0}, {})

    monkeypatch.setattr(_bench, "_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(_bench, "measure", measure)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    return names


def test_prints_tables_and_writes_json(measured):
    pytest.importorskip("triton")
    result = prefill("--group", "grouped", "-g", "ragged")
    assert result.exit_code == 0, result.output
    assert "4×4096 h32/8 d128 1000.0 1100 880 1.250" in " ".join(result.stdout.split())
    assert "geometric mean 1.250, worst 1.250" in result.stdout
    assert "4 × a_kernel" in result.stdout
    report = read_report("octile-prefill.json")
    assert (report.suite, report.card, report.versions["torch"]) == ("prefill", "a card", torch.__version__)
    assert [row.case for group in report.groups for row in group.measurements] == measured
    assert len(measured) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "missing/report.json"], "cannot write missing/report.json: No such file or directory"),
        (["--json", "."], "cannot write .: it is not a regular file"),
        (["--group", "[red]"], "no group '[red]'; choose from standard, uneven"),
    ],
)
def test_bad_options_are_refused_before_timing(measured, arguments, message):
    result = prefill(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not measured


@pytest.mark.usefixtures("measured")
def test_a_wrong_result_writes_nothing(monkeypatch, tmp_path):
    def measure(case, device):
        raise WrongResultError("octile is wrong")

    monkeypatch.setattr(_bench, "measure", measure)
    result = prefill()
    assert (result.exit_code, result.stderr) == (1, "Error: octile is wrong\n")
    assert not list(tmp_path.iterdir())


def test_without_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = prefill()
    assert result.exit_code == 1
    assert "needs a GPU" in result.stderr
    assert not list(tmp_path.iterdir())


def test_python_dash_m_starts_without_transformers(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)  # PYTHONPATH may be relative
    command = [sys.executable, "-X", "importtime", "-m", "octile", "bench", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "prefill" in result.stdout
    assert "transformers" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
