"""What every TMA descriptor needs, on the host and in shared memory."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


def byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Of all axes but the last. An axis of one element may have any stride, so it gets one that TMA accepts."""
    axes = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return tuple(stride * tensor.itemsize if size > 1 else 0 for size, stride in axes)


@gluon.constexpr_function
def _rows_in(descriptor: gl.tensor) -> int:
    return descriptor.block_type.numel // descriptor.block_shape[-1]


@gluon.jit
def allocate_matrices(
    dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Laid out as TMA and wgmma both want them."""
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], dtype)
    return gl.allocate_shared_memory(dtype, [SLOTS, ROWS, WIDTH], layout)


@gluon.jit
def allocate_boxes(descriptor: gl.tensor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for SLOTS copies, each as a matrix whose columns are the box's last axis."""
    return allocate_matrices(descriptor.dtype, SLOTS, _rows_in(descriptor), descriptor.block_shape[-1])


@gluon.constexpr_function
def bytes_in(descriptors: gl.tuple) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors)
