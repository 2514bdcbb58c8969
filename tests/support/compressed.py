"""Checkpoints that the compressed-tensors package writes."""

import copy

import pytest
import torch

from support.tiny_models import saved

compressed_tensors = pytest.importorskip("compressed_tensors")
quantization = compressed_tensors.quantization

STATIC_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def weight_bounds(weight, shape):
    """The largest magnitude under each of a scale's entries."""
    if len(shape) == 1:
        return weight.abs().amax().reshape(shape)
    block = (1, weight.shape[1]) if shape == (len(weight), 1) else 128
    return torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def save_with_the_package(model, scheme, folder, **options):
    """`scheme` is the name of a preset for every linear layer, or else the `config_groups`."""
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else scheme
    config = quantization.QuantizationConfig(config_groups=groups, **{"ignore": ["lm_head"]} | options)
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            bounds = weight_bounds(module.weight, module.weight_scale.shape)
            scale, _ = quantization.utils.calculate_qparams(-bounds, bounds, module.quantization_scheme.weights)
            module.weight_scale.data.copy_(scale)
        for scale, value in {"input_scale": 0.04, "k_scale": 0.02, "v_scale": 0.03}.items():
            if hasattr(module, scale):
                getattr(module, scale).data.fill_(value * (2 if "down" in name else 1))
    _save_compressed(model, folder)
    return folder


def _save_compressed(model, folder):
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    saved(model, folder)
    compressor.update_config(folder)
    return compressor


# --- Quantizing only the weights.

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_CHANNELS = {"strategy": "channel", "group_size": None}
WEIGHT_ONLY = {
    "int4": _INT4,
    "int4 with zero points": _INT4 | {"group_size": 32, "symmetric": False},
    "int4 in channels": _INT4 | _CHANNELS | {"symmetric": False},
    "int8": _INT4 | {"num_bits": 8, "group_size": 64},
    "fp8": {"num_bits": 8, "type": "float"} | _CHANNELS,
    **{name: dict(quantization.preset_name_to_scheme(f"{name}A16", []).weights) for name in ("mxfp4", "nvfp4")},
}


@torch.compiler.set_stance("force_eager")  # the package would compile its rounding to fp4 with a C++ compiler
def save_weight_only(model, weights_by_target, folder, ignored=()):
    """Write a checkpoint, and the package's own decompression of it to its `floats`."""
    groups = {
        f"group_{index}": quantization.QuantizationScheme(targets=[target], weights=weights)
        for index, (target, weights) in enumerate(weights_by_target.items())
    }
    floats = copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignored])
    quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        _calibrate(layer)
    compressor = _save_compressed(model, folder)
    compressor.decompress_model(model)
    for name, layer in layers.items():
        floats.get_submodule(name).weight.copy_(layer.weight)
    saved(floats, folder / "floats")
    return folder


def _calibrate(layer):
    low, high = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1)).aminmax(dim=2)
    if (global_scale := getattr(layer, "weight_global_scale", None)) is not None:
        global_scale.data.fill_(10 * layer.in_features)  # fused matrices share one
    scale, zero = quantization.utils.calculate_qparams(low, high, layer.quantization_scheme.weights, global_scale)
    layer.weight_scale.data.copy_(scale)
    if not layer.quantization_scheme.weights.symmetric:
        layer.weight_zero_point.data.copy_(zero)
