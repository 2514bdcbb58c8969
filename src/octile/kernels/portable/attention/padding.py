"""Gives the rows that belong to no sequence the results of a row of zeros and an LSE of −inf, and touches no others."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.sequences import Spans, in_sequence, query_spans
from octile.kernels.parts.quant import Quantizer, quantizer_of, store_scale
from octile.kernels.parts.strided import Strided, block_pointers, in_panels, row_pointers, strided
from octile.runtime.kernel import Kernel, Launch


class Config(NamedTuple):
    packed: bool
    rows: int = 32
    columns: int = 64


@triton.jit
def padding_kernel(
    out: Strided,
    quantizer: Quantizer,
    lse: Strided,
    spans: Spans,
    sequences: int,
    heads: int,
    dim: int,
    groups: int,
    config: Config,
) -> None:
    blocks = tl.cdiv(spans.rows, config.rows)
    batch, rows = tl.program_id(0) // blocks, tl.program_id(0) % blocks * config.rows + tl.arange(0, config.rows)
    padding = (rows < spans.rows) & ~in_sequence(spans, sequences, batch, rows, config.packed)
    if tl.max(padding.to(tl.int32)) > 0:
        for head in range(heads):
            for first in range(0, dim, config.columns):
                columns = first + tl.arange(0, config.columns)
                pointers = block_pointers(out, batch, head, rows, columns)
                tl.store(pointers, tl.zeros(pointers.shape, tl.float32), padding[:, None] & (columns < dim)[None, :])
            if lse is not None:
                tl.store(row_pointers(lse, batch, head, rows), -float("inf"), padding)
        if quantizer is not None:
            for group in range(groups):
                store_scale(quantizer, batch, rows, group, quantizer.smallest_scale, padding)


@cache
def _choose(packed: bool) -> Kernel:
    return Kernel("attention_padding", padding_kernel, Config(packed), warps=4, helper=True)


def prepare(args: AttentionArgs) -> Launch:
    plan = _choose(args.packed)
    batches, heads, rows, dim = args.out.shape
    quant = None if args.quant is None or args.quant.static else args.quant._replace(smooth=None)
    out = strided(args.out) if args.panels is None else in_panels(args.panels.out)
    results = out, quantizer_of(quant, args.out.dtype), strided(args.lse)
    groups = quant.scale.shape[2] if quant else 0
    arguments = *results, query_spans(args), args.sequences, heads, dim, groups
    return Launch(plan, batches * triton.cdiv(rows, plan.config.rows), arguments)
