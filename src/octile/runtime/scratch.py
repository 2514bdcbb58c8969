"""Counters that kernels find at zero and leave at zero, so that no launch needs a memset before it.

Launches that could overlap never share one: a counter belongs to one device and stream or, under graph capture, to
one call. The memory is the driver's, because a tensor made during a capture would belong to that graph.
"""

import threading
from functools import cache

from cuda.bindings import driver as cu

from octile.runtime.driver import checked

_BLOCK_BYTES = 1 << 16
_COUNTER_BYTES = 4
_DEFAULT_STREAM = 0  # CUDA refuses to capture it
_taking = threading.Lock()
_unused: dict[int, range] = {}  # what is left of each device's latest block


def counters(device: int, stream: int, count: int) -> int:
    """The address of `count` counters for the next launch on a stream. The device's context must be current."""
    if stream != _DEFAULT_STREAM and checked(cu.cuStreamIsCapturing(stream)):
        return _take(device, count)
    return _of_stream(device, stream, 1 << count.bit_length())


@cache
def _of_stream(device: int, stream: int, capacity: int) -> int:
    return _take(device, capacity)


def _take(device: int, count: int) -> int:
    size = count * _COUNTER_BYTES
    with _taking:
        unused = _unused.get(device, range(0))
        if len(unused) < size:
            unused = _zeroed_block(max(size, _BLOCK_BYTES))
        _unused[device] = unused[size:]
    return unused.start


def _zeroed_block(size: int) -> range:
    """This may happen in the middle of a capture, so it works on a stream of its own."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        block = checked(cu.cuMemAlloc(size))
        stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        checked(cu.cuMemsetD8Async(block, 0, size, stream))
        checked(cu.cuStreamSynchronize(stream))
        checked(cu.cuStreamDestroy(stream))
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
    return range(int(block), int(block) + size)
