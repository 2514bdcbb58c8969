"""From checked arguments with any number of leading axes to a `GemmCall`, which has one."""

import math

import torch

from octile.operands.gemm_call import MAX_EXTENT, Factor, GemmCall
from octile.operands.interleaved import has_interleaved_groups
from octile.operands.scale_grid import count_blocks
from octile.ops.folding import rows_are_evenly_spaced
from octile.ops.gemm_arguments import GemmArguments, Operand, varies
from octile.ops.hooks import find_activation


def as_call(args: GemmArguments, out: torch.Tensor, scale: torch.Tensor | None) -> GemmCall:
    """`scale` is the output's dynamic one, if any.

    Every tensor is a view if its strides allow. If an output's do not, the call has a new one, to be copied back.
    """
    c = args.c if isinstance(args.beta, torch.Tensor) or args.beta != 0 else None
    if c is not None:
        c = c.expand(args.product_shape)
    if args.interleaved:
        a, b = _interleaved_factor(args.a), _interleaved_factor(args.b)
    else:
        a, b, c, out, scale = _fold(_factor(args.a), _factor(_transposed(args.b)), c, out, scale)
    beta = 0.0 if c is None else args.beta
    width = a.data.shape[2] if args.interleaved else None
    terms = args.alpha, beta, args.bias, find_activation(args.activation)
    quant = args.quant.quantizing(scale, args.matrix_shape[-1])
    return GemmCall(a, b, c, out, *terms, width, args.fast, args.split_k, args.config, quant)


def _interleaved_factor(operand: Operand) -> Factor:
    data, scale, block = operand
    if not isinstance(scale, torch.Tensor):
        return Factor(data, scale, 1, None)
    if scale.numel() == 0:
        return Factor(data, 1.0, 1, None)
    if block is not None and has_interleaved_groups(*operand):
        return Factor(data, scale[None], 1, block[1])
    panels = data.shape[0] if varies(scale, -3) else 1
    return Factor(
        data, scale.expand(panels, data.shape[1], 1).transpose(0, 2), 1, data.shape[2] if panels > 1 else None
    )


def _transposed(operand: Operand) -> Operand:
    data, scale, block = operand
    if isinstance(scale, torch.Tensor) and scale.ndim:
        scale = scale.mT if scale.ndim > 1 else scale[:, None]
    return Operand(data.mT, scale, None if block is None else block[::-1])


def _factor(operand: Operand) -> Factor:
    """A factor that still has the operand's own leading axes, as does its scale."""
    data, scale, block = operand
    if not isinstance(scale, torch.Tensor):
        return Factor(data, scale, 1, None)
    if scale.numel() == 0:  # K is 0, say, so there are no blocks and nothing to scale
        return Factor(data, 1.0, 1, None)
    *batch, rows, depth = data.shape
    block_rows, block_k = block or (1, depth)
    scale = scale.expand(*batch, count_blocks(rows, block_rows), scale.shape[-1] if block else 1)
    return Factor(data, scale, min(block_rows, MAX_EXTENT), block_k if block_k < depth else None)


def _fold(
    a: Factor, b: Factor, c: torch.Tensor | None, out: torch.Tensor, out_scale: torch.Tensor | None
) -> tuple[Factor, Factor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
    """Leading axes join M where they can, since one tall product fills its tiles better than many short ones."""
    shared_b = b.data.ndim == 2
    batch = 1 if shared_b and _rows_can_join(a, c, out, out_scale) else math.prod(a.data.shape[:-2])

    def fold(x: torch.Tensor) -> torch.Tensor:
        return x.reshape(batch, math.prod(x.shape[:-1]) // batch if batch else x.shape[-2], x.shape[-1])

    def share(x: torch.Tensor) -> torch.Tensor:
        return x.expand(batch, *x.shape)

    a, b = (
        Factor(view(data), view(scale) if isinstance(scale, torch.Tensor) else scale, block_rows, block_k)
        for view, (data, scale, block_rows, block_k) in ((fold, a), (share if shared_b else fold, b))
    )
    return a, b, None if c is None else fold(c), fold(out), None if out_scale is None else fold(out_scale)


def _rows_can_join(a: Factor, *others: torch.Tensor | None) -> bool:
    if a.data.ndim == 2:
        return True
    if a.data.shape[-2] % a.block_rows or math.prod(a.data.shape[:-1]) > MAX_EXTENT:
        return False
    return all(rows_are_evenly_spaced(x) for x in (a.data, a.scale, *others) if isinstance(x, torch.Tensor))
