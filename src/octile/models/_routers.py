"""The layers that choose among experts. They stay floats: they are small, and a rounding error changes the choice."""

from typing import Any

from torch import nn

from octile import Quantized
from octile.models._experts import Experts, is_experts

_NAMES = ("gate", "router")  # all that transformers gives to the module beside its experts


def routers_in(module: nn.Module) -> set[nn.Module]:
    """Return each router, and every layer inside one."""
    blocks = (each for each in module.modules() if any(map(_is_any_experts, each.children())))
    routers = (child for block in blocks for name, child in block.named_children() if name in _NAMES)
    return {layer for router in routers for layer in router.modules()}


def _is_any_experts(layer: nn.Module) -> bool:
    return is_experts(layer) or isinstance(layer, Experts)


def accept_quantized_state(router: nn.Module) -> None:
    """Let a `torch.nn.Linear` load the state of an 8-bit `Linear`, which Octile 0.1.0 made of such a router."""
    if type(router) is nn.Linear:
        router.register_load_state_dict_pre_hook(_dequantize_state)


def _dequantize_state(router: nn.Linear, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Pickles name this function."""
    if f"{prefix}codes" in state and f"{prefix}scale" in state:
        weight = Quantized(state.pop(f"{prefix}codes"), state.pop(f"{prefix}scale")).dequantize()
        state[f"{prefix}weight"] = (weight * state.pop(f"{prefix}smooth", 1.0)).to(router.weight.dtype)
        if f"{prefix}bias" in state:
            state[f"{prefix}bias"] = state[f"{prefix}bias"].to(router.weight.dtype)
