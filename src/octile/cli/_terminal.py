"""What every command prints: results on stdout, progress and errors on stderr."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import track

_Item = TypeVar("_Item")

# Markup and emoji codes are off, so that a user's sentence or path is printed as it is.
stdout = Console(markup=False, emoji=False, highlight=False)
_stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def fail(cause: object) -> NoReturn:
    """End the command with an error message."""
    print_error(cause)
    raise typer.Exit(1)


def print_error(cause: object) -> None:
    _stderr.print(printable(f"Error: {cause}", allowed="\n"), style="red", soft_wrap=True)


def fail_without_extra(error: ImportError) -> NoReturn:
    fail(f"this command needs Octile's `transformers` extra: pip install 'transformers>=5.17' ({error})")


def warn(message: str) -> None:
    """Print a warning and carry on."""
    _stderr.print(printable(f"Warning: {message}"), style="yellow", soft_wrap=True)


def note(message: str) -> None:
    """Say how a command goes about its work."""
    _stderr.print(printable(f"Note: {message}"), soft_wrap=True)


def with_progress(items: Iterable[_Item], description: str, total: int | None = None) -> Iterator[_Item]:
    """Yield `items` under a progress bar. `total` is for those that have no length."""
    yield from track(items, description, total, console=_stderr, transient=True, disable=not _stderr.is_terminal)


def working(description: str) -> AbstractContextManager[object]:
    """Show a spinner during a step of unknown length."""
    return _stderr.status(description) if _stderr.is_terminal else nullcontext()


def printable(text: str, allowed: str = "") -> str:
    """Spell out the control characters in text from a file, which a terminal would obey."""
    return "".join(each if each.isprintable() or each in allowed else ascii(each)[1:-1] for each in text)


def print_kernels(names: Iterable[str]) -> None:
    """List each kernel once, with the number of times that it is named."""
    stdout.print("Kernels that ran:", style="bold")
    for name, count in Counter(names).items():
        stdout.print(f"{count:>5} × {name}", soft_wrap=True)
