"""Time what calls cost the host: each is queued, and nothing waits for the GPU until the clock has stopped."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_ROUNDS = 11
_CALLS = 200  # too few launches to fill the driver's queue, which would make the host wait


def race_on_host(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each contender's median microseconds per call."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / _CALLS)
    torch.cuda.synchronize()
    return {name: statistics.median(microseconds) for name, microseconds in samples.items()}
