"""The call that puts 8-bit or 4-bit layers into any module."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from octile.models._experts import Experts, Source, is_experts, source_of
from octile.models._linear import Linear
from octile.models._quantized_layer import FORMAT_NAMES, FormatName, checked_bits
from octile.models._routers import accept_quantized_state, routers_in
from octile.models._smoothing import ChannelMaxima, smoothing_factors
from octile.operands.checks import check_choice, check_type


@torch.no_grad()
def swap_linears(
    module: nn.Module,
    *,
    weights: FormatName = "int8",
    group: int | None = None,
    calibration: Iterable[Any] | None = None,
    skip: Collection[str] = (),
) -> list[str]:
    """Replace every `torch.nn.Linear` inside `module` with a `Linear`, quantize its experts, and return their names.

    The experts are those of transformers' experts interface, and their routers stay floats. Subclasses of
    `torch.nn.Linear` are left alone, since they may compute something else. A warning gives the share of the parameters
    that stay floats in such layers and in others, such as convolutions and experts with an unknown gate.

    Args:
        module: It is changed in place, or on an error not at all.
        weights: `"int8"` or `"fp8"`; or for the weights alone, `"int4"`, `"mxfp4"` or `"nvfp4"`.
        group: For a 4-bit format, as in `Quantized4.from_float`. It must divide each layer's `in_features`.
        calibration: For 8 bits, inputs that the module is run on first, for SmoothQuant. Each is one argument, a tuple
            of arguments, or a mapping of keywords such as a tokenizer returns.
        skip: Names of layers to leave alone, such as `"lm_head"`; `*` is a wildcard.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
    >>> swap_linears(model, calibration=[torch.randn(100, 64)], skip=["2"])
    ['0']
    """
    check_type("module", module, nn.Module, "a torch.nn.Module")
    check_choice("weights", weights, FORMAT_NAMES)
    checked_bits(weights, group, "calibration", calibration)
    if isinstance(module, nn.Linear):
        raise TypeError("module is itself a torch.nn.Linear, which cannot be replaced in place; use Linear(module)")
    routers = routers_in(module)
    chosen = {name: each for name, each in chosen_layers(module, skip).items() if each not in routers}
    sources, reasons = _sources(chosen)
    linears = {source for source in sources.values() if isinstance(source, nn.Linear)}
    factors = {} if calibration is None else _calibrate(module, linears, calibration)
    copies: dict[nn.Linear | Source, nn.Module] = {}
    for source, name in {source: name for name, source in sources.items()}.items():  # what has two names stays one
        try:
            if isinstance(source, nn.Linear):
                copies[source] = Linear(source, weights=weights, group=group, smooth=factors.get(source))
            else:
                copies[source] = Experts(source, weights, group)
        except ValueError as error:
            raise ValueError(f"{name} cannot be swapped: {error}") from error
    if others := {name: each for name, each in chosen.items() if name not in sources}:
        message = f"swap_linears leaves {floats_left(module, others, reasons)}. Name them in skip to accept that"
        warnings.warn(message, stacklevel=3)  # past its no_grad
    for name, source in sources.items():
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, copies[source].train(chosen[name].training))
    for router in routers:
        accept_quantized_state(router)
    _leave_fast_paths(module)
    return list(sources)


def _sources(layers: Mapping[str, nn.Module]) -> tuple[dict[str, nn.Linear | Source], dict[str, str]]:
    """Return what to copy for each layer that can be replaced, and the reason for any experts that cannot."""
    sources: dict[str, nn.Linear | Source] = {}
    reasons = {}
    for name, layer in layers.items():
        if type(layer) is nn.Linear:
            sources[name] = layer
        elif name and is_experts(layer):
            try:
                sources[name] = source_of(layer)
            except ValueError as error:
                reasons[name] = f", because {error}"
    return sources, reasons


def chosen_layers(module: nn.Module, skip: Collection[str]) -> dict[str, nn.Module]:
    """Return the layers that hold a matrix to multiply by, but for those that `skip` names."""
    if isinstance(skip, str):
        raise TypeError(f"skip must be a list of names, such as [{skip!r}], not one string")
    modules = module.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if type(each) is nn.Linear or _matrices(each)}
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise ValueError(f"skip names {pattern!r}, which matches no layer with a weight matrix in the module")
    return {name: each for name, each in layers.items() if not any(fnmatchcase(name, pattern) for pattern in skip)}


def _matrices(layer: nn.Module) -> list[nn.Parameter]:
    """A layer's own parameters that extend along several axes. An embedding's are looked up, and do not count."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return []
    return [each for each in _materialized(layer.parameters(recurse=False)) if sum(n > 1 for n in each.shape) > 1]


def _materialized(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [each for each in parameters if not nn.parameter.is_lazy(each)]


def floats_left(module: nn.Module, layers: Mapping[str, nn.Module], reasons: Mapping[str, str]) -> str:
    """Say in words how much of a module these layers are, with an example of each kind."""
    left = sum(matrix.numel() for matrix in {matrix for layer in layers.values() for matrix in _matrices(layer)})
    share = left / sum(each.numel() for each in _materialized(module.parameters()))
    examples = {type(layer).__name__: name for name, layer in reversed(list(layers.items()))}
    kinds = ", ".join(f"{kind} (such as {name!r}{reasons.get(name, '')})" for kind, name in sorted(examples.items()))
    return f"{share:.1%} of the parameters as floats, in layers that it cannot replace: {kinds}"


def _calibrate(module: nn.Module, layers: set[nn.Linear], inputs: Iterable[Any]) -> dict[nn.Linear, torch.Tensor]:
    """Return the smoothing factors of the layers that the inputs reach."""
    seen = {layer: ChannelMaxima() for layer in layers}

    def observe(layer: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen[layer].observe(*args, *keywords.values())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
        for item in inputs:
            if isinstance(item, Mapping):
                module(**item)
            else:
                module(*(item if isinstance(item, tuple) else [item]))
    maxima = {layer: each.values for layer, each in seen.items() if each.values is not None}
    if layers and not maxima:
        raise ValueError("calibration reached no linear layer; give at least one input, or None")
    if not all(values.isfinite().all() for values in maxima.values()):
        raise ValueError("calibration gave a linear layer an input that is not finite")
    return {layer: smoothing_factors(values, layer.weight.abs().amax(0)) for layer, values in maxima.items()}


def _leave_fast_paths(module: nn.Module) -> None:
    """PyTorch's own encoder would hand its layers' weights to one fused operator, and never call them."""
    for each in module.modules():
        if isinstance(each, nn.TransformerEncoderLayer):
            each.activation_relu_or_gelu = 0
        elif isinstance(each, nn.TransformerEncoder):
            each.use_nested_tensor = False
