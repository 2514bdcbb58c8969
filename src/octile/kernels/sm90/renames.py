"""Gluon's names that differ between the Triton releases that we support."""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
copy_async = async_copy.async_load if RELEASE >= (3, 8) else async_copy.async_copy_global_to_shared
reinterpreted = getattr(gl.shared_memory_descriptor, "reinterpret" if RELEASE >= (3, 9) else "_reinterpret")
tma_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
tma_store = tma.async_store if RELEASE >= (3, 8) else tma.async_copy_shared_to_global


@builtin
def _tma_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the operation, and no name for it in Gluon."""
    indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, indices, source.handle)


tma_add = tma.async_atomic_add if RELEASE >= (3, 8) else _tma_add
