"""All that the checks and the plans can know of a call: everything but its tensors' values and whereabouts."""

from collections.abc import Iterable
from typing import Any

import torch

_ALIGNMENT = 64  # bytes; no plan asks an address for more
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))  # any other subclass may give operators a meaning of its own
_CONSTANTS = frozenset((type(None), bool, int, str, torch.dtype))


def describe(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor], addresses: list[int]) -> None:
    """Append the signature of some arguments to `key`, and their tensors and addresses to the other lists.

    Raises:
        TypeError: for an argument of any other kind than the few that are understood here.
        RuntimeError: for a tensor that has no strides or no memory.
    """
    for x in values:
        kind = type(x)
        if kind in _TENSORS:
            address = x.data_ptr()
            tensors.append(x)
            addresses.append(address)
            key += x.dtype, x.shape, x.stride(), x.device, x.requires_grad, x.is_neg(), address % _ALIGNMENT
        elif kind in _CONSTANTS:
            key += kind, x  # True equals 1, but a check may take one and refuse the other
        elif kind is float:
            key += kind, x or str(x)  # and 0.0 equals -0.0
        elif kind is tuple or kind is list:
            key += kind, len(x)
            describe(x, key, tensors, addresses)
        elif is_operand(kind):
            key.append(kind)
            describe(vars(x).values(), key, tensors, addresses)
        else:
            raise TypeError(kind)


def is_operand(kind: type) -> bool:
    """Our own operand types are nothing but their fields."""
    return kind.__module__.startswith("octile.")


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last. An empty one counts as one element."""
    steps = (stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (1 + sum(steps) if tensor.numel() else 1)


def overlaps(tensors: list[torch.Tensor], addresses: list[int], spans: list[tuple[int, int]]) -> frozenset[Any]:
    """How the tensors lie in relation to each other, where that can matter. `spans` holds each one's index and span.

    Tensors whose spans overlap form a cluster. Each member is named with the lowest one, its distance from that, and
    the first argument that is the very same object.
    """
    facts = []
    lowest = end = 0
    for address, (index, size) in sorted(zip(addresses, spans)):  # noqa: B905  (a keyword would double its time)
        if address < end:
            twin = list(map(id, tensors)).index(id(tensors[index]))
            facts.append((index, lowest, address - addresses[lowest], twin))
            end = max(end, address + size)
        else:
            lowest, end = index, address + size
    return frozenset(facts)
