"""vLLM's expert layers: how their tensors are loaded, and handed to `moe`.

vLLM routes the tokens, runs any shared experts and sums over the ranks. It calls each expert's fused gate and up
matrix `w13` and its down matrix `w2`, and stacks each kind of tensor over this rank's experts.

A method's constructor raises `ValueError` for a layer that it cannot run, which leaves the layer to vLLM.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

import octile
from octile import Quant, Quantized, Quantized4
from octile.checkpoints import gpt_oss
from octile.checkpoints.experts import stacked
from octile.checkpoints.scheme import BLOCK, Scheme
from octile.checkpoints.weight_only import WeightOnlyScheme, check_extents, unpack
from octile.compat.vllm.experts_ops import EXPERTS, FIELDS, Experts, ExpertsShape
from octile.compat.vllm.experts_refusals import activation_of, check_layer
from octile.compat.vllm.parameters import HeldFields, loaded, take, take_tensors, unread
from octile.compat.vllm.refusals import check_16_bit_inputs
from octile.compat.vllm.warm_up import most_tokens, warm_up, warm_up_layer
from octile.operands.scale_grid import count_blocks

_STEMS = {"gate_up": "w13_", "down": "w2_"}  # of the names of each matrix's parameters


class _ExpertsMethod(FusedMoEMethodBase):
    """vLLM makes one for each layer. Once loaded, the layer's parameters are the tensors among `Experts`' fields."""

    _codes_name = "weight"
    _takes_biases = True

    def __init__(self, layer: RoutedExperts, config: VllmConfig) -> None:
        super().__init__(layer.moe_config)
        check_layer(layer)
        if self.moe.has_bias and not self._takes_biases:
            raise ValueError("they are quantized and have biases, which Octile reads only from gpt-oss's MXFP4")
        self._activation = activation_of(self.moe)
        self._most_tokens = most_tokens(config)
        self._is_dummy = config.load_config.load_format == "dummy"

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""

    # --- Before loading.

    def create_weights(self, layer: RoutedExperts, weight_loader: Any, **sizes: Any) -> None:
        """Give the layer the parameters that vLLM loads this rank's part of the checkpoint into."""
        hidden, width = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        for stem, rows, depth in (("w13_", 2 * width, hidden), ("w2_", hidden, width)):
            add = partial(_add_parameter, layer, weight_loader, stem)
            self._create_matrix(add, layer.params_dtype, rows, depth, matrices=2 if stem == "w13_" else 1)
            if self.moe.has_bias:
                add("bias", self._unread(layer.params_dtype, rows))

    @abstractmethod
    def _create_matrix(
        self, add: Callable[..., None], dtype: torch.dtype, rows: int, depth: int, matrices: int
    ) -> None:
        """Call `add(name, data, **attributes)` for each tensor of a `[rows, depth]` weight that fuses `matrices`."""

    def _unread(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return unread((self.moe.num_local_experts, *shape), dtype, self._is_dummy)

    def _unread_per_matrix(self, matrices: int) -> Tensor:
        """Return room for one number of each matrix, in the shape that vLLM's loader expects."""
        return self._unread(torch.float32, matrices).squeeze(1)

    # --- After loading.

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        arguments = {"activation": self._activation, **self._take_input_quants(layer)}
        for matrix, stem in _STEMS.items():
            weight = self._take_weight(layer, stem)
            arguments[matrix] = weight.mT if isinstance(weight, Tensor) else weight.T
            arguments[f"{matrix}_bias"] = _take_loaded(layer, f"{stem}bias") if self.moe.has_bias else None
        names = (self._parameter_name(parameter.name) for parameter in FIELDS.parameters)
        self._held = HeldFields(layer, FIELDS.flatten(arguments), names)
        held = Experts(**arguments)
        shape = ExpertsShape.of(held, layer._expert_map, self.moe.experts_per_token, self.moe.in_dtype)
        warm_up_layer(shape, self._most_tokens, held.down.device)

    @abstractmethod
    def _take_weight(self, layer: RoutedExperts, stem: str) -> Tensor | Quantized | Quantized4:
        """Remove one matrix's parameters from the layer, and return the `[E, N, K]` weight that they stand for."""

    def _take_input_quants(self, layer: RoutedExperts) -> dict[str, Any]:
        """Return `Experts.inputs` and `Experts.x_quant`, by name, if they are not None."""
        return {}

    def _parameter_name(self, field: str) -> str:
        """Codes keep the name that they were loaded under, which offloading looks for."""
        matrix = field.removesuffix(".held_codes")
        return _STEMS[matrix] + self._codes_name if matrix in _STEMS else field.replace(".", "_")

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
    ) -> Tensor:
        """vLLM offers the shared experts too, and runs them itself because this method has no `moe_kernel`."""
        y: Tensor = EXPERTS(x, topk_ids, topk_weights.float(), layer._expert_map, *self._held.of(layer))
        return y


def _add_parameter(layer: RoutedExperts, loader: Any, stem: str, name: str, data: Tensor, **attributes: Any) -> None:
    """vLLM's loader cuts a tensor by two attributes: `is_transposed`, and `quant_method`, which is a scale's extent."""
    parameter = torch.nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes, weight_loader=loader)
    layer.register_parameter(stem + name, parameter)


def _take_loaded(layer: RoutedExperts, name: str) -> Tensor:
    return loaded(take(layer, name), name, layer.layer_name)


# --- Floats.


class OctileFloatExpertsMethod(_ExpertsMethod):
    """Experts that the checkpoint holds in floats, and that stay so."""

    def create_weights(self, layer: RoutedExperts, weight_loader: Any, **sizes: Any) -> None:
        @wraps(weight_loader)  # vLLM reads a loader's name, signature and attributes
        def load(param: Any, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
            self._before_loading(layer, param, loaded_weight)
            return weight_loader(param, loaded_weight, *arguments, **keywords)

        super().create_weights(layer, load)

    def _before_loading(self, layer: RoutedExperts, parameter: Tensor, stored: Tensor) -> None:
        if stored.itemsize == 1:  # vLLM would convert the codes, and some models would then skip their scales
            raise ValueError(f"the config leaves {layer.layer_name} in floats, but the checkpoint has {stored.dtype}")

    def _create_matrix(
        self, add: Callable[..., None], dtype: torch.dtype, rows: int, depth: int, matrices: int
    ) -> None:
        add("weight", self._unread(dtype, rows, depth))

    def _take_weight(self, layer: RoutedExperts, stem: str) -> Any:
        weight = take(layer, f"{stem}weight")
        loaded(weight[..., -1], f"{stem}weight", layer.layer_name)  # one column shows a missing matrix
        return weight


# --- 8-bit weights and inputs.


def _dynamic_inputs(scheme: Scheme) -> dict[str, Any]:
    """The hidden values always get a scale for each group. One for a whole row would span the first GEMM's tiles."""
    return {"inputs": Quant(scheme.dtype, group=BLOCK), "x_quant": None if scheme.input_group else Quant(scheme.dtype)}


class OctileAtLoadExpertsMethod(OctileFloatExpertsMethod):
    """Experts that the checkpoint holds in floats. A layer is quantized as soon as its tensors have been read."""

    def __init__(self, layer: RoutedExperts, config: VllmConfig, scheme: Scheme) -> None:
        super().__init__(layer, config)
        self._scheme = scheme
        # vLLM then gives the floats memory for one layer at a time. gpt-oss, which is the model with biases, copies
        # into its parameters without their loader, and a copy to the meta device would be lost.
        self.uses_meta_device = not self.moe.has_bias

    def create_weights(self, layer: RoutedExperts, weight_loader: Any, **sizes: Any) -> None:
        if not self.uses_meta_device:
            return super().create_weights(layer, weight_loader)
        with torch.device("meta"):
            super().create_weights(layer, weight_loader)
        initialize_online_processing(layer)

    def _before_loading(self, layer: RoutedExperts, parameter: Tensor, stored: Tensor) -> None:
        super()._before_loading(layer, parameter, stored)
        if self.uses_meta_device and not parameter.is_meta:
            _mark_unread_once(parameter)

    def _take_weight(self, layer: RoutedExperts, stem: str) -> Quantized:
        if self.uses_meta_device and not self._is_dummy:
            _mark_unread_once(getattr(layer, f"{stem}weight"))
        weight: Tensor = super()._take_weight(layer, stem)
        quant = Quant(self._scheme.dtype)
        warm_up(lambda: octile.quantize(weight.to("meta"), quant), weight.device)  # so that a pack has this kernel
        return octile.quantize(weight, quant)

    def _take_input_quants(self, layer: RoutedExperts) -> dict[str, Any]:
        return _dynamic_inputs(self._scheme)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if layer.w2_weight.dtype != self._scheme.dtype:  # vLLM calls this again when the whole model is loaded
            super().process_weights_after_loading(layer)
            layer.w13_weight.weight_loader = layer.w2_weight.weight_loader = partial(_skip_other_ranks, layer)


def _skip_other_ranks(
    layer: RoutedExperts, param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: int, **others: Any
) -> bool:
    """The loader of a layer that has been quantized. The checkpoint may go on with the experts of other ranks."""
    if layer.expert_map_manager.map_global_to_local(expert_id) >= 0:
        raise ValueError(f"{layer.layer_name} is quantized already, and cannot load expert {expert_id} again")
    return False


def _mark_unread_once(parameter: Tensor) -> None:
    """vLLM gives a parameter of the meta device memory that holds anything, just before it loads the first part."""
    if not vars(parameter).get("is_marked"):
        vars(parameter)["is_marked"] = True
        parameter.data.fill_(math.nan)


class OctileExpertsMethod(_ExpertsMethod):
    """Experts that the checkpoint holds in 8 bits, with 8-bit inputs.

    Args:
        scale_name: What the checkpoint calls a weight's scale.
    """

    _takes_biases = False

    def __init__(self, layer: RoutedExperts, config: VllmConfig, scheme: Scheme, scale_name: str) -> None:
        super().__init__(layer, config)
        self._scheme, self._scale_name = scheme, scale_name
        if scheme.strategy == "block" and (width := self.moe.intermediate_size_per_partition) % BLOCK:
            raise ValueError(f"their scales are in blocks of {BLOCK}, and a rank's part of their width is {width}")

    def _create_matrix(
        self, add: Callable[..., None], dtype: torch.dtype, rows: int, depth: int, matrices: int
    ) -> None:
        strategy = self._scheme.strategy
        add("weight", torch.empty(self.moe.num_local_experts, rows, depth, dtype=self._scheme.dtype))
        grid = (count_blocks(rows, BLOCK), count_blocks(depth, BLOCK)) if strategy == "block" else (rows, 1)
        scale = self._unread_per_matrix(matrices) if strategy == "tensor" else self._unread(torch.float32, *grid)
        add(self._scale_name, scale, quant_method=strategy)
        if self._scheme.static_input:
            add("input_scale", self._unread(torch.float32))

    def _take_weight(self, layer: RoutedExperts, stem: str) -> Quantized:
        codes, scale = take(layer, f"{stem}weight"), _take_loaded(layer, stem + self._scale_name)
        if self._scheme.strategy == "tensor":  # gates and ups keep their own scales, so no weight is rounded again
            scale = scale.view(len(codes), -1, 1)
            scale = scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)
        return Quantized(codes, scale, (BLOCK, BLOCK) if self._scheme.strategy == "block" else None)

    def _take_input_quants(self, layer: RoutedExperts) -> dict[str, Any]:
        if not self._scheme.static_input:
            return _dynamic_inputs(self._scheme)
        # All experts read the same codes of x, and the largest of their scales clips nothing.
        x, hidden = (_take_loaded(layer, f"{stem}input_scale").max() for stem in _STEMS.values())
        return {"inputs": Quant(self._scheme.dtype, scale=hidden), "x_quant": Quant(self._scheme.dtype, scale=x)}


# --- Quantized weights under 16-bit inputs.


class OctileWeightOnlyExpertsMethod(_ExpertsMethod):
    """Experts with 4-bit or 8-bit weights and 16-bit inputs."""

    _takes_biases = False

    def __init__(self, layer: RoutedExperts, config: VllmConfig, scheme: WeightOnlyScheme) -> None:
        super().__init__(layer, config)
        self._scheme, self._codes_name = scheme, scheme.codes.name
        check_16_bit_inputs("an expert", scheme.format, layer.params_dtype)
        if scheme.reordered:
            raise ValueError("they are in act-order, so each would need its own order of the input's columns")
        check_extents(scheme, "gate_proj", self._width, self.moe.hidden_dim)
        check_extents(scheme, "down_proj", self.moe.hidden_dim, self._width)

    @property
    def _width(self) -> int:
        """Of this rank's part of an expert."""
        return int(self.moe.intermediate_size_per_partition)

    def _create_matrix(
        self, add: Callable[..., None], dtype: torch.dtype, rows: int, depth: int, matrices: int
    ) -> None:
        scheme, count = self._scheme, self.moe.num_local_experts
        for grid in scheme.grids:
            data = self._unread(grid.dtype or dtype, *grid.shape(rows, depth))
            add(grid.name, data, is_transposed=grid.transposed, quant_method="group" if grid.columns else "channel")
        if scheme.global_divisor:
            add(scheme.global_divisor, self._unread_per_matrix(matrices), quant_method="tensor")
        if scheme.group_index:
            add(scheme.group_index, unread((count, depth), torch.int32))
        if scheme.shape_record:
            add(scheme.shape_record, torch.empty(count, 2, dtype=torch.int64))

    def _take_weight(self, layer: RoutedExperts, stem: str) -> Quantized | Quantized4:
        tensors = take_tensors(self._scheme, layer, layer.layer_name, stem)
        first_column = self.moe.tp_rank * self._width if stem == "w2_" else 0
        # Unpacking takes several times a weight's memory, so it is done for one expert at a time.
        experts = (dict(zip(tensors, each, strict=True)) for each in zip(*tensors.values(), strict=True))
        return stacked([unpack(self._scheme, each, layer.layer_name, first_column).weight for each in experts])


class OctileGptOssExpertsMethod(OctileWeightOnlyExpertsMethod):
    """gpt-oss's MXFP4. Its loader gives each rank whole groups of the width, so the last ranks' parts end in zeros."""

    weight_dtype = "gpt_oss_mxfp4"  # the model's loader asks
    _takes_biases = True

    @property
    def _width(self) -> int:
        return count_blocks(self.moe.intermediate_size_per_partition, gpt_oss.GROUP) * gpt_oss.GROUP

    def maybe_roundup_sizes(self, hidden_size: int, *others: Any) -> tuple[int, int]:
        return hidden_size, self._width

    def create_weights(self, layer: RoutedExperts, weight_loader: Any, **sizes: Any) -> None:
        super().create_weights(layer, weight_loader)
        stored = max(self.moe.intermediate_size - self.moe.tp_rank * self._width, 0)
        for grid in self._scheme.grids:
            getattr(layer, f"w13_{grid.name}").data[:, 2 * stored :] = 0
            getattr(layer, f"w2_{grid.name}").data[..., stored // (grid.columns or 1) :] = 0
        layer.w13_bias.data[:, 2 * stored :] = 0
