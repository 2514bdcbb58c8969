"""Types for the fields of the structs that kernels take and pass around.

One NamedTuple is filled on the host, with the values of `runtime/arguments.py`, and read on the device, where the same
fields are Triton values. These aliases say what the device sees. A type checker accepts either side's value for them,
and Triton never reads them. A trailing comment gives a tensor's shape and dtype.
"""

from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")

Constexpr: TypeAlias = _T | Any  # known while compiling; a `Const` on the host
Maybe: TypeAlias = _T | Any  # `()` or None when its feature is off, which compiles out

Bool: TypeAlias = Any
Int32: TypeAlias = Any
UInt32: TypeAlias = Any
Long: TypeAlias = Any  # int64
Float32: TypeAlias = Any
Stride: TypeAlias = Any  # int64, in elements; or a constant, where the host knows it to be 0 or 1

Pointer: TypeAlias = Any  # to global memory
Descriptor: TypeAlias = Any  # a TMA descriptor; a `TensorMap` on the host
Tensor: TypeAlias = Any  # in registers
Smem: TypeAlias = Any  # an array in shared memory
Barriers: TypeAlias = Any  # mbarriers in shared memory
Function: TypeAlias = Any  # a jit function
