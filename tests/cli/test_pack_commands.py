"""`octile build`, `kernels`, `doctor` and `bench pack`."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
from release.samples import FILES_OF_0_1
from support.hooks import plus_1001
from support.machine import DEVICE
from support.packs import (  # noqa: F401
    X,
    binary,
    edit_json,
    empty_runtime,
    fake_compiler,
    launched,
    make_pack,
    norm,
    requests_of,
    traced,
)
from typer.testing import CliRunner

import octile
from octile.bench import _SUITES
from octile.bench.harness import timing
from octile.bench.harness.suite import Case, Group, Suite, Trial
from octile.bench.packs import calls_of_suites
from octile.cli import _bench, _bench_packs, _calls, app
from octile.cli._terminal import stdout
from octile.runtime.calls import operand
from octile.runtime.compile.compiler import Source
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.packs import builder, examples, presets
from octile.runtime.packs.pack import read_pack

BUILD = "build", "pack", "--arch", "sm_90"
builds = pytest.mark.usefixtures("fake_compiler")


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


@builds
def test_unknown_hook_is_refused_or_skipped():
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
        ("pack --arch sm_90 --from-pack pack", "pack is not a kernel pack: it is missing"),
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


def names_in(pack, arch="sm_90"):
    return sorted(entry.name for entry in read_pack(Path(pack)).entries.values() if entry.arch == arch)


def to_e4m3():
    octile.quantize(X, octile.Quant(torch.float8_e4m3fn))


@builds
def test_a_trace_builds_for_other_architectures_and_names_what_cannot():
    traced(norm, to_e4m3).save("trace.json")
    status, text = run("build", "pack", "--arch", "sm_80", "--arch", "sm_89", "--trace", "trace.json")
    assert (status, "1 for sm_80, 2 for sm_89" in text, "was made for sm_90" in text) == (0, True, True)
    assert "quantize(fp16[4, 256]) cannot be built for sm_80: quant.dtype is torch.float8_e4m3fn" in text
    traced(to_e4m3).save("trace.json")
    status, text = run("build", "other", "--arch", "sm_80", "--trace", "trace.json")
    assert (status, "nothing to build for sm_80" in text, Path("other").exists()) == (1, True, False)


@builds
def test_a_trace_is_planned_for_its_own_card_and_for_those_that_are_asked_for():
    example = examples.encoder_attention(torch.float16, 64, [128] * 16)  # which crowds only the smaller card
    with dry_run(NAMED["sm_90"]._replace(sms=78)), octile.trace() as calls:
        _calls.on_random_inputs(example.call, torch.device("cpu"))()
    calls.save("trace.json")
    assert "1 for sm_90" in run(*BUILD, "--trace", "trace.json")[1]
    assert "2 for sm_90" in run(*BUILD, "--trace", "trace.json", "--processors", "132")[1]


@builds
def test_a_stale_pack_is_rebuilt_in_place():
    entries = read_pack(make_pack(Path("pack"), requests_of(norm, hooked))).entries
    edit_json(Path("pack"), sources=["old"])
    assert run("kernels", "pack")[0] == 1
    for _ in range(2):
        assert run(*BUILD, "--from-pack", "pack", "--import", "support.hooks")[0] == 0
        assert (run("kernels", "pack")[0], read_pack(Path("pack")).entries.keys()) == (0, entries.keys())
    assert "octile.kernels" not in Path("pack/manifest.json").read_text()


@builds
def test_each_architecture_of_a_pack_keeps_its_own_calls():
    make_pack(Path("pack"), requests_of(to_e4m3) + requests_of(norm, arch="sm_80"))
    status, text = run(*BUILD, "--arch", "sm_80", "--arch", "sm_100", "--from-pack", "pack")
    assert (status, "Warning" in text) == (0, False)
    assert [len(names_in("pack", arch)) for arch in ("sm_80", "sm_90", "sm_100")] == [1, 1, 2]


@builds
def test_version_1_names_what_it_cannot_rebuild():
    document = json.loads((FILES_OF_0_1 / "trace.json").read_bytes())
    kept = [kernel for kernel in document["kernels"] if kernel["name"].startswith(("decode_join", "rms_norm"))]
    Path("trace.json").write_text(json.dumps(document | {"kernels": kept}))
    status, text = run(*BUILD, "--trace", "trace.json")
    assert (status, "decode_join is not rebuilt for sm_90" in text, "1 for sm_90" in text) == (0, True, True)
    edit_json(Path("trace.json"), recipe=kept[0]["recipe"] | {"arguments": ["tuple"]})
    status, text = run(*BUILD, "--trace", "trace.json")
    assert (status, "the spec of 'decode_join' is not one of version 1" in text) == (1, True)


@builds
@pytest.mark.parametrize("from_the_cache", [False, True])
def test_a_kernel_with_too_much_shared_memory_is_refused(monkeypatch, from_the_cache):
    greedy = binary("compiled")._replace(shared_bytes=NAMED["sm_86"].shared_bytes + 1)
    monkeypatch.setattr(Source, "compile", lambda source: greedy)
    monkeypatch.setattr(builder, "look_up", lambda key: greedy if from_the_cache else None)
    traced(norm).save("trace.json")
    assert run(*BUILD, "--trace", "trace.json")[0] == 0
    status, text = run(*BUILD, "--arch", "sm_86", "--trace", "trace.json")
    assert (status, "needs 101377 bytes of shared memory, and sm_86 has 101376" in text) == (1, True)
    assert (len(names_in("pack")), names_in("pack", "sm_86")) == (1, [])


@builds
def test_preset_for_several_cards(monkeypatch):
    example = examples.encoder_attention(torch.float16, 64, [128] * 16)  # which crowds only the smaller card
    monkeypatch.setitem(presets.PRESETS, "encoder", lambda has_e4m3: [example])
    status, text = run(*BUILD, "--arch", "sm_80", "--preset", "encoder", "--processors", "132", "--processors", "78")
    assert (status, "2 for sm_90, 1 for sm_80" in text) == (0, True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_presets_plan(arch, monkeypatch):
    monkeypatch.setattr(presets, "_TOKENS", [1, 1000])
    calls = [example.call for name in presets.PRESETS for example in _calls.preset(name, NAMED[arch])]
    names = {kernel.name for call in calls for kernel, _, _ in _calls.plan(call, NAMED[arch])}
    families = {"encoder", "attention", "decode", "write", "gemm", "rms", "route", "moe"}
    assert {name.split("_")[0] for name in names} >= families
    assert any("e4m3" in name for name in names) == (arch == "sm_90")


LAYER, STEP = examples.Layer(4, 2, 128, 128, biased=True), examples.Step((1, 3), 40)


@pytest.mark.parametrize(
    "example",
    [
        *(examples.linear_in(format, 3, 128, 256) for format in ("block fp8", "int4", "mxfp4")),
        *(examples.experts(LAYER, format, 5) for format in ("bf16", "block fp8", "mxfp4")),
        *(examples.encoder_attention(torch.int8, 32, [5, 9], tensorrt) for tensorrt in (False, True)),
        examples.linear(torch.int8, 3, 128, 256, activation="gelu", quant=operand("Quant", dtype=torch.int8)),
        examples.routing(LAYER, torch.bfloat16, 5),
        examples.mixed_batch(torch.int8, 64, 4, STEP),
        *(examples.latent(stored, 16, STEP, stored == torch.int8) for stored in (torch.bfloat16, torch.int8)),
        examples.latent_write(torch.int8, 16, rotating=True),
        examples.cache_write(torch.bfloat16, torch.int8, 64, 16, rotating=True),
        examples.expanded_prefill(20, causal=True),
        examples.rows("quantize", torch.bfloat16, 256, quant=operand("Quant", dtype=torch.int8, group=128)),
    ],
    ids=lambda example: example.name,
)
def test_an_examples_random_inputs_are_valid(example):
    """The error would be NaN if a result were not finite, or all zeros."""
    assert _calls.relative_error(example.call, DEVICE) <= example.tolerance


@pytest.mark.parametrize("suite", _SUITES, ids=lambda suite: suite.name)
def test_suites_plan_without_a_gpu(suite):
    calls = calls_of_suites([suite], NAMED["sm_90"])
    assert calls
    assert all(_calls.plan(call, NAMED["sm_90"]) for call in calls)


def test_kernels_lists_a_pack_and_prints_its_text_as_it_is():
    (request,) = requests_of(norm)
    pack = make_pack(Path("pack"), [request._replace(kernel=dataclasses.replace(request.kernel, name="[red]x\x1b[2J"))])
    status, text = run("kernels", "pack")
    assert (status, rf"[red]x\x1b[2J sm_90 128 0 {request.key[:8]} ok" in text) == (0, True)
    next(pack.glob("*.kernel")).write_text("")
    status, text = run("kernels", "pack")
    assert (status, "1 damaged, for sm_90, built by Triton 3.0.0" in text) == (1, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a test of its own covers a GPU")
def test_doctor(monkeypatch):
    status, text = run("doctor")
    assert (status, "gemm reference not portable: the tensors are on cpu" in text) == (0, True)
    monkeypatch.setenv("OCTILE_KERNELS", "missing")
    monkeypatch.setattr(_calls, "_error", lambda result, expected: torch.tensor(torch.nan))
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
    make_pack(Path("pack"), requests_of(packed))
    outcome, text = run("bench", "pack", "pack", "--suite", "rows")
    assert outcome == status
    assert message in text
