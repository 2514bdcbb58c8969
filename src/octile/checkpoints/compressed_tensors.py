"""The `quantization_config` of the compressed-tensors format: which ones we can run, and how ours is described.

The config decides which layers are quantized, and how. Tensors that disagree with it are refused.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from octile.checkpoints.scheme import BLOCK, FORMATS, Scheme, check_option, check_pattern
from octile.checkpoints.weight_only import WORD_BITS, Grid, WeightOnlyScheme, integer_format, integer_group
from octile.operands import formats4

METHOD = "compressed-tensors"
_VERSION = "0.21.0"  # of the package whose layout we write
_TYPES = {"int": FORMATS["int8"], "float": FORMATS["fp8"]}
# Smoothing at run time has no place in the format. Under a name of our own, other readers refuse such a checkpoint
# instead of running it without the factors.
SMOOTHED_FORMAT = "octile-smoothed-v1"
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mixed-precision", SMOOTHED_FORMAT)
_PER_TOKEN, _STATIC, _PER_GROUP = ("token", True), ("tensor", False), ("group", True)  # strategy, dynamic
_INPUTS_FOR_WEIGHTS = {"channel": (_PER_TOKEN, _STATIC), "tensor": (_PER_TOKEN, _STATIC), "block": (_PER_GROUP,)}
_ATTENTION_TARGET = re.compile(r"(Attention|attn)\$?$")  # a class such as LlamaAttention, or a module's name


def all_schemes(description: Mapping[str, Any]) -> list[Scheme | WeightOnlyScheme]:
    """Return the scheme of each group of linear layers, or refuse the config by name."""
    if description.get("transform_config"):
        raise ValueError("quantization_config has a transform_config, and Octile supports no transforms")
    check_option("sparsity_config.format", (description.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    _check_targets("quantization_config.ignore", description.get("ignore") or [])
    groups = _linear_groups(description)
    for name, group in groups.items():
        check_option("quantization_status", description.get("quantization_status"), ["compressed", "frozen"])
        _check_targets(f"{name}.targets", group.get("targets"))
        if not _is_weight_only(group):
            check_group(name, group, description.get("format"))
    if cache := description.get("kv_cache_scheme"):
        _check_codes("kv_cache_scheme", cache)
        check_option("kv_cache_scheme.strategy", cache.get("strategy"), ["tensor", "attn_head"])
        check_option("kv_cache_scheme.dynamic", cache.get("dynamic", False), [False])
    return [_scheme(group, description.get("format")) for group in groups.values()]


def _is_weight_only(group: Mapping[str, Any]) -> bool:
    return bool(group.get("weights")) and not (group.get("input_activations") or group.get("output_activations"))


def _scheme(group: Mapping[str, Any], layout: Any) -> Scheme | WeightOnlyScheme:
    if _is_weight_only(group):  # under "mixed-precision", each group names its own packing
        return weight_only_scheme(group["weights"], group.get("format") or layout)
    return group_scheme(group, layout)


def _linear_groups(description: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out a group for attention. Its queries stay floats, and `kv_cache_scheme` describes the cache."""

    def is_for_attention(group: Mapping[str, Any]) -> bool:
        return not group.get("weights") and all(map(_ATTENTION_TARGET.search, group.get("targets") or [""]))

    groups = description.get("config_groups") or {}
    return {name: group for name, group in groups.items() if not is_for_attention(group)}


def _check_targets(name: str, targets: Any) -> None:
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise ValueError(f"{name} is {targets!r}, but must be a list of names")
    for target in targets:
        if target.startswith("re:"):
            check_pattern(name, target, target.removeprefix("re:"))


def check_group(name: str, group: Mapping[str, Any], layout: str | None) -> None:
    """Refuse a group whose layers we cannot run. `layout` is the config's `format`."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or not inputs:
        raise ValueError(f"{name} must quantize both weights and input_activations for Octile to run it")
    _check_codes(f"{name}.weights", weights)
    _check_codes(f"{name}.input_activations", inputs)
    check_option("quantization_config.format", layout, _FORMATS)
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


def check_tensors(tensors: Mapping[str, torch.Tensor], description: Mapping[str, Any]) -> None:
    has_one_cache_scale = (description.get("kv_cache_scheme") or {}).get("strategy") == "tensor"
    for name, tensor in tensors.items():
        if name.endswith("_zero_point") and tensor.dtype != torch.int32 and tensor.float().any():
            raise ValueError(f"{name} is not zero, and Octile supports zero points only beside packed 4-bit weights")
        if tensor.dtype in FORMATS.values() and not description:
            raise ValueError(f"{name} is {tensor.dtype}, but config.json has no quantization_config")
        if name.endswith(".input_smooth") and description.get("format") != SMOOTHED_FORMAT:
            raise ValueError(f"the checkpoint has {name}, but quantization_config.format is not {SMOOTHED_FORMAT}")
        if name.endswith((".k_scale", ".v_scale")) and has_one_cache_scale and tensor.numel() != 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but kv_cache_scheme.strategy is 'tensor'")


def scheme_of(description: Mapping[str, Any], layer: str) -> Scheme | WeightOnlyScheme | None:
    """Return the scheme of the linear layer with this name, or None if it stays floats."""
    if any(_rank(target, layer) is not None for target in description.get("ignore") or ()):
        return None
    groups = {target: group for group in _linear_groups(description).values() for target in group["targets"]}
    matches = [(rank, target) for target in groups if (rank := _rank(target, layer)) is not None]
    if not matches:
        return None
    return _scheme(groups[min(matches)[1]], description.get("format"))


def group_scheme(group: Mapping[str, Any], layout: str) -> Scheme:
    """Return the scheme of a group that `check_group` accepts. `layout` is the config's `format`."""
    return Scheme(
        dtype=_TYPES[group["weights"]["type"]],
        strategy=group["weights"]["strategy"],
        static_input=not group["input_activations"].get("dynamic"),
        smoothed=layout == SMOOTHED_FORMAT,
    )


def weight_only_scheme(weights: Mapping[str, Any], layout: str | None) -> WeightOnlyScheme:
    """Return the scheme of a group that quantizes only `weights`, or refuse it by name. `layout` is its `format`."""
    check_option("weights.type", weights.get("type"), _TYPES)
    check_option("weights.actorder", weights.get("actorder") or None, [None, "weight", "static", "group", "dynamic"])
    if weights["type"] == "int":
        scheme = _integer_scheme(weights, layout)
    else:
        check_option("weights.num_bits", weights.get("num_bits"), [4, 8])
        check_option("weights.symmetric", weights.get("symmetric", True), [True])
        scheme = _fp4_scheme(weights, layout) if weights["num_bits"] == 4 else _fp8_scheme(weights, layout)
    if weights.get("actorder") in ("group", "dynamic"):  # the others reorder only while they calibrate
        check_option("the type of weights in act-order", weights["type"], ["int"])
        return scheme._replace(group_index="weight_g_idx", reordered=True)
    return scheme


def _scale_grid(weights: Mapping[str, Any]) -> Grid:
    check_option("weights.strategy", weights.get("strategy"), ["group", "channel"])
    size = weights.get("group_size") if weights["strategy"] == "group" else -1
    return Grid("weight_scale", None, columns=integer_group("weights.group_size", size))


def _integer_scheme(weights: Mapping[str, Any], layout: str | None) -> WeightOnlyScheme:
    check_option("quantization_config.format", layout, ["pack-quantized"])
    bits, symmetric, scale = weights.get("num_bits", 0), weights.get("symmetric", True), _scale_grid(weights)
    return WeightOnlyScheme(
        integer_format("weights.num_bits", bits, symmetric),
        codes=Grid("weight_packed", torch.int32, columns=WORD_BITS // bits),
        scale=scale,
        zero=None if symmetric else Grid("weight_zero_point", torch.int32, WORD_BITS // bits, scale.columns),
        symmetric=symmetric,
        shape_record="weight_shape",
    )


def _fp4_scheme(weights: Mapping[str, Any], layout: str | None) -> WeightOnlyScheme:
    check_option("quantization_config.format", layout, ["mxfp4-pack-quantized", "nvfp4-pack-quantized"])
    format = str(layout).removesuffix("-pack-quantized")
    (scale_dtype,), groups, _ = formats4.FORMATS[format]
    check_option("weights.group_size", weights.get("group_size"), groups)
    codes, scale = Grid("weight_packed", torch.uint8, columns=2), Grid("weight_scale", scale_dtype, columns=groups[0])
    return WeightOnlyScheme(format, codes, scale, global_divisor="weight_global_scale" if format == "nvfp4" else None)


def _fp8_scheme(weights: Mapping[str, Any], layout: str | None) -> WeightOnlyScheme:
    check_option("quantization_config.format", layout, ["float-quantized", "naive-quantized"])
    return WeightOnlyScheme("fp8", Grid("weight", FORMATS["fp8"]), _scale_grid(weights))


def _rank(target: str, layer: str) -> int | None:
    """None if a target does not match a linear layer. Its exact name outranks a pattern, and that its class."""
    if target.startswith("re:"):
        return 1 if re.match(target.removeprefix("re:"), layer) else None
    return {"Linear": 2, layer: 0}.get(target)


def cache_dtype(description: Mapping[str, Any]) -> torch.dtype | None:
    """The type that the checkpoint's `k_scale` and `v_scale` are for."""
    scheme = description.get("kv_cache_scheme")
    return _TYPES[scheme["type"]] if scheme else None


def describe(format: str, group_size: int | None, ignored: Iterable[str]) -> dict[str, Any]:
    """Return the description of weights that Octile has rounded to "int8", "fp8", "int4" or "mxfp4".

    Args:
        group_size: Of 4-bit weights.
        ignored: The linear layers that stay floats.
    """
    kind = "int" if format.startswith("int") else "float"
    codes: dict[str, Any] = {
        "num_bits": 8 if format in FORMATS else 4,
        "type": kind,
        "symmetric": True,
        "dynamic": False,
    }
    if format in FORMATS:
        layout = f"{kind}-quantized"
        weights, inputs = codes | {"strategy": "channel"}, codes | {"strategy": "token", "dynamic": True}
    else:
        layout = "pack-quantized" if kind == "int" else f"{format}-pack-quantized"
        weights, inputs = codes | {"strategy": "group", "group_size": group_size}, None
        weights |= {} if kind == "int" else {"scale_dtype": str(torch.uint8)}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": layout}
    return {
        "quant_method": METHOD,
        "version": _VERSION,
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignored),
        "kv_cache_scheme": None,
    }


def smoothed(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `describe` gave, for weights of which some have an `input_smooth`."""
    groups = {name: group | {"format": SMOOTHED_FORMAT} for name, group in description["config_groups"].items()}
    return {**description, "format": SMOOTHED_FORMAT, "config_groups": groups}
