"""A stand-in for NVIDIA's driver, under which calls on CPU tensors go all the way to a launch on an H100."""

import ctypes
import itertools
import struct
import threading
import zlib
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from octile.operands import checks
from octile.ops.core import plan_cache, torch_private
from octile.runtime import gpu
from octile.runtime.arguments import Aligned, Box, Counters, Float64, Int64
from octile.runtime.compile.binary import Binary, Descriptor

pytest.importorskip("triton")
cu = pytest.importorskip("cuda.bindings.driver")

from octile.runtime.launch import counters, driver, launcher, registry, tensor_maps  # noqa: E402  (these need both)

CONTEXT = 0xC0
_OK = cu.CUresult.CUDA_SUCCESS
_CODES = {int: "i", Int64: "q", float: "f", Float64: "d", Counters: "C"}


class Launched(NamedTuple):
    """What a kernel would have read of its launch."""

    kernel: int
    programs: int
    stream: int
    early: bool
    cluster: int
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
        self.thread, self.capture, self.sms = _Thread(), None, 132
        self._graph_objects = {}
        self.thread.contexts.append(CONTEXT)
        self.plans = self.operators = 0
        self._binaries, self._blocks = [], itertools.count(1 << 60, 1 << 30)
        for name in dir(self):
            if name.startswith("cu"):
                patch.setattr(cu, name, getattr(self, name))
        for name in ("cuInit", "cuDeviceGet", "cuFuncSetAttribute"):
            patch.setattr(cu, name, lambda *arguments: (_OK, 0))
        patch.setattr(gpu, "installed", lambda device: gpu.NAMED["sm_90"])
        patch.setattr(checks, "checks_values", lambda device: False)
        patch.setattr(registry, "_loaded", {})
        patch.setattr(registry, "_load", self._load)
        patch.setattr(registry, "run", partial(self._run, registry.run))
        patch.setattr(tensor_maps, "_encode_tiled", lambda: self._encode)
        patch.setattr(counters, "_unused", {})
        patch.setattr(counters, "_loans", {})
        patch.setattr(counters, "_zeroed_block", lambda size: range(start := next(self._blocks), start + size))
        patch.setattr(torch_private, "current_stream", lambda device: self.thread.stream)
        call = torch._ops.OpOverload.__call__

        def counted(operator, /, *arguments, **keywords):
            self.operators += operator.namespace == "octile"
            return call(operator, *arguments, **keywords)

        patch.setattr(torch._ops.OpOverload, "__call__", counted)

    @staticmethod
    def forget():
        plan_cache.cache.clear()
        for cached in (driver.context_of, counters._of_stream, tensor_maps.tensor_map):
            cached.cache_clear()

    def watch(self, call):
        """A call's result and this thread's launches. The counts start again."""
        self.thread.launches, self.plans, self.operators = [], 0, 0
        return call(), self.thread.launches

    def _run(self, run, *arguments):
        self.plans += 1
        run(*arguments)

    def _load(self, kernel, device, kinds):
        """A binary that has a signature and no code."""
        leaves = list(_leaves(kinds))
        formats = "".join("T" if isinstance(leaf, Box) else _CODES.get(leaf, "Q") for leaf in leaves)
        descriptors = tuple(Descriptor(leaf.shape, 0) for leaf in leaves if isinstance(leaf, Box))
        binary = Binary(str(len(self._binaries)), 128, 0, kernel.pdl, kernel.cooperative, formats, descriptors, b"")
        self._binaries.append(binary)
        return launcher.DriverKernel(kernel, binary, 0)

    def destroy_graph(self, capture):
        for pointer, destructor in self._graph_objects.pop(capture):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)(pointer)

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

    def cuStreamGetGreenCtx(self, stream):
        return _OK, 0

    def cuStreamGetCtx(self, stream):
        return self._in_context(CONTEXT)

    def cuCtxGetDevResource(self, context, kind):
        return _OK, SimpleNamespace(sm=SimpleNamespace(smCount=self.sms))

    def cuStreamIsCapturing(self, stream):
        return self._in_context(self.capture is not None)

    def cuStreamGetCaptureInfo(self, stream):
        return self._in_context(True, self.capture, self.capture)

    def cuUserObjectCreate(self, pointer, destructor, references, flags):
        return _OK, (pointer, int(destructor))

    def cuGraphRetainUserObject(self, graph, token, count, flags):
        self._graph_objects.setdefault(graph, []).append(token)
        return (_OK,)

    def _encode(self, encoded, dtype, rank, address, sizes, strides, box, *others):
        layout = (
            ctypes.string_at(sizes, 8 * rank),
            ctypes.string_at(strides, 8 * rank - 8),
            ctypes.string_at(box, 4 * rank),
        )
        ctypes.memmove(encoded, struct.pack("QQ112x", address, zlib.crc32(repr((dtype, layout)).encode())), 128)
        return int(self._in_context()[0])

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
        cluster = config.attrs[2].value.clusterDim.x if config.numAttrs > 2 else 1
        self.thread.launches.append(Launched(function, config.gridDimX, int(config.hStream), early, cluster, *values))
        too_large = binary.cooperative and config.gridDimX > 2 * self.sms
        return (cu.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,) if too_large else self._in_context()
