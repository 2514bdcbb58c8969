"""Repeat a step from a CUDA graph, since launching its hundreds of small kernels takes longer than running them."""

from collections.abc import Callable

import torch

from octile import trace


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
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self._step()
        return graph
