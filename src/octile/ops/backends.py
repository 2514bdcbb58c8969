"""Which back end runs a call."""

import importlib.util
import warnings
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

import torch

from octile.operands.checks import check_choice
from octile.runtime.gpu import Gpu, gpu_of
from octile.runtime.offline import LeftToReferenceError, current_planning, is_planning
from octile.runtime.plan import Launch
from octile.runtime.trace import record, record_kernels

_FASTEST_FIRST = ("hopper", "portable", "reference")


class Choice(NamedTuple):
    backend: str
    reason: str
    gpu: Gpu | None  # None on the reference


def check_backend(backend: str | None) -> None:
    check_choice("backend", backend, (*_FASTEST_FIRST, None))


def choose_backend(
    requested: str | None, device: torch.device, objection: Callable[[str], str | None], fall_back: bool = True
) -> Choice:
    """The requested back end, or else the fastest that can run. `objection` says why one cannot take this call.

    Without `fall_back`, the reference is chosen only where the device has no kernels at all.
    """
    reason = "asked for by name" if requested else "the fastest back end"
    refusals = []
    for backend in (requested,) if requested else _FASTEST_FIRST:
        if backend == "reference":
            break
        obstacle = _device_obstacle(backend, device) or objection(backend)
        if obstacle is None:
            return Choice(backend, reason, gpu_of(device))
        if requested:
            raise ValueError(f"backend={requested!r} cannot run this call: {obstacle}")
        reason = f"not {backend}: {obstacle}"
        refusals.append(reason)
    if not requested and not fall_back and _device_obstacle("portable", device) is None:
        raise ValueError(f"no kernel can run this call ({'; '.join(refusals)})")
    if is_planning():
        record("reference", "reference", None, reason)
        raise LeftToReferenceError
    if not requested and device.type == "cuda":
        _warn_if_no_kernels(device)
    return Choice("reference", reason, None)


def choose_memory_bound(requested: str | None, device: torch.device, dtypes: Collection[torch.dtype]) -> Choice:
    """The back end of an operation that has only a portable kernel, for tensors of these dtypes."""
    objection = "only the reference takes fp64" if torch.float64 in dtypes else None
    choice = choose_backend(requested, device, lambda _: objection)
    if choice.backend == "hopper":
        return choice._replace(backend="portable", reason="memory bounds this operation, so Hopper shares its kernel")
    return choice


def run_kernels(launches: list[Launch], device: torch.device, choice: Choice) -> None:
    """Run an operation's launches, and show its main kernel in `trace()`."""
    from octile.runtime.registry import run_all  # only now, because it needs Triton

    assert choice.gpu is not None
    if (planning := current_planning()) is None:
        run_all(launches, device)
    else:
        planning.launches += launches
    record_kernels(launches, choice.gpu)
    *_, main = (launch.plan for launch in launches if not launch.plan.helper)
    notes = (launch.note for launch in launches if launch.note)
    record(main.name, choice.backend, main.config, "; ".join((choice.reason, *notes)))


def _device_obstacle(backend: str, device: torch.device) -> str | None:
    if (gpu := gpu_of(device)) is None:
        planning = current_planning()
        return f"the tensors are on {planning.device if planning else device}, and kernels need a GPU"
    return _gpu_obstacle(backend, gpu)


@cache
def _gpu_obstacle(backend: str, gpu: Gpu) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if backend == "hopper" and gpu.arch != 90:
        return f"it needs a GPU of sm_90, and this is {gpu.label}"
    if isinstance(gpu.arch, int) and gpu.arch < 80:
        return f"it needs a GPU of sm_80 or later, and this is {gpu.label}"
    return None


@cache  # once for each device
def _warn_if_no_kernels(device: torch.device) -> None:
    if obstacle := _device_obstacle("portable", device):
        warnings.warn(f"Octile runs its slow reference on {device}: {obstacle}", stacklevel=2)
