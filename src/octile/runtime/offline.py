"""Dry runs: what calls would launch, on a GPU that need not be here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from octile.runtime import gpu as gpus
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch


@dataclass
class DryRun:
    gpu: Gpu | None  # None for the one that holds each call's tensors
    device: torch.device | None = None  # of the latest call's tensors, for which meta tensors stand in
    launches: list[Launch] = field(default_factory=list)


class LeftToReferenceError(Exception):
    """Ends the dry run of an operation that has no kernels. The reference would need values."""


_dry_run: ContextVar[DryRun | None] = ContextVar("octile_dry_run", default=None)
current_dry_run = _dry_run.get  # while there is one, this thread's calls may launch, read and remember nothing


@contextmanager
def dry_run(gpu: Gpu | None) -> Iterator[DryRun]:
    """Inside the block, this thread's operations are checked and planned, and return results that are not filled."""
    state = DryRun(gpu)
    token = _dry_run.set(state)
    try:
        with torch.no_grad():  # or a caller's `out` would be tied to the inputs, by writing to it
            yield state
    finally:
        _dry_run.reset(token)


def gpu_of(device: torch.device) -> Gpu | None:
    """What would run a kernel on this device's tensors, if anything."""
    if (state := current_dry_run()) is None:
        return gpus.installed(device)
    return state.gpu or gpus.installed(state.device or device)
