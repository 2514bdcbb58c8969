"""The epilogue of the Triton attention kernels: normalize, quantize if asked, and store.

Also the padding rows' results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.scales import of_channels
from octile.kernels.attention.scheduler import Tile, query_spans
from octile.kernels.attention.score_mods import ScoreMods, output_divisor
from octile.kernels.attention.softmax import as_column, normalizer
from octile.kernels.common.hadamard import hadamard
from octile.kernels.common.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quantizer_of,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.common.sequences import Spans, in_sequence
from octile.kernels.common.strided import Strided, block_pointers, in_panels, is_aligned, row_pointers, strided
from octile.kernels.common.types import Constexpr, Int32, Maybe
from octile.runtime.arguments import Const
from octile.runtime.kernel import Kernel, Launch


class Results(NamedTuple):
    out: Maybe[Strided]  # [batch, heads, rows, v_dim], or interleaved
    quantizer: Maybe[Quantizer]
    lse: Maybe[Strided]  # [batch, heads, rows] fp32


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
    """Store some rows of one head, quantized if asked, with dynamic scales per head.

    `x` has zeros after column `dim`.
    """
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
    row_sum: tl.tensor,
    lse: tl.tensor,
    mods: ScoreMods,
    tile: Tile,
    rows: tl.tensor,
    DIM: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Normalize `acc` for some of a tile's rows, and store it with the LSE."""
    acc *= normalizer(output_divisor(row_sum, mods, tile))[:, None]
    acc *= of_channels(mods.v_scale, tile, tl.arange(0, acc.shape[1])[None, :], DIM)
    if len(mods.hadamard) > 0:
        acc = hadamard(acc, tl.arange(0, acc.shape[1])[None, :], mods.hadamard.v_dim)
    in_rows = rows < tile.row_end
    store_head(results.out, results.quantizer, acc, tile.batch, tile.head, tile.q_start + rows, in_rows, DIM, PTX)
    if len(results.lse) > 0:
        tl.store(row_pointers(results.lse, tile.batch, tile.head, tile.q_start + rows), lse, in_rows)


# --- The kernel that gives rows of no sequence an output of zeros and an LSE of −inf, and touches no others.


_PADDING_ROWS, _PADDING_COLUMNS = tl.constexpr(32), tl.constexpr(64)


class Padding(NamedTuple):
    out: Strided  # [batch, heads, rows, v_dim], or interleaved
    quantizer: Maybe[Quantizer]
    lse: Maybe[Strided]  # [batch, heads, rows] fp32
    spans: Spans
    sequences: Int32
    heads: Int32
    dim: Int32
    groups: Int32  # dynamic scales in a token's row
    packed: Constexpr[bool]


class _NoConfig(NamedTuple):
    unused: int = 0


@triton.jit
def fill_padding(padding: Padding, program: tl.tensor) -> None:
    blocks = tl.cdiv(padding.spans.rows, _PADDING_ROWS)
    batch, rows = program // blocks, program % blocks * _PADDING_ROWS + tl.arange(0, _PADDING_ROWS)
    spare = (rows < padding.spans.rows) & ~in_sequence(padding.spans, padding.sequences, batch, rows, padding.packed)
    if tl.max(spare.to(tl.int32)) > 0:
        for head in range(padding.heads):
            for first in range(0, padding.dim, _PADDING_COLUMNS):
                columns = first + tl.arange(0, _PADDING_COLUMNS)
                pointers = block_pointers(padding.out, batch, head, rows, columns)
                inside = spare[:, None] & (columns < padding.dim)[None, :]
                tl.store(pointers, tl.zeros(pointers.shape, tl.float32), inside)
            if len(padding.lse) > 0:
                tl.store(row_pointers(padding.lse, batch, head, rows), -float("inf"), spare)
        if len(padding.quantizer) > 0:
            for group in range(padding.groups):
                store_scale(padding.quantizer, batch, rows, group, padding.quantizer.smallest_scale, spare)


@triton.jit
def padding_kernel(padding: Padding, config: _NoConfig) -> None:
    fill_padding(padding, tl.program_id(0))


_PADDING_KERNEL = Kernel("attention_padding", padding_kernel, _NoConfig(), warps=4, helper=True)


def padding_of(args: AttentionArgs) -> Padding:
    _, heads, _, dim = args.out.shape
    quant = None if args.quant is None or args.quant.static else args.quant._replace(smooth=None)
    out = strided(args.out) if args.panels is None else in_panels(args.panels.out)
    assert out is not None
    results = out, quantizer_of(quant, args.out.dtype) or (), strided(args.lse) or ()
    groups = quant.scale.shape[2] if quant else 0
    return Padding(*results, query_spans(args), args.sequences, heads, dim, groups, Const(args.packed))


def padding_programs(args: AttentionArgs) -> int:
    return args.q.shape[0] * triton.cdiv(args.q.shape[2], _PADDING_ROWS.value)


def prepare_padding(args: AttentionArgs, padding: Padding) -> Launch:
    return Launch(_PADDING_KERNEL, padding_programs(args), (padding,))
