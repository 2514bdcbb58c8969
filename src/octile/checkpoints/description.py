"""A `quantization_config` of any method: whether Octile can run it, and the scheme that it gives each layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from octile.checkpoints import compressed_tensors, gpt_oss
from octile.checkpoints.awq import awq_scheme
from octile.checkpoints.fp8 import fp8_scheme
from octile.checkpoints.gptq import gptq_scheme, gptq_schemes
from octile.checkpoints.scheme import Scheme, check_option
from octile.checkpoints.sites import ExpertsSite, Site, linear_sites
from octile.checkpoints.weight_only import WeightOnlyScheme, check_extents

Description = Mapping[str, Any]
AnyScheme = Scheme | WeightOnlyScheme

# "ue8m0" also rounds the inputs' scales to powers of two. Ours stay in fp32, which only makes the codes finer.
_FP8_SCALES = ("float", "ue8m0")
_SCHEMES: dict[str, Callable[[Description], Sequence[AnyScheme]]] = {
    compressed_tensors.METHOD: compressed_tensors.all_schemes,
    "fp8": lambda description: [fp8_scheme(description, _FP8_SCALES)],
    "awq": lambda description: [awq_scheme(description)],
    "gptq": gptq_schemes,
    "mxfp4": lambda description: [gpt_oss.SCHEME],
}


def check_description(description: Description, model_type: str | None) -> None:
    """Refuse by name whatever a config asks for that Octile cannot run."""
    check_option("quantization_config.quant_method", method := description.get("quant_method"), _SCHEMES)
    if method == "mxfp4":
        gpt_oss.check_model_type(method, model_type)
    all_schemes(description)


def all_schemes(description: Description) -> Sequence[AnyScheme]:
    return _SCHEMES[description["quant_method"]](description)


def scheme_of(description: Description, layer: str) -> AnyScheme | None:
    """Return the scheme of a linear layer, if it is stored as codes at all. None means that it must not be."""
    method = description.get("quant_method")
    if method == compressed_tensors.METHOD:
        return compressed_tensors.scheme_of(description, layer)
    if method == "gptq":
        return gptq_scheme(description, layer)
    return None if method in (None, "mxfp4") else all_schemes(description)[0]


def expected_scheme(description: Description, layer: str) -> AnyScheme | None:
    """`scheme_of`, or None for a layer that the config seems to leave out. Only the tensors can settle that."""
    is_left_out = any(part in layer for part in description.get("modules_to_not_convert") or ())
    return None if is_left_out else scheme_of(description, layer)


def check_site(description: Description, site: Site | ExpertsSite) -> None:
    """Refuse a layer whose scheme does not suit its sizes or its kind. This needs no tensors."""
    for each in linear_sites([site]):
        for name, rows in each.layers:
            if isinstance(scheme := expected_scheme(description, name), WeightOnlyScheme):
                check_extents(scheme, name, rows, each.inputs)
                if scheme.reordered and isinstance(site, ExpertsSite):
                    raise ValueError(f"{site.name} are in act-order, and Octile supports that only in linear layers")


def cache_dtype(description: Description) -> torch.dtype | None:
    """Return the type that the checkpoint's `k_scale` and `v_scale` are for."""
    is_described = description.get("quant_method") == compressed_tensors.METHOD
    return compressed_tensors.cache_dtype(description) if is_described else None
