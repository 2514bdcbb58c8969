"""Finding the kernels that some calls launch at many values of one size, by planning only the few that differ."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from octile.runtime.gpu import Gpu
from octile.runtime.offline import dry_run
from octile.runtime.plans.plan import Miss, Plan
from octile.runtime.plans.slots import Draft, Formula, NotPlannableError, Slot, deferred, drafting
from octile.runtime.plans.tensors import SlotTensor, Source, contiguous_strides, new_address
from octile.runtime.trace import Launched, launched_by

_META = torch.device("meta")


def sweep(calls: Callable[[int], object], sizes: Iterable[int], gpu: Gpu) -> dict[int, tuple[Launched, ...]]:
    """Return the kernels that `calls(size)` launches at some of `sizes`. It launches no others at the rest.

    `calls` is planned in a dry run, with a slot for the size. A later size that passes all of that plan's guards would
    choose the same kernels, and is skipped. `calls` takes its tensors from `placeholder`, and cannot be traced.
    """
    first_plan: dict[Any, Plan] = {}  # under None; each later one is under the `Miss` that leads to it
    kernels = {}
    for size in sizes:
        plans = first_plan
        found: Any = None
        while (plan := plans.get(found)) is not None and type(found := plan.bind((size,))) is Miss:
            plans = plan.alternatives
        if plan is None:
            try:
                plans[found], kernels[size] = _guards_and_kernels(calls, size, gpu)
            except NotPlannableError:  # then this size stands for no other
                kernels[size] = _kernels(calls, size, gpu)
    return kernels


def placeholder(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> torch.Tensor:
    """Return an aligned tensor on the meta device, by default a contiguous one. Its sizes may be slots."""
    shape, strides = tuple(shape), contiguous_strides(shape) if strides is None else tuple(strides)
    tensor = deferred(_on_meta, shape, strides, dtype)
    if drafting.get() is None:
        return tensor
    return SlotTensor.of(Source(tensor, new_address(tensor, shape), dtype, _META, shape, strides))


def _on_meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


class _SweepDraft(Draft):
    """Holds each address at its example, so that a guard on an offset from one depends on the size alone."""

    def derive(self, formula: Formula, example: Any, per_call: bool = False, is_pure: bool = True) -> Any:
        is_address = not is_pure and example is not None
        return example if is_address else super().derive(formula, example, per_call, is_pure)


def _kernels(calls: Callable[[int], object], size: int, gpu: Gpu) -> tuple[Launched, ...]:
    with dry_run(gpu) as planned:
        calls(size)
    return launched_by(planned.launches, gpu)


def _guards_and_kernels(calls: Callable[[int], object], size: int, gpu: Gpu) -> tuple[Plan, tuple[Launched, ...]]:
    slot: Any = Slot("size", size)
    token = drafting.set(draft := _SweepDraft())
    try:
        kernels = _kernels(calls, slot, gpu)
    finally:
        drafting.reset(token)
    draft.effects = []
    return Plan(draft, [slot], [], None), kernels
