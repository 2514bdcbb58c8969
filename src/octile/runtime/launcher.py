"""Loading a binary on an NVIDIA GPU and launching it through the driver."""

import ctypes
import struct
import threading
from functools import lru_cache
from typing import Any

import torch
from cuda.bindings import driver as cu

from octile.runtime.arguments import TensorMap
from octile.runtime.binary import Binary, Descriptor
from octile.runtime.driver import checked, on_device
from octile.runtime.scratch import counters

_DESCRIPTOR_BYTES = 128
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel; ours use neither
_ELEMENT_BY_SIZE = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}


class DriverKernel:
    """A loaded kernel. Its arguments are packed into one buffer, to which a fixed table of pointers refers."""

    def __init__(self, binary: Binary, device: int) -> None:
        self._config = _launch_config(binary)
        self._device = device
        self._context = on_device(device)
        with self._context:
            module = checked(cu.cuModuleLoadData(binary.code))
            self._function = checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
            most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self._function, most_shared, binary.shared_bytes))

        positions = [position for position, code in enumerate(binary.formats) if code == "T"]
        self._descriptors = dict(zip(positions, binary.descriptors, strict=True))
        self._counters = binary.formats.find("C")
        fields = [{"T": f"{_DESCRIPTOR_BYTES}s", "C": "Q"}.get(code, code) for code in binary.formats]
        self._layout = struct.Struct("=" + "".join(fields))
        self._buffer = ctypes.create_string_buffer(self._layout.size + 8)
        self._table = self._point_at(fields)
        self._packing = threading.Lock()

    def _point_at(self, fields: list[str]) -> ctypes.Array[ctypes.c_void_p]:
        address = ctypes.addressof(self._buffer)
        zero = address + self._layout.size
        pointers = []
        for position, field in enumerate(fields):
            pointers.append(address)
            address += struct.calcsize("=" + field)
            if position in self._descriptors:  # Triton follows it with its shape and strides, which we never read
                pointers += [zero] * 2 * len(self._descriptors[position].box)
        pointers += [zero] * _SCRATCH_POINTERS
        return (ctypes.c_void_p * len(pointers))(*pointers)

    def __call__(self, programs: int, values: list[Any], arguments: tuple[Any, ...]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        with self._packing, self._context:
            for position, descriptor in self._descriptors.items():
                values[position] = _encode(values[position], descriptor)
            if self._counters >= 0:
                values[self._counters] = counters(self._device, stream, values[self._counters])
            self._layout.pack_into(self._buffer, 0, *values)
            self._config.gridDimX, self._config.hStream = programs, stream
            checked(cu.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._table), 0))


def _launch_config(binary: Binary) -> cu.CUlaunchConfig:
    config = cu.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = binary.threads, binary.shared_bytes
    early = cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = binary.starts_early
    together = cu.CUlaunchAttribute()
    together.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    together.value.cooperative = binary.cooperative
    config.attrs, config.numAttrs = [early, together], 2
    return config


@lru_cache(maxsize=4096)
def _encode(array: TensorMap, descriptor: Descriptor) -> bytes:
    encoded = cu.cuTensorMapEncodeTiled(
        _ELEMENT_BY_SIZE[array.box.dtype.itemsize],
        len(array.shape),
        array.address,
        [cu.cuuint64_t(size) for size in reversed(array.shape)],
        [cu.cuuint64_t(stride) for stride in reversed(array.strides)],
        [cu.cuuint32_t(size) for size in reversed(descriptor.box)],
        [cu.cuuint32_t(1)] * len(array.shape),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(descriptor.swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), _DESCRIPTOR_BYTES)
