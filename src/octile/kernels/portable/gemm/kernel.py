"""One program for each tile of the output, or for each slice of a tile's K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.gemm.epilogue import Terms, activate, edge_values, linear_terms
from octile.kernels.parts.gemm.matrix import Matrix, elements
from octile.kernels.parts.gemm.scales import StepScales, values_at
from octile.kernels.parts.gemm.split import Split, add_up, park
from octile.kernels.parts.gemm.tiles import Grid, locate
from octile.kernels.parts.rounding import converted


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    swizzle: int
    swapped: bool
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
def gemm_kernel(
    left: Matrix, right: Matrix, out: Matrix, scales: StepScales, terms: Terms, split: Split, grid: Grid, config: Config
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
            scale = values_at(scales.left, unit.batch, rows, k, 1.0) * values_at(
                scales.right, unit.batch, columns, k, 1.0
            )
            sums += product.to(tl.float32) * scale.to(tl.float32)
        else:
            sums = config.product(_widened(a, b), _widened(b, a), sums)

    if split is not None:
        SIZE: tl.constexpr = config.block_m * config.block_n
        offsets = (rows - unit.row) * config.block_n + (columns - unit.column)
        if not park(split, unit.tile, unit.slice, (sums,), (offsets,), SIZE):
            return
        sums = add_up(split, unit.tile, (offsets,), SIZE)[0]

    of_rows, of_columns = edge_values(terms.rows, unit.batch, rows), edge_values(terms.columns, unit.batch, columns)
    x = linear_terms(sums, terms, of_rows, of_columns, unit.batch, rows, columns)
    x = activate(x.T, terms).T if config.swapped else activate(x, terms)
    # SwiGLU has halved one axis.
    out_rows = unit.row // (config.block_m // x.shape[0]) + tl.arange(0, x.shape[0])[:, None]
    out_columns = unit.column // (config.block_n // x.shape[1]) + tl.arange(0, x.shape[1])[None, :]
    pointers, inside = elements(out, unit.batch, out_rows, out_columns)
    tl.store(pointers, converted(x, out.pointer.dtype.element_ty), inside)
