"""Scalars as other libraries' C++ bindings take them: from Python, from NumPy, or as tensors of one value.

Those bindings also turn a bool into a number and a number into a bool. Here either is a `TypeError`, because it means
that positional arguments are in another function's order.
"""

from typing import Any

import numpy as np
import torch

_ARRAYS = (np.generic, np.ndarray, torch.Tensor)


def _plain(name: str, value: Any, kinds: tuple[type, ...], wanted: str) -> Any:
    """Return the value as one of Python's `kinds`. Reading a tensor on a GPU waits for it."""
    if isinstance(value, _ARRAYS):
        if any(size != 1 for size in value.shape):
            raise TypeError(f"{name} must be {wanted}, not an array of shape {list(value.shape)}")
        value = value.item()
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    return value


def number(name: str, value: Any) -> Any:
    """Return a float or an int, or None for None."""
    if value is None or type(value) is float:
        return value
    return _plain(name, value, (float, int, torch.SymFloat, torch.SymInt), "a number")


def number_or_off(name: str, value: Any) -> Any:
    """Return a number, or 0 for None and for False, which is what `self.training and p` gives."""
    return 0.0 if value is None or value is False else number(name, value)


def integer(name: str, value: Any) -> Any:
    """Return an int, or None for None."""
    if value is None or type(value) is int:
        return value
    return _plain(name, value, (int, torch.SymInt), "an int")


def flag(name: str, value: Any) -> Any:
    """Return a bool. None, 0 and 1 stand for one."""
    if value is True or value is False or isinstance(value, torch.SymBool):
        return value
    value = 0 if value is None else _plain(name, value, (bool, int), "a bool")
    if value not in (0, 1):
        raise TypeError(f"{name} must be a bool, not the int {value}")
    return bool(value)


def length_hint(name: str, value: Any) -> Any:
    """Return an int, or None where reading it would break a trace or a graph capture. No result depends on a hint."""
    if isinstance(value, _ARRAYS) and torch.compiler.is_compiling():
        return None
    if isinstance(value, torch.Tensor) and (
        value.is_meta or (value.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return None
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        value = value.long()  # the maximum of a float mask's row sums
    return integer(name, value)
