"""GEMM, one block of the output at a time, so that no operand is ever widened whole."""

import itertools
from typing import NamedTuple

import torch

from octile.kernels.gemm.arguments import Factor, GemmArgs, Packed
from octile.operands.formats4 import real_values
from octile.operands.interleaved import deinterleave, interleave
from octile.operands.kernel_order import plain_nibbles
from octile.operands.scale_grid import spread
from octile.ops.core.reference import activate, quantize

_BLOCK = 1024  # a whole number of the runs in which 4-bit codes are held


class _Block(NamedTuple):
    batches: slice
    rows: slice
    columns: slice


def gemm(args: GemmArgs) -> None:
    """Write `args.out`."""
    if args.interleave:
        _gemm_interleaved(args, args.interleave)
        return
    batch, m, n, k = args.sizes
    longest = min(max(m, n, k), _BLOCK)
    with torch.autocast(args.out.device.type, enabled=False):
        for batches, rows in itertools.product(_spans(batch, _BLOCK**2 // longest**2), _spans(m)):
            band = torch.cat([_result(args, _Block(batches, rows, columns)) for columns in _spans(n)], dim=2)
            if args.activation is not None:
                band = activate(args.activation, band)
            if args.quant is None:
                args.out[batches, rows] = _rounded(band, args.out.dtype)
            else:
                args.out[batches, rows] = quantize(band, args.quant, args.out.dtype, batches, rows)


def _result(args: GemmArgs, block: _Block) -> torch.Tensor:
    sums = _sums(args, block)
    return sums if args.is_bare else _linear_combination(args, sums, block)


def _gemm_interleaved(args: GemmArgs, width: int) -> None:
    a, b = (factor._replace(data=deinterleave(factor.data)[None]) for factor in (args.a, args.b))
    c = None if args.c is None else deinterleave(args.c)[None]
    out = args.out.new_empty(1, args.out.shape[1], args.out.shape[0] * width)
    gemm(args._replace(a=a, b=b, c=c, out=out, interleave=None))
    args.out.copy_(interleave(out[0], width))


def _spans(size: int, step: int = _BLOCK) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _sums(args: GemmArgs, block: _Block) -> torch.Tensor:
    """The accumulator's values. In fp64, int8's are exact on any device, and no TF32 setting reaches the others."""
    total = args.out.new_zeros([span.stop - span.start for span in block], dtype=torch.float64)
    for depths in _spans(args.sizes[3]):
        a = _values(args.a, block.batches, block.rows, depths)
        b = _values(args.b, block.batches, block.columns, depths)
        total += a @ b.mT
    if args.a.data.dtype == torch.int8 and args.a.block_k is None and args.b.block_k is None:
        return total.long().int()  # wraps, as a GPU's sum does
    return total.to(_precise(args))


def _precise(args: GemmArgs) -> torch.dtype:
    return torch.float64 if args.a.data.dtype == torch.float64 else torch.float32


def _values(factor: Factor, batches: slice, rows: slice, depths: slice) -> torch.Tensor:
    """A block of data in fp64, times its scale if that varies along K."""
    if factor.packed is not None:
        return _packed_values(factor.data, factor.packed, batches, rows, depths)
    values = factor.data[batches, rows, depths].double()
    if factor.block_k is None:
        return values
    return values * spread(_row_scales(factor, batches, rows), 2, factor.block_k, depths.start, depths.stop)


def _packed_values(codes: torch.Tensor, packed: Packed, batches: slice, rows: slice, depths: slice) -> torch.Tensor:
    scale, zero = (
        None if x is None else spread(x[batches, rows], 2, packed.group or depths.stop, depths.start, depths.stop)
        for x in (packed.scale, packed.zero)
    )
    nibbles = plain_nibbles(codes[batches, rows], packed.format, depths.start, depths.stop)
    return real_values(packed.format, nibbles, scale, zero, torch.float64)


def _row_scales(factor: Factor, batches: slice, rows: slice) -> torch.Tensor:
    assert isinstance(factor.scale, torch.Tensor)
    return spread(factor.scale[batches], 1, factor.block_rows, rows.start, rows.stop)


def _linear_combination(args: GemmArgs, sums: torch.Tensor, block: _Block) -> torch.Tensor:
    precise = _precise(args)

    def scalar(value: torch.Tensor | float) -> torch.Tensor:
        return value.reshape(()).to(precise) if isinstance(value, torch.Tensor) else x.new_full((), value)

    x = sums.to(precise)
    for factor, span, axis in ((args.a, block.rows, 1), (args.b, block.columns, 2)):
        if isinstance(factor.scale, float):
            x = x * factor.scale
        elif factor.scale is not None and factor.block_k is None:
            x = x * _row_scales(factor, block.batches, span).transpose(1, axis).to(precise)
    x = x * scalar(args.alpha)
    if args.c is not None:
        beta = scalar(args.beta)
        x = torch.where(beta == 0, x, x + beta * args.c[tuple(block)].to(precise))  # 0 × NaN would be NaN
    if args.bias is not None:
        x = x + args.bias[block.columns].to(precise)
    return x


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    return x.double().nan_to_num(0).round().clamp(limits.min, limits.max).to(dtype)  # fp32 cannot hold 2³¹ − 1
