"""Folders that Octile saves and loads by itself, and those that it refuses."""

import json
import os
from pathlib import Path

import pytest
import torch
from support.other_formats import edit_tensors
from support.tiny_models import CALIBRATION, TEXTS, edit_json, new_decoder, new_encoder, our_logits, saved

from octile.checkpoints.reader import Weights
from octile.models import Decoder, Encoder

safetensors = pytest.importorskip("safetensors.torch")

STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder.from_pretrained(saved(new_encoder(), tmp_path_factory.mktemp("bert")), weights="int8", device="cpu")


@pytest.fixture
def quantized(encoder, tmp_path):
    encoder.save_pretrained(tmp_path / "int8")
    return tmp_path / "int8"


def edit_description(folder, path, value):
    """Set the entry of `quantization_config` that these keys, joined by dots, lead to. Return the whole."""
    description = node = json.loads((folder / "config.json").read_text())["quantization_config"]
    *parents, key = path.split(".")
    for parent in parents:
        node = node[parent]
    node[key] = value
    edit_json(folder / "config.json", quantization_config=description)
    return description


def test_a_calibrated_encoder_comes_back_bit_for_bit(tmp_path):
    source = saved(new_encoder(), tmp_path / "float")
    edit_json(source / "sentence_bert_config.json", max_seq_length=45)
    first = Encoder.from_pretrained(source, weights="int8", calibration=CALIBRATION)
    first.save_pretrained(tmp_path / "int8")
    second = Encoder.from_pretrained(tmp_path / "int8", weights="int8")
    assert torch.equal(second.encode(TEXTS), first.encode(TEXTS))
    assert second.max_tokens == 45


def test_a_sharded_bf16_decoder_comes_back_bit_for_bit(tmp_path):
    source = saved(new_decoder().bfloat16(), tmp_path / "float", max_shard_size="500KB")
    first = Decoder.from_pretrained(source, weights="int8", calibration=CALIBRATION)
    first.save_pretrained(tmp_path / "int8")
    assert torch.equal(our_logits(Decoder.from_pretrained(tmp_path / "int8")), our_logits(first))
    tensors = safetensors.load_file(tmp_path / "int8" / "model.safetensors")
    assert tensors["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8


def test_saving_says_that_kv_is_left_out(tmp_path):
    decoder = Decoder.from_pretrained(saved(new_decoder(), tmp_path / "float"), kv="int8")
    with pytest.warns(UserWarning, match="kv is not saved"):
        decoder.save_pretrained(tmp_path / "copy")


def test_tensorflows_names(encoder, quantized):
    renames = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def old(name):
        return "bert." + next((name.replace(*pair) for pair in renames.items() if pair[0] in name), name)

    edit_tensors(quantized, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    assert torch.equal(Encoder.from_pretrained(quantized, device="cpu").encode(TEXTS), encoder.encode(TEXTS))


def test_a_folder_in_use_is_left_alone(encoder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="already exists"):
            encoder.save_pretrained(path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_an_empty_folder_is_filled_and_not_replaced(monkeypatch, encoder, quantized, tmp_path):
    (folder := tmp_path / "private").mkdir(mode=0o700)
    (folder / "lost+found").mkdir()
    monkeypatch.chdir(folder)
    before, parent = folder.stat(), tmp_path.stat()
    encoder.save_pretrained(".")
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert tmp_path.stat().st_mtime_ns == parent.st_mtime_ns  # the parent may be read-only, or another file system
    assert set(os.listdir()) == {*os.listdir(quantized), "lost+found"}
    assert torch.equal(Encoder.from_pretrained(".", device="cpu").encode(TEXTS), encoder.encode(TEXTS))


@pytest.mark.parametrize("name", ["absent/out", "file/out", "loop", "x" * 300], ids=lambda name: name[:10])
def test_a_bad_destination_is_refused_before_the_work(monkeypatch, encoder, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setattr(encoder, "_weights", None)
    with pytest.raises(ValueError, match="cannot write"):
        encoder.save_pretrained(tmp_path / name)


@pytest.mark.parametrize("name", ["new", "."])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_nothing(monkeypatch, encoder, tmp_path, failure, name):
    def save_half(tensors, path, **_):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(safetensors, "save_file", save_half)
    with pytest.raises((ValueError, KeyboardInterrupt)):
        encoder.save_pretrained(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_an_interrupt_while_filling_leaves_nothing(monkeypatch, encoder, tmp_path, name):
    rename = Path.rename

    def interrupted(path, target):
        rename(path, target)
        if target == tmp_path / name:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        encoder.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_during_a_save_is_left_alone(monkeypatch, encoder, tmp_path):
    def save_beside_another(tensors, path, **_):
        path.touch()
        (tmp_path / "config.json").write_text("mine")

    monkeypatch.setattr(safetensors, "save_file", save_beside_another)
    with pytest.raises(ValueError, match="already exists"):
        encoder.save_pretrained(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.json", "mine")]


@pytest.mark.parametrize("options", [{"weights": "fp8"}, {"weights": "int8", "calibration": ["cat"]}])
def test_nothing_is_quantized_twice(quantized, options):
    with pytest.raises(ValueError, match="is quantized already"):
        Encoder.from_pretrained(quantized, **options)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("transform_config", {"config_groups": {"v": {}}}, "has a transform_config"),
        ("format", "pack-quantized", "format is 'pack-quantized'"),
        ("format", "octile-smoothed-v2", "format is 'octile-smoothed-v2'"),
        ("quantization_status", "calibration", "quantization_status is 'calibration'"),
        ("format", "octile-smoothed-v1", "has no tensor encoder.layer.0.attention.self.query.input_smooth"),
        ("ignore", ["re:.*output.dense"], "dense.weight is torch.int8, but quantization_config implies floats"),
        ("ignore", ["re:("], "which is no regular expression"),
        ("config_groups.group_0.targets", ["re:.*attention"], "but quantization_config implies floats"),
        ("config_groups.group_0.weights", None, "must quantize both weights and input_activations"),
        ("config_groups.group_0.weights.strategy", "tensor", r"the strategy 'tensor' implies \[1, 1\]"),
        ("config_groups.group_0.input_activations", STATIC, "has no tensor .*query.input_scale"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config.format is 'sparse-24-bitmask'"),
        ("config_groups.group_0.weights.symmetric", False, "weights is not symmetric, and Octile supports no zero"),
        ("config_groups.group_0.weights.num_bits", 4, "weights.num_bits is 4"),
        ("config_groups.group_0.weights.strategy", "group", "weights.strategy is 'group'"),
        ("config_groups.group_0.input_activations", None, "format is 'int-quantized'"),
        ("config_groups.group_0.input_activations.strategy", "tensor", r"is \('tensor', True\)"),
    ],
)
def test_other_schemes_are_refused_by_name(quantized, path, value, message):
    edit_description(quantized, path, value)
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(quantized)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("key.weight_zero_point", torch.ones(256, 1, dtype=torch.int8), "key.weight_zero_point is not zero"),
        ("key.weight_scale", torch.ones(256, 8), r"key.weight_scale has shape \[256, 8\]"),
        ("key.weight_scale", torch.ones(2, 2), r"the strategy 'channel' implies \[256, 1\]"),
        ("key.weight", torch.ones(256, 256).to(torch.float8_e4m3fn), "but quantization_config implies torch.int8"),
        ("key.input_smooth", torch.ones(256), "format is not octile-smoothed-v1"),
        ("key.weight", torch.ones(256, 256), "run as one GEMM, so they must be quantized in the same way"),
    ],
)
def test_other_tensors_are_refused_by_name(quantized, name, tensor, message):
    edit_tensors(quantized, lambda tensors: tensors | {f"encoder.layer.1.attention.self.{name}": tensor})
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(quantized)


def add_input_scales(folder, value):
    def with_scales(tensors):
        layers = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
        return tensors | {f"{layer}.input_scale": torch.tensor([value]) for layer in layers}

    edit_tensors(folder, with_scales)


def test_a_dynamic_scheme_ignores_leftover_input_scales(encoder, quantized):
    add_input_scales(quantized, 1.0)
    assert torch.equal(Encoder.from_pretrained(quantized, device="cpu").encode(TEXTS), encoder.encode(TEXTS))


def test_a_static_scale_of_zero_is_refused(quantized):
    add_input_scales(quantized, 0.0)
    edit_description(quantized, "config_groups.group_0.input_activations", STATIC)
    with pytest.raises(ValueError, match="input_scale must be positive"):
        Encoder.from_pretrained(quantized)


def test_each_layer_takes_its_most_specific_group(quantized):
    add_input_scales(quantized, 0.5)
    dynamic = edit_description(quantized, "format", "mixed-precision")["config_groups"]["group_0"]
    groups = {
        "by_name": dynamic | {"targets": ["encoder.layer.1.intermediate.dense"]},
        "by_pattern": dynamic | {"targets": ["re:.*intermediate"], "input_activations": STATIC},
        "by_class": dynamic,
    }
    edit_description(quantized, "config_groups", groups)
    projections = Encoder.from_pretrained(quantized)._network.projections
    static = [site.names for site, projection in projections.items() if projection.static_quant]
    assert static == [("encoder.layer.0.intermediate.dense",)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("quantization_status", "frozen"),
        ("ignore", []),
        ("config_groups.attention", {"targets": ["LlamaAttention"], "weights": None, "input_activations": STATIC}),
        ("config_groups.attention", {"targets": ["re:.*self_attn$"], "input_activations": STATIC}),
    ],
)
def test_ordinary_variations_load(tmp_path, path, value):
    decoder = Decoder.from_pretrained(saved(new_decoder(), tmp_path / "float"), weights="int8")
    decoder.save_pretrained(tmp_path / "int8")
    edit_description(tmp_path / "int8", path, value)
    assert torch.equal(our_logits(Decoder.from_pretrained(tmp_path / "int8", weights="int8")), our_logits(decoder))


def test_frozen_floats_are_refused(quantized):
    edit_description(quantized, "quantization_status", "frozen")
    edit_tensors(quantized, lambda tensors: {name: tensor.float() for name, tensor in tensors.items()})
    with pytest.raises(ValueError, match=r"weight is torch\.float32, but quantization_config implies torch\.int8"):
        Encoder.from_pretrained(quantized)


@pytest.mark.parametrize(
    ("name", "dtype", "value"),
    [
        ("embeddings.word_embeddings.weight", torch.bfloat16, torch.nan),
        ("encoder.layer.1.output.dense.weight", torch.float8_e4m3fn, torch.nan),
        ("encoder.layer.1.output.dense.weight_scale", torch.float32, torch.inf),
        ("pooler.dense.bias", torch.float16, -torch.inf),
    ],
)
def test_a_tensor_that_is_not_finite_is_refused_by_name(quantized, name, dtype, value):
    def spoil(tensors):
        tensor = tensors[name].float()
        tensor.view(-1)[-3] = value
        return tensors | {name: tensor.to(dtype)}

    edit_tensors(quantized, spoil)
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        Encoder.from_pretrained(quantized)


def test_a_matrix_that_overflows_fp16_is_refused_by_name():
    weights = Weights({"table": torch.full((2, 2), 1e5)}, torch.device("cpu"), torch.float16)
    with pytest.raises(ValueError, match="table holds values that are too large"):
        weights.floats("table", 2, 2)


def test_weights_that_are_not_safetensors(quantized):
    (quantized / "model.safetensors").rename(quantized / "pytorch_model.bin")
    with pytest.raises(ValueError, match="reads weights only as safetensors"):
        Encoder.from_pretrained(quantized)
