"""Loading kernels while vLLM starts, so that no request waits for the compiler."""

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch

from octile.runtime.gpu import Gpu, installed
from octile.runtime.launch.preload import preload
from octile.runtime.offline import dry_run
from octile.runtime.sweep import placeholder, sweep
from octile.runtime.trace import Launched, Trace, is_tracing, launched_by, recording

_TRACE_VARIABLE = "OCTILE_VLLM_TRACE"
_TRACED_TOKEN_UNIT = 16
_calls = Trace()  # of all this process's warm-ups, if that variable asks for them


def warm_up(calls: Callable[[], object], device: torch.device) -> None:
    """Load on `device` every kernel that `calls` would launch. The calls are planned, and not run.

    Their tensors may be on the meta device. Dtypes and alignment must be those of the real calls.
    """
    if (gpu := installed(device)) is None:
        return
    path = os.environ.get(_TRACE_VARIABLE)
    with dry_run(gpu) as planned, recording(_calls) if path else nullcontext():
        calls()
    if path and planned.launches:
        _calls.save(path.replace("{rank}", str(_rank())))
    preload(launched_by(planned.launches, gpu), device)


def on_meta(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


# --- Layers whose kernels depend on the number of tokens alone.


class Shape(Hashable, Protocol):
    """All that decides a layer's kernels."""

    @property
    def token_unit(self) -> int:
        """All counts above 1 that round up to the same multiple of this take the same kernels."""

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors each call that the layer may make for so many tokens."""


def most_tokens(config: Any) -> int:
    """Return the size of the largest step of an engine with this `VllmConfig`."""
    largest_graph = config.compilation_config.max_cudagraph_capture_size or 0
    return int(max(config.scheduler_config.max_num_batched_tokens, largest_graph))


def swept_kernels(shape: Shape, most: int, gpu: Gpu) -> dict[int, tuple[Launched, ...]]:
    """Return, by a few counts of tokens, every kernel that any count up to `most` takes."""
    return sweep(shape.rehearse, _multiples(shape.token_unit, most), gpu)


def _multiples(unit: int, most: int) -> list[int]:
    return sorted({1, *range(unit, most, unit), most})


@cache  # a model has few distinct shapes
def warm_up_layer(shape: Shape, most: int, device: torch.device) -> None:
    if (gpu := installed(device)) is None:
        return
    if is_tracing():  # a sweep cannot be traced
        needed = set(_multiples(shape.token_unit, most))
    elif os.environ.get(_TRACE_VARIABLE):
        needed = set(swept_kernels(shape, most, gpu))
    else:
        return preload(chain.from_iterable(swept_kernels(shape, most, gpu).values()), device)
    # A trace's calls are planned again for other cards and by later releases, whose tiles change at other counts.
    counts = sorted(needed.union(_multiples(_TRACED_TOKEN_UNIT, most)))
    warm_up(lambda: list(map(shape.rehearse, counts)), device)


class _TensorShape(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    strides: tuple[int, ...]


def described(fields: Iterable[Any]) -> tuple[Any, ...]:
    """Return an operator's arguments in a form that is hashable, and holds no tensor."""
    return tuple(map(_hashable, fields))


def _hashable(field: Any) -> Any:
    if isinstance(field, torch.Tensor):
        return _TensorShape(field.shape, field.dtype, field.stride())
    return tuple(field) if isinstance(field, list) else field


def placeholders(fields: Iterable[Any]) -> list[Any]:
    """Return arguments for a dry run, from what `described` gave."""
    return [placeholder(*field) if isinstance(field, _TensorShape) else field for field in fields]
