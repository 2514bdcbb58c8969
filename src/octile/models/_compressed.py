"""The `quantization_config` of the compressed-tensors format: which ones we can run, and how ours is described.

It only has to be vetted. Which layers are quantized, and how, is plain from their tensors.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from octile.models._smoothing import FORMATS

BLOCK = 128

_METHOD = "compressed-tensors"
_VERSION = "0.21.0"  # of the package whose layout we write
_TYPES = {"int": FORMATS["int8"], "float": FORMATS["fp8"]}
# Smoothing at run time has no place in the format. Under a name of our own, other readers refuse such a checkpoint
# instead of running it without the factors.
_SMOOTHED_FORMAT = "octile-smoothed-v1"
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mixed-precision", _SMOOTHED_FORMAT)
_PER_TOKEN, _STATIC, _PER_GROUP = ("token", True), ("tensor", False), ("group", True)  # strategy, dynamic
_INPUTS_FOR_WEIGHTS = {"channel": (_PER_TOKEN, _STATIC), "tensor": (_PER_TOKEN, _STATIC), "block": (_PER_GROUP,)}


def check_option(name: str, value: Any, supported: Iterable[Any]) -> None:
    """Refuse a checkpoint's option by name."""
    if value not in (supported := tuple(supported)):
        raise ValueError(f"{name} is {value!r}, and Octile supports only {', '.join(map(repr, supported))}")


def check_description(description: Mapping[str, Any]) -> None:
    check_option("quantization_config.quant_method", description.get("quant_method"), [_METHOD])
    if description.get("transform_config"):
        raise ValueError("quantization_config has a transform_config, and Octile supports no transforms")
    check_option("sparsity_config.format", (description.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    for name, group in (description.get("config_groups") or {}).items():
        check_option("quantization_config.format", description.get("format"), _FORMATS)
        check_option("quantization_status", description.get("quantization_status"), ["compressed"])
        _check_group(name, group)
    if cache := description.get("kv_cache_scheme"):
        _check_codes("kv_cache_scheme", cache)
        check_option("kv_cache_scheme.strategy", cache.get("strategy"), ["tensor", "attn_head"])
        check_option("kv_cache_scheme.dynamic", cache.get("dynamic", False), [False])


def _check_group(name: str, group: Mapping[str, Any]) -> None:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or not inputs:
        raise ValueError(f"{name} must quantize both weights and input_activations for Octile to run it")
    _check_codes(f"{name}.weights", weights)
    _check_codes(f"{name}.input_activations", inputs)
    check_option(f"{name}.input_activations.type", inputs["type"], [weights["type"]])
    check_option(f"{name}.output_activations", group.get("output_activations"), [None])
    check_option(f"{name}.weights.strategy", weights.get("strategy"), _INPUTS_FOR_WEIGHTS)
    scaling = inputs.get("strategy"), inputs.get("dynamic", False)
    check_option(f"{name}.input_activations' (strategy, dynamic)", scaling, _INPUTS_FOR_WEIGHTS[weights["strategy"]])
    if weights["strategy"] == "block":
        check_option(f"{name}.weights.block_structure", weights.get("block_structure"), [[BLOCK, BLOCK]])
        check_option(f"{name}.input_activations.group_size", inputs.get("group_size"), [BLOCK])


def _check_codes(name: str, arguments: Mapping[str, Any]) -> None:
    check_option(f"{name}.num_bits", arguments.get("num_bits"), [8])
    check_option(f"{name}.type", arguments.get("type"), _TYPES)
    if not arguments.get("symmetric", True):
        raise ValueError(f"{name} is not symmetric, and Octile supports no zero points")


def check_tensors(tensors: Mapping[str, torch.Tensor], is_described: bool) -> None:
    for name, tensor in tensors.items():
        if name.endswith("_zero_point") and tensor.float().any():
            raise ValueError(f"{name} is not zero, and Octile supports no zero points")
        if tensor.dtype in FORMATS.values() and not is_described:
            raise ValueError(f"{name} is {tensor.dtype}, but config.json has no quantization_config")


def weight_dtypes(description: Mapping[str, Any]) -> set[torch.dtype]:
    return {_TYPES[group["weights"]["type"]] for group in (description.get("config_groups") or {}).values()}


def cache_dtype(description: Mapping[str, Any]) -> torch.dtype | None:
    """The type that the checkpoint's `k_scale` and `v_scale` are for."""
    scheme = description.get("kv_cache_scheme")
    return _TYPES[scheme["type"]] if scheme else None


def describe(dtype: torch.dtype, tensors: Mapping[str, torch.Tensor], heads: Iterable[str]) -> dict[str, Any]:
    """Return the description of what `quantize_sites` wrote. `heads` are the linear layers that it left alone."""
    kind = next(name for name, each in _TYPES.items() if each == dtype)
    layout = _SMOOTHED_FORMAT if any(name.endswith(".input_smooth") for name in tensors) else f"{kind}-quantized"
    codes = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": codes | {"strategy": "channel", "dynamic": False},
        "input_activations": codes | {"strategy": "token", "dynamic": True},
        "format": layout,
    }
    return {
        "quant_method": _METHOD,
        "version": _VERSION,
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(heads),
        "kv_cache_scheme": None,
    }
