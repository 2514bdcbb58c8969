"""A block's weights, rounded to V's dtype, on their way round the loop to the next step's P·V.

Triton carries 8-bit values one to a register and packs them again each time, which spills; Triton 3.8 does the same to
16-bit ones, and 3.9 rounds them late. So they travel as whole registers that we have packed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.fragments import operand_layout
from octile.kernels.hopper.renames import RELEASE

_PAIR_BY_HAND = gl.constexpr(RELEASE >= (3, 7))


@gluon.constexpr_function
def _four_to_fp8(dtype: gl.dtype) -> str:
    convert = f"cvt.rn.satfinite.{'e5m2' if dtype.is_fp8e5() else 'e4m3'}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@gluon.jit
def for_carrying(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if dtype.is_fp8():
        # An operand's register holds four neighbours. These are two pairs 8 apart, and `transposed` orders V to match.
        even, odd = x.reshape([x.shape[0], x.shape[1] // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).split()
        first, third = even.split()
        second, fourth = odd.split()
        return gl.inline_asm_elementwise(
            _four_to_fp8(dtype), "=r,r,r,r,r", [first, second, third, fourth], gl.uint32, True, 1
        )
    elif _PAIR_BY_HAND:
        low, high = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        PAIR: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
        return gl.inline_asm_elementwise(PAIR, "=r,r,r", [high, low], gl.uint32, True, 1)
    else:
        return x.to(dtype)


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, RESULT_WIDTH: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = operand_layout(RESULT_WIDTH, dtype.primitive_bitwidth)
    if dtype.is_fp8():
        pairs = gl.join(x, x)
        fours = gl.convert_layout(
            gl.join(pairs, pairs).reshape([x.shape[0], 16 * x.shape[1]]), layout, assert_trivial=True
        )
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fours], gl.int8, True, 4).to(
            dtype, bitcast=True
        )
    else:
        if _PAIR_BY_HAND:
            x = gl.join(x, x >> 16).reshape([x.shape[0], 2 * x.shape[1]]).to(gl.uint16).to(dtype, bitcast=True)
        return gl.convert_layout(x, layout, assert_trivial=True)
