"""Division by a number that the host knows, as in CUTLASS: a multiply and a shift, not thirty instructions."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.types import Int32, Long
from octile.runtime.arguments import Int64
from octile.runtime.plans.slots import larger

_DIVIDEND_BITS = 31


class Divisor(NamedTuple):
    multiplier: Long
    shift: Int32


def divisor(number: int) -> Divisor:
    shift = _DIVIDEND_BITS + (number - 1).bit_length()
    return Divisor(Int64(-(-(1 << shift) // larger(number, 1))), shift)


@triton.jit
def quotient(x: tl.tensor, by: Divisor) -> tl.tensor:
    """`x // by`, exact for every int32 that is not negative."""
    return (x.to(tl.uint32).to(tl.uint64) * tl.cast(by.multiplier, tl.uint32) >> by.shift).to(tl.int32)
