"""Loading a binary on an NVIDIA GPU and launching it through the driver."""

import ctypes
import struct
import sys
import threading
from typing import Any

import torch
from cuda.bindings import driver as cu

from octile.runtime.binary import Binary
from octile.runtime.driver import checked, on_device
from octile.runtime.launch_log import Logged, Pointer, open_log
from octile.runtime.scratch import counters
from octile.runtime.tensor_maps import DESCRIPTOR_BYTES, encoder

_SCRATCH_POINTERS = 2  # Triton appends these to every kernel; ours use neither


class DriverKernel:
    """A loaded kernel. Its arguments are packed into one buffer, to which a fixed table of pointers refers."""

    def __init__(self, binary: Binary, device: int, early_up_to: int | None = None) -> None:
        self._early, self._late = _launch_config(binary, binary.starts_early), _launch_config(binary, False)
        self._early_up_to = sys.maxsize if early_up_to is None else early_up_to
        self._device = device
        self._context = on_device(device)
        with self._context:
            module = checked(cu.cuModuleLoadData(binary.code))
            self._function = checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
            most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self._function, most_shared, binary.shared_bytes))

        positions = [position for position, code in enumerate(binary.formats) if code == "T"]
        self._descriptors = dict(zip(positions, binary.descriptors, strict=True))
        self._pointers = [position for position, code in enumerate(binary.formats) if code == "Q"]
        self._counters = binary.formats.find("C")
        fields = [{"T": f"{DESCRIPTOR_BYTES}s", "C": "Q"}.get(code, code) for code in binary.formats]
        self._layout = struct.Struct("=" + "".join(fields))
        self._buffer = ctypes.create_string_buffer(self._layout.size + 8)
        self._table = self._point_at(fields)
        self._table_address = ctypes.addressof(self._table)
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
        pointers = [Pointer(position, values[position], int) for position in self._pointers]
        for position, descriptor in self._descriptors.items():
            array = values[position]
            encode = encoder(self._device, array.box.dtype.itemsize, array.shape, array.strides, descriptor)
            pointers.append(Pointer(position, array.address, encode))
            values[position] = encode(array.address)
        if (log := open_log.get()) is not None:
            log.append(Logged(self._launch, programs, values.copy(), pointers))
        self._launch(programs, values)

    def _launch(self, programs: int, values: list[Any]) -> None:
        """The part that a replay repeats: all that depends on the thread and its stream."""
        if not self._context.is_current():
            with self._context:
                return self._launch(programs, values)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if self._counters >= 0:
            values[self._counters] = counters(self._device, stream, values[self._counters])
        config = self._early if programs <= self._early_up_to else self._late
        with self._packing:
            self._layout.pack_into(self._buffer, 0, *values)
            config.gridDimX, config.hStream = programs, stream
            checked(cu.cuLaunchKernelEx(config, self._function, self._table_address, 0))


def _launch_config(binary: Binary, starts_early: bool) -> cu.CUlaunchConfig:
    config = cu.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = binary.threads, binary.shared_bytes
    early = cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = starts_early
    together = cu.CUlaunchAttribute()
    together.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    together.value.cooperative = binary.cooperative
    config.attrs, config.numAttrs = [early, together], 2
    return config
