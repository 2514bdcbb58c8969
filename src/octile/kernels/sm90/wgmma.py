"""wgmma's register fragments. Each row of an accumulator lies in four neighbouring threads, two columns at a time."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.common.hadamard import hadamard, hadamard_block
from octile.kernels.common.quant import magnitudes

ROWS = gl.constexpr(64)  # the height of a wgmma


@gluon.constexpr_function
def result_layout(width: int, operand_bits: int = 16, warps: int = 4) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 256 // operand_bits])


@gluon.constexpr_function
def operand_layout(result_width: int, bits: int = 16) -> gl.DotOperandLayout:
    """The layout of wgmma's A operand when that is in registers."""
    return gl.DotOperandLayout(0, result_layout(result_width, bits), 32 // bits)


@gluon.jit
def zero_result(WIDTH: gl.constexpr) -> gl.tensor:
    return zero_acc(WIDTH, gl.float16)


@gluon.jit
def zero_acc(WIDTH: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """A zero accumulator for a wgmma on operands of dtype OPERAND."""
    layout: gl.constexpr = result_layout(WIDTH, OPERAND.primitive_bitwidth, gl.num_warps())
    return gl.zeros([ROWS * gl.num_warps() // 4, WIDTH], gl.int32 if OPERAND.is_int() else gl.float32, layout)


@gluon.jit
def row_numbers(x: gl.tensor) -> gl.tensor:
    """Each row's index, as `[rows, 1]` in x's layout."""
    return gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def column_numbers(x: gl.tensor) -> gl.tensor:
    """Each column's index, as `[1, columns]` in x's layout."""
    return gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def column_each(WIDTH: gl.constexpr) -> gl.tensor:
    """`[1, WIDTH]` column numbers, one to a thread. In a fragment's layout each thread would hold a quarter of them."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    return gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def in_shared_memory(values: gl.tensor) -> gl.shared_memory_descriptor:
    """Store per-column values in their own buffer, so that one barrier serves many calls of `spread`."""
    if len(values.shape):
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        return gl.allocate_shared_memory(values.dtype, [values.numel], layout, values.reshape([values.numel]))
    else:
        return values


@gluon.jit
def spread(values: gl.tensor, fragment: gl.tensor) -> gl.tensor:
    """Hand values that were loaded in another layout to the threads that need them. A scalar is everywhere already."""
    if isinstance(values, gl.shared_memory_descriptor):
        return values.load(gl.SliceLayout(0, fragment.type.layout))[None, :]
    else:
        return gl.convert_layout(values, fragment.type.layout) if len(values.shape) else values


@gluon.jit
def strips_of(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Cut a fragment into strips of WIDTH columns. No value changes thread."""
    if x.shape[1] == WIDTH:
        return (gl.convert_layout(x, result_layout(WIDTH, 16, gl.num_warps()), assert_trivial=True),)
    else:
        left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute(0, 2, 1).split()
        return strips_of(left, WIDTH) + strips_of(right, WIDTH)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """Force fp32 values to be computed by this point. LLVM would otherwise sink that to where they are used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.float32, False, 1)


@gluon.jit
def by_row(values: gl.tensor, x: gl.tensor) -> gl.tensor:
    """One value for each row of x, as `[rows, 1]`. The layouts may differ in name, but no value may change thread."""
    return gl.convert_layout(values, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def times_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * by_row(factors, x)


@gluon.constexpr_function
def _skippable_products(count: int) -> str:
    """PTX for a conditional rescale. Its operands are the results, the same registers as inputs, and the factors.

    Registers 0 and 2 belong to different rows, so testing their two factors tests all of a thread's.
    """
    test = (
        f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    )
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i}; " for i in range(count))
    return f"{{ .reg .pred p; {test} @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def times_rows_unless_ones(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`times_rows`, which a warp skips if all its factors are 1. A Gluon `if` would need all four warps to agree."""
    COUNT: gl.constexpr = x.shape[1] // 2
    code: gl.constexpr = _skippable_products(COUNT)
    return gl.inline_asm_elementwise(code, _in_place(COUNT), [x, by_row(factors, x)], gl.float32, True, COUNT)


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, tl.PropagateNan.ALL)


@gluon.jit
def row_magnitudes(blocks: gl.tuple) -> gl.tensor:
    """Each row's amax over equal blocks, as `magnitudes`. Comparing floats takes one instruction a value, not two."""
    largest = gl.abs(blocks[0])
    for i in gl.static_range(1, len(blocks)):
        largest = _larger(largest, gl.abs(blocks[i]))
    return magnitudes(gl.reduce(largest, 1, _larger))


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    """Each thread's partial row sums, as `[rows, 4]`. That takes no shuffle."""
    return gl.sum(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def hadamard_chunks(chunks: gl.tuple, DIM: gl.constexpr) -> gl.tuple:
    """The Hadamard transform of a head that is held as fp32 fragments. One block spans at most two of them."""
    if hadamard_block(DIM) > chunks[0].shape[1]:
        gl.static_assert(len(chunks) == 2)
        chunks = chunks[0] + chunks[1], chunks[0] - chunks[1]
    return [gl.convert_layout(hadamard(x, column_numbers(x), DIM), x.type.layout, assert_trivial=True) for x in chunks]
