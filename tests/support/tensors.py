"""Input tensors, and ways to lay them out in memory."""

import torch

from support.machine import DEVICE


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def misaligned(tensor, elements):
    """A copy that starts `elements` into its buffer."""
    return tensor.new_empty(elements + tensor.numel())[elements:].view(tensor.shape).copy_(tensor)


def with_row_pitch(tensor, pitch):
    """A copy whose rows are `pitch` elements apart, with NaN between them."""
    return tensor.new_full((*tensor.shape[:-1], pitch), torch.nan)[..., : tensor.shape[-1]].copy_(tensor)


def with_aligned_rows(tensor):
    """A copy whose rows start on 16-byte boundaries, whatever their length and dtype."""
    return with_row_pitch(tensor, -(-tensor.shape[-1] // 16) * 16)


def column_major(tensor, rows_axis=-3):
    """A copy in which neighbouring rows are adjacent, and each column is aligned."""
    return with_aligned_rows(tensor.movedim(rows_axis, -1)).movedim(-1, rows_axis)


def stored_as(tensor, order):
    """A copy of the same shape whose axes lie in memory in `order`, outermost first."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def spread_over(buffer, tensor, axis):
    """A copy inside the 1-D `buffer`, with `axis` stretched so that its last index lies near the buffer's end."""
    strides = list(tensor.select(axis, 0).contiguous().stride())
    widest = (buffer.numel() - tensor.numel()) // (tensor.shape[axis] - 1)
    strides.insert(axis, widest // 1024 * 1024)
    return buffer.as_strided(tensor.shape, strides).copy_(tensor)
