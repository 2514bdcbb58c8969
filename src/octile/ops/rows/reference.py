"""Quantization and normalization of rows, a block of them at a time."""

import torch

from octile.kernels.rows.arguments import Norm, RowsArgs
from octile.ops.core.reference import activate, quantize

_BLOCK_ELEMENTS = 2**22


def rows(args: RowsArgs) -> None:
    """Write every output of `args`."""
    batches, count, width = args.x.shape
    step = max(_BLOCK_ELEMENTS // width, 1)
    batch_step = max(step // count, 1)
    with torch.autocast(args.x.device.type, enabled=False):
        for batch in range(0, batches, batch_step):
            for row in range(0, count, step):
                _block(args, (slice(batch, batch + batch_step), slice(row, row + step)))


def _block(args: RowsArgs, block: tuple[slice, slice]) -> None:
    y = args.x[block].to(torch.promote_types(args.x.dtype, torch.float32), copy=True)  # an activation may work in place
    if args.residual is not None and args.sum is not None:
        y = y + args.residual[block]
        args.sum[block] = y
    if args.norm is not None:
        y = _normalized(y, args.norm)
    if args.activation is not None:
        y = activate(args.activation, y)
    if args.keep is not None:
        args.keep[block] = y
    args.out[block] = y if args.quant is None else quantize(y, args.quant, args.out.dtype, *block)


def _normalized(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias
