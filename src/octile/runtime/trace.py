"""A record of which kernels ran, and why."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octile.runtime.arguments import flatten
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels' recipes as JSON, for `octile build --trace`. The file appears whole or not at all."""
        if not self._kernels:
            raise ValueError("this trace has no kernels to save: it is empty, or the reference ran all of its calls")

        from octile.runtime.packs.requests import orders_for, write_orders  # only now, because it needs Triton

        write_orders(Path(path), orders_for(self._kernels))


def kernels_in(calls: Trace) -> list[Launched]:
    return list(calls._kernels)


_open_traces: ContextVar[tuple[Trace, ...]] = ContextVar("octile_traces", default=())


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
    calls = Trace()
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


def record_kernels(launches: list[Launch], gpu: Gpu) -> None:
    for calls in _open_traces.get():
        for launch in launches:
            if launch.programs:
                calls._kernels[launch.kernel, flatten(launch.arguments, []), gpu] = None
