"""Replaying calls that differ only in one length, as the steps of generation do over a cache that grows.

Such calls make a family. Two of its members are recorded. If each number that reached a kernel was either the same in
both or in proportion to the length, the one recording serves the whole family.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from octile.ops.replay.recorder import can_record, record
from octile.ops.replay.recording import Recording, Step

_VECTOR_BYTES = 16


class Growth(NamedTuple):
    """A function's promise about a call: its checks and plans know no more of this length than its family does.

    That is the next power of two, and which strides and rows are whole vectors. Kernels may get the length itself, and
    the strides that it multiplies.
    """

    length: int
    axes: dict[int, int]  # the axis that has this length, by the `id` of each tensor with one


def family_of(signature: tuple[Any, ...], tensors: list[torch.Tensor], growth: Growth) -> tuple[Any, ...]:
    """A signature with the length left out. This and the length still determine the signature."""
    length, axes = growth
    family = [*signature, (length - 1).bit_length()]
    shapes = [place for place, item in enumerate(signature) if type(item) is torch.Size]  # strides follow each
    for place, tensor in zip(shapes, tensors):  # noqa: B905  (a keyword would double its time)
        if (axis := axes.get(id(tensor))) is None:
            continue
        shape, strides, size = list(signature[place]), signature[place + 1], tensor.itemsize
        shape[axis] = None
        family[place] = *shape, shape[-1] is None and length * size % _VECTOR_BYTES == 0
        family[place + 1] = tuple(
            [step if step % length else (step // length, step * size % _VECTOR_BYTES == 0) for step in strides]
        )
    return tuple(family)


class Family:
    """What has been learnt of one. The first length is only noted, and the next two are recorded."""

    def __init__(self, length: int) -> None:
        self.recording: Recording | None = None  # for any length
        self._latest: tuple[int, Recording | None] | None = length, None  # None once there is no more to learn

    def can_learn_from(self, length: int, addresses: list[int]) -> bool:
        """A recording cannot tell apart two arguments that have one address."""
        latest = self._latest
        return latest is not None and latest[0] != length and len(set(addresses)) == len(addresses) and can_record()

    def learn(self, length: int, call: Callable[[], Any], tensors: list[torch.Tensor], keywords: dict[str, Any]) -> Any:
        """Run the call, and return its result."""
        result, recording = record(call, tensors, keywords)
        latest, self._latest = self._latest, None
        if latest is None or recording is None or recording.written:  # a write would make overlaps matter
            return result
        earlier_length, earlier = latest
        if earlier is None or earlier_length == length:
            self._latest = length, recording
        else:
            self.recording = _generalized(earlier, earlier_length, recording, length)
        return result


def _generalized(a: Recording, a_length: int, b: Recording, b_length: int) -> Recording | None:
    if _outline(a) != _outline(b):
        return None
    steps = []
    for first, second in zip(a.steps, b.steps, strict=True):
        multiples = []
        for position in _differing_numbers(first, second):
            factor = first.values[position] // a_length
            if (first.values[position], second.values[position]) != (factor * a_length, factor * b_length):
                return None
            multiples.append((position, factor))
        steps.append(second._replace(multiples=multiples))
    return b._replace(steps=steps)


def _outline(recording: Recording) -> tuple[Any, ...]:
    """All but the kernels' numbers. A TMA descriptor's shape is in its patch, so it may not grow."""
    allocations = [(each.func, each.args, each.keywords) for each in recording.allocations]
    return allocations, [(step.launch, step.programs, step.patches) for step in recording.steps]


def _differing_numbers(a: Step, b: Step) -> list[int]:
    pointers = {patch.position for patch in a.patches}
    return [at for at, value in enumerate(a.values) if at not in pointers and value != b.values[at]]
