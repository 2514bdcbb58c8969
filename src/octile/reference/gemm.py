"""GEMM, one block of the output at a time, so that no operand is ever widened whole."""

import itertools
from typing import NamedTuple

import torch

from octile.operands.gemm_call import Factor, GemmCall
from octile.operands.interleaved import deinterleave, interleave
from octile.operands.scale_grid import spread
from octile.reference.activations import activate
from octile.reference.quant import quantize

_BLOCK = 1024  # even, so that it never parts SwiGLU's gate from its up


class _Block(NamedTuple):
    batches: slice
    rows: slice
    columns: slice


def gemm(call: GemmCall) -> None:
    """Write `call.out`."""
    if call.interleave:
        _gemm_interleaved(call, call.interleave)
        return
    batch, m, n, k = call.sizes
    longest = min(max(m, n, k), _BLOCK)
    with torch.autocast(call.out.device.type, enabled=False):
        for batches, rows in itertools.product(_spans(batch, _BLOCK**2 // longest**2), _spans(m)):
            band = torch.cat([_result(call, _Block(batches, rows, columns)) for columns in _spans(n)], dim=2)
            if call.quant is None:
                call.out[batches, rows] = _rounded(band, call.out.dtype)
            else:
                call.out[batches, rows] = quantize(band, call.quant, call.out.dtype, batches, rows)


def _result(call: GemmCall, block: _Block) -> torch.Tensor:
    sums = _sums(call, block)
    return sums if call.is_bare else _epilogue(call, sums, block)


def _gemm_interleaved(call: GemmCall, width: int) -> None:
    a, b = (factor._replace(data=deinterleave(factor.data)[None]) for factor in (call.a, call.b))
    c = None if call.c is None else deinterleave(call.c)[None]
    out = call.out.new_empty(1, call.out.shape[1], call.out.shape[0] * width)
    gemm(call._replace(a=a, b=b, c=c, out=out, interleave=None))
    call.out.copy_(interleave(out[0], width))


def _spans(size: int, step: int = _BLOCK) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _sums(call: GemmCall, block: _Block) -> torch.Tensor:
    """The accumulator's values. In fp64, int8's are exact on any device, and no TF32 setting reaches the others."""
    total = call.out.new_zeros([span.stop - span.start for span in block], dtype=torch.float64)
    for depths in _spans(call.sizes[3]):
        a = _values(call.a, block.batches, block.rows, depths)
        b = _values(call.b, block.batches, block.columns, depths)
        total += a @ b.mT
    if call.a.data.dtype == torch.int8 and call.a.block_k is None and call.b.block_k is None:
        return total.long().int()  # wraps, as a GPU's sum does
    return total.to(_precise(call))


def _precise(call: GemmCall) -> torch.dtype:
    return torch.float64 if call.a.data.dtype == torch.float64 else torch.float32


def _values(factor: Factor, batches: slice, rows: slice, depths: slice) -> torch.Tensor:
    """A block of data in fp64, times its scale if that varies along K."""
    values = factor.data[batches, rows, depths].double()
    if factor.block_k is None:
        return values
    return values * spread(_row_scales(factor, batches, rows), 2, factor.block_k, depths.start, depths.stop)


def _row_scales(factor: Factor, batches: slice, rows: slice) -> torch.Tensor:
    assert isinstance(factor.scale, torch.Tensor)
    return spread(factor.scale[batches], 1, factor.block_rows, rows.start, rows.stop)


def _epilogue(call: GemmCall, sums: torch.Tensor, block: _Block) -> torch.Tensor:
    precise = _precise(call)

    def scalar(value: torch.Tensor | float) -> torch.Tensor:
        return value.reshape(()).to(precise) if isinstance(value, torch.Tensor) else x.new_full((), value)

    x = sums.to(precise)
    for factor, span, axis in ((call.a, block.rows, 1), (call.b, block.columns, 2)):
        if isinstance(factor.scale, float):
            x = x * factor.scale
        elif factor.scale is not None and factor.block_k is None:
            x = x * _row_scales(factor, block.batches, span).transpose(1, axis).to(precise)
    x = x * scalar(call.alpha)
    if call.c is not None:
        beta = scalar(call.beta)
        x = torch.where(beta == 0, x, x + beta * call.c[tuple(block)].to(precise))  # 0 × NaN would be NaN
    if call.bias is not None:
        x = x + call.bias[block.columns].to(precise)
    return x if call.activation is None else activate(call.activation, x)


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    return x.double().nan_to_num(0).round().clamp(limits.min, limits.max).to(dtype)  # fp32 cannot hold 2³¹ − 1
