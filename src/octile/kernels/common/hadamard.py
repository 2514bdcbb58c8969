"""The normalized Walsh-Hadamard transform of a head, which spreads its outliers before it is quantized.

The matrix is Sylvester's, in blocks of the largest power of two that divides the head. It is orthogonal and symmetric,
so it keeps Q·K, and it is its own inverse.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def hadamard_block(dim: int) -> int:
    return dim & -dim


@triton.constexpr_function
def _stages(dim: int, width: int) -> int:
    return min(hadamard_block(dim), width).bit_length() - 1


@triton.jit
def hadamard(x: tl.tensor, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Transform the fp32 rows of `x`, whose column numbers are `columns`, `[1, width]`. No block crosses column DIM.

    A butterfly is a sum over an axis of two, which is an addition within a thread, or one shuffle. No tensor is
    created, so Gluon kernels call this too, and get their own layout back under another name. If `x` is narrower than a
    block, the butterflies between such chunks are left to the caller.
    """
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    columns, _ = tl.broadcast(columns, x)
    for stage in tl.static_range(_stages(DIM, WIDTH)):
        x = x.reshape(ROWS, WIDTH >> (stage + 1), 2, 1 << stage)
        columns = columns.reshape(x.shape)
        sums = tl.sum(x, 2, keep_dims=True)
        x = tl.where(columns & (1 << stage) == 0, sums, sums - 2 * x)  # a + b, and a − b
    return x.reshape(ROWS, WIDTH) * hadamard_block(DIM) ** -0.5
