"""One program for each tile of the output, or for each slice of a tile's K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.gemm.epilogue import Terms, activate, edge_values, linear_terms
from octile.kernels.parts.gemm.matrix import Matrix, elements
from octile.kernels.parts.gemm.scales import StepScales, values_at
from octile.kernels.parts.gemm.split import Split, join_slices
from octile.kernels.parts.gemm.tiles import Grid, locate
from octile.kernels.parts.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.parts.rounding import converted


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    swizzle: int
    swapped: bool
    group: int  # of output columns that share a dynamic scale, or 0
    product: Any  # one of `products`
    product_dtype: Any


@triton.jit
def _load(matrix: Matrix, batch: tl.tensor, rows: tl.tensor, ks: tl.tensor) -> tl.tensor:
    pointers, inside = elements(matrix, batch, rows, ks)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _widened(x: tl.tensor, partner: tl.tensor) -> tl.tensor:
    """8-bit weights take the dtype of 16-bit activations."""
    return x.to(tl.float32).to(partner.dtype) if x.dtype.primitive_bitwidth < partner.dtype.primitive_bitwidth else x


@triton.jit
def _finish(
    sums: tl.tensor,
    terms: Terms,
    out: Matrix,
    quantizer: Quantizer,
    batch: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    config: Config,
) -> None:
    """Activate, quantize and store a tile that is the right way up."""
    x = activate(sums, terms)
    left //= sums.shape[1] // x.shape[1]  # SwiGLU halves the columns
    rows, columns = top + tl.arange(0, x.shape[0])[:, None], left + tl.arange(0, x.shape[1])[None, :]
    dtype: tl.constexpr = out.pointer.dtype.element_ty
    if quantizer is not None:
        z = x * smoothing(quantizer, columns, out.columns)
        if quantizer.static:
            x = encode(quantizer, z, static_scale(quantizer), dtype)
        else:
            z = tl.where(columns < out.columns, z, 0.0)  # a column past the end still has a bias
            z = z.reshape([z.shape[0], z.shape[1] // config.group, config.group])
            scale = dynamic_scale(quantizer, tl.max(magnitudes(z), 2))
            groups = left // config.group + tl.arange(0, z.shape[1])[None, :]
            store_scale(
                quantizer, batch, rows, groups, scale, (rows < out.rows) & (groups * config.group < out.columns)
            )
            x = encode(quantizer, z, scale[:, :, None], dtype).reshape(x.shape)
    pointers, inside = elements(out, batch, rows, columns)
    tl.store(pointers, converted(x, dtype), inside)


@triton.jit
def gemm_kernel(
    left: Matrix,
    right: Matrix,
    out: Matrix,
    quantizer: Quantizer,
    scales: StepScales,
    terms: Terms,
    split: Split,
    grid: Grid,
    config: Config,
) -> None:
    unit = locate(grid, tl.program_id(0), config.block_m, config.block_n, config.swizzle)
    rows = unit.row + tl.arange(0, config.block_m)[:, None]
    columns = unit.column + tl.arange(0, config.block_n)[None, :]
    ks = tl.arange(0, config.block_k)
    SCALED: tl.constexpr = len(scales.left) + len(scales.right) > 0

    sums = tl.zeros([config.block_m, config.block_n], tl.float32 if SCALED else config.product_dtype)
    for step in range(unit.step, unit.step_end):
        k = tl.cast(step, tl.int32) * config.block_k
        a, b = _load(left, unit.batch, rows, k + ks[None, :]), _load(right, unit.batch, columns, k + ks[:, None])
        if SCALED:
            product = config.product(_widened(a, b), _widened(b, a), tl.zeros(sums.shape, config.product_dtype))
            of_rows = values_at(scales.left, unit.batch, rows, k, 1.0)
            of_columns = values_at(scales.right, unit.batch, columns, k, 1.0)
            sums += product.to(tl.float32) * (of_rows * of_columns).to(tl.float32)
        else:
            sums = config.product(_widened(a, b), _widened(b, a), sums)

    if split is not None:
        offsets = (rows - unit.row) * config.block_n + (columns - unit.column)
        complete, joined = join_slices(split, unit, (sums,), (offsets,), 0, 1)
        if not complete:
            return
        sums = joined[0]

    of_rows, of_columns = edge_values(terms.rows, unit.batch, rows), edge_values(terms.columns, unit.batch, columns)
    x = linear_terms(sums, terms, of_rows, of_columns, unit.batch, rows, columns)
    if config.swapped:
        _finish(x.T, terms, out, quantizer, unit.batch, unit.column, unit.row, config)
    else:
        _finish(x, terms, out, quantizer, unit.batch, unit.row, unit.column, config)
