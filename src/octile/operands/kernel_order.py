"""The order in which a `Quantized4` holds its tensors for the kernels. It is never stored, so it may change.

Codes stay row-major, with each row padded to whole runs of 32 k. A run is four 32-bit words, and word t holds
k = 8j + 2t + p in nibble 4p + j:

    nibble    0    1    2    3  │  4    5    6    7
    word 0    0    8   16   24  │  1    9   17   25
    word 1    2   10   18   26  │  3   11   19   27
    word 2    4   12   20   28  │  5   13   21   29
    word 3    6   14   22   30  │  7   15   23   31

`ldmatrix` hands word t to the thread whose part of wgmma's A operand has those k. The two of a pair lie 16 bits apart,
so one LOP3 makes a register of two 16-bit floats from them.

Scales and zero points are held transposed, so that one group's are contiguous along N, in rows that TMA can address.
"""

import math

import torch
from torch.nn import functional

# The order is a transposition of a run's nibbles. The portable kernel gets these two as constants, and undoes it.
HELD_AXES = (4, 2, 4)  # t, p, j
TO_PLAIN = (2, 0, 1)  # j, t, p
RUN = math.prod(HELD_AXES)

_PLAIN_AXES = tuple(HELD_AXES[axis] for axis in TO_PLAIN)
_TO_HELD = tuple(TO_PLAIN.index(axis) for axis in range(len(TO_PLAIN)))
_ROW_BYTES = 16


def nibbles_of(codes: torch.Tensor) -> torch.Tensor:
    """Each byte as two, with its low nibble first."""
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def bytes_of(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def hold_codes(codes: torch.Tensor) -> torch.Tensor:
    """Copy `[..., N, K / 2]` bytes in plain order into the kernels' order."""
    padded = functional.pad(codes, (0, -codes.shape[-1] % (RUN // 2)))
    return bytes_of(_transposed_runs(nibbles_of(padded), _PLAIN_AXES, _TO_HELD)).contiguous()


def plain_nibbles(held: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """The codes from k = `start`, which begins a run, to `stop`: one to a byte, in plain order."""
    runs = held[..., start // 2 : (stop + RUN - 1) // RUN * (RUN // 2)]
    return _transposed_runs(nibbles_of(runs), HELD_AXES, TO_PLAIN)[..., : stop - start]


def hold_groups(values: torch.Tensor) -> torch.Tensor:
    """Copy scales or zero points `[..., N, groups]` to `[..., groups, N]`, with N padded."""
    *leading, rows, groups = values.shape
    held = values.new_zeros(*leading, groups, rows + -rows % (_ROW_BYTES // values.dtype.itemsize))
    held[..., :rows] = values.mT
    return held


def plain_groups(held: torch.Tensor, rows: int) -> torch.Tensor:
    """View what `hold_groups` made as `[..., N, groups]`."""
    return held[..., :rows].mT


def _transposed_runs(nibbles: torch.Tensor, axes: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    runs = nibbles.reshape(nibbles.numel() // RUN, *axes)
    return runs.permute(0, *[1 + axis for axis in order]).reshape(nibbles.shape)
