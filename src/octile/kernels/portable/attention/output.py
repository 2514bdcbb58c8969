"""Storing one head's results for a block of rows, through the quantizing epilogue if there is one."""

import triton
import triton.language as tl

from octile.kernels.parts.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.parts.strided import Strided, block_pointers


@triton.jit
def store_head(
    out: Strided,
    quantizer: Quantizer,
    x: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    dim: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """`x` has the whole head, and zeros after it. A dynamic scale is the head's own."""
    columns = tl.arange(0, x.shape[1])
    if len(quantizer) > 0:
        x *= smoothing(quantizer, head * dim + columns[None, :], (head + 1) * dim)
        if quantizer.static:
            scale = static_scale(quantizer)
        else:
            scale = dynamic_scale(quantizer, tl.max(magnitudes(x), 1, keep_dims=True))
            store_scale(quantizer, batch, rows[:, None], head, scale, in_rows[:, None])
        x = encode(quantizer, x, scale, out.pointer.dtype.element_ty, PTX)
    tl.store(block_pointers(out, batch, head, rows, columns), x, in_rows[:, None] & (columns < dim)[None, :])
