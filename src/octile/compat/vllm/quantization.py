"""The values of `--quantization`, and the choice of a method for each layer.

Each config extends the one that vLLM would use for the checkpoint, because models test for those classes. So vLLM still
matches ignore lists, loads the KV cache's scales, and runs the layers that Octile has no method for, such as those
whose inputs are quantized in other ways.
"""

from copy import deepcopy
from typing import Any, get_args

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, QuantizationMethods, get_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import is_layer_gptq_quantized
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from octile.checkpoints import gpt_oss
from octile.checkpoints.awq import awq_scheme
from octile.checkpoints.compressed_tensors import SMOOTHED_FORMAT, check_group, group_scheme, weight_only_scheme
from octile.checkpoints.fp8 import fp8_scheme
from octile.checkpoints.gptq import gptq_scheme
from octile.checkpoints.scheme import FORMATS, Scheme, check_option
from octile.checkpoints.weight_only import WeightOnlyScheme
from octile.compat.vllm import experts
from octile.compat.vllm.linear import OctileAtLoadLinearMethod, OctileDequantizedMethod, OctileLinearMethod
from octile.compat.vllm.releases import RELEASE
from octile.compat.vllm.weight_only import OctileWeightOnlyLinearMethod

_logger = init_logger(f"vllm.{__name__}")  # vLLM shows only the loggers under its own name
_UNQUANTIZED = UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod
_ROUTERS = r"re:.*\.(gate|router)$"  # they are small, and an error in one sends a token to other experts


class _OctileLayers:
    """The part of a config that gives layers to Octile. It comes before vLLM's class among the bases."""

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            _check_engine(config := get_current_vllm_config())
            scheme = self._runnable_scheme(layer, prefix)
            if isinstance(scheme, WeightOnlyScheme):
                return OctileWeightOnlyLinearMethod(scheme, config)
            if scheme is not None:
                return (self._latent_method if _is_latent(prefix) else self._linear_method)(scheme, config)
        elif isinstance(layer, RoutedExperts):
            _check_engine(config := get_current_vllm_config())
            try:
                return self._experts_method(layer, prefix, config)
            except ValueError as refusal:
                _warn_of_leaving("experts", str(refusal))
        return self._vllms_method(layer, prefix)

    def _runnable_scheme(self, layer: LinearBase, prefix: str) -> Scheme | WeightOnlyScheme | None:
        """Return None for a layer that stays floats, and for one that is left to vLLM with a warning."""
        try:
            weight_only = self._weight_only_scheme(layer, prefix)
        except ValueError as refusal:
            raise ValueError(f"Octile cannot run the weights of {prefix}: {refusal}") from None
        try:
            scheme = weight_only or self._scheme(layer, prefix)
        except ValueError as refusal:
            reason = str(refusal)
        else:
            if scheme is None or not _is_latent(prefix) or (weight_only is None and _attends_on_octile()):
                return scheme
            reason = "latent attention reads its weight directly"
        _warn_of_leaving(prefix.rpartition(".")[2], reason)
        return None

    def _vllms_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def _scheme(self, layer: LinearBase, prefix: str) -> Scheme | None:
        """Return how a layer's weights and inputs are quantized, if they are. A `ValueError` leaves it to vLLM."""
        return None

    def _weight_only_scheme(self, layer: LinearBase, prefix: str) -> WeightOnlyScheme | None:
        """Return how a layer's weights are quantized, if nothing else of it is. A `ValueError` stops the engine."""
        return None

    def _linear_method(self, scheme: Scheme, config: VllmConfig) -> Any:
        return OctileLinearMethod(scheme, config, self._scale_name(scheme))

    def _latent_method(self, scheme: Scheme, config: VllmConfig) -> Any:
        """Octile's MLA never calls `kv_b_proj`. Left to vLLM, it would have DeepGEMM compile kernels at start-up."""
        return OctileDequantizedMethod(scheme, config, self._scale_name(scheme))

    def _scale_name(self, scheme: Scheme) -> str:
        """Return what the checkpoint calls the scale of an 8-bit weight."""
        return "weight_scale"

    def _experts_method(self, layer: RoutedExperts, prefix: str, config: VllmConfig) -> Any:
        """A `ValueError` leaves the layer to vLLM."""
        if (scheme := self._experts_scheme(layer, prefix)) is None:
            return experts.OctileFloatExpertsMethod(layer, config)
        if isinstance(scheme, WeightOnlyScheme):
            return experts.OctileWeightOnlyExpertsMethod(layer, config, scheme)
        return experts.OctileExpertsMethod(layer, config, scheme, self._scale_name(scheme))

    def _experts_scheme(self, layer: RoutedExperts, prefix: str) -> Scheme | WeightOnlyScheme | None:
        """By default an expert's matrices are matched as the linear layers that they were when they were quantized."""
        names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        return self._common_scheme(layer, [f"{prefix}.0.{name}" for name in names])

    def _common_scheme(self, layer: RoutedExperts, names: list[str]) -> Scheme | WeightOnlyScheme | None:
        scheme, *others = {self._weight_only_scheme(layer, name) or self._scheme(layer, name) for name in names}
        if others:
            raise ValueError("the matrices of one expert are quantized in different ways")
        return scheme


def _is_latent(prefix: str) -> bool:
    return prefix.endswith("kv_b_proj")


def _attends_on_octile() -> bool:
    return get_current_vllm_config().attention_config.backend is AttentionBackendEnum.CUSTOM


def _warn_of_leaving(kind: str, reason: str) -> None:
    _logger.warning_once("Octile leaves %s to vLLM's own kernels: %s", kind, reason)


def _check_engine(config: VllmConfig) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError("VLLM_BATCH_INVARIANT is set, but the order of Octile's sums depends on the number of tokens")
    if config.model_config.quantization_config is not None:
        raise ValueError("--quantization-config cannot be combined with Octile's layers")


class _CompressedTensors(_OctileLayers, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        if description.get("format") == SMOOTHED_FORMAT:
            raise ValueError(f"quantization_config.format is {SMOOTHED_FORMAT!r}, which only octile.models can run")
        return super().from_config(description)

    def _scheme(self, layer: LinearBase, prefix: str) -> Scheme | None:
        if not (found := self.get_scheme_dict(layer, prefix)):
            return None
        if self.transform_config:
            raise ValueError("quantization_config has a transform_config")
        parts = "weights", "input_activations", "output_activations"
        group = {part: found[part].model_dump(mode="json") for part in parts if found.get(part)}
        check_group("its group", group, found["format"])
        return group_scheme(group, found["format"])

    def _weight_only_scheme(self, layer: LinearBase, prefix: str) -> WeightOnlyScheme | None:
        found = self.get_scheme_dict(layer, prefix)
        if not found or found.get("input_activations") or found.get("output_activations") or self.transform_config:
            return None
        return weight_only_scheme(found["weights"].model_dump(mode="json"), found["format"])

    def _experts_scheme(self, layer: RoutedExperts, prefix: str) -> Scheme | WeightOnlyScheme | None:
        self._add_fused_moe_to_target_scheme_map()  # the target "Linear" then matches experts too
        if should_ignore_layer(f"{prefix}.0.{layer.ckpt_down_proj_name}", self.ignore, self.packed_modules_mapping):
            return super()._experts_scheme(layer, prefix)
        stacks = [f"{prefix}.gate_up_proj", f"{prefix}.down_proj"]  # some checkpoints name all experts' at once
        return super()._experts_scheme(layer, prefix) or self._common_scheme(layer, stacks)


class _Awq(_OctileLayers, AutoAWQConfig):
    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        awq_scheme(description)  # vLLM's own refusals would recommend its other kernels
        return super().from_config(description)

    def _weight_only_scheme(self, layer: LinearBase, prefix: str) -> WeightOnlyScheme | None:
        return None if isinstance(self._vllms_method(layer, prefix), _UNQUANTIZED) else awq_scheme(self.full_config)

    def _experts_scheme(self, layer: RoutedExperts, prefix: str) -> WeightOnlyScheme | None:
        is_ignored = any(name in prefix for name in self.modules_to_not_convert)
        return None if is_ignored else awq_scheme(self.full_config)


class _Gptq(_OctileLayers, AutoGPTQConfig):
    """vLLM refuses GPTQ's zero points, and 0.36 its act-order. That matters only for a layer that is left to vLLM."""

    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        try:
            config, objection = super().from_config(description), None
        except ValueError as refusal:
            rules = description.get("dynamic") or {}
            exclusions = {rule: rules[rule] for rule in rules if rule.startswith("-:")}
            plain = description | {"bits": 4, "sym": True, "desc_act": False, "dynamic": exclusions}
            config, objection = super().from_config(plain), str(refusal)
        config._description, config._objection = description, objection
        return config

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM 0.36 drops each `g_idx` as it reads it. If it objects to the checkpoint, they are all Octile's."""
        mapper = super().get_checkpoint_weight_mapper()
        return type(mapper)() if self._objection else mapper

    def _vllms_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        method = super()._vllms_method(layer, prefix)
        if self._objection and method is not None and not isinstance(method, _UNQUANTIZED):
            raise ValueError(f"Octile leaves {prefix} to vLLM's own kernels, which refuse it: {self._objection}")
        return method

    def _weight_only_scheme(self, layer: LinearBase, prefix: str) -> WeightOnlyScheme | None:
        if not is_layer_gptq_quantized(prefix, self.modules_in_block_to_quantize, self.packed_modules_mapping):
            return None
        name = prefix.rpartition(".")[2]
        matrices = [prefix.removesuffix(name) + each for each in self.packed_modules_mapping.get(name, [name])]
        scheme, *others = {gptq_scheme(self._description, matrix) for matrix in matrices}
        if others:
            raise ValueError("the rules in dynamic tell apart the matrices that are fused in it")
        return scheme


class _Fp8(_OctileLayers, Fp8Config):
    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        config = super().from_config(description)
        config._description = description
        return config

    def _scheme(self, layer: LinearBase, prefix: str) -> Scheme | None:
        is_ignored = isinstance(self._vllms_method(layer, prefix), UnquantizedLinearMethod)
        return None if is_ignored else fp8_scheme(self._description)

    def _experts_scheme(self, layer: RoutedExperts, prefix: str) -> Scheme | None:
        matching = {} if RELEASE == "0.26" else {"match_mode": self.ignored_layers_match_mode}
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping, **matching):
            return None
        check_option("store_dtype", self.store_dtype, [None, "fp8"])
        return fp8_scheme(self._description)

    def _scale_name(self, scheme: Scheme) -> str:
        return "weight_scale_inv" if scheme.strategy == "block" else "weight_scale"


class _GptOss(_OctileLayers, GptOssMxfp4Config):
    """Only the experts are quantized."""

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]  # as without Octile, because vLLM's kernels may be left a layer

    def _experts_method(self, layer: RoutedExperts, prefix: str, config: VllmConfig) -> Any:
        return experts.OctileGptOssExpertsMethod(layer, config, gpt_oss.SCHEME)


class _AtLoad(_OctileLayers, OnlineQuantizationConfig):
    """Quantizes a checkpoint of floats, with a scale for each output channel and for each token."""

    _dtype: torch.dtype
    _nearest: str  # vLLM's own `--quantization` for the layers that are left to it

    def __init__(self) -> None:
        arguments = deepcopy(resolve_quantization_config(self._nearest, None))
        arguments.ignore = [*arguments.ignore, _ROUTERS]
        super().__init__(arguments)

    def _scheme(self, layer: LinearBase, prefix: str) -> Scheme | None:
        is_ignored = should_ignore_layer(prefix, ignore=self.ignored_layers, fused_mapping=self.packed_modules_mapping)
        return None if is_ignored else Scheme(self._dtype, "channel", static_input=False)

    def _linear_method(self, scheme: Scheme, config: VllmConfig) -> Any:
        return OctileAtLoadLinearMethod(scheme, config)

    def _latent_method(self, scheme: Scheme, config: VllmConfig) -> Any:
        return UnquantizedLinearMethod()

    def _experts_method(self, layer: RoutedExperts, prefix: str, config: VllmConfig) -> Any:
        if (scheme := self._scheme(layer, prefix)) is None:
            return experts.OctileFloatExpertsMethod(layer, config)
        return experts.OctileAtLoadExpertsMethod(layer, config, scheme)


_BY_QUANT_METHOD: dict[str, Any] = {
    "compressed-tensors": _CompressedTensors,
    "fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "mxfp4": _GptOss,
    "gpt_oss_mxfp4": _GptOss,  # vLLM renames the one above
}


class OctileConfig(_AtLoad):
    """`--quantization octile`: a quantized checkpoint as it is, or any other in fp8."""

    _dtype, _nearest = FORMATS["fp8"], "fp8_per_tensor"

    @classmethod
    def override_quantization_method(cls, description: dict[str, Any], chosen: str, hf_config: Any = None) -> str:
        """Claim a quantized checkpoint, or refuse it. vLLM would otherwise insist on the checkpoint's own method."""
        check_option(
            "quantization_config.quant_method", method := description.get("quant_method", ""), _BY_QUANT_METHOD
        )
        if _BY_QUANT_METHOD[method] is _GptOss:
            gpt_oss.check_model_type(method, getattr(hf_config, "model_type", None))
        for name in get_args(QuantizationMethods):  # some models extend a format, and have a config of their own
            config = get_quantization_config(name)
            own = config.override_quantization_method(description, None, hf_config=hf_config)
            if own and config not in (AutoAWQConfig, AutoGPTQConfig, GptOssMxfp4Config):
                raise ValueError(f"this checkpoint needs vLLM's --quantization {own}, which Octile does not replace")
        return chosen

    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        return _BY_QUANT_METHOD[description["quant_method"]].from_config(description)


class _ForFloats:
    """The part of a config that refuses a quantized checkpoint."""

    @classmethod
    def override_quantization_method(cls, description: dict[str, Any], chosen: str, hf_config: Any = None) -> str:
        raise ValueError(f"--quantization {chosen} is for floats, and this checkpoint is quantized; use octile")


class OctileInt8Config(_ForFloats, _AtLoad):
    """`--quantization octile_int8`: a checkpoint of floats in int8."""

    _dtype, _nearest = FORMATS["int8"], "int8_per_channel_weight_only"


class Octile16BitConfig(_ForFloats, _OctileLayers, QuantizationConfig):
    """`--quantization octile_16bit`: a checkpoint of floats as it is, with its experts on Octile."""

    @classmethod
    def get_name(cls) -> str:
        return "octile_16bit"

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, description: dict[str, Any]) -> Any:
        return cls()

    def _vllms_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
