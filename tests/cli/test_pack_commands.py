"""`octile build`, `kernels`, `doctor` and `bench pack`."""

import sys
from pathlib import Path

import pytest
import torch
from support.hooks import plus_1001
from support.packs import X, edit_json, empty_runtime, launched, make_pack, norm, orders_of, traced  # noqa: F401
from typer.testing import CliRunner

import octile
from octile.bench import _SUITES, _examples, _presets
from octile.bench._planned import plan_preset, plan_suites
from octile.bench.harness import timing
from octile.bench.harness.suite import Case, Group, Suite, Trial
from octile.cli import _bench, _bench_packs, app
from octile.cli._terminal import stdout
from octile.runtime.compile import builder
from octile.runtime.gpu import NAMED
from octile.runtime.packs.pack import read_pack

BUILD = "build", "pack", "--arch", "sm_90"


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """So that no table's cell wraps. A console reads COLUMNS only once, as it is made."""
    monkeypatch.setattr(stdout, "width", 200)


def run(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def hooked():
    octile.quantize(X, octile.Quant(torch.int8), activation=plus_1001)


@pytest.fixture(autouse=True)
def _empty_folder(monkeypatch, tmp_path, empty_runtime):  # noqa: F811
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def in_this_process(launched, monkeypatch):  # noqa: F811
    """Build without a pool, and so with the compiler's stand-in."""

    def build(orders, modules, jobs):
        return [(order, builder._compile(order, modules)) for order in orders]

    monkeypatch.setattr(builder, "_build_in_pool", build)


def test_build_from_a_trace_with_a_hook_and_then_from_the_cache(monkeypatch):
    traced(hooked).save("trace.json")
    command = *BUILD, "--trace", "trace.json", "--import", "support.hooks"
    assert run(*command)[0] == 0
    pack = read_pack(Path("pack"))
    (entry,) = pack.entries.values()
    assert pack.binary(entry).code.startswith(b"\x7fELF")
    octile.load_kernels("pack")
    assert octile.support(hooked, arch="sm_90").precompiled
    monkeypatch.setattr(builder, "_build_in_pool", None)
    assert run(*command)[0] == 0
    assert read_pack(Path("pack")).entries == pack.entries


def test_unknown_hook_is_refused_or_skipped(in_this_process):
    traced(hooked, norm).save("trace.json")
    status, text = run(*BUILD, "--trace", "trace.json")
    assert (status, "has the hook plus_1001" in text, Path("pack").exists()) == (1, True, False)
    status, text = run(*BUILD, "--trace", "trace.json", "--skip-hooks")
    assert (status, "has the hook plus_1001" in text, "1 for sm_90" in text) == (0, True, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pack --arch sm_90", "name what to build"),
        ("pack --arch gfx942 --preset all", "AMD's kernels"),
        ("pack --arch sm_90 --preset [bold]", "--preset"),
        ("pack --arch sm_80 --trace trace.json", "has kernels for sm_90, which --arch does not name"),
        ("pack --arch sm_90 --arch sm_80 --trace trace.json", "nothing to build for sm_80"),
        ("pack --arch sm_90 --trace missing.json", "cannot read missing.json"),
        ("pack --arch sm_90 --trace trace.json --import no_such_module", "cannot import no_such_module"),
        ("missing/pack --arch sm_90 --preset all", "cannot write missing/pack"),
        (". --arch sm_90 --preset all", "will not write over .: . is not a kernel pack"),
        ("trace.json --arch sm_90 --preset all", "will not write over trace.json"),
    ],
)
def test_build_refuses(command, message):
    traced(norm).save("trace.json")
    status, text = run("build", *command.split())
    assert (status, [file.name for file in Path().iterdir()]) == (1, ["trace.json"])
    assert message in text


def test_trace_of_another_version(in_this_process):
    traced(norm).save("trace.json")
    edit_json(Path("trace.json"), source_hash="old", recipe=orders_of(norm)[0].recipe | {"arguments": ["tuple"]})
    status, text = run(*BUILD, "--trace", "trace.json")
    assert (status, "record it again" in text, "does not fit its kernel" in text) == (1, True, True)


def test_preset_for_several_cards(in_this_process, monkeypatch):
    example = _examples.encoder_attention(torch.float16, 64, [128] * 16)  # which crowds only the smaller card
    monkeypatch.setitem(_presets.PRESETS, "encoder", lambda has_e4m3: [example])
    status, text = run(*BUILD, "--arch", "sm_80", "--preset", "encoder", "--processors", "132", "--processors", "78")
    assert (status, "2 for sm_90, 1 for sm_80" in text) == (0, True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_presets_plan(arch, monkeypatch):
    monkeypatch.setattr(_presets, "_TOKENS", [1, 1000])
    names = {order.name for name in _presets.PRESETS for _, new in plan_preset(name, NAMED[arch]) for order in new}
    assert {name.split("_")[0] for name in names} >= {"encoder", "attention", "decode", "write", "gemm", "rms"}
    assert any("e4m3" in name for name in names) == (arch == "sm_90")


@pytest.mark.parametrize("suite", _SUITES, ids=lambda suite: suite.name)
def test_suites_plan_without_a_gpu(suite):
    assert plan_suites([suite], NAMED["sm_90"])


def test_kernels_lists_a_pack_and_prints_its_text_as_it_is():
    (order,) = orders_of(norm)
    pack = make_pack(Path("pack"), [order._replace(name="[red]x\x1b[2J")])
    status, text = run("kernels", "pack")
    assert (status, rf"[red]x\x1b[2J sm_90 128 0 {order.key[:8]} ok" in text) == (0, True)
    next(pack.glob("*.kernel")).write_text("")
    status, text = run("kernels", "pack")
    assert (status, "1 damaged, for sm_90, built by Triton 3.0.0" in text) == (1, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a test of its own covers a GPU")
def test_doctor(monkeypatch):
    status, text = run("doctor")
    assert (status, "gemm reference not portable: the tensors are on cpu" in text) == (0, True)
    monkeypatch.setenv("OCTILE_KERNELS", "missing")
    monkeypatch.setattr(_examples, "_error", lambda result, expected: torch.tensor(torch.nan))
    status, text = run("doctor")
    assert (status, "missing is not a kernel pack" in text, "its error is nan" in text) == (1, True, True)


@pytest.mark.parametrize(
    ("packed", "error", "microseconds", "status", "message"),
    [
        (norm, 0.0, 102, 0, "98.0% of the speed in 1 cases; worst 98.0% (group: case)"),
        (norm, 0.0, 104, 1, "keeps 96.2% of the speed, and must keep 97%"),
        (norm, 1.0, 100, 1, "pack is wrong on case"),
        (hooked, 0.0, 100, 1, "Strict mode: the kernel rms_norm"),
    ],
)
def test_bench_pack(launched, monkeypatch, packed, error, microseconds, status, message):  # noqa: F811
    def race(contenders, haste):
        for calls in contenders.values():
            calls[0]()
        assert launched[-2:] == ["compiled", "pack"]
        return dict(zip(contenders, (100, microseconds), strict=True))

    case = Case("case", 1, 0, 0.5, lambda device: Trial(norm, {}, lambda result: error), on_host=True)
    monkeypatch.setattr(_bench_packs, "_SUITES", [Suite("rows", "", [Group("group", "", "GB/s", [case])])])
    monkeypatch.setattr(_bench, "_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(timing, "race", race)
    make_pack(Path("pack"), orders_of(packed))
    outcome, text = run("bench", "pack", "pack", "--suite", "rows")
    assert outcome == status
    assert message in text
