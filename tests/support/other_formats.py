"""Tiny checkpoints in fp8, AWQ, GPTQ and gpt-oss's MXFP4. Each function returns the model that one stands for."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.tiny_models import edit_json, new_decoder, saved, transformers

safetensors = pytest.importorskip("safetensors.torch")

FILES = Path(__file__).parents[1] / "models" / "files"
PACKED = ("awq", "gptq", "gptq-act-order", "gptq-int8")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.load_file(folder / "model.safetensors").items()}
    safetensors.save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


def stored_in(folder):
    return safetensors.load_file(folder / "model.safetensors")


def assert_same_tensors(folder, other):
    ours, theirs = stored_in(folder), stored_in(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        if tensor.dtype != ours[name].dtype:  # what stays floats may be saved in the model's dtype
            assert min(tensor.itemsize, ours[name].itemsize) > 1, name
            assert torch.equal(ours[name], tensor.to(ours[name].dtype)), name
        else:
            assert torch.equal(*(x.flatten().view(torch.uint8) for x in (ours[name], tensor))), name
        assert ours[name].shape == tensor.shape, name


def packed_llama():
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return new_decoder(hidden_size=64, intermediate_size=128, num_hidden_layers=1, **heads).half()


def save_packed_file(name, folder):
    """The layers are those that tests/models/write_files.py had AutoAWQ or AutoGPTQ write, and dequantize."""
    with safetensors.safe_open(FILES / f"{name}.safetensors", "pt") as file:
        description = json.loads(file.metadata()["quantization_config"])
    model, layers = packed_llama(), safetensors.load_file(FILES / f"{name}.safetensors")
    floats = {key: layers.pop(key) for key in list(layers) if key.endswith(".weight")}
    edit_tensors(saved(model, folder), lambda tensors: {x: tensors[x] for x in tensors.keys() - floats} | layers)
    edit_json(folder / "config.json", quantization_config=description)
    model.load_state_dict(floats, strict=False)
    return model.float()


def save_fp8(model, folder, **changes):
    """transformers' own operations quantize each matrix of the layers whose blocks are whole, and dequantize it."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    description = FP8 | changes
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**{"scale_fmt": "float"} | description))
    floats = {}

    def quantized(tensors):
        for name in [name for name in tensors if ".layers." in name and tensors[name].ndim == 2]:
            if name.endswith(".weight") and not name.endswith(("gate.weight", "router.weight")):
                tensors |= Fp8Quantize(quantizer).convert({name: [tensors[name]]})
            if (scale := tensors.get(f"{name}_scale_inv")) is not None:
                floats[name] = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], scale.float()).float()
                if description["activation_scheme"] == "static":
                    tensors[f"{name.removesuffix('weight')}activation_scale"] = torch.tensor(0.05)
        return tensors

    edit_tensors(saved(model, folder), quantized)
    edit_json(folder / "config.json", quantization_config=description)
    edit_tensors(saved(model, folder / "floats"), lambda tensors: tensors | floats)
    return in_transformers(folder / "floats")


def save_gpt_oss(model, folder):
    """Its experts are random codes, which transformers dequantizes as it loads them."""

    def in_blocks(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, depth, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, rows, depth // 32), dtype=torch.uint8)
        return tensors

    edit_tensors(saved(model, folder), in_blocks)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return in_transformers(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))


def in_transformers(folder, **options):
    options |= {"dtype": torch.float32, "output_loading_info": True, "experts_implementation": "eager"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    with suppress(RuntimeError):  # compressed-tensors decompresses in the first call, and fp4 to bf16, which fails it
        model(torch.zeros(1, 1, dtype=torch.int64))
    return torch.nn.Module.float(model)  # a quantized model's own method refuses
