"""The second quantization pass, for scales that span more columns than one CTA of the producing kernel holds.

For per-row scales, the first pass ends in the usual epilogue, but with 16-bit codes and a scale for each block of
columns. Those scales give the row's amax, so the second pass only streams. For groups of odd sizes the first pass
writes fp32.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.arguments import Quantizing
from octile.kernels.common.pdl import FEW_CTAS, pdl_wait
from octile.kernels.common.quant import (
    LARGEST_CODE,
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    quantizer_of,
    store_scale,
)
from octile.kernels.common.sequences import Spans, in_sequence
from octile.kernels.common.strided import Matrix, elements, is_column_major, matrix
from octile.kernels.common.types import Constexpr, Int32
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed

_ROW_ELEMENTS, _GROUP_ELEMENTS = 2048, 4096  # that a CTA takes at a time, at least
_WARP_ELEMENTS = 1024
_WIDEST = 8192  # columns that a CTA takes at a time
_SCALES_AT_ONCE = tl.constexpr(512)  # each further load would wait for the one before it
_ZERO_BLOCK = tl.constexpr(torch.finfo(torch.float32).tiny)  # the scale that an all-zero block has


class Config(NamedTuple):
    rows: int
    columns: int
    block: int  # of columns that share a first-pass scale; 0 if the first pass wrote fp32
    run: int  # a power of two: so many columns surely lie in one block
    largest_code: float  # of the first pass
    wide: bool  # a row is shared among CTAs
    padded: bool  # it left some rows out
    pdl: bool


class Written(NamedTuple):
    """Which rows the first pass wrote, where that is not all of them."""

    spans: Spans
    sequences: Int32
    packed: Constexpr[bool]


@triton.jit
def _block_scales(scales: tl.tensor, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    scale = tl.load(scales + blocks, mask, 0.0)
    return tl.where(scale == _ZERO_BLOCK, 0.0, scale)


@triton.jit
def _locate(out: Matrix, written: Written, span: tl.tensor, config: Config) -> tl.tuple:
    """This CTA's batch entry, its rows, which of them to write, and the number of its span of columns."""
    spans, row_blocks = tl.cdiv(out.columns, span), tl.cdiv(out.rows, config.rows)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # what the first pass wrote last is still in L2
    batch = program // spans // row_blocks
    rows = program // spans % row_blocks * config.rows + tl.arange(0, config.rows)[:, None]
    in_rows = rows < out.rows
    if config.padded:
        in_rows &= in_sequence(written.spans, written.sequences, batch, rows, written.packed)
    return batch, rows, in_rows, program % spans


@triton.jit
def rescale_rows_kernel(
    source: Matrix, scales: tl.tensor, out: Matrix, quantizer: Quantizer, written: Written, config: Config
) -> None:
    if config.pdl:
        pdl_wait()
    batch, rows, in_rows, part = _locate(out, written, config.columns, config)
    columns = part * config.columns + tl.arange(0, config.columns)[None, :]
    pointers, inside = elements(source, batch, rows, columns)
    codes = tl.load(pointers, inside & in_rows, 0)

    blocks = tl.cdiv(out.columns, config.block)
    row_scales = scales + (batch.to(tl.int64) * out.rows + rows) * blocks
    starts = part * config.columns + config.run * tl.arange(0, config.columns // config.run)[None, :]
    factors = _block_scales(row_scales, starts // config.block, in_rows & (starts < out.columns))
    if config.wide:
        largest = tl.zeros([config.rows, _SCALES_AT_ONCE], tl.int32)
        for first in range(0, blocks, _SCALES_AT_ONCE):
            numbers = first + tl.arange(0, _SCALES_AT_ONCE)[None, :]
            maxima = _block_scales(row_scales, numbers, in_rows & (numbers < blocks)) * config.largest_code
            largest = tl.maximum(largest, magnitudes(maxima))
    else:
        largest = magnitudes(factors * config.largest_code)
    scale = dynamic_scale(quantizer, tl.max(largest, 1, keep_dims=True))
    store_scale(quantizer, batch, rows, 0, scale, in_rows)

    if not quantizer.truncate:  # which needs each value's true quotient
        factors, scale = factors * (1.0 / scale), tl.cast(1, tl.float32)
    z = codes.to(tl.float32).reshape([config.rows, config.columns // config.run, config.run]) * factors[:, :, None]
    pointers, _ = elements(out, batch, rows, columns)
    tl.store(pointers, encode(quantizer, z.reshape(codes.shape), scale, out.pointer.dtype.element_ty), inside & in_rows)


@triton.jit
def quantize_groups_kernel(
    source: Matrix, group: int, out: Matrix, quantizer: Quantizer, written: Written, config: Config
) -> None:
    if config.pdl:
        pdl_wait()
    batch, rows, in_rows, part = _locate(out, written, group, config)
    end, block = tl.minimum((part + 1) * group, out.columns), tl.arange(0, config.columns)[None, :]
    largest = tl.zeros([config.rows, config.columns], tl.int32)
    for first in range(part * group, end, config.columns):
        pointers, _ = elements(source, batch, rows, first + block)
        largest = tl.maximum(largest, magnitudes(tl.load(pointers, in_rows & (first + block < end), 0.0)))
    scale = dynamic_scale(quantizer, tl.max(largest, 1, keep_dims=True))
    store_scale(quantizer, batch, rows, part, scale, in_rows)

    for first in range(part * group, end, config.columns):
        inside = in_rows & (first + block < end)
        z = tl.load(elements(source, batch, rows, first + block)[0], inside, 0.0)
        codes = encode(quantizer, z, scale, out.pointer.dtype.element_ty)
        tl.store(elements(out, batch, rows, first + block)[0], codes, inside)


@cache
def _choose(columns: int, block: int, carrier: torch.dtype, wide: bool, padded: bool, pdl: bool) -> Kernel:
    rows = max((_ROW_ELEMENTS if block else _GROUP_ELEMENTS) // columns, 1)
    config = Config(rows, columns, block, math.gcd(block, columns), LARGEST_CODE[carrier], wide, padded, pdl)
    function = rescale_rows_kernel if block else quantize_groups_kernel
    warps = rows * columns // _WARP_ELEMENTS
    return Kernel("second_pass", function, config, warps, pdl=pdl, pdl_up_to=FEW_CTAS, helper=True)


class TwoPasses(NamedTuple):
    out: torch.Tensor  # for the first pass to write
    quant: Quantizing  # and to end in
    second: Launch


def two_passes(
    codes: torch.Tensor,
    quant: Quantizing,
    block: int,
    why: str,
    gpu: Gpu,
    interleave: int | None = None,
    written: tuple[Spans, int, bool] | None = None,
) -> TwoPasses:
    """Split a quantizing call in two: return the first pass's output and `quant`, and the second pass's launch.

    `codes` is `[batch, rows, columns]`, or interleaved. `block` is a group size that the first kernel can fuse.
    """
    batch, rows = quant.scale.shape[:2]
    width = codes.shape[2] * (codes.shape[0] if interleave else 1)
    if quant.group is None:
        carrier = torch.float16 if codes.is_floating_point() else torch.int16
        scales = codes.new_empty(batch, rows, triton.cdiv(width, block), dtype=torch.float32)
        first = Quantizing(scales, False, quant.smooth, block, truncate=False)
        span = columns = fixed(min(max(triton.next_power_of_2(width), 512), _WIDEST))
    else:
        carrier, block = torch.float32, 0
        first = Quantizing(codes.new_full((), 1, dtype=carrier), True, quant.smooth, None, truncate=False)
        span = min(quant.group, width)
        columns = 64 if span < 512 else 512
    # The producer was judged able to write `codes`, so the carrier lies the same way round.
    by_columns = not interleave and is_column_major(codes)
    source = (
        codes.new_empty(codes.mT.shape, dtype=carrier).mT if by_columns else codes.new_empty(codes.shape, dtype=carrier)
    )
    wide = quant.group is None and width > columns
    kernel = _choose(columns, fixed(block), carrier, wide, written is not None, pdl=gpu.arch == 90)
    arguments = (
        matrix(source, interleave),
        first.scale if block else span,
        matrix(codes, interleave),
        quantizer_of(quant._replace(smooth=None), codes.dtype),
        Written(*written[:2], Const(written[2])) if written else None,
    )
    programs = batch * triton.cdiv(rows, kernel.config.rows) * triton.cdiv(width, span)
    return TwoPasses(source, first, Launch(kernel, programs, arguments, note=f"two passes: {why}"))
