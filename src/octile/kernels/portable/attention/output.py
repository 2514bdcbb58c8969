"""Storing one head's results for a block of rows, through the quantizing epilogue if there is one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.scales import of_channels
from octile.kernels.parts.attention.softmax import as_column, normalizer
from octile.kernels.parts.attention.terms import Terms, output_divisor
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quantizer_of,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.parts.strided import Strided, block_pointers, in_panels, is_aligned, row_pointers, strided


class Results(NamedTuple):
    out: Any
    quantizer: Any  # empty if there is none, as is `lse`
    lse: Any


def results_of(args: AttentionArgs) -> Results:
    out = strided(args.out, is_aligned(args.out)) if args.panels is None else in_panels(args.panels.out)
    return Results(out, quantizer_of(args.quant, args.out.dtype) or (), strided(args.lse) or ())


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
        heads = as_column(head)
        x *= smoothing(quantizer, heads * dim + columns[None, :], (heads + 1) * dim)
        if quantizer.static:
            scale = static_scale(quantizer)
        else:
            scale = dynamic_scale(quantizer, tl.max(magnitudes(x), 1, keep_dims=True))
            store_scale(quantizer, batch, rows[:, None], heads, scale, in_rows[:, None])
        x = encode(quantizer, x, scale, out.pointer.dtype.element_ty, PTX)
    tl.store(block_pointers(out, batch, head, rows, columns), x, in_rows[:, None] & (columns < dim)[None, :])


@triton.jit
def store_results(
    results: Results,
    acc: tl.tensor,
    total: tl.tensor,
    lse: tl.tensor,
    terms: Terms,
    tile: Tile,
    rows: tl.tensor,
    DIM: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Normalize attention's sums for some of a tile's rows, and store them."""
    acc *= normalizer(output_divisor(total, terms, tile))[:, None]
    acc *= of_channels(terms.v_scale, tile, tl.arange(0, acc.shape[1])[None, :], DIM)
    in_rows = rows < tile.row_end
    store_head(results.out, results.quantizer, acc, tile.batch, tile.head, tile.q_start + rows, in_rows, DIM, PTX)
    if len(results.lse) > 0:
        tl.store(row_pointers(results.lse, tile.batch, tile.head, tile.q_start + rows), lse, in_rows)
