"""A checked `Quant` and a checked activation, in the one form that every back end reads."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from octile.kernels.common.types import Function


class Quantizing(NamedTuple):
    """The request to quantize a call's `out`, which then holds the codes and gives their dtype."""

    scale: torch.Tensor  # static: one element, to read. Dynamic: `[batch, rows, groups]`, to write; any strides
    static: bool
    smooth: torch.Tensor | None  # [columns], any stride
    group: int | None  # columns that share a dynamic scale; None if a whole row does
    truncate: bool


class Gate(NamedTuple):
    """All of a `Gated` but its function. Kernels compile these in."""

    interleaved: bool
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0


class Activation(NamedTuple):
    name: str  # of a built-in elementwise function, or "custom"
    kernel: Function = None  # a custom one's @triton.jit function
    reference: Callable[[torch.Tensor], torch.Tensor] | None = None  # and its reference function in PyTorch
    gate: Gate | None = None  # if the function applies to half of the columns, which then multiply the other half

    @property
    def label(self) -> str:
        """Its part of a kernel's name."""
        if self.gate is None:
            return self.name
        if self == SWIGLU:
            return "swiglu"
        terms = [name for name, default in Gate._field_defaults.items() if getattr(self.gate, name) != default]
        return "_".join(("gated", self.name, "pairs" if self.gate.interleaved else "halves", *terms))


SWIGLU = Activation("silu", gate=Gate(interleaved=True))
