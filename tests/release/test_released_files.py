"""Files that the release wrote still give their values."""

import json
import re
import shutil

import pytest
import torch
from samples import FILES, TEXTS, traced_calls, wave
from typer.testing import CliRunner

import octile
from octile.bench import read_report
from octile.cli import app
from octile.models import Decoder, Encoder, Linear
from octile.runtime.packs import loaded
from octile.runtime.packs.pack import read_pack

RESULTS = json.loads((FILES / "results.json").read_bytes())
TRACED = json.loads((FILES / "trace.json").read_bytes())["kernels"]
ONE_CODE = 0.02  # another PyTorch may round a value on a boundary to the neighbouring 8-bit code


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def unpickled(name):
    return torch.load(FILES / name, weights_only=False)


def test_int8_checkpoint():
    pytest.importorskip("transformers")
    decoder, expected = Decoder.from_pretrained(FILES / "int8-llama", device="cpu"), RESULTS["int8-llama"]
    assert (decoder.device.type, decoder.dtype, decoder.max_tokens) == ("cpu", torch.float32, 16)
    assert decoder.tokenizer.tokenize(TEXTS[1]) == ["a", "dog"]
    assert decoder.generate(TEXTS, max_new_tokens=3) == expected["continuations"]
    with octile.trace() as calls:
        perplexities = [decoder.perplexity(text, window=16) for text in TEXTS]
    assert perplexities == pytest.approx(expected["perplexities"], rel=ONE_CODE)
    assert any(re.match(r"gemm_\w*int8", call.name) for call in calls)


def test_smoothed_checkpoint():
    pytest.importorskip("transformers")
    embeddings = Encoder.from_pretrained(FILES / "smoothed-bert", device="cpu").encode(TEXTS)
    torch.testing.assert_close(embeddings, torch.tensor(RESULTS["smoothed-bert"]["embeddings"]), atol=ONE_CODE, rtol=0)


@pytest.fixture
def _no_compiling(monkeypatch):
    """Every kernel is found in the disk cache. Version 1 rebuilds to dozens."""
    from support.packs import binary

    monkeypatch.setattr("octile.runtime.packs.builder.look_up", binary)


def assert_serves_the_traced_calls(pack, monkeypatch):
    status, text = run("kernels", pack)
    assert (status, bool(re.search(r": \d+ ok, for sm_90", text))) == (0, True), text
    built = json.loads((pack / "manifest.json").read_bytes())["kernels"]
    assert {kernel["name"] for kernel in built} >= {kernel["name"] for kernel in TRACED}
    monkeypatch.setattr(loaded, "current", loaded.LoadedPacks())
    octile.load_kernels(pack)
    assert octile.support(traced_calls, arch="sm_90").precompiled


@pytest.mark.usefixtures("_no_compiling")
def test_trace_builds(tmp_path, monkeypatch):
    status, text = run("build", tmp_path, "--arch", "sm_90", "--trace", FILES / "trace.json", "--jobs", 1)
    assert (status, "Warning" in text) == (0, False), text
    assert_serves_the_traced_calls(tmp_path, monkeypatch)


def test_pack_opens_and_is_stale():
    status, text = run("kernels", FILES / "pack")
    assert (status, ": 9 stale, for sm_90, built by Triton 3.8.0" in text) == (1, True), text


@pytest.mark.usefixtures("_no_compiling")
def test_pack_is_rebuilt_in_place(tmp_path, monkeypatch):
    """It has only one of its nine kernels' files, and rebuilding needs none."""
    pack = shutil.copytree(FILES / "pack", tmp_path / "pack")
    (old_file,) = pack.glob("*.kernel")
    for _ in ("from version 1", "from version 2"):
        status, text = run("build", pack, "--arch", "sm_90", "--from-pack", pack)
        assert (status, "Warning" in text, old_file.exists()) == (0, False, False), text
        assert_serves_the_traced_calls(pack, monkeypatch)


def test_kernel_file_is_sound():
    """No command opens a stale kernel's file, but its format has not changed."""
    pack = read_pack(FILES / "pack")
    (entry,) = (entry for entry in pack.entries.values() if (pack.path / entry.file).exists())
    assert pack.binary(entry).code.startswith(b"\x7fELF")


def test_report():
    report = read_report(FILES / "report.json")
    (group,) = report.groups
    row = group.measurements[0]
    assert (report.suite, report.card, report.versions["octile"]) == ("prefill", "imaginary card", "0.1.0")
    assert (group.name, group.unit, group.peers, len(group.measurements)) == ("grouped", "TFLOP/s", ["peer"], 4)
    assert (row.case, row.kernels, row.errors) == ("4×4096 h32/8 d128", ["a_kernel"], {"octile": 0.5, "peer": 0.25})
    assert (group.mean_ratio, row.rate("octile", group.unit)) == pytest.approx((1.25, 2**40 / 100e6))


def test_report_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    assert run("bench", "chart", FILES / "report.json", "--out", tmp_path / "chart.svg")[0] == 0
    assert "1.25×" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


def test_accuracy_capture(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU would compile every mode
    status, text = run("bench", "accuracy", "--load", FILES / "capture.safetensors")
    assert (status, "llama: 16 tokens, 1 layers, 2/1 heads of 16" in text) == (0, True), text
    for mode, percent in {"bf16": 0.15, "e4m3 Q, K, V per token": 3.73, "int8 Q, K, V per token": 0.82}.items():
        assert float(re.search(rf"{mode} ([\d.]+)%", text)[1]) == pytest.approx(percent, abs=0.02)


def test_pickled_quantized():
    quantized = unpickled("quantized.pt")
    assert (type(quantized), quantized.dtype, quantized.block) == (octile.Quantized, torch.int8, (2, 2))
    assert quantized.dequantize().tolist() == [[-2, -1.5, -4, -2], [0, 0.5, 4, 6]]


def test_pickled_cache_is_read_and_written():
    cache, (k, v), q = unpickled("paged-cache.pt"), wave(2, 6, 2, 16), wave(1, 1, 2, 16)
    assert (type(cache), cache.k_layout, cache.v_layout, cache.scale_layout) == (
        octile.PagedCache,
        "phdsx",
        "phds",
        "sh",
    )
    cache.write(v[:1], k[:1], torch.tensor([2]))
    out = octile.paged_attention(q, cache, torch.tensor([[1, 0]]), torch.tensor([7]))
    keys, values = torch.cat([k, v[:1]]), torch.cat([v, k[:1]])
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q[0], keys, values)))
    torch.testing.assert_close(out[0], expected.transpose(0, 1), atol=ONE_CODE, rtol=0)


def test_pickled_model():
    model = unpickled("swapped-model.pt")
    first = model[0]
    assert (type(first), first.in_features, first.out_features, first.weight.dtype) == (Linear, 16, 32, torch.int8)
    expected = torch.tensor(RESULTS["swapped-model"]["outputs"])
    torch.testing.assert_close(model(wave(3, 16)), expected, atol=ONE_CODE, rtol=0)
