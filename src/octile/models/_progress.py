"""The long loops of a model, which are silent unless a command shows them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Display = Callable[[Sequence[Any], str], Iterable[Any]]

_display: ContextVar[_Display | None] = ContextVar("octile_progress", default=None)


def tracked(items: Sequence[_Item], description: str) -> Iterable[_Item]:
    display = _display.get()
    return items if display is None else display(items, description)


@contextmanager
def showing_progress(display: _Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
