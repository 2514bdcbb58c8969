"""Kinds of `Quant`, poisoned outputs for them, and tracing the call that fills one."""

from typing import Any, NamedTuple

import torch

import octile
from support.gemm import guarded_matrix
from support.guards import Guarded, amid_poison, poisoned_allocations
from support.machine import DEVICE, rounded_rightly_here
from support.quant_oracle import LARGEST_CODE


class Form(NamedTuple):
    """A `Quant` for rows of any width. On a GPU each is another compilation of each kernel that it meets."""

    dtype: torch.dtype = torch.int8
    group: int | None = None
    static: Any = None  # "float" or "tensor"
    smooth: bool = False
    rounding: str = "nearest"
    scale_dtype: torch.dtype = torch.float32

    def quant(self, columns):
        dtype = rounded_rightly_here(self.dtype)
        scale = 1.7 / LARGEST_CODE[dtype]  # so that some values of unit variance saturate
        return octile.Quant(
            dtype,
            smooth=amid_poison(4 ** (torch.rand(columns, device=DEVICE) * 2 - 1)) if self.smooth else None,
            scale={None: None, "float": scale, "tensor": torch.full((), scale, device=DEVICE)}[self.static],
            group=self.group,
            rounding=self.rounding,
            scale_dtype=rounded_rightly_here(self.scale_dtype),
        )


PER_ROW = Form()
STATIC = Form(static="tensor")


class GuardedQuantized:
    """A poisoned `.quantized` for `quant` to fill. Its scales have guards between them too."""

    def __init__(self, shape, quant, order="r"):
        self.parts = [guarded_matrix(shape, quant.dtype, order)]
        scale = quant.scale
        if scale is None:
            groups = -(-shape[-1] // quant.group) if quant.group else 1
            self.parts.append(Guarded((*shape[:-1], groups + 1), quant.scale_dtype, lambda padded: padded[..., :-1]))
            scale = self.parts[1].tensor
        scale = torch.as_tensor(scale, device=DEVICE)
        self.quantized = octile.Quantized(self.parts[0].tensor, scale, quant.group and (1, quant.group))

    def assert_guards_intact(self):
        for part in self.parts:
            part.assert_guards_intact()


def run_traced(function, *arguments, backend, **options):
    """The result, in poisoned memory if Octile allocates it, and the call's one entry in `trace()`."""
    with octile.trace() as calls, poisoned_allocations():
        result = function(*arguments, backend=backend, **options)
    (call,) = calls
    assert backend in (None, call.backend)
    return result, call


def in_two_passes(call):
    return "two passes" in call.reason


def tensors_of(result):
    """A result as a flat tuple of tensors."""
    if isinstance(result, tuple):
        return tuple(tensor for part in result for tensor in tensors_of(part))
    return (result.data, result.scale) if isinstance(result, octile.Quantized) else (result,)
