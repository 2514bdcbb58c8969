"""The CUDA driver's errors and contexts."""

from functools import cache
from typing import Any

from cuda.bindings import driver as cu


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which returns its status first."""
    if returned[0]:
        raise RuntimeError(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]


class _Context:
    def __init__(self, device: int) -> None:
        checked(cu.cuInit(0))
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(device))))
        self._address = int(self._handle)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1]) == self._address

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()


@cache
def on_device(device: int) -> _Context:
    """Make a device's context current, whichever device PyTorch has selected and even in a new thread."""
    return _Context(device)
