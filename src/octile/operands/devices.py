"""Moving an operand to another device."""

import dataclasses
from typing import Any, TypeVar

import torch

_Operand = TypeVar("_Operand")


def moved(operand: _Operand, device: Any) -> _Operand:
    if isinstance(device, torch.dtype):
        raise TypeError(f"{type(operand).__name__}.to takes a device, not {device}: its dtypes are part of its meaning")
    tensors = {name: x.to(device=device) for name, x in vars(operand).items() if isinstance(x, torch.Tensor)}
    return dataclasses.replace(operand, **tensors)  # type: ignore[type-var]
