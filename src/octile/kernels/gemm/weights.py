"""Weights of 8 or 4 bits under 16-bit activations: their formats, and how a kernel converts them.

8-bit codes are converted as they are, and their scales multiply the product. 4-bit groups can be shorter than a step of
K, so their scales multiply the weights, which are then rounded to the activations' dtype.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.strided import Matrix, load_matrix, matrix
from octile.kernels.common.types import Constexpr, Function, Maybe
from octile.kernels.gemm.arguments import Factor, Packed
from octile.runtime.arguments import constants
from octile.runtime.kernel import short_name

# --- The conversions. Each is exact, gives fp32, and creates no tensor, so Gluon kernels can call it too.


@triton.jit
def from_number(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def _from_fp16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    """A narrow float's bits, placed in an fp16's fields, are its value over the difference of the exponents' biases."""
    bits = codes.to(tl.int32)
    return _from_fp16_bits((bits & 8) << 12 | (bits & 7) << 9) * 2.0**14


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Decode bytes as `from_e2m1` does, because before sm_89 Triton has no e4m3."""
    bits = codes.to(tl.int32)
    magnitude = tl.where(bits & 0x7F == 0x7F, 0xFF, bits & 0x7F)  # NaN fills fp16's wider exponent too
    return _from_fp16_bits((bits & 0x80) << 8 | magnitude << 7) * 2.0**8


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    """The byte is an fp32's exponent. At its two ends the mantissa's first bit makes 2⁻¹²⁷ and NaN."""
    bits = codes.to(tl.int32)
    return (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


class WeightFormat(NamedTuple):
    """A value is `(convert(code) − zero) · convert_scale(scale)`."""

    name: str
    bits: int
    convert: Function = from_number
    convert_scale: Function = from_number
    zero: int = 0  # unless the weight has zero points of its own
    run: int = 1  # codes along K that are held out of order together, and so must be loaded together
    group: int = 0  # codes along K that share a scale and a zero point; 0 for all of K
    group_bytes: tuple[int, ...] = ()  # the sizes of a group's scale and of its zero point, where it has them


_FOUR_BIT = {
    "int4": WeightFormat("int4", 4, zero=8),
    "mxfp4": WeightFormat("mxfp4", 4, from_e2m1, from_e8m0),
    "nvfp4": WeightFormat("nvfp4", 4, from_e2m1, from_e4m3),
}


def weight_format(a: Factor, b: Factor) -> WeightFormat | None:
    """The format of a quantized b that must be converted to meet a. None if the tensor cores take both as they are."""
    if b.packed is not None:
        format, scale, zero, group, held_axes, *_ = b.packed
        sizes = tuple(values.itemsize for values in (scale, zero) if values is not None)
        return _FOUR_BIT[format]._replace(run=math.prod(held_axes), group=group or 0, group_bytes=sizes)
    return WeightFormat(short_name(b.data.dtype), 8) if a.scale is None and b.scale is not None else None


class Dequantizer(NamedTuple):
    """What a kernel needs, besides the codes, to convert a weight: its groups, and its `WeightFormat` as constants."""

    scales: Maybe[Matrix]  # [batch, N, K / group]; e4m3 comes as bytes
    zeros: Maybe[Matrix]  # [batch, N, K / group] uint8
    held_axes: tuple[Constexpr[int], ...]  # the order of 4-bit codes, as in `Packed`
    to_plain: tuple[Constexpr[int], ...]
    places: tuple[Constexpr[int], ...]
    group: Constexpr[int]  # 0 if there is one for all of K
    bits: Constexpr[int]
    convert: Function
    convert_scale: Function
    zero: Constexpr[int]


def _groups(values: torch.Tensor | None) -> Matrix | tuple[()]:
    if values is None:
        return ()
    return matrix(values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values, None)


def dequantizer_of(format: WeightFormat | None, b: Factor) -> Dequantizer | tuple[()]:
    if format is None:
        return ()
    packed = b.packed or Packed(format.name, None, None, None, (), (), ())
    order = constants(packed.held_axes), constants(packed.to_plain), constants(packed.places)
    conversion = constants((packed.group or 0, format.bits, format.convert, format.convert_scale, format.zero))
    return Dequantizer(_groups(packed.scale), _groups(packed.zero), *order, *conversion)


# --- The portable kernel's loads of 4-bit weights.


@triton.jit
def _load_groups(
    values: Matrix, batch: tl.tensor, rows: tl.tensor, k: tl.tensor, GROUP: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """The `[rows, GROUPS, 1]` scales or zero points from k. Past the end they are 0."""
    groups = tl.arange(0, GROUPS)[None, :]
    if GROUP:
        groups += k // GROUP
    return load_matrix(values, batch, rows, groups)[:, :, None]


@triton.jit
def _nibbles(pairs: tl.tensor, places: tl.tuple) -> tl.tensor:
    """The codes in some bytes, in the order that they are held."""
    if len(places) == 0:
        return tl.join(pairs & 15, pairs >> 4)
    else:
        low, high = pairs.to(tl.int32).reshape([pairs.numel // 2, 2]).split()
        halves = low | high << 8
        codes: tl.tuple = ()
        for j in tl.static_range(4):
            codes += ((halves >> places[2 * j] - 3 & 8 | halves >> places[2 * j + 1] & 7).to(tl.uint8),)
        return tl.join(tl.join(codes[0], codes[2]), tl.join(codes[1], codes[3]))


@triton.jit
def _in_plain_order(nibbles: tl.tensor, axes: tl.tuple, order: tl.tuple) -> tl.tensor:
    runs = nibbles.reshape([nibbles.numel // (axes[0] * axes[1] * axes[2]), axes[0], axes[1], axes[2]])
    return runs.permute(0, 1 + order[0], 1 + order[1], 1 + order[2])


@triton.jit
def load_4bit(
    codes: Matrix, dequantizer: Dequantizer, batch: tl.tensor, rows: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The fp32 weights `[rows, BLOCK_K]` from k. `rows` is `[rows, 1]`. Past the end of K they are finite."""
    ROWS: tl.constexpr = rows.shape[0]
    GROUP: tl.constexpr = dequantizer.group
    GROUPS: tl.constexpr = BLOCK_K // GROUP if GROUP > 0 and GROUP < BLOCK_K else 1
    pairs = load_matrix(codes, batch, rows, tl.multiple_of(k // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :])
    nibbles = _in_plain_order(_nibbles(pairs, dequantizer.places), dequantizer.held_axes, dequantizer.to_plain)
    values = dequantizer.convert(nibbles.reshape([ROWS, GROUPS, BLOCK_K // GROUPS]))
    if len(dequantizer.zeros) > 0:
        values -= _load_groups(dequantizer.zeros, batch, rows, k, GROUP, GROUPS).to(tl.float32)
    elif dequantizer.zero:
        values -= dequantizer.zero
    if len(dequantizer.scales) > 0:
        values *= dequantizer.convert_scale(_load_groups(dequantizer.scales, batch, rows, k, GROUP, GROUPS))
    return values.reshape([ROWS, BLOCK_K])
