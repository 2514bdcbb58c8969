"""Gluon's names that differ between the Triton releases that we support."""

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
copy_async = async_copy.async_load if RELEASE >= (3, 8) else async_copy.async_copy_global_to_shared
reinterpreted = getattr(gl.shared_memory_descriptor, "reinterpret" if RELEASE >= (3, 9) else "_reinterpret")
tma_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
tma_store = tma.async_store if RELEASE >= (3, 8) else tma.async_copy_shared_to_global
