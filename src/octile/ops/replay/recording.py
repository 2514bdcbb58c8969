"""What one call did, in a form that can do it again to other tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

# A source is a tensor's index among the call's own, followed by those that it allocates.
Builder = Callable[[list[torch.Tensor], dict[str, Any]], Any]  # takes the sources and the keyword arguments


class Patch(NamedTuple):
    """The value at `position` is `encode(the source's address + offset)`."""

    position: int
    source: int
    offset: int
    encode: Callable[[int], Any]


class Step(NamedTuple):
    launch: Callable[[int, list[Any]], None]
    programs: int
    values: list[Any]
    patches: list[Patch]
    multiples: Sequence[tuple[int, int]] = ()  # the value at each position is so many times a length that grows


class Recording(NamedTuple):
    """It holds no tensor."""

    allocations: list[partial[torch.Tensor]]
    steps: list[Step]
    written: list[int]  # sources that are the caller's
    result: Builder

    def replay(
        self, sources: list[torch.Tensor], addresses: list[int], keywords: dict[str, Any], length: int = 0
    ) -> Any:
        """Both lists start with the call's own tensors, and grow."""
        allocations, steps, written, result = self
        for allocate in allocations:
            tensor = allocate()
            sources.append(tensor)
            addresses.append(tensor.data_ptr())
        for launch, programs, values, patches, multiples in steps:
            values = values.copy()
            for position, source, offset, encode in patches:
                values[position] = encode(addresses[source] + offset)
            for position, factor in multiples:
                values[position] = factor * length
            launch(programs, values)
        if written:
            torch.autograd.graph.increment_version([sources[source] for source in written])
        return result(sources, keywords)
