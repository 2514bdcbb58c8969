"""Kernel arguments. Their Python types alone decide a kernel's signature; no value is ever specialized unasked.

| Python | In the kernel |
|---|---|
| `int`, `Int64`, `float` | int32, int64, fp32 |
| `torch.Tensor`, `Counter` | a pointer |
| `Aligned` | its value, with a promise |
| `TensorMap` | a TMA descriptor |
| `None`, `Const` | a compile-time constant |
| a tuple or NamedTuple | the same, nested |
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch


class Int64(int):
    __slots__ = ()


@dataclass(frozen=True)
class Const:
    value: Hashable


@dataclass(slots=True)
class Aligned:
    """An integer or a tensor's address that the compiler may take to be a multiple of `multiple`."""

    value: int | torch.Tensor
    multiple: int


class Counter:
    """Stands for a pointer to an int32 that the kernel finds at zero and must leave at zero."""


@dataclass(frozen=True)
class Box:
    """The block that one TMA copy moves."""

    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """An array as TMA sees it, slowest axis first. The last axis is contiguous; the others have strides in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: Box


def flatten(arguments: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """Append the run-time values to `values`, and return the kinds: all of the arguments that a compilation sees."""
    kinds: list[Any] = [type(arguments)]
    for argument in arguments:
        kind: Any = type(argument)
        if kind is Aligned:
            kinds.append((Aligned, argument.multiple, flatten((argument.value,), values)[1]))
        elif kind is int or kind is Int64 or kind is float or kind is Counter:
            kinds.append(kind)
            values.append(argument)
        elif argument is None or kind is Const:
            kinds.append(argument)
        elif isinstance(argument, tuple):
            kinds.append(flatten(argument, values))
        elif kind is TensorMap:
            kinds.append(argument.box)
            values.append(argument)
        else:
            kinds.append(argument.dtype)
            values.append(argument.data_ptr())
    return tuple(kinds)


def rebuild(kind: type, items: list[Any]) -> tuple[Any, ...]:
    """A tuple or a NamedTuple of the given type."""
    return tuple(items) if kind is tuple else kind(*items)


def constants(config: tuple[Any, ...]) -> tuple[Any, ...]:
    return rebuild(type(config), list(map(Const, config)))


def unwrap(argument: Any, constant: Callable[[Any], Any]) -> Any:
    """An argument as Triton's own launchers take it."""
    if isinstance(argument, tuple):
        return rebuild(type(argument), [unwrap(item, constant) for item in argument])
    if isinstance(argument, Aligned):
        return unwrap(argument.value, constant)
    if isinstance(argument, Const):
        return constant(argument.value)
    return int(argument) if isinstance(argument, Int64) else argument
