"""8-bit codes times their row's scale, in 16 bits and in the fewest instructions. Each works on a pair of values.

| For four codes | int8 | fp8 |
|---|---|---|
| To fp16 | 7 | 6 |
| To bf16 | 7, or 9 if precise | 10, or 12 if precise |

A scale that is rounded to bf16's 8 bits errs alike along its row. That is harmless in V, but in K it would shift a
whole logit. So a precise scale has 16 bits or more.
"""

import triton
import triton.language as tl

# The low byte of a bf16 counts in steps of 2⁻¹³³, through the subnormals and the binade above them. So a code whose
# sign bit is flipped, times 2¹²⁷ and less 2, is exactly the code over 64.
_INT8_TO_BF16 = tl.constexpr(
    "{ .reg .b32 bytes, up, two; xor.b32 bytes, $2, 0x80808080; mov.b32 up, 0x7f007f00; mov.b32 two, 0xc000c000;"
    " prmt.b32 $0, bytes, 0, 0x4140; prmt.b32 $1, bytes, 0, 0x4342;"
    " fma.rn.bf16x2 $0, $0, up, two; fma.rn.bf16x2 $1, $1, up, two; }"
)
# Under 0x4c, the same byte is the fp16 of 18 plus the code over 64.
_INT8_TO_FP16 = tl.constexpr(
    "{ .reg .b32 bytes, offset; xor.b32 bytes, $2, 0x80808080; mov.b32 offset, 0x4c804c80;"
    " prmt.b32 $0, bytes, 0x4c, 0x4140; prmt.b32 $1, bytes, 0x4c, 0x4342;"
    " sub.f16x2 $0, $0, offset; sub.f16x2 $1, $1, offset; }"
)


@triton.jit
def _twice(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    PAIR: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(PAIR, "=r,r", [x], tl.int32, True, 1)


@triton.jit
def _times(values: tl.tensor, factors: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """16-bit values times fp32 factors, which the two of a pair share."""
    high = _twice(factors, values.dtype)
    if values.dtype.is_fp16():
        return tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r,r", [values, high], tl.float16, True, 2)
    elif PRECISE:
        low = _twice(factors - (high << 16).to(tl.float32, bitcast=True), tl.bfloat16)
        SUM: tl.constexpr = "{ .reg .b32 rest; mul.bf16x2 rest, $1, $4; fma.rn.bf16x2 $0, $1, $2, rest; }"
        return tl.inline_asm_elementwise(SUM, "=r,r,r,r,r,r", [values, high, low], tl.bfloat16, True, 2)
    else:
        return tl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r,r", [values, high], tl.bfloat16, True, 2)


@triton.jit
def dequantized(codes: tl.tensor, scales: tl.tuple, dtype: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """`scales` is empty, or holds a `[rows, 1]` fp32 tensor. Each thread must hold whole runs of four codes in a row.

    Codes are first brought near 1, so that a factor lies in fp16's range if the largest code's product does.
    """
    if codes.dtype == tl.int8:
        if dtype.is_bf16():
            values = tl.inline_asm_elementwise(_INT8_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
        else:
            values = tl.inline_asm_elementwise(_INT8_TO_FP16, "=r,=r,r", [codes], tl.float16, True, 4)
        if len(scales) > 0:
            return _times(values, scales[0] * 64, PRECISE)
        else:
            return _times(values, tl.cast(64, tl.float32), False)
    elif len(scales) == 0:
        return codes.to(tl.float16).to(dtype)
    elif dtype.is_fp16() and codes.dtype.is_fp8e4nv():
        return _times(_times(codes.to(tl.float16), tl.cast(1 / 256, tl.float32), False), scales[0] * 256, False)
    elif dtype.is_fp16() or PRECISE:
        return (codes.to(tl.float16).to(tl.float32) * scales[0]).to(dtype)
    else:
        return _times(codes.to(tl.float16).to(dtype), scales[0], False)
