"""Time what calls cost the host: each is queued, and nothing waits for the GPU until the clock has stopped."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_ROUNDS = 11
_CALLS = 200  # too few launches to fill the driver's queue, which would make the host wait
_ROUND_SECONDS = 0.1  # a call as long as a whole model's step is repeated less
_BATCH = 10  # calls between two readings of the clock


def race_on_host(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each contender's median microseconds per call."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            samples[name].append(_microseconds_each(call))
    torch.cuda.synchronize()
    return {name: statistics.median(microseconds) for name, microseconds in samples.items()}


def _microseconds_each(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start, calls, seconds = time.perf_counter(), 0, 0.0
    while calls < _CALLS and seconds < _ROUND_SECONDS:
        for _ in range(_BATCH):
            call()
        calls, seconds = calls + _BATCH, time.perf_counter() - start
    return seconds * 1e6 / calls
