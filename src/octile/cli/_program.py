"""How every command ends: with one line when a write fails, and with nothing left behind when it is terminated."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from typer.core import TyperGroup

from octile.cli._terminal import print_error
from octile.runtime.files import writing

_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Program(TyperGroup):
    """The root of the commands. Its `main` also covers `--help`."""

    def main(self, *args: Any, **keywords: Any) -> Any:
        # Where standard output is closed, `print` would drop the results in silence. A read-only stream refuses them.
        output: Any = _StandardOutput(sys.stdout or open(os.devnull))  # noqa: SIM115
        try:
            with _unwinding_on_termination(), redirect_stdout(output):
                return super().main(*args, **keywords)
        except OSError as error:
            print_error(error if error.filename or not error.strerror else error.strerror)
            sys.exit(1)
        finally:
            output.discard_unwritten()


class _StandardOutput:
    """A stream that buffers nothing, so that a failed write raises at once and names standard output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with writing("standard output"):
            try:
                self._stream.write(text)
            except UnicodeEncodeError as error:
                raise OSError(f"its encoding is {error.encoding}; set PYTHONIOENCODING=utf-8") from error
            self._stream.flush()
        return len(text)

    def discard_unwritten(self) -> None:
        """Python would try a failed write again as it exits, and print a second error."""
        try:
            self._stream.flush()
        except OSError:
            with suppress(OSError):
                self._stream.close()


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """By default these signals end Python at once, so that no `finally` removes a draft or stops a worker."""

    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    with ExitStack() as restore:
        for number in _TERMINATING:
            if is_main and signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
                restore.callback(signal.signal, number, signal.signal(number, _unwind))
        yield


def _unwind(number: int, frame: object) -> None:
    """Exit as a shell reports the signal, unless that would interrupt the cleaning up after an earlier one."""
    handled = sys.exc_info()[1]
    while handled is not None and not isinstance(handled, SystemExit):
        handled = handled.__context__
    if handled is None:
        sys.exit(128 + number)
