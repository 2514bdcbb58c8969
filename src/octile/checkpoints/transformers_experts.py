"""How a module of transformers' experts interface holds its weights, and what it computes with them."""

import inspect
from typing import NamedTuple

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from octile.checkpoints.activation_reader import read_activation
from octile.operands.gated import Gated

_UNDERSTOOD = ("experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate")
# Each flag of the decorator becomes an attribute. Releases add flags, and any of them may change the result.
_OTHER_FLAGS = tuple(
    (name, parameter.default)
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in _UNDERSTOOD
)


class Projection(NamedTuple):
    """One of the two GEMMs of all experts."""

    name: str  # the weight's attribute, with which those of its bias and scales begin
    weight: torch.Tensor  # as it is stored: [E, N, K], or [E, K, N] if the module `is_transposed`
    bias: torch.Tensor | None


def read_projections(experts: nn.Module) -> tuple[Projection, Projection]:
    """Return the first projection, which is gated or not, and the down projection."""
    first, down = (
        Projection(name, getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None)
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    )
    return first, down


def checked_activation(experts: nn.Module, dtype: torch.dtype) -> Gated | str:
    """Return the `activation` with which `moe` equals the module, or raise `ValueError` with what prevents that."""
    for flag, default in _OTHER_FLAGS:
        if getattr(experts, flag, default) != default:
            raise ValueError(f"it sets `{flag}`")
    name = "_apply_gate" if experts.has_gate else "act_fn"
    try:
        activation = read_activation(getattr(experts, name), dtype)
    except ValueError as error:
        raise ValueError(f"its `{name}` is unknown: {error}") from error
    interleaved = activation.interleaved if isinstance(activation, Gated) else None
    if interleaved != (not experts.is_concatenated if experts.has_gate else None):
        raise ValueError(f"its `{name}` contradicts its `has_gate` or `is_concatenated`")
    return activation
