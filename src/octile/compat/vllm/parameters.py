"""A layer's parameters: those that a checkpoint is loaded into, and those that hold its weight afterwards."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from octile.checkpoints.weight_only import WeightOnlyScheme

# What an integer parameter holds until it is loaded, as a float one holds NaN. The word is no group's index, and as
# zero points it swings from one extreme to the other. The byte is e8m0's NaN.
_UNREAD = {torch.int32: 0x0FF0F00F, torch.uint8: 255}


def unread(shape: Sequence[int], dtype: torch.dtype, is_dummy: bool = False) -> Tensor:
    """Return a tensor that shows which of its values were never loaded.

    Args:
        is_dummy: Gives zeros instead, for vLLM's dummy loader, which leaves integers as they are.
    """
    return torch.full(shape, 0 if is_dummy else _UNREAD.get(dtype, math.nan), dtype=dtype)


def has_unread(tensor: Tensor) -> bool:
    is_unread = ~tensor.float().isfinite() if tensor.is_floating_point() else tensor == _UNREAD[tensor.dtype]
    return bool(is_unread.any())


def loaded(tensor: Tensor, name: str, layer_name: str) -> Tensor:
    """Return a tensor that began as `unread`, or refuse it. vLLM misses what a quantized checkpoint lacks."""
    if has_unread(tensor):
        raise ValueError(f"the checkpoint lacks {name} for all or part of {layer_name}, or it is not finite")
    return tensor


def take(layer: Module, name: str) -> Tensor:
    """Remove a parameter from its layer, so that its memory is freed with the tensor that this returns."""
    tensor: Tensor = getattr(layer, name).data
    delattr(layer, name)
    return tensor


def take_tensors(scheme: WeightOnlyScheme, layer: Module, layer_name: str, stem: str = "") -> dict[str, Tensor]:
    """`take` all of a scheme's parameters, whose names begin with `stem`, and return those that `unpack` reads."""
    checked = filter(None, [*(grid.name for grid in scheme.grids if grid is not scheme.codes), scheme.global_divisor])
    tensors = {name: loaded(take(layer, stem + name), stem + name, layer_name) for name in checked}
    tensors[scheme.codes.name] = take(layer, stem + scheme.codes.name)
    if scheme.group_index and not has_unread(groups := take(layer, stem + scheme.group_index)):
        tensors[scheme.group_index] = groups  # only act-order needs it
    if scheme.shape_record:
        take(layer, stem + scheme.shape_record)
    return tensors


class HeldFields:
    """An operator's arguments, with each tensor among them held as a parameter of a layer.

    As parameters they are inputs of vLLM's graphs, and offloading can move them.

    Args:
        names: One for each field. Those of constants are not used.
    """

    def __init__(self, layer: Module, fields: Sequence[Any], names: Iterable[str]) -> None:
        self._names = [name if isinstance(field, Tensor) else None for field, name in zip(fields, names, strict=True)]
        self._constants = [None if isinstance(field, Tensor) else field for field in fields]
        for field, name in zip(fields, self._names, strict=True):
            if name is not None:
                layer.register_parameter(name, torch.nn.Parameter(field, requires_grad=False))

    def of(self, layer: Module) -> list[Any]:
        """Return the fields, with the tensors that the layer holds now."""
        pairs = zip(self._constants, self._names, strict=True)
        return [constant if name is None else getattr(layer, name) for constant, name in pairs]
