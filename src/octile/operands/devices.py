"""Moving an operand to another device."""

import dataclasses
from typing import Any, TypeVar

import torch

_Operand = TypeVar("_Operand")


def moved(operand: _Operand, device: Any) -> _Operand:
    return dataclasses.replace(operand, **tensors_moved(operand, device))  # type: ignore[type-var]


def tensors_moved(operand: Any, device: Any) -> dict[str, torch.Tensor]:
    """The fields that are tensors, on that device."""
    if isinstance(device, torch.dtype):
        raise TypeError(f"{type(operand).__name__}.to takes a device, not {device}: its dtypes are part of its meaning")
    return {name: x.to(device=device) for name, x in vars(operand).items() if isinstance(x, torch.Tensor)}
