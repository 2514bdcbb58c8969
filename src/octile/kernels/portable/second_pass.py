"""The second of two passes, for scales that span more columns than a producer's programs hold.

For whole rows, the first pass ends in the usual epilogue, but with 16-bit codes and a scale for each block of columns.
Those scales tell the row's maximum, so this kernel only streams. For groups of odd sizes the first pass writes fp32.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.sequences import Spans, in_sequence
from octile.kernels.parts.gemm.matrix import Matrix, elements, matrix
from octile.kernels.parts.quant import (
    LARGEST_CODE,
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quantizer_of,
    store_scale,
)
from octile.operands.quantizing import Quantizing
from octile.runtime.arguments import Const
from octile.runtime.plan import Launch, Plan

_BLOCK_ELEMENTS = 4096
_SPAN = 8192  # the most columns of a whole row that one program takes
_SCALES_AT_ONCE = tl.constexpr(64)
_ZERO_BLOCK = tl.constexpr(torch.finfo(torch.float32).tiny)  # the scale that an all-zero block has


class Config(NamedTuple):
    rows: int
    columns: int
    block: int  # of columns that share a first-pass scale; 0 if the first pass wrote fp32
    run: int  # a power of two: so many columns surely lie in one block
    largest_code: float  # of the first pass
    padded: bool  # it left some rows out


class Written(NamedTuple):
    """Which rows the first pass wrote, where that is not all of them."""

    spans: Any
    sequences: Any
    packed: Any


@triton.jit
def _block_scales(scales: tl.tensor, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    scale = tl.load(scales + blocks, mask, 0.0)
    return tl.where(scale == _ZERO_BLOCK, 0.0, scale)


@triton.jit
def second_pass_kernel(
    source: Matrix,
    scales: tl.tensor,
    out: Matrix,
    quantizer: Quantizer,
    written: Written,
    span: int,
    config: Config,
) -> None:
    spans, row_blocks = tl.cdiv(out.columns, span), tl.cdiv(out.rows, config.rows)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # what the first pass wrote last is still in L2
    part, batch = program % spans, program // spans // row_blocks
    rows = program // spans % row_blocks * config.rows + tl.arange(0, config.rows)[:, None]
    in_rows = rows < out.rows
    if config.padded:
        in_rows &= in_sequence(written.spans, written.sequences, batch, rows, written.packed)
    begin = tl.multiple_of(part * span, config.columns) if config.block else part * span
    end = tl.minimum(begin + span, out.columns)
    block = tl.arange(0, config.columns)[None, :]

    largest = tl.zeros([config.rows, 1], tl.int32)
    if config.block:
        blocks = tl.cdiv(out.columns, config.block)
        row_scales = scales + (batch.to(tl.int64) * out.rows + rows) * blocks
        for first in range(0, blocks, _SCALES_AT_ONCE):
            numbers = first + tl.arange(0, _SCALES_AT_ONCE)[None, :]
            maxima = _block_scales(row_scales, numbers, in_rows & (numbers < blocks)) * config.largest_code
            largest = tl.maximum(largest, tl.max(magnitudes(maxima), 1, keep_dims=True))
    else:
        for first in range(begin, end, config.columns):
            pointers, _ = elements(source, batch, rows, first + block)
            z = tl.load(pointers, in_rows & (first + block < end), 0.0)
            largest = tl.maximum(largest, tl.max(magnitudes(z), 1, keep_dims=True))
    scale = dynamic_scale(quantizer, largest)
    store_scale(quantizer, batch, rows, 0 if config.block else part, scale, in_rows)

    for first in range(begin, end, config.columns):
        pointers, inside = elements(source, batch, rows, first + block)
        inside &= in_rows if config.block else in_rows & (first + block < end)
        z = tl.load(pointers, inside, 0.0).to(tl.float32)
        if config.block:
            starts = first + config.run * tl.arange(0, config.columns // config.run)[None, :]
            factors = _block_scales(row_scales, starts // config.block, in_rows & (starts < end))
            z = (z.reshape([config.rows, config.columns // config.run, config.run]) * factors[:, :, None]).reshape(
                z.shape
            )
        pointers, _ = elements(out, batch, rows, first + block)
        tl.store(pointers, encode(quantizer, z, scale, out.pointer.dtype.element_ty), inside)


@cache
def _choose(columns: int, block: int, carrier: torch.dtype, padded: bool) -> Plan:
    config = Config(_BLOCK_ELEMENTS // columns, columns, block, math.gcd(block, columns), LARGEST_CODE[carrier], padded)
    return Plan("second_pass", second_pass_kernel, config, warps=4, helper=True)


class TwoPasses(NamedTuple):
    out: torch.Tensor  # for the first pass to write
    quant: Quantizing  # and to end in
    second: Launch


def two_passes(
    codes: torch.Tensor,
    quant: Quantizing,
    block: int,
    why: str,
    interleave: int | None = None,
    written: tuple[Spans, int, bool] | None = None,
) -> TwoPasses:
    """`codes` is `[batch, rows, columns]`, or interleaved. `block` is a group size that the producer can fuse."""
    batch, rows = quant.scale.shape[:2]
    width = codes.shape[2] * (codes.shape[0] if interleave else 1)
    if quant.group is None:
        carrier = torch.float16 if codes.is_floating_point() else torch.int16
        scales = codes.new_empty(batch, rows, triton.cdiv(width, block), dtype=torch.float32)
        first, span = Quantizing(scales, False, quant.smooth, block, truncate=False), _SPAN
    else:
        carrier, scales, block, span = torch.float32, None, 0, min(quant.group, width)
        first = Quantizing(codes.new_ones((), dtype=carrier), True, quant.smooth, None, truncate=False)
    source = codes.new_empty(codes.shape, dtype=carrier)
    plan = _choose(
        next((size for size in (2048, 512) if min(span, width) >= size), 64), block, carrier, written is not None
    )
    arguments = (
        matrix(source, interleave),
        scales,
        matrix(codes, interleave),
        quantizer_of(quant._replace(smooth=None), codes.dtype),
        Written(*written[:2], Const(written[2])) if written else None,
        span,
    )
    programs = batch * triton.cdiv(rows, plan.config.rows) * triton.cdiv(width, span)
    return TwoPasses(source, first, Launch(plan, programs, arguments, note=f"two passes: {why}"))
