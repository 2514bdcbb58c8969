"""Encoding TMA descriptors. Each layout is encoded once, and after that only its address is replaced."""

import ctypes
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver as cu

from octile.runtime.binary import Descriptor
from octile.runtime.driver import checked, on_device

DESCRIPTOR_BYTES = 128
_ELEMENT_BY_SIZE = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}


class _Layout:
    """All of a descriptor but its address."""

    def __init__(
        self, device: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], descriptor: Descriptor
    ) -> None:
        self._context = on_device(device)
        self._fields = itemsize, shape, strides, descriptor
        self._latest: Any = None
        self._changing = threading.Lock()

    def at(self, address: int) -> bytes:
        with self._changing, self._context:
            if self._latest is None or cu.cuTensorMapReplaceAddress(self._latest, address)[0]:
                self._latest = _encode(address, *self._fields)
            return ctypes.string_at(self._latest.getPtr(), DESCRIPTOR_BYTES)


_at = lru_cache(maxsize=1 << 14)(_Layout.at)  # PyTorch's allocator hands out the same addresses again and again


@lru_cache(maxsize=4096)
def encoder(
    device: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], descriptor: Descriptor
) -> Callable[[int], bytes]:
    """The function from an address to the descriptor of an array that lies there."""
    return partial(_at, _Layout(device, itemsize, shape, strides, descriptor))


def _encode(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], descriptor: Descriptor
) -> Any:
    encoded = cu.cuTensorMapEncodeTiled(
        _ELEMENT_BY_SIZE[itemsize],
        len(shape),
        address,
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride) for stride in reversed(strides)],
        [cu.cuuint32_t(size) for size in reversed(descriptor.box)],
        [cu.cuuint32_t(1)] * len(shape),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(descriptor.swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return checked(encoded)
