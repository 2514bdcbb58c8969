"""A checked `Quant`, in the one form that every back end reads."""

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


class Activation(NamedTuple):
    name: str  # of a built-in one, or "custom"
    kernel: Function = None  # a custom one's @triton.jit function
    reference: Callable[[torch.Tensor], torch.Tensor] | None = None  # and its reference function in PyTorch
