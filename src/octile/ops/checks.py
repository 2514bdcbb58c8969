"""Argument checks that every operation needs. Each message names the argument, what it was and what would do."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def listing(options: Collection[Any]) -> str:
    *others, last = map(repr, options)
    return f"{', '.join(others)} or {last}" if others else last


def check_type(name: str, value: Any, kind: Any, wanted: str, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be {wanted}{' or None' if optional else ''}, not {type(value).__name__}")


def check_choice(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {listing(options)}, not {value!r}")


def check_dtype(name: str, dtype: torch.dtype, options: Collection[torch.dtype]) -> None:
    if dtype not in options:
        raise TypeError(f"{name} must be {listing(options)}, not {dtype}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_same_device(tensors: Mapping[str, torch.Tensor | None]) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other} but {first} is on {device}; all must be on one device")


def checks_values(device: torch.device) -> bool:
    """Whether to read index tensors and check them. On a GPU that costs a synchronisation, so it is opt-in."""
    if device.type != "cuda":
        return True
    return os.environ.get("OCTILE_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()
