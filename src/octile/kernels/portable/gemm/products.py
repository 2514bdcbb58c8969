"""Ways to add the product of `[M, K]` and `[K, N]` blocks to an accumulator."""

import triton
import triton.language as tl


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """On tensor cores, except for fp32, which takes FMAs. An fp8 sum reaches true fp32 at the end of the block."""
    return tl.dot(left, right, acc, "ieee", max_num_imprecise_acc=left.shape[1], out_dtype=acc.dtype)


@triton.jit
def fast_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """fp32 is rounded to TF32, and fp8 sums stay in the tensor cores."""
    return tl.dot(left, right, acc, out_dtype=acc.dtype)


@triton.jit
def fp32_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """NVIDIA's tensor cores have no true fp32, so this is FMAs."""
    return dot(left.to(tl.float32), right.to(tl.float32), acc)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """The even columns and the odd ones."""
    return x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()


@triton.jit
def _outer_products(left: tl.tensor, right_t: tl.tensor, acc: tl.tensor, multiply_add: tl.constexpr) -> tl.tensor:
    """Triton cannot index a block's columns, but it can halve them until one is left."""
    if left.shape[1] == 1:
        return multiply_add(left, right_t.T, acc)
    else:
        lefts, rights = _halves(left), _halves(right_t)
        acc = _outer_products(lefts[0], rights[0], acc, multiply_add)
        return _outer_products(lefts[1], rights[1], acc, multiply_add)


@triton.jit
def _multiply_add(column: tl.tensor, row: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return acc + column.to(acc.dtype) * row.to(acc.dtype)


@triton.jit
def scalar_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """One multiply-add at a time, in any dtype and on any GPU."""
    return _outer_products(left, right.T, acc, _multiply_add)


@triton.jit
def _words(x: tl.tensor) -> tl.tensor:
    """Four int8 columns in each int32."""
    even, odd = _halves(x.to(tl.int32) & 0xFF)
    low, high = _halves(even | odd << 8)
    return low | high << 16


@triton.jit
def _dp4a(column: tl.tensor, row: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [column, row, acc], tl.int32, True, 1)


@triton.jit
def dp4a_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Four int8 multiply-adds to an instruction, on NVIDIA."""
    return _outer_products(_words(left), _words(right.T), acc, _dp4a)
