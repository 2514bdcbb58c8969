"""vLLM's linear layers with 8-bit weights and inputs: how their tensors are loaded, laid out and multiplied."""

import math
import re
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import replace_parameter

from octile.checkpoints.scheme import BLOCK, Scheme
from octile.compat.vllm import fusion, linear_ops
from octile.compat.vllm.linear_warm_up import LayerShape, warm_up_layer
from octile.operands.scale_grid import count_blocks

# A decoder's own MLP. Vision towers and shared experts have other names, and run outside the compiled graph.
_DECODER_GATE_UP = re.compile(r"layers\.\d+\.mlp\.gate_up_proj$")


class _LinearMethod(LinearMethodBase):
    """Once loaded, a layer has `weight` and its scale as `linear_ops` takes them, and `input_scale` if that is static.

    Args:
        scale_name: What the checkpoint calls the weight's scale.
    """

    def __init__(self, scheme: Scheme, config: VllmConfig, scale_name: str = "weight_scale") -> None:
        self._scheme, self._scale_name = scheme, scale_name
        self._most_tokens = config.scheduler_config.max_num_batched_tokens
        self._is_compiled = fusion.runs_passes(config.compilation_config)
        # Interleaving would break up the blocks, and GEMM is slower with a scale for each row of a block.
        self._interleaves = self._is_compiled and _shows_swiglu(config) and scheme.strategy != "block"
        fusion.add_pass(config.compilation_config)

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Give the layer the parameters that vLLM loads this rank's part of the checkpoint into."""
        # vLLM's loaders and models read these. The widths are the rows of each matrix in a fused layer.
        layer.logical_widths = output_partition_sizes
        layer.output_size_per_partition = sum(output_partition_sizes)
        layer.input_size_per_partition = input_size_per_partition
        layer.weight_block_size = [BLOCK, BLOCK] if self._scheme.strategy == "block" else None
        self._create_parameters(layer, attributes["weight_loader"])

    @abstractmethod
    def _create_parameters(self, layer: LinearBase, loader: Any) -> None: ...

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.ndim != 2:
            return self.apply(layer, x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], sum(layer.logical_widths))
        static_scale = layer.input_scale if self._scheme.static_input else None
        codes, scale = linear_ops.QUANTIZE(x, self._scheme.dtype, static_scale, self._scheme.input_group)
        scale = scale if static_scale is None else static_scale
        weight_scale = getattr(layer, self._scale_name)
        y: Tensor = linear_ops.GEMM(codes, scale, layer.weight, weight_scale, x.dtype, bias, self._scheme.input_group)
        return y

    def _finish(self, layer: LinearBase, codes: Tensor, scale: Tensor) -> None:
        """Give the layer its final tensors, and load its kernels."""
        if self._interleaves and _DECODER_GATE_UP.search(layer.prefix) and _has_two_bare_halves(layer):
            codes, scale = (torch.stack(x.chunk(2), 1) for x in (codes, scale))
        replace_parameter(layer, "weight", codes)
        replace_parameter(layer, self._scale_name, scale)
        follows_norm = self._is_compiled and not isinstance(layer, RowParallelLinear)
        shape = LayerShape(self._scheme, codes.shape, scale.shape, layer.params_dtype, _adds_bias(layer), follows_norm)
        warm_up_layer(shape, self._most_tokens, codes.device)


def _empty_weight(layer: LinearBase, loader: Any, **placement: Any) -> Any:
    data = torch.empty(layer.output_size_per_partition, layer.input_size_per_partition, **placement)
    return parameters.ModelWeightParameter(data=data, output_dim=0, input_dim=1, weight_loader=loader)


def _shows_swiglu(config: VllmConfig) -> bool:
    """Whether `fusion` can be expected to find SwiGLU. Where it does not, an interleaved layer costs a copy."""
    is_swiglu = getattr(config.model_config.hf_text_config, "hidden_act", None) == "silu"
    is_opaque = config.compilation_config.is_custom_op_enabled("silu_and_mul")
    return is_swiglu and not is_opaque and config.lora_config is None


def _has_two_bare_halves(layer: LinearBase) -> bool:
    return layer.bias is None and layer.logical_widths == [layer.output_size_per_partition // 2] * 2


def _adds_bias(layer: LinearBase) -> bool:
    """Whether `apply` is given a bias. Of the ranks that each hold a part of K, only the first adds it."""
    is_later_part = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return layer.bias is not None and not layer.skip_bias_add and not is_later_part


@register_weight_loader_v2_supported_method
class OctileLinearMethod(_LinearMethod):
    """A layer that the checkpoint holds in 8 bits."""

    def _create_parameters(self, layer: LinearBase, loader: Any) -> None:
        def scale(kind: type, *shape: int, **axes: int) -> Any:
            return kind(data=torch.full(shape, math.nan, dtype=torch.float32), weight_loader=loader, **axes)

        layer.weight = _empty_weight(layer, loader, dtype=self._scheme.dtype)
        matrices = len(layer.logical_widths)
        if self._scheme.strategy == "block":
            _check_whole_blocks(layer)
            blocks = (count_blocks(size, BLOCK) for size in layer.weight.shape)
            weight_scale = scale(parameters.BlockQuantScaleParameter, *blocks, output_dim=0, input_dim=1)
        elif self._scheme.strategy == "channel":
            weight_scale = scale(parameters.ChannelQuantScaleParameter, len(layer.weight), 1, output_dim=0)
        else:
            weight_scale = scale(parameters.PerTensorScaleParameter, matrices)
        layer.register_parameter(self._scale_name, weight_scale)
        if self._scheme.static_input:
            layer.input_scale = scale(parameters.PerTensorScaleParameter, matrices)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scale = _loaded_scale(layer, self._scale_name)
        if self._scheme.strategy == "tensor":  # each matrix keeps its own scale, so no weight is rounded again
            scale = torch.cat([each.expand(rows, 1) for each, rows in zip(scale, layer.logical_widths, strict=True)])
        if self._scheme.static_input:  # the matrices share one input, and the largest scale clips none of it
            replace_parameter(layer, "input_scale", _loaded_scale(layer, "input_scale").max())
        self._finish(layer, layer.weight.data, scale)


def _check_whole_blocks(layer: LinearBase) -> None:
    """A block that is cut between two ranks, or between two fused matrices, would be given its neighbour's scale."""
    (rows, depth), widths = layer.weight.shape, layer.logical_widths
    cuts = [*(widths if rows < layer.output_size else widths[:-1]), *([depth] if depth < layer.input_size else [])]
    if ragged := [size for size in cuts if size % BLOCK]:
        raise ValueError(
            f"{layer.prefix} has scales in blocks of {BLOCK}, and fusing or tensor parallelism cuts it into a part "
            f"of {ragged[0]} rows or columns. Octile needs whole blocks there"
        )


def _loaded_scale(layer: LinearBase, name: str) -> Tensor:
    """Scales start as NaN, because vLLM does not notice a tensor that a quantized checkpoint lacks."""
    scale: Tensor = getattr(layer, name).data
    if not scale.isfinite().all():
        raise ValueError(f"the checkpoint lacks {name} for all or part of {layer.prefix}, or it is not finite")
    return scale


@register_weight_loader_v2_supported_method
class OctileAtLoadLinearMethod(_LinearMethod):
    """A layer that the checkpoint holds in floats. It is quantized as soon as its tensors have been read."""

    uses_meta_device = True  # vLLM then gives the floats memory for one layer at a time

    def _create_parameters(self, layer: LinearBase, loader: Any) -> None:
        layer.weight = _empty_weight(layer, loader, dtype=layer.params_dtype, device="meta")
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if layer.weight.dtype != self._scheme.dtype:  # vLLM calls this again when the whole model is loaded
            self._finish(layer, *linear_ops.quantize(layer.weight.data, self._scheme.dtype, None, None))
