"""Decode's Q·K and P·V on `mma.sync`, which takes 16 rows where wgmma takes 64, and both operands from registers.

P·V is computed transposed, so that the tile's rows lie along the instruction's short side, of 8. A tile of 8 rows then
pays for padding only in Q·K.

8-bit codes are upcast in registers to fp16, which holds them all exactly. A block of codes is read as 16-bit pairs,
because `ldmatrix` can transpose only those. Upcasting separates each pair, so the block becomes two parts: its even
columns and its odd ones. Q and `acc` are tuples, with one entry for each part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from octile.kernels.common.hadamard import hadamard
from octile.kernels.common.rounding import upcast
from octile.kernels.sm90.renames import reinterpreted
from octile.kernels.sm90.wgmma import column_numbers

_FP16_TOP = gl.constexpr(2.0**14)


@gluon.constexpr_function
def result_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def _transposed_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [1, warps], [16, 8])


@gluon.constexpr_function
def operand_layout(index: int, warps: int, run: int = 2) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, result_layout(warps), run)


@gluon.constexpr_function
def buffer_layout(run: int, bits: int, column_major: bool = False) -> gl.SwizzledSharedLayout:
    """The swizzle for lines of `run` contiguous elements. It places bytes alike whatever the elements' size."""
    vectors = min(run * bits // 128, 8)
    return gl.SwizzledSharedLayout(128 // bits, 8 // vectors, vectors, [0, 1] if column_major else [1, 0])


@gluon.constexpr_function
def parts_of(dtype: gl.dtype, layout: gl.SwizzledSharedLayout) -> int:
    """How many parts a block of K or V is read as: two for row-major 8-bit codes, and otherwise one."""
    return 2 if dtype.primitive_bitwidth == 8 and layout.order[0] == 1 else 1


@gluon.constexpr_function
def _parting(dtype: gl.dtype) -> str:
    """PTX that upcasts the four codes in $2 to fp16: the first and third in $0, and the others in $1."""
    if dtype.is_int():  # with its sign bit flipped and 0x64 above it, a byte is the fp16 of its value plus 1,152
        return (
            "{ .reg .b32 bytes, offset; xor.b32 bytes, $2, 0x80808080; mov.b32 offset, 0x64806480;"
            " prmt.b32 $0, bytes, 0x64, 0x4240; prmt.b32 $1, bytes, 0x64, 0x4341;"
            " sub.f16x2 $0, $0, offset; sub.f16x2 $1, $1, offset; }"
        )
    convert = f"cvt.rn.f16x2.{'e5m2' if dtype.is_fp8e5() else 'e4m3'}x2"
    return (
        "{ .reg .b32 bytes; .reg .b16 even, odd; prmt.b32 bytes, $2, 0, 0x3120; mov.b32 {even, odd}, bytes;"
        f" {convert} $0, even; {convert} $1, odd; }}"
    )


@gluon.jit
def pairs_in(codes: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = codes.shape[1] // 2
    return reinterpreted(codes, gl.int16, [codes.shape[0], WIDTH], buffer_layout(WIDTH, 16))


@gluon.jit
def parted(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """The first and the second codes of some pairs, in fp16."""
    return gl.inline_asm_elementwise(_parting(dtype), "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)


@gluon.jit
def _transposed_operands(buffer: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tuple:
    if parts_of(buffer.dtype, buffer.layout) == 1:
        values = buffer.permute((1, 0)).load(layout)
        return (values if values.dtype.primitive_bitwidth == 16 else upcast(values, gl.float16, True),)
    else:
        return parted(pairs_in(buffer).permute((1, 0)).load(layout), buffer.dtype)


@gluon.jit
def fp16_unit(largest: gl.tensor) -> gl.tensor:
    """A power of two, in units of which `largest` lies near the top of fp16's range."""
    bounded = gl.minimum(gl.maximum(largest, 2.0**-100), 2.0**127)
    return (bounded.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) / _FP16_TOP


@gluon.jit
def in_fp16_range(largest: gl.tensor, acc_scale: gl.tensor, reach: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """Bring a `p` that carries V's per-token scales into fp16's range. Each row keeps `acc` in a `unit` of its own.

    `largest` is each row's amax in this block, and `reach` in those before. Returns the factor for `p`, and the new
    `acc_scale`, `reach` and `unit`.
    """
    reach = gl.maximum(reach * acc_scale, largest)
    new_unit = fp16_unit(reach)
    inverse = 1.0 / new_unit
    return inverse, acc_scale * unit * inverse, reach, new_unit


@gluon.jit
def for_codes(q: gl.tensor) -> gl.tuple:
    """Scale fp32 queries into fp16 operands for an 8-bit K.

    Returns them and each row's unit. bf16 and 8-bit Q lose nothing.
    """
    unit = fp16_unit(gl.max(gl.abs(q), 1))
    q = (q * (1.0 / unit)[:, None]).to(gl.float16)
    halves = q.reshape([q.shape[0], q.shape[1] // 2, 2]).split() if q.type.layout.k_width == 4 else (q,)
    operands = [gl.convert_layout(half, operand_layout(0, gl.num_warps()), assert_trivial=True) for half in halves]
    return operands, gl.convert_layout(unit, gl.SliceLayout(1, result_layout(gl.num_warps())), assert_trivial=True)


@gluon.jit
def zero_scores(KEYS: gl.constexpr) -> gl.tensor:
    return gl.zeros([16 * gl.num_warps(), KEYS], gl.float32, result_layout(gl.num_warps()))


@gluon.jit
def first_rows(x: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """The first ROWS rows of an MMA's result: all of them, or the upper of each thread's two."""
    return x if x.shape[0] == ROWS else x.reshape([2, ROWS, x.shape[1]]).permute(1, 2, 0).split()[0]


@gluon.jit
def hadamard_rows(q: gl.tensor, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tensor:
    """Transform Q's first ROWS rows, in fp32. Any others are padding, and become copies that cost no instruction."""
    x = first_rows(q.to(gl.float32), ROWS)
    x = hadamard(x, column_numbers(x), DIM)
    if q.shape[0] > ROWS:
        x = gl.join(x, x).permute(2, 0, 1).reshape(q.shape)
    return gl.convert_layout(x, q.type.layout, assert_trivial=True)


@gluon.jit
def mma_qk(q: gl.tuple, k: gl.shared_memory_descriptor) -> gl.tensor:
    keys, s = _transposed_operands(k, operand_layout(1, gl.num_warps())), zero_scores(k.shape[0])
    for i in gl.static_range(len(q)):
        s = mma_v2(q[i], keys[i], s)
    return s


@gluon.jit
def zero_output(WIDTH: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WIDTH, ROWS], gl.float32, _transposed_layout(gl.num_warps()))


@gluon.jit
def _turned(x: gl.tensor) -> gl.tensor:
    """Transpose so that each row stays in its warp. The result's columns go to the warps in runs of 8, not of 16."""
    RUNS: gl.constexpr = x.shape[0] // gl.num_warps() // 8
    return x.reshape([gl.num_warps(), RUNS, 8, x.shape[1]]).permute(3, 1, 0, 2).reshape([x.shape[1], x.shape[0]])


@gluon.jit
def by_column(values: gl.tensor) -> gl.tensor:
    """Move a value for each of the tile's rows to the threads that hold that row of the transposed `acc`."""
    return gl.convert_layout(_turned(values[:, None]), _transposed_layout(gl.num_warps()))


@gluon.jit
def mma_pv(acc: gl.tuple, acc_scale: gl.tensor, p: gl.tensor, v: gl.shared_memory_descriptor) -> gl.tuple:
    layout: gl.constexpr = _transposed_layout(gl.num_warps())
    values, factors = _transposed_operands(v, gl.DotOperandLayout(0, layout, 2)), by_column(acc_scale)
    p = gl.convert_layout(_turned(p.to(values[0].dtype)), gl.DotOperandLayout(1, layout, 2), assert_trivial=True)
    added: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        added += (mma_v2(values[i], p, acc[i] * factors),)
    return added
