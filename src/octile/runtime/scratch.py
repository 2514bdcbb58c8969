"""Counters that kernels find at zero and leave at zero, so that no launch needs a memset before it.

Launches that could overlap never share one: a counter belongs to one device and stream or, under graph capture, to
one call. The memory is the driver's, because a tensor made during a capture would belong to that graph.
"""

import threading
from collections import defaultdict
from functools import cache

from cuda.bindings import driver as cu

from octile.runtime.driver import checked

_BLOCK_BYTES = 4096
_COUNTER_BYTES = 4
_taking = threading.Lock()
_unused: defaultdict[int, list[int]] = defaultdict(list)


def counter(device: int, stream: int) -> int:
    """The address of a counter for the next launch on a stream. The device's context must be current."""
    return _new_counter(device) if checked(cu.cuStreamIsCapturing(stream)) else _stream_counter(device, stream)


@cache
def _stream_counter(device: int, stream: int) -> int:
    return _new_counter(device)


def _new_counter(device: int) -> int:
    with _taking:
        if not _unused[device]:
            block = _zeroed_block()
            _unused[device] += range(block, block + _BLOCK_BYTES, _COUNTER_BYTES)
        return _unused[device].pop()


def _zeroed_block() -> int:
    """This may happen in the middle of a capture, so it works on a stream of its own."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        block = checked(cu.cuMemAlloc(_BLOCK_BYTES))
        stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        checked(cu.cuMemsetD8Async(block, 0, _BLOCK_BYTES, stream))
        checked(cu.cuStreamSynchronize(stream))
        checked(cu.cuStreamDestroy(stream))
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
    return int(block)
