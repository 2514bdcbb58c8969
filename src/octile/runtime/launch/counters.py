"""Counters that kernels find at zero and leave at zero, so that no launch needs a memset before it.

Launches that could overlap never share one. A counter belongs to one stream or, under graph capture, to one stream of
one graph, and serves another graph once CUDA has destroyed that one. The memory is the driver's, because a tensor made
during a capture would belong to the graph's pool, where torch.compile allows nothing that it does not track.
"""

import ctypes
import threading
from collections import OrderedDict
from functools import cache
from itertools import islice
from typing import Any

from cuda.bindings import driver as cu

from octile.runtime.launch.driver import DEFAULT_STREAM, checked, context_of

COUNTER_BYTES = 4
_BLOCK_BYTES = 1 << 16
_SEMAPHORE_WORDS = 8  # of 64 bits: room for any C library's `sem_t`
_MOST_TRIES = 16  # vLLM keeps thousands of graphs alive, and trying every loan for each new one would take seconds
_taking = threading.RLock()
_unused: dict[int, range] = {}  # what is left of each device's latest block


class _Loan:
    """Counters that a graph holds.

    CUDA reports a graph's end by calling a function from a thread of its own. Python code there could deadlock on the
    GIL, so the function is `sem_post`.
    """

    def __init__(self, address: int) -> None:
        self.address = address
        self._free = (ctypes.c_uint64 * _SEMAPHORE_WORDS)()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._free))  # a graph may outlive this module at exit
        _libc().sem_init(self._free, 0, 1)

    def lend(self, graph: Any) -> bool:
        """False if another graph still holds it."""
        if _libc().sem_trywait(self._free):
            return False
        post = cu.CUhostFn(ctypes.cast(_libc().sem_post, ctypes.c_void_p).value)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = checked(cu.cuUserObjectCreate(ctypes.addressof(self._free), post, 1, flags))
        checked(cu.cuGraphRetainUserObject(graph, token, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
        return True


_Loans = OrderedDict[tuple[int, int], _Loan]  # by the capture and the stream that took each last
_loans: dict[tuple[int, int], _Loans] = {}  # by device and capacity


def counters(device: int, stream: int, count: int) -> int:
    """The address of `count` counters for the next launch on a stream. The device's context must be current."""
    capacity = 1 << count.bit_length()
    if stream != DEFAULT_STREAM and checked(cu.cuStreamIsCapturing(stream)):  # CUDA refuses to capture the default
        return _of_graph(device, stream, capacity)
    return _of_stream(device, stream, capacity)


@cache
def _of_stream(device: int, stream: int, capacity: int) -> int:
    return _take(device, capacity)


def _of_graph(device: int, stream: int, capacity: int) -> int:
    checked((info := cu.cuStreamGetCaptureInfo(stream))[:1])
    holder, graph = (int(info[2]), stream), info[3]
    with _taking:
        loans = _loans.setdefault((device, capacity), OrderedDict())
        if (loan := loans.get(holder) or _lend_again(loans, graph)) is None:
            loan = _Loan(_take(device, capacity))
            loan.lend(graph)
        loans[holder] = loan
        return loan.address


def _lend_again(loans: _Loans, graph: Any) -> _Loan | None:
    """Remove and return a loan whose graph is gone. Those that are still held go to the back, so each gets its turn."""
    for tries, holder in enumerate(list(islice(loans, _MOST_TRIES)), 1):
        if loans[holder].lend(graph):
            return loans.pop(holder)
        if tries < _MOST_TRIES:  # or the new loan would follow a whole run of held ones, which would fail every time
            loans.move_to_end(holder)
    return None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _take(device: int, count: int) -> int:
    size = count * COUNTER_BYTES
    with _taking:
        unused = _unused.get(device, range(0))
        if len(unused) < size:
            with context_of(device).entered():  # the memory must outlive a green context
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
