"""The CUDA driver's errors and contexts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

DEFAULT_STREAM = 0


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which returns its status first."""
    if returned[0]:
        raise RuntimeError(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]


class _Context:
    """A device's primary context, whose kernels and memory its green contexts share."""

    def __init__(self, device: int) -> None:
        checked(cu.cuInit(0))
        self._device = int(checked(cu.cuDeviceGet(device)))
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(self._device))
        self._address = int(self._handle)

    def is_current(self) -> bool:
        """A green context of this device counts too, because it decides what the default stream is."""
        if int(cu.cuCtxGetCurrent()[1]) == self._address:
            return True
        status, green = cu.cuStreamGetGreenCtx(DEFAULT_STREAM)
        return not status and int(green) != 0 and int(checked(cu.cuCtxGetDevice())) == self._device

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make it current, whichever device PyTorch has selected and even in a new thread."""
        checked(cu.cuCtxPushCurrent(self._handle))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()


@cache
def context_of(device: int) -> _Context:
    return _Context(device)


def available_sms(device: int, stream: int) -> int:
    """How many SMs a launch on this stream can use. A green context has fewer than its GPU."""
    if not (context := context_of(device)).is_current():
        with context.entered():
            return available_sms(device, stream)
    owner = checked(cu.cuStreamGetCtx(stream))
    return int(checked(cu.cuCtxGetDevResource(owner, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)).sm.smCount)
