"""Planning without launching: what calls would run, on a GPU that need not be here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from octile.runtime.plan import Launch

if TYPE_CHECKING:
    from octile.runtime.gpu import Gpu


@dataclass
class Planning:
    gpu: "Gpu | None"  # None for the one that holds each call's tensors
    device: torch.device | None = None  # of the latest call's tensors, for which meta tensors stand in
    launches: list[Launch] = field(default_factory=list)


class LeftToReferenceError(Exception):
    """Ends the planning of an operation that has no kernels. The reference would need values."""


_planning: ContextVar[Planning | None] = ContextVar("octile_planning", default=None)
current_planning = _planning.get


def is_planning() -> bool:
    """Whether this thread's calls are only being planned, so that nothing may be launched, read or remembered."""
    return _planning.get() is not None


@contextmanager
def planning(gpu: "Gpu | None") -> Iterator[Planning]:
    """Inside the block, this thread's operations are checked and planned, and return results that are not filled."""
    state = Planning(gpu)
    token = _planning.set(state)
    try:
        with torch.no_grad():  # or a caller's `out` would be tied to the inputs, by writing to it
            yield state
    finally:
        _planning.reset(token)
