"""Checks that operands and operations share. Each message names the argument, what it was and what would do."""

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
NUMBER_OR_TENSOR = (int, float, torch.SymInt, torch.SymFloat, torch.Tensor)
INT_OR_TENSOR = (int, torch.SymInt, torch.Tensor)
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_Tensors = TypeVar("_Tensors")
WRITTEN = "written"
Written = Annotated[_Tensors, WRITTEN]  # marks an argument whose tensors an operation writes
FOR_BACKWARD = "for backward"
ForBackward = Annotated[bool, FOR_BACKWARD]  # marks a flag that only a backward pass reads


def listing(options: Collection[Any]) -> str:
    *others, last = map(repr, options)
    return f"{', '.join(others)} or {last}" if others else last


def check_type(name: str, value: Any, kind: Any, wanted: str, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be {wanted}{' or None' if optional else ''}, not {type(value).__name__}")


def check_int(name: str, value: Any, least: int = INT64_MIN, most: int = INT64_MAX) -> None:
    """By default, the range is all that an operator can take."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be an int from {least} to {most}, not {value}")


def check_number(name: str, value: Any) -> None:
    """Check that an operator can take the value as a float."""
    check_type(name, value, (int, float, torch.SymInt, torch.SymFloat), "a number")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must be a number that a float can hold, not an int of {value.bit_length()} bits")


def check_choice(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {listing(options)}, not {value!r}")


def one_of(*options: Any) -> Callable[[str, Any], None]:
    """`check_choice`, as a note on an argument's annotation."""
    return partial(check_choice, options=options)


def check_dtype(name: str, dtype: torch.dtype, options: Collection[torch.dtype]) -> None:
    if dtype not in options:
        raise TypeError(f"{name} must be {listing(options)}, not {dtype}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_broadcasts(name: str, shape: Sequence[int], target: Sequence[int], described: str) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {described} {list(target)}, but has shape {list(shape)}")


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be a positive int, not {type(value).__name__}")
    if not 1 <= value <= INT64_MAX:
        raise ValueError(f"{name} must be a positive int that fits in int64, not {value}")


def checked_extents(name: str, value: Any, axes: Sequence[str]) -> tuple[int, ...]:
    """One positive int for each axis, as a tuple."""
    wanted = f"({', '.join(axes)})"
    check_type(name, value, (tuple, list), f"a tuple {wanted}")
    if len(value) != len(axes):
        raise ValueError(f"{name} must be a tuple {wanted}, not {value!r}")
    for axis, extent in zip(axes, value, strict=True):
        check_positive(f"{name}'s {axis}", extent)
    return tuple(value)


def check_same_device(tensors: Mapping[str, torch.Tensor | None]) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other} but {first} is on {device}; all must be on one device")


def checks_values(device: torch.device) -> bool:
    """Whether to read index tensors and check them. On a GPU that costs a synchronisation, so it is opt-in."""
    if device.type != "cuda":
        return device.type != "meta"
    return os.environ.get("OCTILE_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()


def check_eps(name: str, eps: float) -> None:
    if not 0 <= eps <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {eps}, but must be at least 0 and fit in fp32")
