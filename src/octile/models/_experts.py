"""An 8-bit or 4-bit stand-in for a module of transformers' experts interface."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from octile import Gated, Quant, moe
from octile.models._quantized_layer import FormatName, QuantizedLayer
from octile.operands.checks import FLOATS

if TYPE_CHECKING:
    from octile.checkpoints.transformers_experts import Projection

_INPUT_GROUP = 128  # a scale for each token would span the tiles of `moe`'s first GEMM, which costs more


def is_experts(layer: nn.Module) -> bool:
    """Whether transformers' decorator has given the layer its experts interface."""
    return hasattr(layer, "_apply_gate") and hasattr(layer, "is_transposed")


class Source(NamedTuple):
    """Float experts. Those of two modules are equal if they tie their parameters, and so are copied once."""

    projections: tuple["Projection", "Projection"]
    transposed: bool
    activation: Gated | str


def source_of(experts: Any) -> Source:
    """Return what `Experts` copies, or raise `ValueError` with the reason why a copy would not equal the module."""
    from octile.checkpoints import transformers_experts  # it imports transformers, which is optional

    if type(experts).forward.__globals__["__name__"] != "transformers.integrations.moe":
        raise ValueError("its class has a `forward` of its own")
    projections = transformers_experts.read_projections(experts)
    tensors = [each for projection in projections for each in (projection.weight, projection.bias) if each is not None]
    if any(type(each) is not nn.Parameter or each.dtype not in FLOATS for each in tensors):
        raise ValueError("its weights are quantized, sharded or parametrized already")
    if tensors[0].is_meta and "forward" in vars(experts):  # accelerate's wrapper fetches them for each call
        raise ValueError("its weights are offloaded")
    activation = transformers_experts.checked_activation(experts, tensors[0].dtype)
    return Source(projections, experts.is_transposed, activation)


class Experts(nn.Module):
    """A copy of some experts in 8 bits, or with their weights in 4. It is called as they are, and is forward-only.

    Pickles name this class and its attributes.
    """

    def __init__(self, source: Source, weights: FormatName, group: int | None) -> None:
        super().__init__()
        self.format, self.group, self.activation = weights, group, source.activation
        self.num_experts = len(source.projections[0].weight)
        self.float_names, self.float_transposed = [each.name for each in source.projections], source.transposed
        self.gate_up, self.down = (self._quantized(each.weight, each.bias) for each in source.projections)

    def _quantized(self, weight: torch.Tensor, bias: torch.Tensor | None) -> QuantizedLayer:
        return QuantizedLayer(weight.mT if self.float_transposed else weight, bias, self.format, self.group)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        gate_up, down = self.gate_up, self.down
        return moe(
            gate_up.float_input(hidden_states),
            gate_up.weight.T,
            down.weight.T,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            inputs=None if gate_up.bits == 4 else Quant(gate_up.codes.dtype, group=_INPUT_GROUP),
            out_dtype=hidden_states.dtype,
        )

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.activation!r}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Quantize float experts as they are loaded: those of a model that Octile 0.1.0 swapped were saved so."""
        for child, name in zip(("gate_up", "down"), self.float_names, strict=True):
            if prefix + name in state:
                layer = self._quantized(state.pop(prefix + name), state.pop(f"{prefix}{name}_bias", None))
                state.update(layer.state_dict(prefix=f"{prefix}{child}."))
        super()._load_from_state_dict(state, prefix, *others)
