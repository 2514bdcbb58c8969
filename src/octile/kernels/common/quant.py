"""The quantizing epilogue: smooth, find the largest magnitude, derive a scale, and encode.

Kernels differ only in how they gather a group's magnitude, so that step lies between these calls and not inside one.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.arguments import Quantizing
from octile.kernels.common.rounding import ROUNDER
from octile.kernels.common.types import Constexpr, Maybe, Pointer, Stride
from octile.runtime.arguments import Const, Int64

# The wider types carry rows to a second pass. Limits that are powers of two let a scale tell its magnitude exactly.
LARGEST_CODE = {
    torch.int8: 127.0,
    torch.float32: math.inf,
    torch.int16: 2.0**14,
    torch.float16: 2.0**15,
    **{dtype: torch.finfo(dtype).max for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)},
    **{dtype: torch.finfo(dtype).max for dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)},
}


class Quantizer(NamedTuple):
    scale: Pointer  # [batch, rows, groups] to write or, if `static`, one element to read
    batch: Stride
    row: Stride
    column: Stride
    smooth: Maybe[Pointer]  # [columns], any float, if `smoothed`
    smooth_stride: Stride
    smoothed: Constexpr[bool]
    static: Constexpr[bool]
    truncate: Constexpr[bool]
    largest_code: Constexpr[float]
    smallest_scale: Constexpr[float]


def quant_name(quant: Quantizing | None) -> str:
    """The part of a kernel's name that describes its quantizing epilogue, or "" if it has none."""
    if quant is None:
        return ""
    kind = "static" if quant.static else "row" if quant.group is None else f"group{quant.group}"
    return f"quant_{kind}" + "_smooth" * (quant.smooth is not None) + "_truncate" * quant.truncate


def quantizer_of(quant: Quantizing | None, codes: torch.dtype) -> Quantizer | None:
    if quant is None:
        return None
    strides = (Const(0),) * 3 if quant.static else tuple(map(Int64, quant.scale.stride()))
    if quant.smooth is None:
        smooth: tuple[Any, ...] = Const(0), Const(0), Const(False)
    else:
        stride = quant.smooth.stride(0)
        smooth = quant.smooth, Const(1) if stride == 1 else Int64(stride), Const(True)
    limits = Const(LARGEST_CODE[codes]), Const(torch.finfo(quant.scale.dtype).tiny)
    return Quantizer._make((quant.scale, *strides, *smooth, Const(quant.static), Const(quant.truncate), *limits))


@triton.jit
def smoothing(quantizer: Quantizer, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The SmoothQuant factors of some columns of a row of `width`, or the constant 1 if there are none."""
    if quantizer.smoothed:
        return tl.load(quantizer.smooth + columns * quantizer.smooth_stride, columns < width, 0.0).to(tl.float32)
    else:
        return tl.cast(1, tl.float32)


@triton.jit
def magnitudes(z: tl.tensor) -> tl.tensor:
    """|z| as int32 bits, which keep its order and put NaN on top. So an integer maximum, atomic or not, keeps NaN."""
    return z.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def dynamic_scale(quantizer: Quantizer, magnitude: tl.tensor) -> tl.tensor:
    """The scale for a group's largest of `magnitudes`, as fp32 but rounded to the dtype in which it is stored."""
    largest = magnitude.to(tl.float32, bitcast=True)
    # One Newton step makes this the correctly rounded quotient, without the long code of a division.
    INVERSE: tl.constexpr = 1 / quantizer.largest_code
    scale = largest * INVERSE
    scale = tl.fma(tl.fma(scale, -quantizer.largest_code, largest), INVERSE, scale)
    smallest = tl.cast(quantizer.smallest_scale, tl.float32)
    return tl.where(scale < smallest, smallest, scale).to(quantizer.scale.dtype.element_ty).to(tl.float32)


@triton.jit
def static_scale(quantizer: Quantizer) -> tl.tensor:
    return tl.load(quantizer.scale).to(tl.float32)


@triton.jit
def store_scale(
    quantizer: Quantizer, batch: tl.tensor, rows: tl.tensor, groups: tl.tensor, scale: tl.tensor, mask: tl.tensor
) -> None:
    offsets = tl.cast(rows, tl.int64) * quantizer.row + tl.cast(groups, tl.int64) * quantizer.column
    tl.store(quantizer.scale + tl.cast(batch, tl.int64) * quantizer.batch + offsets, scale, mask)


@triton.jit
def encode(
    quantizer: Quantizer, z: tl.tensor, scale: tl.tensor, dtype: tl.constexpr, PTX: tl.constexpr = False
) -> tl.tensor:
    """The codes of z / scale. `scale` broadcasts to z, and should be as small as it can: it is inverted.

    With PTX, NVIDIA's conversions do the rounding and the saturating, for a fraction of an instruction each.
    """
    LIMIT: tl.constexpr = quantizer.largest_code
    # A product with the inverse can fall just short of a whole number, which matters only when truncating.
    x = tl.div_rn(z, scale) if quantizer.truncate else z * (1.0 / scale)
    if PTX and dtype == tl.int8:
        return tl.inline_asm_elementwise(_to_int8(quantizer.truncate), "=h,r,r", [x], tl.int8, True, 2)
    else:
        if not (PTX and dtype.is_fp8()) and (quantizer.static or quantizer.scale.dtype.element_ty != tl.float32):
            if dtype.is_int():  # under a dynamic fp32 scale nothing can pass the limit
                x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -LIMIT - 1), LIMIT)
            else:
                x = tl.clamp(x, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        if dtype.is_int():
            x = x.to(tl.int32) if quantizer.truncate else (x + ROUNDER).to(tl.int32, bitcast=True)
        return x.to(dtype)


@triton.constexpr_function
def _to_int8(truncate: bool) -> str:
    """PTX that converts two neighbouring fp32 values to int8. ptxas makes one instruction of it."""
    convert = f"cvt.{'rzi' if truncate else 'rni'}.s32.f32"
    pack = "cvt.pack.sat.s8.s32.b32 a, b, a, 0; cvt.u16.s32 $0, a;"
    return f"{{ .reg .s32 a, b; {convert} a, $1; {convert} b, $2; {pack} }}"
