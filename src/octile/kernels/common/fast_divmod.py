"""Dividing by a number that the host knows: a multiplication and a shift, in place of some thirty instructions."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.runtime.arguments import Int64
from octile.runtime.plans.slots import larger

_DIVIDEND_BITS = 31


class Divisor(NamedTuple):
    multiplier: Any
    shift: Any


def divisor(number: int) -> Divisor:
    shift = _DIVIDEND_BITS + (number - 1).bit_length()
    return Divisor(Int64(-(-(1 << shift) // larger(number, 1))), shift)


@triton.jit
def quotient(x: tl.tensor, by: Divisor) -> tl.tensor:
    """Exact for every int32 that is not negative."""
    return (x.to(tl.uint32).to(tl.uint64) * tl.cast(by.multiplier, tl.uint32) >> by.shift).to(tl.int32)
