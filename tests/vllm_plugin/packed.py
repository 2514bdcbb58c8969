"""Tiny AWQ and GPTQ checkpoints, rounded and packed by the functions that vLLM tests its own kernels against."""

import torch
from safetensors.torch import load_file, save_file
from support.tiny_models import edit_json, saved
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols, quantize_weights
from vllm.scalar_type import scalar_types

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
ACT_ORDER = GPTQ | {"group_size": 64, "sym": False, "desc_act": True}


def packed(weight, description, seed=0):
    """Return a layer's tensors, and the `[N, K]` weight that they stand for. `seed` decides the act-order."""
    (rows, depth), bits = weight.shape, description["bits"]
    group = depth if description["group_size"] == -1 else description["group_size"]
    has_zeros = not description.get("sym", False)
    kind = scalar_types.uint4 if has_zeros else {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}[bits]
    rounded, codes, scales, zeros = quantize_weights(weight.T.contiguous(), kind, group, zero_points=has_zeros)
    zeros = zeros if has_zeros else torch.full(scales.shape, kind.bias)
    if description["quant_method"] == "awq":
        words = {"qweight": awq_pack(codes, bits, depth, rows), "qzeros": awq_pack(zeros, bits, *zeros.shape)}
        return words | {"scales": scales}, rounded.T
    order = torch.arange(depth)
    if description["desc_act"]:
        order = torch.randperm(depth, generator=torch.Generator().manual_seed(seed))
    zeros = zeros - (description.get("checkpoint_format") != "gptq_v2") * 1
    words = {"qweight": gptq_pack(codes[order], bits, depth, rows), "qzeros": pack_cols(zeros, bits, *zeros.shape)}
    return words | {"scales": scales, "g_idx": (order // group).int()}, rounded[order].T


def save_packed(model, description, folder, overrides=lambda layer: {}):
    """Write a checkpoint, and the dequantized model to its `floats`. `overrides` of None leave a layer alone."""
    tensors = load_file(file := saved(model, folder) / "model.safetensors")
    for name, layer in model.named_modules():
        if name.endswith("_proj") and (changes := overrides(name)) is not None:
            stored, rounded = packed(tensors.pop(f"{name}.weight"), description | changes, changes.get("seed", 0))
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
            layer.weight.copy_(rounded)
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config=description)
    saved(model, folder / "floats")
    return folder
