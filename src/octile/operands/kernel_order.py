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

An e2m1 code becomes a bf16 when its sign is in bit 15 and its magnitude in bits 8 to 6. So in each half of a word the
bits of the four codes, j = 0 to 3, are mixed such that most of them get there with one shift or none:

    bit   15  14  13  12 │ 11  10   9 │  8   7   6 │  5   4   3 │  2   1   0
          s₀  s₃  s₂  s₁ │     m₃     │     m₀     │     m₁     │     m₂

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
_E2M1_PLACES = (15, 6), (12, 3), (13, 0), (14, 9)


def nibbles_of(codes: torch.Tensor) -> torch.Tensor:
    """Each byte as two, with its low nibble first."""
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def bytes_of(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def places_of(format: str) -> tuple[int, ...]:
    """For each j in turn, the bit of its sign and the lowest of its magnitude. Empty if codes stay whole nibbles."""
    return () if format == "int4" else sum(_E2M1_PLACES, ())


def hold_codes(codes: torch.Tensor, format: str) -> torch.Tensor:
    """Copy `[..., N, K / 2]` bytes in plain order into the kernels' order."""
    padded = functional.pad(codes, (0, -codes.shape[-1] % (RUN // 2)))
    nibbles = _transposed_runs(nibbles_of(padded), _PLAIN_AXES, _TO_HELD)
    return (_mixed(nibbles) if places_of(format) else bytes_of(nibbles)).contiguous()


def plain_nibbles(held: torch.Tensor, format: str, start: int, stop: int) -> torch.Tensor:
    """The codes from k = `start`, which begins a run, to `stop`: one to a byte, in plain order."""
    runs = held[..., start // 2 : (stop + RUN - 1) // RUN * (RUN // 2)]
    nibbles = _unmixed(runs) if places_of(format) else nibbles_of(runs)
    return _transposed_runs(nibbles, HELD_AXES, TO_PLAIN)[..., : stop - start]


def hold_groups(values: torch.Tensor) -> torch.Tensor:
    """Copy scales or zero points `[..., N, groups]` to `[..., groups, N]`, with N padded."""
    *leading, rows, groups = values.shape
    held = values.new_zeros(*leading, groups, rows + -rows % (_ROW_BYTES // values.dtype.itemsize))
    held[..., :rows] = values.mT
    return held


def plain_groups(held: torch.Tensor, rows: int) -> torch.Tensor:
    """View what `hold_groups` made as `[..., N, groups]`."""
    return held[..., :rows].mT


def _mixed(nibbles: torch.Tensor) -> torch.Tensor:
    halves = torch.zeros_like(nibbles[..., ::4], dtype=torch.int16)
    for j, (sign, magnitude) in enumerate(_E2M1_PLACES):
        codes = nibbles[..., j::4].short()
        halves = halves | codes >> 3 << sign | (codes & 7) << magnitude
    return torch.stack((halves.byte(), (halves >> 8).byte()), -1).flatten(-2)


def _unmixed(held: torch.Tensor) -> torch.Tensor:
    halves = held[..., 0::2].short() | held[..., 1::2].short() << 8
    codes = [((halves >> sign & 1) << 3 | halves >> magnitude & 7).byte() for sign, magnitude in _E2M1_PLACES]
    return torch.stack(codes, -1).flatten(-2)


def _transposed_runs(nibbles: torch.Tensor, axes: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    runs = nibbles.reshape(nibbles.numel() // RUN, *axes)
    return runs.permute(0, *[1 + axis for axis in order]).reshape(nibbles.shape)
