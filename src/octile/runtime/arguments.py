"""Kernel arguments. Their Python types alone decide a kernel's signature; no value is ever specialized unasked.

| Python | In the kernel |
|---|---|
| `int`, `Int64`, `float`, `Float64` | int32, int64, fp32, fp64 |
| `torch.Tensor`, `Counters` | a pointer |
| `Aligned` | its value, with a promise |
| `TensorMap` | a TMA descriptor |
| `None`, `Const` | a compile-time constant |
| a tuple or NamedTuple | the same, nested |

An address must never travel as a number: only pointers and descriptors are safe to bind anew.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from octile.runtime.plans.slots import Slot, example_of, fixed, retyped


class _Typed:
    """A number whose class gives its type in the kernel. A slot stays one, with an example of that class."""

    __slots__ = ()

    def __new__(cls, value: Any) -> Any:
        return retyped(value, cls) if type(value) is Slot else super().__new__(cls, value)  # type: ignore[call-arg]


class Int64(_Typed, int):
    __slots__ = ()


class Float64(_Typed, float):
    __slots__ = ()


@dataclass(frozen=True)
class Const:
    value: Hashable

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", fixed(self.value))


@dataclass(slots=True)
class Aligned:
    """An integer or a tensor's address that the compiler may take to be a multiple of `multiple`."""

    value: int | torch.Tensor
    multiple: int


class Counters(_Typed, int):
    """Stands for a pointer to so many int32s, which the kernel finds at zero and must leave at zero."""

    __slots__ = ()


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
    copied: tuple[int, ...] | None = None  # the box on all axes but the last, if it is not the one compiled for


_NUMBERS = frozenset((int, Int64, float, Float64, Counters))


def flatten(arguments: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """Append the run-time values to `values`, and return the kinds: all of the arguments that a compilation sees."""
    kinds: list[Any] = [type(arguments)]
    for argument in arguments:
        kind: Any = type(example_of(argument))
        if kind is Aligned:
            value = argument.value
            is_number = isinstance(value, int)
            kinds.append((Aligned, argument.multiple, type(example_of(value)) if is_number else value.dtype))
            values.append(value if is_number else value.data_ptr())
        elif kind in _NUMBERS:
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


def unwrap(argument: Any, special: Mapping[type, Callable[[Any], Any]]) -> Any:
    """An argument as Triton's own launchers take it. `special` says what becomes of the types on which they differ."""
    if isinstance(argument, tuple):
        return rebuild(type(argument), [unwrap(item, special) for item in argument])
    if isinstance(argument, Aligned):
        return unwrap(argument.value, special)
    return special[type(argument)](argument) if type(argument) in special else argument
