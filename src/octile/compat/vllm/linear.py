"""vLLM's linear layers with 8-bit weights and inputs: how their tensors are loaded, laid out and multiplied."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.linear import (
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import replace_parameter

from octile.checkpoints.scheme import BLOCK, Scheme
from octile.compat.vllm import linear_ops
from octile.compat.vllm.linear_base import LinearMethod, adds_bias
from octile.compat.vllm.linear_warm_up import LayerShape
from octile.compat.vllm.parameters import loaded, unread
from octile.operands.quantized import Quantized
from octile.operands.scale_grid import count_blocks


class _EightBitMethod(LinearMethod):
    """Once loaded, a layer has `weight` and its scale as `linear_ops` takes them, and `input_scale` if that is static.

    Args:
        scale_name: What the checkpoint calls the weight's scale.
    """

    def __init__(self, scheme: Scheme, config: VllmConfig, scale_name: str = "weight_scale") -> None:
        super().__init__(config)
        self._scheme, self._scale_name = scheme, scale_name

    def _multiply(self, layer: LinearBase, x: Tensor, bias: Tensor | None) -> Tensor:
        static_scale = layer.input_scale if self._scheme.static_input else None
        codes, scale = linear_ops.QUANTIZE(x, self._scheme.dtype, static_scale, self._scheme.input_group)
        scale = scale if static_scale is None else static_scale
        weight_scale = getattr(layer, self._scale_name)
        y: Tensor = linear_ops.GEMM(codes, scale, layer.weight, weight_scale, x.dtype, bias, self._scheme.input_group)
        return y

    def _finish(self, layer: LinearBase, codes: Tensor, scale: Tensor) -> None:
        """Give the layer its final tensors, and load its kernels."""
        # Interleaving would break up the blocks, and GEMM is slower with a scale for each row of a block.
        if self._feeds_swiglu(layer) and layer.bias is None and self._scheme.strategy != "block":
            codes, scale = (torch.stack(x.chunk(2), 1) for x in (codes, scale))
        replace_parameter(layer, "weight", codes)
        replace_parameter(layer, self._scale_name, scale)
        follows_norm = self._is_compiled and not isinstance(layer, RowParallelLinear)
        shape = LayerShape(self._scheme, codes.shape, scale.shape, layer.params_dtype, adds_bias(layer), follows_norm)
        self._warm_up(shape, codes.device)


def _empty_weight(layer: LinearBase, loader: Any, **placement: Any) -> Any:
    data = torch.empty(layer.output_size_per_partition, layer.input_size_per_partition, **placement)
    return parameters.ModelWeightParameter(data=data, output_dim=0, input_dim=1, weight_loader=loader)


@register_weight_loader_v2_supported_method
class OctileLinearMethod(_EightBitMethod):
    """A layer that the checkpoint holds in 8 bits."""

    def _create_parameters(self, layer: LinearBase, loader: Any) -> None:
        def scale(kind: type, *shape: int, **axes: int) -> Any:
            return kind(data=unread(shape, torch.float32), weight_loader=loader, **axes)

        layer.weight = _empty_weight(layer, loader, dtype=self._scheme.dtype)
        matrices = len(layer.logical_widths)
        if self._scheme.strategy == "block":
            _check_whole_blocks(layer)
            layer.weight_block_size = [BLOCK, BLOCK]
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


@register_weight_loader_v2_supported_method
class OctileDequantizedMethod(OctileLinearMethod):
    """MLA's `kv_b_proj`, whose weight attention multiplies by in floats. It becomes a layer of floats once loaded."""

    def _finish(self, layer: LinearBase, codes: Tensor, scale: Tensor) -> None:
        weight = Quantized(codes, scale, (BLOCK, BLOCK) if self._scheme.strategy == "block" else None)
        replace_parameter(layer, "weight", weight.dequantize(layer.params_dtype))
        layer.quant_method = UnquantizedLinearMethod()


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
    return loaded(getattr(layer, name).data, name, layer.prefix)


@register_weight_loader_v2_supported_method
class OctileAtLoadLinearMethod(_EightBitMethod):
    """A layer that the checkpoint holds in floats. It is quantized as soon as its tensors have been read."""

    uses_meta_device = True  # vLLM then gives the floats memory for one layer at a time

    def _create_parameters(self, layer: LinearBase, loader: Any) -> None:
        layer.weight = _empty_weight(layer, loader, dtype=layer.params_dtype, device="meta")
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if layer.weight.dtype != self._scheme.dtype:  # vLLM calls this again when the whole model is loaded
            self._finish(layer, *linear_ops.quantize(layer.weight.data, self._scheme.dtype, None, None))
