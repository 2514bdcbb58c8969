"""transformers' quantizer interface, through which `load` gives a model its quantized layers.

transformers loads all that stays floats. A quantized checkpoint's other tensors are read here, straight from its
files. A float checkpoint's weights are rounded one at a time, as transformers hands them over.
"""

import re
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octile.checkpoints import compressed_tensors
from octile.checkpoints.reader import Weights, check_finite
from octile.checkpoints.sites import ExpertsSite, Site
from octile.models._loaded_layers import LoadedExperts, LoadedLinear
from octile.models._model_sites import Sites, gate_of, reads_weight, stored_sites
from octile.models._quantizing import round_site, round_stack, split_biases
from octile.models._source import mapped_tensors

_METHOD = "octile"
_CACHE_SCALES = re.compile(r"\.[qkv]_(scale|zero_point)$")


class Quantization(QuantizationConfigMixin):
    """What `load` asks of the quantizer. It is never stored: a saved model has the checkpoint's own `description`.

    Args:
        to_round: The float layers to quantize; empty if the checkpoint is quantized.
        stored_dtype: Of those layers in the checkpoint.
    """

    def __init__(self, description: dict[str, Any], to_round: Sites, device: torch.device, stored_dtype: Any) -> None:
        self.quant_method = _METHOD
        self.description, self.to_round, self.device, self.stored_dtype = description, to_round, device, stored_dtype

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self.description)


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Quantization

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        config = self.quantization_config
        tensors = {} if config.to_round else mapped_tensors(checkpoint_files)
        check_finite(tensors)
        compressed_tensors.check_tensors(tensors, config.description)
        self._weights = Weights(tensors, config.device, model.dtype, config.description)
        self._sites: Sites = config.to_round or stored_sites(model, tensors)
        self._failures: list[Exception] = []
        experts = (name for name, site in self._sites.items() if isinstance(site, ExpertsSite))
        self._gates = {name: gate_of(model.get_submodule(name)) for name in experts}
        if not config.to_round:
            _hide_from_loader(model, self._sites)

    def param_needs_quantization(self, model: Any, param_name: str, **others: Any) -> bool:
        layer, _, part = param_name.rpartition(".")
        return layer in self.quantization_config.to_round and not part.endswith("bias")

    def get_quantize_ops(self) -> ConversionOps:
        return _Rounding(self)

    def round(self, name: str, floats: torch.Tensor) -> None:
        """transformers would report an error here as one of its own, without the cause, so it is raised later."""
        weights, site = self._weights, self._sites[name.rpartition(".")[0]]
        stored_dtype = self.quantization_config.stored_dtype
        try:
            check_finite({name: floats})
            weights.tensors[name] = floats.to(stored_dtype) if stored_dtype in (torch.half, torch.bfloat16) else floats
            if isinstance(site, Site):
                round_site(weights, site)
            else:
                round_stack(weights, site, [stack[0] for stack in site.stacks].index(name))
        except Exception as error:
            self._failures.append(error)

    def _process_model_after_weight_loading(self, model: Any, **others: Any) -> Any:
        weights, config = self._weights, self.quantization_config
        del self._weights
        if self._failures:
            raise self._failures[0]
        for name, site in self._sites.items():
            own = model.get_submodule(name).named_parameters(name, recurse=False)
            weights.tensors |= (biases := {key: value.data for key, value in own if key.endswith("bias")})
            check_finite(biases)
            if isinstance(site, Site):
                layer: nn.Module = LoadedLinear(weights, site, reads_weight(model, name))
            else:
                if config.to_round:
                    split_biases(weights, site)
                layer = LoadedExperts(weights, site, self._gates[name])
            model.set_submodule(name, layer.eval())
        modules = dict(model.named_modules())
        for name in filter(_CACHE_SCALES.search, weights.tensors):  # unused, but a saved model's config needs them
            owner, _, part = name.rpartition(".")
            if owner in modules:
                modules[owner].register_buffer(part, weights.tensors[name].clone())
        model.config.quantization_config = config.to_dict()
        return model


class _Rounding(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, torch.Tensor]:
        """Keep the result from the model, whose float parameter then stays on the meta device."""
        for name, values in input_dict.items():
            self._quantizer.round(name, values[0] if isinstance(values, list) else values)
            missing_keys.discard(name)
        return {}


def _hide_from_loader(model: Any, sites: Sites) -> None:
    """Make these layers' parameters plain attributes, which transformers neither loads nor misses."""
    for name in sites:
        layer = model.get_submodule(name)
        for part, parameter in list(layer.named_parameters(recurse=False)):
            delattr(layer, part)
            setattr(layer, part, parameter.data)
    names = "|".join(re.escape(name.removeprefix(f"{model.base_model_prefix}.")) for name in sites)
    ours = {rf"(^|\.)({names})\.", _CACHE_SCALES.pattern}
    model._keys_to_ignore_on_load_unexpected = ours.union(model._keys_to_ignore_on_load_unexpected or ())
