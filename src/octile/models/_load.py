"""`octile.models.load`: any model of transformers, on Octile's attention, quantized linear layers and experts."""

import os
import re
import warnings
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from octile.checkpoints.reader import CODE_SCALES, check_finite
from octile.models._experts import is_experts, source_of
from octile.models._model import Device, chosen_device, sixteen_bits
from octile.models._pooling import has_pooling
from octile.models._quantizing import ROUTERS, WeightFormat, check_format, describe, format_to_round_to, is_covered
from octile.models._source import Source, loading


def load(name: str | os.PathLike[str], *, weights: WeightFormat | None = None, device: Device = None) -> Any:
    """Return a transformers model that runs on Octile's attention, quantized linear layers and experts.

    Its class is the one that its config names, or for an embedder of sentence-transformers, the one without a head.
    What Octile cannot run raises ValueError.

    Args:
        name: On the Hugging Face hub, or a folder. The checkpoint may be quantized, and then stays so.
        weights: `"int8"` or `"fp8"` quantizes a float checkpoint's layers and their inputs, and `"int4"` or `"mxfp4"`
            their weights alone.
        device: By default the GPU, if there is one.

    >>> model = load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int8")
    >>> model.generate(torch.tensor([[2705, 28, 827, 28]], device=model.device), max_new_tokens=2).shape
    torch.Size([1, 6])
    """
    check_format(weights)
    source = Source(name)
    return load_as(model_class(source), source, weights, chosen_device(device))


def model_class(source: Source, headless: bool = False) -> Any:
    import transformers  # an optional dependency, and slow to import

    with loading(source.name):
        architectures = source.config.architectures
        if headless or not architectures or has_pooling(source):
            return transformers.MODEL_MAPPING[type(source.config)]
        if not hasattr(transformers, architectures[0]):
            raise ValueError(
                f"its architecture is {architectures[0]}, which transformers {transformers.__version__} lacks"
            )
        return getattr(transformers, architectures[0])


@torch.no_grad()
def load_as(kind: Any, source: Source, weights: WeightFormat | None, device: torch.device) -> Any:
    from octile.compat.transformers import register

    register()
    source.check_quantization()
    source.check_sizes()
    weights = format_to_round_to(source, weights)
    with loading(source.name):
        config = deepcopy(source.config)
        for part in (config, config.get_text_config()):  # or transformers would choose one of its own quantizers
            vars(part).pop("quantization_config", None)
        with torch.device("meta"):
            skeleton = kind._from_config(deepcopy(config), attn_implementation="eager")
        model, report = kind.from_pretrained(
            source.name,
            revision=source.commit,
            config=config,
            dtype=torch.float32 if device.type == "cpu" else sixteen_bits(config),
            attn_implementation="octile",
            use_kernels=False,  # those from the hub would replace whole layers
            output_loading_info=True,
            **_quantization_options(skeleton, source, weights, device),
            **_experts_options(skeleton),
        )
        _check_report(model, report)
        check_finite(dict(model.named_parameters()))
    return model.to(device)


def _quantization_options(skeleton: Any, source: Source, weights: str | None, device: torch.device) -> dict[str, Any]:
    from octile.models._model_sites import all_experts, check_experts, sites_to_round
    from octile.models._quantizer import Quantization

    if source.quantization:
        check_experts(skeleton, source.quantization)
        return {"quantization_config": Quantization(source.quantization, {}, device, None), "use_safetensors": True}
    if weights is None:
        return {}
    sites = sites_to_round(skeleton, weights)
    others = [name for name, layer in skeleton.named_modules() if isinstance(layer, nn.Linear) and name not in sites]
    if experts := all_experts(skeleton):
        others += [ROUTERS, *(f"re:{re.escape(name)}\\." for name in experts if name not in sites)]
    description = describe(weights, list(sites.values()), others, source.model_type)
    sites = {name: site for name, site in sites.items() if is_covered(description, site)}
    return {"quantization_config": Quantization(description, sites, device, source.config.dtype)}


def _experts_options(skeleton: nn.Module) -> dict[str, str]:
    """Experts that Octile would refuse at their first call keep transformers' own code, with a warning."""
    experts = [layer for layer in skeleton.modules() if is_experts(layer)]
    for layer in experts:
        try:
            source_of(layer)
        except ValueError as error:
            warnings.warn(f"{type(layer).__name__} stays on transformers' own code, because {error}", stacklevel=2)
            return {}
    return {"experts_implementation": "octile"} if experts else {}


def _check_report(model: Any, report: dict[str, Any]) -> None:
    """transformers only logs these, and would go on with random weights or without the scales."""
    is_headless = model.base_model is model  # and so may have a pooler that the checkpoint's own class lacks
    if missing := sorted(name for name in report["missing_keys"] if not (is_headless and name.startswith("pooler."))):
        raise ValueError(f"the checkpoint has no tensor {missing[0]}")
    scales = sorted(name for name in report["unexpected_keys"] if name.rpartition(".")[2] in CODE_SCALES)
    if scales and not hasattr(model, "hf_quantizer"):
        raise ValueError(f"the checkpoint has {scales[0]}, but config.json has no quantization_config")
