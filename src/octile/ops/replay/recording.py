"""What one call did, in a form that can do it again to other tensors."""

from collections.abc import Callable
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


class Recording(NamedTuple):
    """It holds no tensor."""

    allocations: list[Callable[[], torch.Tensor]]
    steps: list[Step]
    written: list[int]  # sources that are the caller's
    result: Builder

    def replay(self, sources: list[torch.Tensor], addresses: list[int], keywords: dict[str, Any]) -> Any:
        """Both lists start with the call's own tensors, and grow."""
        allocations, steps, written, result = self
        for allocate in allocations:
            tensor = allocate()
            sources.append(tensor)
            addresses.append(tensor.data_ptr())
        for launch, programs, values, patches in steps:
            values = values.copy()
            for position, source, offset, encode in patches:
                values[position] = encode(addresses[source] + offset)
            launch(programs, values)
        if written:
            torch.autograd.graph.increment_version([sources[source] for source in written])
        return result(sources, keywords)
