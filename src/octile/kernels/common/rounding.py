"""Conversions: of a result to the dtype in which it is stored, and of 8-bit codes to one that can be multiplied."""

import triton
import triton.language as tl

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer, ties to even, in the lowest bits
_WHOLE = tl.constexpr(2.0**23)  # from here up every fp32 is an integer
# Four at a time. With its sign bit flipped and 0x64 above it, a byte is the fp16 of its value plus 1,152.
_INT8_TO_FP16 = tl.constexpr(
    "{ .reg .b32 bytes, offset; xor.b32 bytes, $2, 0x80808080; mov.b32 offset, 0x64806480;"
    " prmt.b32 $0, bytes, 0x64, 0x4140; prmt.b32 $1, bytes, 0x64, 0x4342;"
    " sub.f16x2 $0, $0, offset; sub.f16x2 $1, $1, offset; }"
)


@triton.jit
def _nearest_even(x: tl.tensor) -> tl.tensor:
    """Round to an integer by adding 2²³, which breaks ties to even on every GPU and in the interpreter."""
    push = tl.where(x < 0, -_WHOLE, _WHOLE)
    return tl.where(tl.abs(x) < _WHOLE, (x + push) - push, x)


@triton.jit
def converted(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast a result for storing. Casts to integers round ties to even, saturate, and turn NaN into 0."""
    if dtype.is_int() and x.dtype.is_floating():
        x = _nearest_even(tl.where(x == x, x, 0.0))
        in_range = tl.minimum(tl.maximum(x, -(2.0**31)), 2.0**31 - 128).to(tl.int32)  # the last fp32 under 2³¹
        x = tl.where(x >= 2.0**31, 2**31 - 1, in_range)
    if dtype == tl.int8 and x.dtype != tl.int8:
        x = tl.minimum(tl.maximum(x, -128), 127)
    return x.to(dtype)


@triton.jit
def upcast(x: tl.tensor, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Cast 8-bit codes to a float.

    A plain cast from int8 would queue for the MUFU, which the softmax's `exp2` needs.
    """
    if PTX and x.dtype == tl.int8 and dtype == tl.float16:
        return tl.inline_asm_elementwise(_INT8_TO_FP16, "=r,=r,r", [x], tl.float16, True, 4)
    else:
        return x.to(dtype)
