"""Read UTF-8 text: whole, as one text on each line, or only as far as it is needed."""

import io
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

_HINT = "; save it as UTF-8"
_CHUNK = 1 << 16  # characters


def read_text(path: Path, hint: str = _HINT) -> str:
    """`hint` ends the message for a file that is not UTF-8."""
    return "".join(_pieces(path, lambda file: file.read(), hint))


def read_lines(path: Path | None) -> Iterator[str]:
    """Yield the lines of a file, or of standard input for None, as they are read.

    An empty line is an empty text, so that results match lines by number. Those at the end are dropped.
    """
    blanks = 0
    for line in map(str.strip, _pieces(path, lambda file: file.readline(), _HINT)):
        if line:
            yield from itertools.repeat("", blanks)
            yield line
        blanks = 0 if line else blanks + 1


class TextStart:
    """The start of a file, of which no more is read than a model needs. The file may be a pipe."""

    def __init__(self, path: Path, hint: str = _HINT) -> None:
        self._unread = _pieces(path, lambda file: file.read(_CHUNK), hint)
        self._chunks: list[str] = []
        for chunk in self._unread:  # a bad file is refused now, before a model is loaded
            self._chunks.append(chunk)
            if chunk.strip():
                break

    def __getitem__(self, span: slice) -> str:
        """Return characters of the file, reading on as far as `span.stop`."""
        missing = span.stop - sum(map(len, self._chunks))
        while missing > 0 and (chunk := next(self._unread, None)):
            self._chunks.append(chunk)
            missing -= len(chunk)
        return "".join(self._chunks)[span]


def _pieces(path: Path | None, read: Callable[[TextIO], str], hint: str) -> Iterator[str]:
    """Yield what `read` returns until the file ends. Anything but UTF-8 with some text in it raises ValueError."""
    name, has_text = path or "standard input", False
    if path is None and sys.stdin is None:
        raise ValueError("cannot read standard input: it is closed")
    try:
        with io.TextIOWrapper(path.open("rb") if path else sys.stdin.buffer, encoding="utf-8-sig") as file:
            while piece := read(file):
                if "\0" in piece:  # UTF-16 without its mark would pass for UTF-8
                    raise ValueError(f"{name} is not UTF-8 text (it has null bytes){hint}")
                has_text = has_text or not piece.isspace()
                yield piece
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:  # its position counts from the start of a buffer, so show the bytes instead
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{name} is not UTF-8 text ({error.reason} in {near!r}){hint}") from error
    if not has_text:
        raise ValueError(f"{name} holds no text")
