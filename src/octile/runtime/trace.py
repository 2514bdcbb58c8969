"""A record of which kernels ran, and why."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octile.runtime.arguments import flatten
from octile.runtime.calls import CallSample, Recorded, describe, to_json
from octile.runtime.files import TRACE
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

Launched = tuple[Kernel, tuple[Any, ...], Gpu]  # with the kinds of its arguments


@dataclass(frozen=True)
class Call:
    """One operation that ran."""

    name: str  # spells out the dtype, the tiles and the features
    backend: str
    config: Any  # the kernel's compile-time choices; None on the reference
    reason: str  # why this back end


class Trace(list[Call]):
    """A list of calls that also knows every kernel that they launched. It holds no tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._kernels: dict[Launched, None] = {}  # in the order of their first launches
        self._sample = CallSample()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a sample of the calls as JSON, for `octile build --trace`. The file appears whole or not at all."""
        if not self._kernels:
            raise ValueError("this trace has no kernels to save: it is empty, or the reference ran all of its calls")
        TRACE.write(Path(path), calls=[to_json(*recorded) for recorded in self._sample])


def kernels_in(calls: Trace) -> list[Launched]:
    return list(calls._kernels)


def sample_of(calls: Trace) -> list[Recorded]:
    return list(calls._sample)


def launched_by(launches: list[Launch], gpu: Gpu) -> tuple[Launched, ...]:
    """The kernels that these launches need. One with an empty grid needs none."""
    return tuple((launch.kernel, flatten(launch.arguments, []), gpu) for launch in launches if launch.programs)


_open_traces: ContextVar[tuple[Trace, ...]] = ContextVar("octile_traces", default=())
_running: ContextVar[tuple[str, Callable[[], Mapping[str, Any]]]] = ContextVar("octile_operation")


@contextmanager
def trace() -> Iterator[Trace]:
    """Collect the calls that this thread makes inside the block. Each has `name`, `backend`, `config` and `reason`.

    The list's `save(path)` writes a file from which `octile build --trace` compiles the same kernels.

    >>> import octile, torch
    >>> q = torch.randn(1, 4, 2, 32)
    >>> with octile.trace() as calls:
    ...     _ = octile.attention(q, q, q)
    >>> calls[0].backend
    'reference'
    """
    with recording(Trace()) as calls:
        yield calls


@contextmanager
def recording(calls: Trace) -> Iterator[Trace]:
    """Add this block's calls to a trace that may already have some."""
    token = _open_traces.set((*_open_traces.get(), calls))
    try:
        yield calls
    finally:
        _open_traces.reset(token)


def is_tracing() -> bool:
    return bool(_open_traces.get())


def record(name: str, backend: str, config: Any, reason: str) -> None:
    for calls in _open_traces.get():
        calls.append(Call(name, backend, config, reason))


@contextmanager
def running(operation: str, keywords: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """Say which public call launches the kernels in this block. Its keywords are asked for only inside a trace."""
    token = _running.set((operation, keywords))
    try:
        yield
    finally:
        _running.reset(token)


def record_kernels(launches: list[Launch], gpu: Gpu) -> None:
    if not is_tracing() or not (kernels := launched_by(launches, gpu)):
        return
    operation, keywords = _running.get()
    call = describe(operation, keywords())
    for calls in _open_traces.get():
        calls._kernels.update(dict.fromkeys(kernels))
        calls._sample.add(call, gpu, kernels)
