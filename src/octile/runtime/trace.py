"""A record of which kernels ran, and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """One operation that ran."""

    name: str  # spells out the dtype, the tiles and the features
    backend: str
    config: Any  # the kernel's compile-time choices; None on the reference
    reason: str  # why this back end


_open_traces: ContextVar[tuple[list[Call], ...]] = ContextVar("octile_traces", default=())


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect the calls that this thread makes inside the block. Each has `name`, `backend`, `config` and `reason`.

    >>> import octile, torch
    >>> q = torch.randn(1, 4, 2, 32)
    >>> with octile.trace() as calls:
    ...     _ = octile.attention(q, q, q)
    >>> calls[0].backend
    'reference'
    """
    calls: list[Call] = []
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
