"""Files that the release wrote still give their values, through public names and commands alone."""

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


def test_trace_builds(tmp_path):
    pytest.importorskip("triton")
    status, text = run("build", tmp_path, "--arch", "sm_90", "--trace", FILES / "trace.json", "--jobs", 1)
    assert (status, "Kernels: 9 for sm_90" in text) == (0, True), text
    status, text = run("kernels", tmp_path)
    assert (status, ": 9 ok, for sm_90" in text) == (0, True), text
    built = json.loads((tmp_path / "manifest.json").read_bytes())["kernels"]
    assert sorted(kernel["name"] for kernel in built) == sorted(kernel["name"] for kernel in TRACED)


def test_pack_opens_and_says_what_is_unsound():
    """It has one of its nine kernels' files, and is stale once any kernel's source has changed."""
    status, text = run("kernels", FILES / "pack")
    assert status == 1
    assert re.search(r": (9 stale|8 damaged, 1 ok), for sm_90, built by Triton 3.8.0", text), text


def test_kernel_file_is_sound(tmp_path):
    """A stale kernel's file is never opened, so a copy of the pack gets the present `source_hash`."""
    pytest.importorskip("triton")
    with octile.trace() as calls:
        assert octile.support(traced_calls, arch="sm_90")
    calls.save(tmp_path / "trace.json")
    source_hash = json.loads((tmp_path / "trace.json").read_bytes())["kernels"][0]["source_hash"]
    manifest = shutil.copytree(FILES / "pack", tmp_path / "pack") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(TRACED[0]["source_hash"], source_hash))
    assert ": 8 damaged, 1 ok, for sm_90" in run("kernels", manifest.parent)[1]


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
