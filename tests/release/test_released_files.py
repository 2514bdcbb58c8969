"""Files that each release wrote still give their values."""

import json
import re
import shutil

import pytest
import torch
from samples import FILES_OF_0_1, FILES_OF_0_2, TEXTS, calls_of_0_1, calls_of_0_2, routed_tokens, wave
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

import octile
from octile.bench import read_report
from octile.cli import app
from octile.models import Decoder, Encoder, Linear
from octile.runtime.packs import loaded
from octile.runtime.packs.pack import read_pack

CALLS = {FILES_OF_0_1: calls_of_0_1, FILES_OF_0_2: calls_of_0_2}
RESULTS = {name: each for files in CALLS for name, each in json.loads((files / "results.json").read_bytes()).items()}
TRACED_BY_0_1 = json.loads((FILES_OF_0_1 / "trace.json").read_bytes())["kernels"]
ONE_CODE = 0.02  # another PyTorch may round a value on a boundary to the neighbouring 8-bit code
each_release = pytest.mark.parametrize("files", CALLS, ids=lambda files: files.name)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def unpickled(name, files=FILES_OF_0_1):
    return torch.load(files / name, weights_only=False)


def test_int8_checkpoint():
    pytest.importorskip("transformers")
    decoder, expected = Decoder.from_pretrained(FILES_OF_0_1 / "int8-llama", device="cpu"), RESULTS["int8-llama"]
    assert (decoder.device.type, decoder.dtype, decoder.max_tokens) == ("cpu", torch.float32, 16)
    assert decoder.tokenizer.tokenize(TEXTS[1]) == ["a", "dog"]
    assert decoder.generate(TEXTS, max_new_tokens=3) == expected["continuations"]
    with octile.trace() as calls:
        perplexities = [decoder.perplexity(text, window=16) for text in TEXTS]
    assert perplexities == pytest.approx(expected["perplexities"], rel=ONE_CODE)
    assert any(re.match(r"gemm_\w*int8", call.name) for call in calls)


def test_smoothed_checkpoint():
    pytest.importorskip("transformers")
    embeddings = Encoder.from_pretrained(FILES_OF_0_1 / "smoothed-bert", device="cpu").encode(TEXTS)
    torch.testing.assert_close(embeddings, torch.tensor(RESULTS["smoothed-bert"]["embeddings"]), atol=ONE_CODE, rtol=0)


@pytest.fixture
def _no_compiling(monkeypatch):
    """Every kernel is found in the disk cache. Version 1 rebuilds to dozens."""
    from support.packs import binary

    monkeypatch.setattr("octile.runtime.packs.builder.look_up", binary)


def assert_serves_the_traced_calls(pack, files, monkeypatch):
    status, text = run("kernels", pack)
    assert (status, bool(re.search(r": \d+ ok, for sm_90", text))) == (0, True), text
    if files == FILES_OF_0_1:  # whose format names kernels, and no calls
        built = json.loads((pack / "manifest.json").read_bytes())["kernels"]
        assert {kernel["name"] for kernel in built} >= {kernel["name"] for kernel in TRACED_BY_0_1}
    monkeypatch.setattr(loaded, "current", loaded.LoadedPacks())
    octile.load_kernels(pack)
    assert octile.support(CALLS[files], arch="sm_90").precompiled


@each_release
@pytest.mark.usefixtures("_no_compiling")
def test_trace_builds(files, tmp_path, monkeypatch):
    status, text = run("build", tmp_path, "--arch", "sm_90", "--trace", files / "trace.json", "--jobs", 1)
    assert (status, "Warning" in text) == (0, False), text
    assert_serves_the_traced_calls(tmp_path, files, monkeypatch)


def test_pack_opens_and_is_stale():
    status, text = run("kernels", FILES_OF_0_1 / "pack")
    assert (status, ": 9 stale, for sm_90, built by Triton 3.8.0" in text) == (1, True), text


@each_release
@pytest.mark.usefixtures("_no_compiling")
def test_pack_is_rebuilt_in_place(files, tmp_path, monkeypatch):
    """It has only one of its kernels' files, and rebuilding needs none."""
    pack = shutil.copytree(files / "pack", tmp_path / "pack")
    (old_file,) = pack.glob("*.kernel")
    for _ in ("as it was released", "as it is written today"):
        status, text = run("build", pack, "--arch", "sm_90", "--from-pack", pack)
        assert (status, "Warning" in text, old_file.exists()) == (0, False, False), text
        assert_serves_the_traced_calls(pack, files, monkeypatch)


@each_release
def test_kernel_file_is_sound(files):
    """No command opens a stale kernel's file, but its format has not changed."""
    pack = read_pack(files / "pack")
    (entry,) = (entry for entry in pack.entries.values() if (pack.path / entry.file).exists())
    assert pack.binary(entry).code.startswith(b"\x7fELF")


def test_report():
    report = read_report(FILES_OF_0_1 / "report.json")
    (group,) = report.groups
    row = group.measurements[0]
    assert (report.suite, report.card, report.versions["octile"]) == ("prefill", "imaginary card", "0.1.0")
    assert (group.name, group.unit, group.peers, len(group.measurements)) == ("grouped", "TFLOP/s", ["peer"], 4)
    assert (row.case, row.kernels, row.errors) == ("4×4096 h32/8 d128", ["a_kernel"], {"octile": 0.5, "peer": 0.25})
    assert (group.mean_ratio, row.rate("octile", group.unit)) == pytest.approx((1.25, 2**40 / 100e6))


def test_report_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    assert run("bench", "chart", FILES_OF_0_1 / "report.json", "--out", tmp_path / "chart.svg")[0] == 0
    assert "1.25×" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


def test_accuracy_capture(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU would compile every mode
    status, text = run("bench", "accuracy", "--load", FILES_OF_0_1 / "capture.safetensors")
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
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q[0], keys, values)))
    torch.testing.assert_close(out[0], expected.transpose(0, 1), atol=ONE_CODE, rtol=0)


def test_pickled_model():
    model = unpickled("swapped-model.pt")
    first = model[0]
    assert (type(first), first.in_features, first.out_features, first.weight.dtype) == (Linear, 16, 32, torch.int8)
    expected = torch.tensor(RESULTS["swapped-model"]["outputs"])
    torch.testing.assert_close(model(wave(3, 16)), expected, atol=ONE_CODE, rtol=0)


# --- What 0.2.0 added.


@pytest.mark.parametrize("name", ["int4-llama", "fp8-mixtral", "mxfp4-gpt-oss"])
def test_checkpoints_in_4_bits_and_of_experts(name):
    pytest.importorskip("transformers")
    decoder = Decoder.from_pretrained(FILES_OF_0_2 / name, device="cpu")
    assert decoder.generate(TEXTS, max_new_tokens=3) == RESULTS[name]["continuations"]
    perplexities = [decoder.perplexity(text, window=16) for text in TEXTS]
    assert perplexities == pytest.approx(RESULTS[name]["perplexities"], rel=ONE_CODE)


def test_report_with_absent_peers_and_details():
    (group,) = read_report(FILES_OF_0_2 / "report.json").groups
    (row,) = group.measurements
    assert (row.absent, row.details) == ({"other": "not installed"}, {"peer": {"rounds": [1, 2]}})
    assert (group.mean_ratio, row.rate("octile", group.unit)) == pytest.approx((1.25, 1e7))


def test_pickled_4_bit_weights():
    operands = unpickled("operands.pt", FILES_OF_0_2)
    assert {name: operands[name].dequantize().tolist() for name in RESULTS["weights"]} == RESULTS["weights"]


def test_pickled_hadamard_and_latent_caches():
    operands, table = unpickled("operands.pt", FILES_OF_0_2), torch.tensor([[1, 0]])
    rows = wave(6, 1, 48)
    for name, (k, v) in {"paged": wave(2, 6, 2, 16), "latent": (rows, rows[..., :32])}.items():
        q = wave(1, 1, *k.shape[1:])
        out = octile.paged_attention(q, operands[name], table, torch.tensor([6]), scale=0.25)
        expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q[0], k, v)), scale=0.25)
        torch.testing.assert_close(out[0], expected.transpose(0, 1), atol=ONE_CODE, rtol=0)


def test_pickled_blocks_and_gate():
    operands = unpickled("operands.pt", FILES_OF_0_2)
    values = torch.tensor([2.0, 4.0]).repeat_interleave(64).view(1, 128, 1, 1)
    means = octile.attention(0 * values, values, values, blocks=operands["blocks"])
    assert means[0, ::64].flatten().tolist() == pytest.approx([4, 3])
    gated = octile.gemm(torch.tensor([[5.0, 2.0, -1.0, 7.0]]), torch.eye(4), activation=operands["gated"])
    assert gated.tolist() == [[12, 0]]


@pytest.mark.parametrize("saved_as", ["modules", "state_dict"])
def test_4_bit_layers_and_experts(saved_as):
    layers = unpickled("layers.pt", FILES_OF_0_2)
    if saved_as == "state_dict":
        layers.load_state_dict({name: torch.zeros_like(each) for name, each in layers.state_dict().items()})
        layers.load_state_dict(torch.load(FILES_OF_0_2 / "layers-state.pt"))
    for kind, arguments in {"linears": [wave(3, 32)], "experts": routed_tokens()}.items():
        for name, values in RESULTS[kind].items():
            expected = torch.tensor(values)
            assert (layers[kind][name](*arguments) - expected).norm() <= ONE_CODE * expected.norm(), (kind, name)
