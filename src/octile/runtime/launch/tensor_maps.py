"""Encoding TMA descriptors.

A call with new sizes needs up to four. `cuda.bindings` would wrap each of their numbers in an object, which takes
longer than the rest of the call, so this module calls the driver's function through ctypes.
"""

import ctypes
import struct
import threading
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver as cu

from octile.runtime.compile.binary import Descriptor
from octile.runtime.launch.driver import checked, context_of

DESCRIPTOR_BYTES = 128
_ALIGNMENT = 64  # that the driver asks of a descriptor
_CUDA_12 = 12000
_MOST_REMEMBERED = 1 << 14
_ELEMENT_BY_SIZE = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,  # a copy keeps any bits, and TMA's additions go by this
}
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
EncodeTiled = ctypes.PYFUNCTYPE(_INT, _POINTER, _INT, _INT, *[_POINTER] * 5, *[_INT] * 4)


@cache
def _encode_tiled() -> Any:
    checked((found := cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", _CUDA_12, 0))[:1])
    return EncodeTiled(int(found[1]))


class Encoder:
    """Encodes the descriptors of one of a kernel's arguments."""

    def __init__(self, device: int, itemsize: int, descriptor: Descriptor) -> None:
        rank = len(descriptor.box)
        self._context, self._function = context_of(device), _encode_tiled()
        self._format = struct.Struct(f"={2 * rank - 1}Q")
        self._geometry = ctypes.create_string_buffer(self._format.size)
        self._box = (ctypes.c_uint32 * rank)(*reversed(descriptor.box))
        self._steps = (ctypes.c_uint32 * rank)(*[1] * rank)
        self._memory = ctypes.create_string_buffer(DESCRIPTOR_BYTES + _ALIGNMENT)
        start = -ctypes.addressof(self._memory) % _ALIGNMENT
        self._encoded = (ctypes.c_char * DESCRIPTOR_BYTES).from_buffer(self._memory, start)
        self._before_address = ctypes.addressof(self._encoded), int(_ELEMENT_BY_SIZE[itemsize]), rank
        self._after_address = (
            ctypes.addressof(self._geometry),
            ctypes.addressof(self._geometry) + 8 * rank,
            ctypes.addressof(self._box),
            ctypes.addressof(self._steps),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            descriptor.swizzle,
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._encoding = threading.Lock()

    def encode(self, address: int, geometry: tuple[int, ...]) -> bytes:
        """`geometry` is the sizes and then the strides in bytes, each with the fastest axis first."""
        with self._encoding:
            self._format.pack_into(self._geometry, 0, *geometry)
            status = self._function(*self._before_address, address, *self._after_address)
            if not status:
                return self._encoded.raw
        if self._context.is_current():
            checked((cu.CUresult(status),))
        with self._context.entered():
            return self.encode(address, geometry)


# PyTorch's allocator hands out the same addresses again and again.
tensor_map = lru_cache(maxsize=_MOST_REMEMBERED)(Encoder.encode)
