"""Time calls against each other: on the GPU, by replaying a CUDA graph of each in turn, or on the host."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch

from octile.bench.harness.suite import Context

Call = Callable[[], object]

_ROUNDS = 5
_BURST_MILLISECONDS = 12
_MOST_CALLS = 200
_MOST_HASTY_CALLS = 50  # haste lowers that limit no further, or a replay's own latency would show in short calls
_REST_SECONDS = 0.03

_HOST_ROUNDS = 11
_HOST_CALLS = 200  # too few launches to fill the driver's queue, which would make the host wait
_HOST_ROUND_SECONDS = 0.1  # a call as long as a whole model's step is repeated less
_HOST_BATCH = 10  # calls between two readings of the clock


def race(contenders: Mapping[str, Sequence[Call]], haste: float = 1) -> dict[str, float]:
    """Return each contender's median microseconds per call.

    A contender is the same call on one or more sets of buffers, which its graph goes through in rotation. `haste`
    shortens bursts and rests alike, which will do for the ratio of contenders that draw the same power.
    """
    bursts = {name: _capture(rotation, haste) for name, rotation in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(_ROUNDS):
        for name, (graph, calls) in bursts.items():
            time.sleep(_REST_SECONDS / haste)  # so that every burst starts from the same power state
            samples[name].append(_milliseconds(graph.replay) * 1e3 / calls)
    return {name: statistics.median(microseconds) for name, microseconds in samples.items()}


def buffer_sets(input_bytes: int, device: torch.device) -> int:
    """Return how many copies of the inputs it takes for each to have left the L2 cache by its next turn."""
    return math.ceil(2 * torch.cuda.get_device_properties(device).L2_cache_size / input_bytes)


def _capture(rotation: Sequence[Call], haste: float) -> tuple[torch.cuda.CUDAGraph, int]:
    """Return a graph that runs for about one burst, and the number of calls in it."""
    for call in rotation:
        call()  # compiling and planning cannot happen under capture
    # An eager call's time is mostly the host's. A burst sized by it would be too short to bury a replay's own latency.
    per_call = _milliseconds(_graph_of(rotation).replay) / len(rotation)
    most = max(_MOST_CALLS / haste, _MOST_HASTY_CALLS)
    wanted = max(2, min(most, _BURST_MILLISECONDS / haste / per_call))
    calls = list(rotation) * math.ceil(wanted / len(rotation))
    return _graph_of(calls), len(calls)


def _graph_of(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()  # the first replay also uploads the graph
    return graph


def _milliseconds(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def race_on_host(contenders: Mapping[str, Call], contexts: Mapping[str, Context]) -> dict[str, float]:
    """Return each contender's median microseconds of host time per eager call, inside its context if it has one.

    Calls are only queued: nothing waits for the GPU until the clock has stopped.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_HOST_ROUNDS):
        for name, call in contenders.items():
            with contexts.get(name, nullcontext)():
                samples[name].append(_microseconds_each(call))
    torch.cuda.synchronize()
    return {name: statistics.median(microseconds) for name, microseconds in samples.items()}


def _microseconds_each(call: Call) -> float:
    torch.cuda.synchronize()
    start, calls, seconds = time.perf_counter(), 0, 0.0
    while calls < _HOST_CALLS and seconds < _HOST_ROUND_SECONDS:
        for _ in range(_HOST_BATCH):
            call()
        calls, seconds = calls + _HOST_BATCH, time.perf_counter() - start
    return seconds * 1e6 / calls
