"""Quantization and normalization of rows, a block of them at a time."""

import torch

from octile.operands.rows_call import Norm, RowsCall
from octile.reference.activations import activate
from octile.reference.quant import quantize

_BLOCK_ELEMENTS = 2**22


def rows(call: RowsCall) -> None:
    """Write every output of `call`."""
    batches, count, width = call.x.shape
    step = max(_BLOCK_ELEMENTS // width, 1)
    batch_step = max(step // count, 1)
    with torch.autocast(call.x.device.type, enabled=False):
        for batch in range(0, batches, batch_step):
            for row in range(0, count, step):
                _block(call, (slice(batch, batch + batch_step), slice(row, row + step)))


def _block(call: RowsCall, block: tuple[slice, slice]) -> None:
    y = call.x[block].to(torch.promote_types(call.x.dtype, torch.float32), copy=True)  # an activation may work in place
    if call.residual is not None and call.sum is not None:
        y = y + call.residual[block]
        call.sum[block] = y
    if call.norm is not None:
        y = _normalized(y, call.norm)
    if call.activation is not None:
        y = activate(call.activation, y)
    if call.keep is not None:
        call.keep[block] = y
    call.out[block] = y if call.quant is None else quantize(y, call.quant, call.out.dtype, *block)


def _normalized(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias
