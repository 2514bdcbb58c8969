"""What all of Octile's methods for vLLM's linear layers share."""

import re
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear

from octile.compat.vllm import fusion
from octile.compat.vllm.warm_up import Shape, most_tokens, warm_up_layer

# A decoder's own MLP. Vision towers and shared experts have other names, and run outside the compiled graph.
_DECODER_GATE_UP = re.compile(r"layers\.\d+\.mlp\.gate_up_proj$")


class LinearMethod(LinearMethodBase):
    """vLLM makes one for each layer."""

    def __init__(self, config: VllmConfig) -> None:
        self._most_tokens = most_tokens(config)
        self._is_compiled = fusion.runs_passes(config.compilation_config)
        self._fuses_swiglu = self._is_compiled and _shows_swiglu(config)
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
        layer.weight_block_size = None
        self._create_parameters(layer, attributes["weight_loader"])

    @abstractmethod
    def _create_parameters(self, layer: LinearBase, loader: Any) -> None: ...

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.ndim == 2:
            return self._multiply(layer, x, bias)
        return self._multiply(layer, x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], sum(layer.logical_widths))

    @abstractmethod
    def _multiply(self, layer: LinearBase, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's output for `[tokens, K]` inputs."""

    def _feeds_swiglu(self, layer: LinearBase) -> bool:
        """Whether `fusion` can be expected to find SwiGLU over this layer's two halves."""
        has_halves = layer.logical_widths == [layer.output_size_per_partition // 2] * 2
        return self._fuses_swiglu and has_halves and bool(_DECODER_GATE_UP.search(layer.prefix))

    def _warm_up(self, shape: Shape, device: torch.device) -> None:
        warm_up_layer(shape, self._most_tokens, device)


def _shows_swiglu(config: VllmConfig) -> bool:
    is_swiglu = getattr(config.model_config.hf_text_config, "hidden_act", None) == "silu"
    is_opaque = config.compilation_config.is_custom_op_enabled("silu_and_mul")
    return is_swiglu and not is_opaque and config.lora_config is None


def adds_bias(layer: LinearBase) -> bool:
    """Whether `apply` is given a bias. Of the ranks that each hold a part of K, only the first adds it."""
    is_later_part = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return layer.bias is not None and not layer.skip_bias_add and not is_later_part
