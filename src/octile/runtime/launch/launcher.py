"""Loading a binary on an NVIDIA GPU and launching it through the driver."""

import ctypes
import struct
import sys
import threading
from typing import Any

from cuda.bindings import driver as cu

from octile.runtime.compile.binary import Binary
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.launch.counters import COUNTER_BYTES, counters
from octile.runtime.launch.driver import checked, context_of
from octile.runtime.launch.tensor_maps import DESCRIPTOR_BYTES, Encoder, tensor_map
from octile.runtime.plans.slots import NotPlannableError, Slot, deferred, drafting, packed, perform

_SCRATCH_POINTERS = 2  # Triton appends these to every kernel; ours use neither
_Attribute = cu.CUlaunchAttributeID


class DriverKernel:
    """A loaded kernel. Its arguments are packed into one buffer, to which a fixed table of pointers refers."""

    def __init__(self, kernel: Kernel, binary: Binary, device: int) -> None:
        self._with_pdl, self._plain = (_launch_config(binary, kernel.cluster, pdl) for pdl in (binary.pdl, False))
        self._pdl_up_to = sys.maxsize if kernel.pdl_up_to is None else kernel.pdl_up_to
        self._cluster, self._device, self._context = kernel.cluster, device, context_of(device)
        with self._context.entered():
            module = checked(cu.cuModuleLoadData(binary.code))
            self._function = checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
            most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self._function, most_shared, binary.shared_bytes))

        arrays, self._pointers, self._counters = (
            [position for position, code in enumerate(binary.formats) if code == wanted] for wanted in "TQC"
        )
        self._descriptors = dict(zip(arrays, binary.descriptors, strict=True))
        self._encoders: dict[tuple[int, tuple[int, ...] | None], Encoder] = {}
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

    def __call__(self, launch: Launch, values: list[Any], stream: int) -> None:
        """Launch it on the flat `values` of the arguments or, while planning, add that launch to the plan."""
        addresses = [values[position] for position in self._pointers]
        for position, descriptor in self._descriptors.items():
            array = values[position]
            if (key := (position, array.copied)) not in self._encoders:
                box = descriptor.box if array.copied is None else (*array.copied, descriptor.box[-1])
                self._encoders[key] = Encoder(self._device, array.box.dtype.itemsize, descriptor._replace(box=box))
            geometry = packed((*reversed(array.shape), *reversed(array.strides)))
            values[position] = deferred(tensor_map, self._encoders[key], array.address, geometry)
            addresses.append(array.address)
        if drafting.get() is not None and any(type(address) is not Slot for address in addresses):
            raise NotPlannableError("a plan may hold no address of the call that it was made from")
        perform(self._launch, launch.programs, stream, *values)

    def _launch(self, programs: int, stream: int, *values: Any) -> None:
        if not self._context.is_current():
            with self._context.entered():
                return self._launch(programs, stream, *values)
        arguments = self._with_counters(stream, list(values)) if self._counters else values
        config = self._with_pdl if programs <= self._pdl_up_to else self._plain
        with self._packing:
            self._layout.pack_into(self._buffer, 0, *arguments)
            config.gridDimX, config.hStream = programs * self._cluster, stream
            returned = cu.cuLaunchKernelEx(config, self._function, self._table_address, 0)
        if returned[0]:
            checked(returned)

    def _with_counters(self, stream: int, values: list[Any]) -> list[Any]:
        """Replace each number of counters with their address. They all lie in one run."""
        total = 0
        for position in self._counters:
            values[position], total = total * COUNTER_BYTES, total + values[position]
        first = counters(self._device, stream, total)
        for position in self._counters:
            values[position] += first
        return values


def _launch_config(binary: Binary, cluster: int, pdl: bool) -> cu.CUlaunchConfig:
    config = cu.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = binary.threads, binary.shared_bytes
    dependent, cooperative, clustered = (cu.CUlaunchAttribute() for _ in range(3))
    dependent.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = pdl
    cooperative.id = _Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    cooperative.value.cooperative = binary.cooperative
    clustered.id = _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    attributes = [dependent, cooperative, clustered] if cluster > 1 else [dependent, cooperative]
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
