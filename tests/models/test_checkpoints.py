"""Folders that Octile saves and loads by itself, and those that it refuses."""

import json

import pytest
import torch
from support.tiny_models import CALIBRATION, TEXTS, edit_json, new_decoder, new_encoder, our_logits, saved

from octile.models import Decoder, Encoder

safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder.from_pretrained(saved(new_encoder(), tmp_path_factory.mktemp("bert")), weights="int8", device="cpu")


@pytest.fixture
def quantized(encoder, tmp_path):
    encoder.save_pretrained(tmp_path / "int8")
    return tmp_path / "int8"


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.load_file(folder / "model.safetensors").items()}
    safetensors.save_file(edit(tensors), folder / "model.safetensors")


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


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_nothing(monkeypatch, encoder, tmp_path, failure):
    def save_half(tensors, path, **_):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(safetensors, "save_file", save_half)
    with pytest.raises((ValueError, KeyboardInterrupt)):
        encoder.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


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
        ("quantization_status", "frozen", "quantization_status is 'frozen'"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config.format is 'sparse-24-bitmask'"),
        ("config_groups.group_0.weights.symmetric", False, "weights is not symmetric, and Octile supports no zero"),
        ("config_groups.group_0.weights.num_bits", 4, "weights.num_bits is 4"),
        ("config_groups.group_0.weights.strategy", "group", "weights.strategy is 'group'"),
        ("config_groups.group_0.input_activations", None, "must quantize both weights and input_activations"),
        ("config_groups.group_0.input_activations.strategy", "tensor", r"is \('tensor', True\)"),
    ],
)
def test_other_schemes_are_refused_by_name(quantized, path, value, message):
    description = node = json.loads((quantized / "config.json").read_text())["quantization_config"]
    *parents, key = path.split(".")
    for parent in parents:
        node = node[parent]
    node[key] = value
    edit_json(quantized / "config.json", quantization_config=description)
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(quantized)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("key.weight_zero_point", torch.ones(256, 1, dtype=torch.int8), "key.weight_zero_point is not zero"),
        ("key.weight_scale", torch.ones(256, 8), r"key.weight_scale has shape \[256, 8\]"),
        ("key.weight", torch.ones(256, 256), "run as one GEMM, so they must be quantized in the same way"),
    ],
)
def test_other_tensors_are_refused_by_name(quantized, name, tensor, message):
    edit_tensors(quantized, lambda tensors: tensors | {f"encoder.layer.1.attention.self.{name}": tensor})
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(quantized)


def test_weights_that_are_not_safetensors(quantized):
    (quantized / "model.safetensors").rename(quantized / "pytorch_model.bin")
    with pytest.raises(ValueError, match="reads weights only as safetensors"):
        Encoder.from_pretrained(quantized)
