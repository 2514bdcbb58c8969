"""A stand-in for NVIDIA's driver, under which calls on CPU tensors go all the way to a launch on an H100."""

import ctypes
import itertools
import struct
import threading
import zlib
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("triton")
cu = pytest.importorskip("cuda.bindings.driver")

from octile.operands import checks  # noqa: E402  (these need Triton and the bindings)
from octile.ops import replay  # noqa: E402
from octile.runtime import driver, gpu, launcher, registry, scratch, tensor_maps  # noqa: E402
from octile.runtime.arguments import Aligned, Box, Counters, Float64, Int64, flatten  # noqa: E402
from octile.runtime.binary import Binary, Descriptor  # noqa: E402

CONTEXT = 0xC0
_OK = cu.CUresult.CUDA_SUCCESS
_CODES = {int: "i", Int64: "q", float: "f", Float64: "d", Counters: "C"}


class Launched(NamedTuple):
    """What a kernel would have read of its launch."""

    kernel: int
    programs: int
    stream: int
    early: bool
    numbers: tuple  # as bytes, with a hash of each descriptor's layout
    addresses: tuple
    counters: tuple


def _leaves(kind):
    if isinstance(kind, tuple):
        for item in kind[2:] if kind[0] is Aligned else kind[1:]:
            yield from _leaves(item)
    elif isinstance(kind, (Box, torch.dtype, type)):
        yield kind


class _Thread(threading.local):
    stream = 0

    def __init__(self):
        self.contexts, self.launches = [], []


class FakeDriver:
    def __init__(self, patch):
        self.thread, self.capturing = _Thread(), False
        self.thread.contexts.append(CONTEXT)
        self.plans = self.operators = self.encodings = 0
        self._kernels, self._binaries, self._blocks = {}, [], itertools.count(1 << 60, 1 << 30)
        for name in dir(self):
            if name.startswith("cu"):
                patch.setattr(cu, name, getattr(self, name))
        for name in ("cuInit", "cuDeviceGet", "cuFuncSetAttribute"):
            patch.setattr(cu, name, lambda *arguments: (_OK, 0))
        patch.setattr(gpu, "_installed", lambda device: gpu.NAMED["sm_90"])
        patch.setattr(checks, "checks_values", lambda device: False)
        patch.setattr(registry, "run", self._run)
        patch.setattr(scratch, "_unused", {})
        patch.setattr(scratch, "_zeroed_block", lambda size: range(start := next(self._blocks), start + size))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: self.thread.stream, raising=False)
        call = torch._ops.OpOverload.__call__

        def counted(operator, /, *arguments, **keywords):
            self.operators += operator.namespace == "octile"
            return call(operator, *arguments, **keywords)

        patch.setattr(torch._ops.OpOverload, "__call__", counted)

    @staticmethod
    def forget():
        replay.forget()
        for cached in (driver.on_device, scratch._of_stream, tensor_maps.encoder):
            cached.cache_clear()

    def watch(self, call):
        """A call's result and this thread's launches. The counts start again."""
        self.thread.launches, self.plans, self.operators, self.encodings = [], 0, 0, 0
        return call(), self.thread.launches

    def _run(self, launch, device):
        """The registry's part, with a binary that has a signature and no code."""
        self.plans += 1
        values = []
        key = launch.plan, flatten(launch.arguments, values)
        if key not in self._kernels:
            leaves = list(_leaves(key[1]))
            formats = "".join("T" if isinstance(leaf, Box) else _CODES.get(leaf, "Q") for leaf in leaves)
            descriptors = tuple(Descriptor(leaf.shape, 0) for leaf in leaves if isinstance(leaf, Box))
            binary = Binary(
                str(len(self._binaries)), 128, 0, launch.plan.starts_early, False, formats, descriptors, b""
            )
            self._binaries.append(binary)
            self._kernels[key] = launcher.DriverKernel(binary, 0, launch.plan.early_up_to)
        if launch.programs:
            self._kernels[key](launch.programs, values, launch.arguments)

    def _in_context(self, *results):
        return (_OK if self.thread.contexts[-1:] == [CONTEXT] else cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, *results)

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, cu.CUcontext(CONTEXT)

    def cuCtxGetCurrent(self):
        return _OK, cu.CUcontext(self.thread.contexts[-1] if self.thread.contexts else 0)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self.thread.contexts.pop()

    def cuModuleLoadData(self, code):
        return self._in_context(None)

    def cuModuleGetFunction(self, module, entry):
        return self._in_context(int(entry))

    def cuStreamIsCapturing(self, stream):
        return self._in_context(self.capturing)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, *layout):
        self.encodings += 1
        encoded = cu.CUtensorMap()
        ctypes.memset(encoded.getPtr(), 0, 128)
        ctypes.memmove(encoded.getPtr(), struct.pack("QQ", address, zlib.crc32(repr((dtype, layout)).encode())), 16)
        return self._in_context(encoded)

    def cuTensorMapReplaceAddress(self, encoded, address):
        ctypes.memmove(encoded.getPtr(), struct.pack("Q", address), 8)
        return self._in_context()

    def cuLaunchKernelEx(self, config, function, table, extra):
        binary, numbers, addresses, counters = self._binaries[function], [], [], []
        descriptors, pointers = iter(binary.descriptors), ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))
        entry = 0
        for code in binary.formats:
            if code in "QTC":
                (counters if code == "C" else addresses).append(ctypes.c_uint64.from_address(pointers[entry]).value)
            else:
                numbers.append(ctypes.string_at(pointers[entry], struct.calcsize(code)))
            if code == "T":
                numbers.append(ctypes.string_at(pointers[entry] + 8, 120))
                entry += 2 * len(next(descriptors).box)
            entry += 1
        values = map(tuple, (numbers, addresses, counters))
        early = bool(config.attrs[0].value.programmaticStreamSerializationAllowed)
        self.thread.launches.append(Launched(function, config.gridDimX, int(config.hStream), early, *values))
        return self._in_context()
