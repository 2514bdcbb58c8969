"""Repeat a step from a CUDA graph, since launching its hundreds of small kernels takes longer than running them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from octile import trace

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process, whatever the device
_graph_locks: dict[torch.device, threading.RLock] = {}


def graph_lock(device: torch.device) -> AbstractContextManager[object]:
    """The lock that a thread holds while it draws random numbers, and while it calls or drops a `Repeated`.

    Locking the capture alone is not enough. Every graph registers with the device's random generator, whose state is
    shared by their captures, replays and destructors, and which may refuse eager draws during a capture.
    """
    return _graph_locks.setdefault(device, threading.RLock()) if device.type == "cuda" else nullcontext()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch deals out streams from a small pool for each priority, in rotation.

    One of the default priority could be another thread's too, whose work would then be captured instead of run.
    """
    return torch.cuda.Stream(device, priority=-1)


class Repeated:
    """The first call runs `step` and so compiles its kernels; the second captures it; every later one is a replay."""

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._can_capture: bool | None = None if device.type == "cuda" else False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._can_capture is None:
            with trace() as calls:
                self._step()
            self._can_capture = all(call.backend != "reference" for call in calls)  # which reads lengths on the host
        elif self._can_capture:
            with torch.cuda.device(self._device):
                self._graph = self._graph or self._capture()
                self._graph.replay()
        else:
            self._step()

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's allocation or copy to the host would invalidate the capture.
        with (
            _capturing,
            torch.cuda.graph(graph, stream=_capture_stream(self._device), capture_error_mode="thread_local"),
        ):
            self._step()
        return graph
