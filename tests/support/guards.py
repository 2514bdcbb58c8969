"""Poisoned memory, which shows what a kernel wrote, failed to write, or read out of bounds."""

import contextlib
import math

import torch

from support.machine import DEVICE

POISON = -1  # every bit set: NaN in each float type, but not the NaN that arithmetic gives on a GPU
GUARD_ELEMENTS = 16384
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def is_poison(tensor):
    return bits(tensor) == POISON


class Guarded:
    """A poisoned `.tensor` in the middle of a poisoned buffer. `view` narrows it; what it drops is guard too."""

    def __init__(self, shape, dtype, view=lambda tensor: tensor):
        self._buffer = torch.empty(math.prod(shape) + 2 * GUARD_ELEMENTS, dtype=dtype, device=DEVICE)
        bits(self._buffer).fill_(POISON)
        self.tensor = view(self._buffer[GUARD_ELEMENTS:-GUARD_ELEMENTS].view(shape))

    def assert_guards_intact(self):
        written = ~is_poison(self._buffer)
        written.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()).fill_(False)
        assert not written.any(), f"written outside the tensor, first at {written.nonzero()[0].item() - GUARD_ELEMENTS}"


def amid_poison(tensor):
    """A copy with NaN on both sides, so that a read out of bounds shows in the result."""
    return Guarded(tensor.shape, tensor.dtype).tensor.copy_(tensor)


@contextlib.contextmanager
def poisoned_allocations():
    """Make `torch.empty` return NaN: recycled memory often holds an earlier call's right answer."""
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
