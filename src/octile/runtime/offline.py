"""Planning without launching: what calls would run, on a GPU that need not be here."""

from contextvars import ContextVar
from typing import Any

_planning: ContextVar[Any] = ContextVar("octile_planning", default=None)


def is_planning() -> bool:
    """Whether this thread's calls are only being planned, so that nothing may be launched, read or remembered."""
    return _planning.get() is not None
