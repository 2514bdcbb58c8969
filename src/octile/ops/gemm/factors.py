"""From a product's operands to the `Factor`s that back ends read."""

from collections.abc import Callable
from typing import Any

import torch

from octile.kernels.gemm.arguments import MAX_EXTENT, Factor, Packed
from octile.operands.kernel_order import HELD_AXES, TO_PLAIN, places_of
from octile.operands.quantized4 import Quantized4, global_scale_of, groups_of
from octile.operands.scale_grid import count_blocks
from octile.ops.gemm.call import Operand, Weight, operand_of
from octile.runtime.plans.slots import fixed


def weight_factor(b: Weight) -> Factor:
    """The factor `[..., N, K]` of a right operand `[..., K, N]`."""
    return _packed_factor(b) if isinstance(b, Quantized4) else factor_of(_transposed(operand_of(b)))


def _transposed(operand: Operand) -> Operand:
    data, scale, block = operand
    if isinstance(scale, torch.Tensor) and scale.ndim:
        scale = scale.mT if scale.ndim > 1 else scale[:, None]
    return Operand(data.mT, scale, None if block is None else block[::-1])


def factor_of(operand: Operand) -> Factor:
    """A factor that still has the operand's own leading axes, as does its scale."""
    data, scale, block = operand
    if not isinstance(scale, torch.Tensor):
        return Factor(data, scale, 1, None)
    if scale.numel() == 0:  # K is 0, say, so there are no blocks and nothing to scale
        return Factor(data, 1.0, 1, None)
    *batch, rows, depth = data.shape
    if block is None:
        return Factor(data, scale.expand(*batch, rows, 1), 1, None)
    scale = scale.expand(*batch, count_blocks(rows, block[0]), scale.shape[-1])
    return Factor(data, scale, min(block[0], MAX_EXTENT), block[1] if block[1] < depth else None)


def _packed_factor(weight: Quantized4) -> Factor:
    """Scales that do not change along K are left to the epilogue."""
    codes, (scale, zero), global_scale = weight.held_codes, groups_of(weight), global_scale_of(weight)
    order = HELD_AXES, TO_PLAIN, places_of(weight.format)
    if weight.format == "int4" and scale.shape[-1] == 1:
        return Factor(codes, scale, 1, None, Packed(weight.format, None, zero, None, *order))
    if isinstance(global_scale, torch.Tensor):
        global_scale = global_scale[..., None, None].expand(*codes.shape[:-1], 1)
    return Factor(codes, global_scale, 1, None, Packed(weight.format, scale, zero, fixed(weight.group), *order))


def viewed(x: Any, view: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A factor, with the same view of each of its tensors."""
    if isinstance(x, (Factor, Packed)):
        return type(x)._make(viewed(item, view) for item in x)
    return view(x) if isinstance(x, torch.Tensor) else x
