"""A log of the driver launches that a call makes, with all that it takes to make them again at other addresses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Pointer(NamedTuple):
    """An argument that holds an address: a plain pointer, or a TMA descriptor."""

    position: int  # among the launch's values
    address: int
    encode: Callable[[int], Any]  # the value for any address


class Logged(NamedTuple):
    launch: Callable[[int, list[Any]], None]  # takes the programs and the values, which it may overwrite
    programs: int
    values: list[Any]
    pointers: list[Pointer]


fixed_addresses = {
    0
}  # they mean the same in every call: an empty tensor's, and those of constants that are never freed
open_log: ContextVar[list[Logged] | None] = ContextVar("octile_launch_log", default=None)


@contextmanager
def log_launches() -> Iterator[list[Logged]]:
    log: list[Logged] = []
    token = open_log.set(log)
    try:
        yield log
    finally:
        open_log.reset(token)
