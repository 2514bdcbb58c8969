"""Checkpoints that the compressed-tensors package writes."""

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
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    saved(model, folder)
    compressor.update_config(folder)
    return folder
