"""vLLM's linear layers with 4-bit or 8-bit weights and 16-bit inputs: how their tensors are loaded and multiplied."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.linear import LinearBase, register_weight_loader_v2_supported_method

from octile.checkpoints.weight_only import Grid, WeightOnlyScheme, check_extents, unpack
from octile.compat.vllm.linear_base import LinearMethod, adds_bias
from octile.compat.vllm.linear_warm_up import WeightOnlyShape
from octile.compat.vllm.parameters import HeldFields, has_unread, take_tensors, unread
from octile.compat.vllm.refusals import check_16_bit_inputs
from octile.compat.vllm.weight_only_ops import WEIGHT_ONLY, fields_of


@register_weight_loader_v2_supported_method
class OctileWeightOnlyLinearMethod(LinearMethod):
    """Once loaded, a layer's parameters are the tensors among its weight's fields, and perhaps `input_order`."""

    def __init__(self, scheme: WeightOnlyScheme, config: VllmConfig) -> None:
        super().__init__(config)
        self._is_dummy = config.load_config.load_format == "dummy"
        self._scheme = scheme
        self._may_gate = False

    def _create_parameters(self, layer: LinearBase, loader: Any) -> None:
        scheme, depth = self._scheme, layer.input_size_per_partition
        _check_layer(scheme, layer)
        for grid in scheme.grids:
            data = self._unread(grid.shape(layer.output_size_per_partition, depth), grid.dtype or layer.params_dtype)
            layer.register_parameter(grid.name, _grid_parameter(grid, data, loader))
        if name := scheme.global_divisor:
            data = self._unread((len(layer.logical_widths),), torch.float32)
            layer.register_parameter(name, parameters.PerTensorScaleParameter(data=data, weight_loader=loader))
        if name := scheme.group_index:
            data, shared = self._unread((depth,), torch.int32), _agreeing(loader, layer.prefix, name)
            if self._is_dummy:
                data += (_first_column(layer) + torch.arange(depth)) // (scheme.scale.columns or layer.input_size)
            layer.register_parameter(name, parameters.RowvLLMParameter(data=data, input_dim=0, weight_loader=shared))
        if name := scheme.shape_record:
            data = torch.empty(2, dtype=torch.int64)
            layer.register_parameter(name, parameters.BasevLLMParameter(data=data, weight_loader=loader))

    def _unread(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return unread(shape, dtype, self._is_dummy)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        tensors = take_tensors(self._scheme, layer, layer.prefix)
        weight, order = unpack(self._scheme, tensors, layer.prefix, _first_column(layer))

        fields, codes_name = fields_of(weight), self._scheme.codes.name  # LoRA and offloading look for that name
        codes = next(field for field in fields if isinstance(field, Tensor))
        names = (codes_name if field is codes else f"{codes_name}_{index}" for index, field in enumerate(fields))
        self._held = HeldFields(layer, fields, names)
        if order is not None:
            layer.input_order = torch.nn.Parameter(order, requires_grad=False)

        self._may_gate = self._feeds_swiglu(layer)
        shape = WeightOnlyShape.of(weight, layer.params_dtype, adds_bias(layer), self._may_gate)
        self._warm_up(shape, weight.device)

    def _multiply(self, layer: LinearBase, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._scheme.reordered:
            x = x.index_select(1, layer.input_order)
        y: Tensor = WEIGHT_ONLY(x, bias, self._may_gate, *self._held.of(layer))
        return y


def _first_column(layer: LinearBase) -> int:
    """Return where this rank's part of K starts."""
    depth: int = layer.input_size_per_partition
    return layer.tp_rank * depth if depth < layer.input_size else 0


def _check_layer(scheme: WeightOnlyScheme, layer: LinearBase) -> None:
    check_16_bit_inputs(layer.prefix, scheme.format, layer.params_dtype)
    if scheme.reordered and layer.input_size_per_partition < layer.input_size:
        raise ValueError(
            f"{layer.prefix} is in act-order ({scheme.group_index}), which scatters each group over the ranks. "
            "Octile runs act-order only without tensor parallelism"
        )
    for rows in layer.logical_widths:
        check_extents(scheme, layer.prefix, rows, layer.input_size_per_partition)


def _grid_parameter(grid: Grid, data: Tensor, loader: Any) -> Any:
    """A parameter's class tells vLLM how to cut it. One with no input axis is whole on each rank that has part of K."""
    output_axis = int(grid.transposed)
    options = {"data": data, "weight_loader": loader, "output_dim": output_axis}
    options |= {"packed_dim": output_axis, "packed_factor": grid.rows} if grid.rows > 1 else {}
    if grid.columns is None:
        return (parameters.PackedColumnParameter if grid.rows > 1 else parameters.ChannelQuantScaleParameter)(**options)
    kind = parameters.PackedvLLMParameter if grid.rows > 1 else parameters.ModelWeightParameter
    return kind(input_dim=1 - output_axis, **options)


def _agreeing(loader: Any, layer: str, name: str) -> Any:
    """Return a loader for a tensor that a fused layer's matrices must agree on. vLLM's would let the last one win."""

    @wraps(loader)  # vLLM reads a loader's name and signature
    def load(param: Any, *arguments: Any, **keywords: Any) -> Any:
        earlier = param.data.clone()
        result = loader(param, *arguments, **keywords)
        if not earlier.is_meta and not has_unread(earlier) and not torch.equal(earlier, param.data):
            raise ValueError(f"the matrices that are fused in {layer} differ in {name}; Octile needs one act-order")
        return result

    return load
