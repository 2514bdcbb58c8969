"""wgmma's A operand in registers, where weights of 8 or 4 bits become 16-bit floats.

A format is a row of `_FORMATS`. The main loop calls `load_part` and `convert_part`, and knows no format.

4-bit codes are handled as 32-bit words. `operands/kernel_order.py` puts the two codes of one register 16 bits apart in
a word, so each instruction works on a *pair* of values. Their scales and zero points come by TMA, in the same stage.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.gemm.pairing import GATE_RUN
from octile.kernels.gemm.problem import Problem
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.config import Config, Operands, Weights
from octile.kernels.gemm.sm90.tilings import group_rows
from octile.kernels.gemm.weights import from_e8m0, from_number
from octile.kernels.sm90.renames import reinterpreted, tma_load
from octile.kernels.sm90.tma import byte_strides
from octile.kernels.sm90.wgmma import ROWS, operand_layout
from octile.runtime.arguments import Box, TensorMap, constants

_PLAIN, _INTERLEAVED, _HALVES = map(gl.constexpr, range(3))
_QUAD = gl.constexpr(4)  # threads that share a row. If a part has as many groups, each converts one's scale for all
_BOTH = gl.constexpr(0x00010001)  # times a half's bits
_TWO_E8M0 = gl.constexpr(
    "{ .reg .b32 x, least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0; shl.b32 x, $1, 7; max.u16x2 x, x, least;"
    " fma.rn.bf16x2 $0, x, zero, x; }"
)
_SHORTS = gl.constexpr((gl.int16, gl.int16))


# --- Arithmetic on pairs.


@gluon.constexpr_function
def _power(exponent: int, dtype: gl.dtype) -> int:
    """The word that holds 2 to this power twice."""
    return _BOTH.value * (127 + exponent << 7 if dtype.is_bf16() else 15 + exponent << 10)


@gluon.constexpr_function
def _on_pairs(instruction: str, dtype: gl.dtype) -> str:
    return instruction.format("bf16x2" if dtype.is_bf16() else "f16x2")


@gluon.jit
def _multiply(a: gl.tensor, b: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_on_pairs("mul.rn.{} $0, $1, $2;", dtype), "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    FMA: gl.constexpr = _on_pairs("fma.rn.{} $0, $1, $2, $3;", dtype)
    return gl.inline_asm_elementwise(FMA, "=r,r,r,r", [a, b, c], gl.int32, True, 1)


@gluon.jit
def _twice(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A pair from one number, which the dtype must hold exactly."""
    if x.dtype == dtype:
        return gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [x], gl.int32, True, 1)
    else:
        CONVERT: gl.constexpr = _on_pairs("cvt.rn.{}.f32 $0, $1, $1;", dtype)
        return gl.inline_asm_elementwise(CONVERT, "=r,r", [x.to(gl.float32)], gl.int32, True, 1)


@gluon.jit
def _apart(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The values of pairs, along a new last axis. This takes no instruction."""
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], _SHORTS, True, 1)
    return gl.join(low, high).to(dtype, bitcast=True)


# --- The formats. Each has a function that makes values of the codes that `_nth_codes` leaves in each half of a word;
# and one that makes a pair of each scale, or leaves in fp32 one that would be rounded.


@gluon.jit
def _nth_codes(words: gl.tensor, J: gl.constexpr, places: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """One of a word's four pairs. An int4 stays at either end of a byte, so that one shift serves two pairs."""
    if len(places) == 0:
        return words >> J // 2 * 8 & 0x000F000F << J % 2 * 4
    else:
        return _e2m1_bits(words.to(gl.uint32), places[2 * J], places[2 * J + 1], dtype).to(gl.int32)


@gluon.jit
def _from_unsigned(codes: gl.tensor, zeros: gl.tensor, SHIFT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Exactly `codes / 2^SHIFT − zeros`, or in bf16 a 64th of that, for codes in the low byte of each half.

    A bf16's low byte counts in steps of 2⁻¹³³, and the low byte of fp16's 1024 in steps of 1.
    """
    if dtype.is_bf16():
        return _fma(codes, _power(127 - SHIFT, dtype), _twice(zeros * (-1 / 64), dtype), dtype)
    else:
        offsets = _twice(-(1024 >> SHIFT) - zeros, dtype)
        return _fma(codes | _power(10, dtype), _power(-SHIFT, dtype), offsets, dtype)


@gluon.jit
def _e2m1_bits(words: gl.tensor, SIGN: gl.constexpr, MAGNITUDE: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Codes in a float's sign, last exponent bits and first mantissa bit: their values over 2¹²⁶, or fp16's 2¹⁴."""
    LOWEST: gl.constexpr = 6 if dtype.is_bf16() else 9
    UP: gl.constexpr = LOWEST - MAGNITUDE
    if dtype.is_bf16() and UP > 15 - SIGN:  # the two shifted copies disturb no bit that is kept
        codes = words & (1 << SIGN | 7 << MAGNITUDE) * _BOTH
        return codes * (1 << 15 - SIGN | 1 << UP) & (1 << 15 | 7 << LOWEST) * _BOTH
    else:
        magnitudes = words << UP if UP >= 0 else words >> -UP
        return words << 15 - SIGN & (1 << 15) * _BOTH | magnitudes & (7 << LOWEST) * _BOTH


@gluon.jit
def _mxfp4_codes(bits: gl.tensor, zeros: gl.tensor, SHIFT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return _multiply(bits, _power(126 if dtype.is_bf16() else 14, dtype), dtype)


@gluon.jit
def _nvfp4_codes(bits: gl.tensor, zeros: gl.tensor, SHIFT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """In bf16 the scale has the range to make up most of the missing factor."""
    return bits if dtype.is_bf16() else _mxfp4_codes(bits, zeros, SHIFT, dtype)


@gluon.jit
def _int4_scales(scales: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _twice(scales, dtype) if scales.dtype == dtype else scales.to(gl.float32)


@gluon.jit
def _mxfp4_scales(scales: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The byte is a bf16's exponent. 0 must become 2⁻¹²⁷, and 255 must become NaN where it would be infinite."""
    if dtype.is_bf16():
        return _twice(gl.inline_asm_elementwise(_TWO_E8M0, "=r,r", [scales.to(gl.int16)], gl.bfloat16, True, 2), dtype)
    else:
        return from_e8m0(scales)


@gluon.jit
def _nvfp4_scales(scales: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    exact = scales.to(gl.float8e4nv, bitcast=True).to(gl.float16)
    return _twice(exact.to(gl.float32) * 2.0**118 if dtype.is_bf16() else exact, dtype)


# --- The 8-bit formats make a pair from two neighbouring codes. Their scales multiply the product.


@gluon.jit
def _int8_codes(codes: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """With its sign bit flipped, a code is an unsigned one whose zero point is 128."""
    SPREAD: gl.constexpr = "{ .reg .b32 x; cvt.u32.u16 x, $1; prmt.b32 $0, x, 0, 0x4140; }"
    unsigned = gl.inline_asm_elementwise(SPREAD, "=r,h", [codes], gl.int32, True, 1) ^ 0x00800080
    return _from_unsigned(unsigned, gl.to_tensor(128.0), 0, dtype)


@gluon.jit
def _fp8_codes(codes: gl.tensor, CONVERT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """sm_90 converts fp8 only to fp16. From there to bf16 is exact, so a pair is the upper halves of two fp32s."""
    pairs = gl.inline_asm_elementwise(CONVERT, "=r,h", [codes], gl.int32, True, 1)
    if dtype.is_bf16():
        low, high = _apart(pairs, gl.float16).to(gl.float32).split()
        pairs = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7632;", "=r,r,r", [low, high], gl.int32, True, 1)
        return gl.convert_layout(pairs, codes.type.layout, assert_trivial=True)
    else:
        return pairs


@gluon.jit
def _e4m3_codes(codes: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _fp8_codes(codes, "cvt.rn.f16x2.e4m3x2 $0, $1;", dtype)


@gluon.jit
def _e5m2_codes(codes: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _fp8_codes(codes, "cvt.rn.f16x2.e5m2x2 $0, $1;", dtype)


# The two functions, and the factor that bf16 products then lack.
_FORMATS = {
    "int4": (_from_unsigned, _int4_scales, 64),
    "mxfp4": (_mxfp4_codes, _mxfp4_scales, 1),
    "nvfp4": (_nvfp4_codes, _nvfp4_scales, 256),
    "int8": (_int8_codes, from_number, 64),
    "e4m3": (_e4m3_codes, from_number, 1),
    "e5m2": (_e5m2_codes, from_number, 1),
}


def weights_of(args: GemmArgs, problem: Problem, config: Config) -> Weights | tuple[()]:
    if (format := problem.weights) is None:
        return ()
    order = _PLAIN if config.gate_run != GATE_RUN else _HALVES if args.in_halves else _INTERLEAVED

    def described(values: torch.Tensor | None) -> tuple[TensorMap, ...]:
        if values is None:
            return ()
        values = values.mT
        box: tuple[int, ...] = 1, group_rows(problem, config, values.itemsize), config.block_m
        if order == _HALVES:
            values, box = values.unflatten(2, (2, values.shape[2] // 2)), (*box[:2], 2, box[2] // 2)
        dtype = torch.uint8 if values.itemsize == 1 else values.dtype
        return (TensorMap(values.data_ptr(), tuple(values.shape), byte_strides(values), Box(dtype, box)),)

    packed = args.b.packed
    scales, zeros, places = (None, None, ()) if packed is None else (packed.scale, packed.zero, packed.places)
    convert, convert_scale, unit = _FORMATS[format.name]
    unit = unit if problem.a_dtype == torch.bfloat16 else 1
    conversion = order.value, format.group, format.bits, format.zero, convert, convert_scale, unit
    return Weights(described(scales), described(zeros), constants(places), *constants(conversion))


# --- The producer's part.


@gluon.jit
def group_maps(weights: Weights) -> gl.tuple:
    return weights.scales + weights.zeros if len(weights) > 0 else ()


@gluon.jit
def copy_groups(weights: Weights, work: WorkTile, k: gl.tensor, buffers: gl.tuple, full: gl.tensor) -> None:
    for i in gl.static_range(len(buffers)):
        descriptor, group = group_maps(weights)[i], k // weights.group if weights.group else 0
        if weights.order == _HALVES:
            tma_load(
                descriptor, (work.batch, group, 0, work.row // 2), full, buffers[i].reshape(descriptor.block_shape)
            )
        else:
            tma_load(descriptor, (work.batch, group, work.row), full, buffers[i].reshape(descriptor.block_shape))


# --- The consumers' part.


@gluon.constexpr_function
def _rows_as_in_wgmma(rows: int, columns: int, spread: bool) -> gl.DistributedLinearLayout:
    """Each row lies in four threads. With `spread` they take the columns in turn, and otherwise each has them all."""
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    lanes, registers = (across[:2], across[2:]) if spread else ([[0, 0]] * 2, across)
    bands = [[1 << bit, 0] for bit in range(6, rows.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        [[8, 0], *registers, *bands], [*lanes, [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [rows, columns]
    )


@gluon.jit
def _in_tile_order(x: gl.tensor, ORDER: gl.constexpr, BACK: gl.constexpr) -> gl.tensor:
    """Reorder the columns of `[groups, block_m]` as `pairing.py` does, or BACK. No value changes thread."""
    GROUPS: gl.constexpr = x.shape[0]
    RUNS: gl.constexpr = x.shape[1] // 16
    if ORDER == _HALVES:
        x = x.reshape([GROUPS, RUNS, 2, 8] if BACK else [GROUPS, 2, RUNS, 8]).permute(0, 2, 1, 3)
    elif ORDER == _INTERLEAVED:
        x = x.reshape([GROUPS, RUNS, 2, 8] if BACK else [GROUPS, RUNS, 8, 2]).permute(0, 1, 3, 2)
    return x.reshape([GROUPS, 16 * RUNS])


@gluon.jit
def _columns(x: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """Some columns of a matrix, which must not be spread over threads more coarsely than that."""
    if x.shape[1] == COUNT:
        return x
    else:
        HALF: gl.constexpr = x.shape[1] // 2
        halves = x.reshape([x.shape[0], 2, HALF]).permute(0, 2, 1).split()
        return _columns(halves[FIRST // HALF], FIRST % HALF, COUNT)


@gluon.jit
def _load_groups(
    buffer: gl.tensor, weights: Weights, TOP: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, config: Config
) -> gl.tensor:
    """A part's `[64, groups]` scales or zero points. The compiler drops the loads of all the buffer's others."""
    GROUPS: gl.constexpr = buffer.numel // config.block_m
    GROUP: gl.constexpr = weights.group if weights.group else config.block_k
    SPREAD: gl.constexpr = DEPTH // GROUP == _QUAD
    wanted = gl.zeros([config.block_m, GROUPS], gl.int32, _rows_as_in_wgmma(config.block_m, GROUPS, SPREAD))
    stored = _in_tile_order(wanted.permute(1, 0), weights.order, True).reshape(buffer.shape)
    values = _in_tile_order(buffer.load(stored.type.layout).reshape([GROUPS, config.block_m]), weights.order, False)
    return _columns(_columns(values, TOP, ROWS).permute(1, 0), K // GROUP, max(DEPTH // GROUP, 1))


@gluon.jit
def _load_codes(
    buffer: gl.tensor, dtype: gl.constexpr, TOP: gl.constexpr, LEFT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tensor:
    """Load `[64, WIDTH]` from a buffer of bytes that is viewed as wider integers."""
    SHAPE: gl.constexpr = [buffer.shape[0], buffer.shape[1] * 8 // dtype.primitive_bitwidth]
    view = reinterpreted(buffer, dtype, SHAPE, gl.NVMMASharedLayout.get_default_for(SHAPE, dtype))
    return view.slice(TOP, ROWS).slice(LEFT, WIDTH, 1).load(_rows_as_in_wgmma(ROWS, WIDTH, True))


@gluon.jit
def load_part(
    stage: gl.tuple, operands: Operands, TOP: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, config: Config
) -> gl.tuple:
    """Load `[64, DEPTH]` of a stage's left block from (TOP, K): its codes, and then any scales and zero points."""
    if operands.weights.bits == 8:
        return (_load_codes(stage[0], gl.int16, TOP, K // 2, DEPTH // 2),)
    else:
        loaded: gl.tuple = (_load_codes(stage[0], gl.int32, TOP, K // 8, DEPTH // 8),)
        for i in gl.static_range(1 + len(operands.right), len(stage)):
            loaded += (_load_groups(stage[i], operands.weights, TOP, K, DEPTH, config),)
        return loaded


@gluon.jit
def convert_part(loaded: gl.tuple, weights: Weights, dtype: gl.constexpr, config: Config) -> gl.tensor:
    """The values that `load_part`'s result stands for, as wgmma's A operand."""
    if weights.bits == 8:
        values = _apart(weights.convert(loaded[0], dtype), dtype).reshape([ROWS, 2 * loaded[0].shape[1]])
    else:
        values = _from_4_bits(loaded, weights, dtype)
    return gl.convert_layout(values, operand_layout(config.piece_width), assert_trivial=True)


@gluon.jit
def _from_4_bits(loaded: gl.tuple, weights: Weights, dtype: gl.constexpr) -> gl.tensor:
    DEPTH: gl.constexpr = 8 * loaded[0].shape[1]
    GROUPS: gl.constexpr = loaded[1].shape[1] if len(loaded) > 1 else 1
    codes: gl.tuple = ()
    for j in gl.static_range(2):
        near, far = _nth_codes(loaded[0], j, weights.places, dtype), _nth_codes(loaded[0], j + 2, weights.places, dtype)
        along_k = gl.join(near, far).reshape([ROWS, DEPTH // 32, 4, 2]).permute(0, 1, 3, 2)
        codes += (along_k.reshape([ROWS, GROUPS, DEPTH // 4 // GROUPS]),)
    words = codes[0]
    zeros = _along(loaded[-1], words).to(gl.float32) if len(weights.zeros) > 0 else gl.to_tensor(1.0 * weights.zero)
    pairs = weights.convert(codes[0], zeros, 0, dtype), weights.convert(codes[1], zeros, 4, dtype)
    if len(weights.scales) > 0:
        if GROUPS == _QUAD:
            scales = _shared_in_quad(weights.convert_scale(loaded[1], dtype))
            scales = gl.convert_layout(scales, words.type.layout, assert_trivial=True)
        else:
            scales = weights.convert_scale(_along(loaded[1], words), dtype)
        values = gl.join(_scaled(pairs[0], scales, dtype), _scaled(pairs[1], scales, dtype))
    else:
        values = gl.join(_apart(pairs[0], dtype), _apart(pairs[1], dtype))
    return values.reshape([ROWS, DEPTH // 16, 4, 2, 2]).permute(0, 1, 4, 2, 3).reshape([ROWS, DEPTH])


@gluon.jit
def _shared_in_quad(x: gl.tensor) -> gl.tensor:
    """From `[64, 4]` with a column in each of a row's four threads, to `[64, 4, 4]` with every column in each."""
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;"
    each = [gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [x, lane], gl.int32, True, 1) for lane in (0, 2, 1, 3)]
    return gl.join(gl.join(each[0], each[1]), gl.join(each[2], each[3])).reshape([ROWS, 4, 4]).permute(0, 2, 1)


@gluon.jit
def _along(values: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Give `values` a last axis, along which they broadcast against x."""
    AXIS: gl.constexpr = len(values.shape)
    return gl.expand_dims(gl.convert_layout(values, gl.SliceLayout(AXIS, x.type.layout), assert_trivial=True), AXIS)


@gluon.jit
def _scaled(pairs: gl.tensor, scales: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if scales.dtype == gl.int32:
        return _apart(_multiply(pairs, scales, dtype), dtype)
    else:
        values = _apart(pairs, dtype)
        return (values.to(gl.float32) * _along(scales, values)).to(dtype)
