"""An engine's process, as its parent sees it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from octile.bench.engines.setups import Setup

_WORKER = Path(__file__).with_name("worker.py")
_PATIENCE_SECONDS = 1_800  # a first start compiles for minutes
_VARIABLES = {
    # Nothing is reported or fetched, and nothing listens beyond loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The engine's core runs in the worker, where the profiler sees it and every engine takes the same steps.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}


class EngineError(RuntimeError):
    """An engine raised, died, hung, or did other work than it was asked for."""


class Engine(contextlib.AbstractContextManager["Engine"]):
    """A worker that is starting `setup`. The first `result` waits for that, and is vLLM's version."""

    def __init__(self, setup: Setup, log: Path, variables: Mapping[str, str]) -> None:
        self.setup = setup
        self._pipe, theirs = Pipe()
        environment = {**os.environ, **_VARIABLES, "VLLM_LOGGING_PREFIX": f"[{setup}] ", **variables}
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its compilers end with it
            )
        self._pipe.send(("start", (setup.config, setup.options, setup.model.gains)))

    def result(self) -> Any:
        """Wait for the last call to return."""
        try:
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise EngineError(f"it did not answer in {_PATIENCE_SECONDS} s")
            result, failure = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise EngineError(f"its process ended with status {self._process.wait()}") from error
        if failure:
            raise EngineError(failure)
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of `worker.Worker`."""
        with contextlib.suppress(OSError):  # `result` says how it died
            self._pipe.send((method, arguments))
        return self.result()

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __exit__(self, *exception: object) -> None:
        self.close()
