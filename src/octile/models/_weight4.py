"""A 4-bit weight as part of a module: it follows the module's device, and is in its `state_dict`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from octile import Quantized4
from octile.operands.quantized4 import mapped

_ARGUMENTS = "codes", "scale", "zero", "global_scale"


class Weight4(nn.Module):
    """Holds a copy of a weight. A buffer would put the kernels' order into files, so the state is what `unpack` gives.

    Each key starts with the format, because tensors of the same shapes mean other values in another format.
    """

    def __init__(self, weight: Quantized4, device: torch.device) -> None:
        super().__init__()
        codes, scale, zero, global_scale = weight.to(device).unpack()
        global_scale = None if global_scale is None else torch.as_tensor(global_scale, device=device).float()
        self.value = Quantized4(codes, scale, format=weight.format, zero=zero, global_scale=global_scale)

    def extra_repr(self) -> str:
        return f"format={self.value.format!r}, group={self.value.group}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Weight4":
        self.value = mapped(self.value, fn)
        return self

    def _key(self, argument: str) -> str:
        return f"{self.value.format}_{argument}"

    def _unpacked(self) -> nn.Module:
        """A module with the state as its buffers, through which PyTorch saves, checks and loads it as usual."""
        module = nn.Module()
        for argument, tensor in zip(_ARGUMENTS, self.value.unpack(), strict=True):
            if isinstance(tensor, torch.Tensor):
                module.register_buffer(self._key(argument), tensor)
        return module

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._unpacked()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
        unpacked = self._unpacked()
        unpacked._load_from_state_dict(state, prefix, metadata, *others)
        arguments: dict[str, Any] = {name: getattr(unpacked, self._key(name), None) for name in _ARGUMENTS}
        loaded = Quantized4(**arguments, format=self.value.format)
        if metadata.get("assign_to_params_buffers"):
            self.value = loaded
            return
        for name, held in vars(self.value).items():  # in place, since a CUDA graph may have the addresses
            if isinstance(held, torch.Tensor):
                held.copy_(getattr(loaded, name))
