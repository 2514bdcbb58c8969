"""Converting a result to the dtype in which it is stored."""

import triton
import triton.language as tl

_WHOLE = tl.constexpr(2.0**23)  # from here up every fp32 is an integer


@triton.jit
def _nearest_even(x: tl.tensor) -> tl.tensor:
    """Adding 2²³ pushes the fraction out, and the adder breaks ties to even on every GPU and in the interpreter."""
    push = tl.where(x < 0, -_WHOLE, _WHOLE)
    return tl.where(tl.abs(x) < _WHOLE, (x + push) - push, x)


@triton.jit
def converted(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Integers round ties to even and saturate, and NaN gives 0."""
    if dtype.is_int() and x.dtype.is_floating():
        x = _nearest_even(tl.where(x == x, x, 0.0))
        in_range = tl.minimum(tl.maximum(x, -(2.0**31)), 2.0**31 - 128).to(tl.int32)  # the last fp32 under 2³¹
        x = tl.where(x >= 2.0**31, 2**31 - 1, in_range)
    if dtype == tl.int8 and x.dtype != tl.int8:
        x = tl.minimum(tl.maximum(x, -128), 127)
    return x.to(dtype)
