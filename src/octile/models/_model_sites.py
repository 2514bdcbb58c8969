"""Which modules of a transformers model are quantized, and under which names a checkpoint holds their tensors.

All of this runs on a model whose parameters are on the meta device.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from octile import Gated
from octile.checkpoints.description import check_site, expected_scheme
from octile.checkpoints.reader import is_quantized_part
from octile.checkpoints.sites import EXPERT_NAMES, MIXTRAL_NAMES, ExpertsSite, Site
from octile.models._experts import is_experts, source_of
from octile.models._quantizing import smallest_group
from octile.models._routers import routers_in
from octile.models._swap import chosen_layers, floats_left

Sites = dict[str, Site | ExpertsSite]  # by the name of the module

_ONE_EXPERT = re.compile(r"(.*)\.\d+\.(\w+)")
_ROLES = {name: role for names in (EXPERT_NAMES, MIXTRAL_NAMES) for role, name in enumerate(names)}


def gate_of(experts: nn.Module) -> Gated:
    """Return the activation of experts that Octile can hold in codes, or raise `ValueError` with the reason."""
    if not is_experts(experts):
        raise ValueError("they bypass transformers' experts interface")
    if not isinstance(activation := source_of(experts).activation, Gated):
        raise ValueError("they have no gate")
    return activation


def _linear_site(layer: nn.Linear, stem: str) -> Site:
    """Any smoothing is taken to be folded into the layer before, which a `source` says."""
    return Site((stem,), (layer.out_features,), layer.in_features, layer.bias is not None, source=stem)


def _experts_site(layer: Any, stem: str, names: tuple[str, ...]) -> ExpertsSite:
    interleaved = gate_of(layer).interleaved
    count, hidden, width = (layer.down_proj.mT if layer.is_transposed else layer.down_proj).shape
    return ExpertsSite(stem, count, hidden, width, layer.has_bias, names, layer.is_transposed, interleaved)


@cache
def _code_of(module: str) -> str:
    return inspect.getsource(sys.modules[module]) if module.startswith("transformers.models.") else ""


def _uses_weight(model: nn.Module, name: str, use: str = "") -> bool:
    """Whether the file of a layer's parent names its weight, other than to initialize it. Nothing else would tell."""
    parent, _, child = name.rpartition(".")
    owners = {type(each).__module__ for each in (model, model.get_submodule(parent))}
    return any(re.search(rf"(?<!module\.)\b{re.escape(child)}\.weight{use}", _code_of(each)) for each in owners)


def reads_weight(model: nn.Module, name: str) -> bool:
    return _uses_weight(model, name)


def _check_linear(model: nn.Module, name: str, is_converted: bool) -> None:
    if is_converted:
        raise ValueError("transformers rearranges its weight as it loads")
    if _uses_weight(model, name, r"(\.data)?\.\w+_\("):
        raise ValueError("the model changes its weight in place")


def all_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that hold stacks of experts, on transformers' experts interface or not."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if is_experts(layer) or (name.endswith(".experts") and any(x.ndim == 3 for x in layer.parameters(False)))
    }


def check_experts(model: nn.Module, description: Mapping[str, Any]) -> None:
    """Refuse a quantized checkpoint whose experts Octile could not run."""
    for name, layer in all_experts(model).items():
        if expected_scheme(description, f"{name}.0.down_proj") is not None:
            try:
                site = _experts_site(layer, name, EXPERT_NAMES)
            except ValueError as error:
                raise ValueError(f"Octile cannot run {name} from a quantized checkpoint, because {error}") from error
            check_site(description, site)


def sites_to_round(model: Any, format: str) -> Sites:
    """Return the layers that `weights` applies to, and warn of any others but for heads, embeddings and routers."""
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    converted = [pattern.rpartition(r"\1")[2] for each in converters for pattern in each.target_patterns]
    is_like_mixtral = any(".w1." in pattern for each in converters for pattern in each.source_patterns)
    sites: Sites = {}
    layers, reasons = _inner_layers(model), {}
    for name, layer in layers.items():
        try:
            if is_experts(layer):
                site: Any = _experts_site(layer, name, MIXTRAL_NAMES if is_like_mixtral else EXPERT_NAMES)
                depths = site.hidden, site.width
            elif type(layer) is not nn.Linear:
                continue
            else:
                _check_linear(model, name, any(pattern in f"{name}.weight" for pattern in converted))
                site, depths = _linear_site(layer, name), (layer.in_features, layer.in_features)
            if any(depth % smallest_group(format) for depth in depths):
                raise ValueError(f"its inputs are no multiple of {smallest_group(format)}")
        except ValueError as error:
            reasons[name] = f", because {error}"
        else:
            sites[name] = site
    others = {name: layer for name, layer in layers.items() if name not in sites}
    if not sites:
        raise ValueError(f"weights={format!r} would quantize no layer, and leave {floats_left(model, others, reasons)}")
    if others:
        warnings.warn(f"weights={format!r} leaves {floats_left(model, others, reasons)}", stacklevel=2)
    return sites


def _inner_layers(model: Any) -> dict[str, nn.Module]:
    """Return the layers with a matrix, without heads, routers, tied layers and those that must stay in fp32."""
    inner = set(model.base_model.modules()) - routers_in(model) - {model.get_output_embeddings()}
    tied = {name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair}
    precise = ["pooler", *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    return {
        name: layer
        for name, layer in chosen_layers(model, ()).items()
        if layer in inner and name not in tied and not any(f".{part}." in f".{name}." for part in precise)
    }


def stored_sites(model: Any, tensors: Mapping[str, torch.Tensor]) -> Sites:
    """Return the layers that a checkpoint has quantized. transformers would take any other codes for floats."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [x for x in transforms if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def loaded_into(key: str) -> tuple[str, bool] | None:
        """Return the module that transformers would load a tensor into, and whether it would convert it."""
        for rules in ((renamings, converters), ([], [])):
            target, pattern = rename_source_key(key, *rules, model.base_model_prefix, state)
            if target in state and state[target].is_floating_point():
                return target.rpartition(".")[0], pattern is not None
        return None

    sites: Sites = {}
    stems = {key.rpartition(".")[0]: key for key, tensor in tensors.items() if is_quantized_part(key, tensor)}
    for stem, key in stems.items():
        expert = _ONE_EXPERT.fullmatch(stem)
        found = loaded_into(f"{stem}.weight") or loaded_into(f"{stem}.down_proj")
        if not (found := found or (expert and loaded_into(f"{expert[1]}.down_proj")) or loaded_into(key)):
            continue  # the model has no use for it
        (name, is_converted), layer = found, model.get_submodule(found[0])
        role = _ROLES.get(rename_source_key(f"{stem}.weight", renamings, [])[0].split(".")[-2])
        try:
            if type(layer) is nn.Linear:
                _check_linear(model, name, is_converted)
                site: Any = _linear_site(layer, stem)
                sites[name] = site._replace(source=None) if f"{stem}.input_smooth" in tensors else site
            elif is_experts(layer) and expert and role is not None:
                site = sites.get(name) or _experts_site(layer, expert[1], EXPERT_NAMES)
                sites[name] = site._replace(names=(*site.names[:role], expert[2], *site.names[role + 1 :]))
            elif is_experts(layer) and f"{stem}.gate_up_proj_blocks" in tensors:
                sites[name] = _experts_site(layer, stem, EXPERT_NAMES)
            else:
                raise ValueError(f"it has no layer for a {type(layer).__name__} that is stored so")
        except ValueError as error:
            raise ValueError(f"{key} is quantized, but Octile cannot run it, because {error}") from error
    return sites
