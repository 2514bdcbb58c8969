"""The Python side of a producer: from `quant` and `out` to its operators' arguments, and back to a `Quantized`."""

from typing import Any

import torch

from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.library import guard_written, needs_guard
from octile.ops.overlap import check_not_leaf
from octile.ops.quant_arguments import QuantArguments

Result = torch.Tensor | Quantized


def quant_arguments(
    quant: Quant | None, device: torch.device, out: Any = None, out_dtype: Any = None
) -> QuantArguments:
    """Check that `quant`, `out` and `out_dtype` agree. A static float becomes a tensor on `device`."""
    checks.check_type("quant", quant, Quant, "an octile.Quant", optional=True)
    if quant is None:
        if isinstance(out, Quantized):
            raise TypeError("out is a Quantized but quant is None; give an octile.Quant too, or a tensor as out")
        checks.check_out_dtype(out, out_dtype)
        return QuantArguments()
    if out_dtype is not None:
        raise ValueError(f"out_dtype is {out_dtype}, but quant sets the output's dtype; give only one of them")
    if out is not None:
        _check_out(out, quant)
    scale = quant.scale
    if isinstance(scale, torch.Tensor):
        scale = scale.reshape(()) if scale.ndim else scale
    elif scale is not None:
        scale = torch.full((), scale, dtype=quant.scale_dtype, device=device)
    return QuantArguments(
        quant.dtype, quant.smooth, scale, quant.group, quant.rounding == "truncate", quant.scale_dtype
    )


def out_tensors(out: Result, quant: QuantArguments) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What an `.out` operator writes: the values or codes, and the scale if it is dynamic."""
    if isinstance(out, torch.Tensor):
        return out, None
    return out.data, out.scale if quant.dynamic and isinstance(out.scale, torch.Tensor) else None


def new_result(out: torch.Tensor, scale: torch.Tensor, quant: QuantArguments, *inputs: Any) -> Result:
    """Wrap what a functional operator returned. `inputs` are its other arguments."""
    if quant.dtype is None:
        return out
    if quant.static_scale is None:
        return Quantized(out, scale, _block(quant.group))
    scale = quant.static_scale
    if needs_guard(*inputs, *quant):  # int8 codes carry no gradient, so a backward pass can only come through the scale
        scale = scale.clone()
        guard_written(scale, *inputs, *quant)
    return Quantized(out, scale)


def written_result(out: Result, request: Quant | None, quant: QuantArguments, *inputs: Any) -> Result:
    """Complete a caller's `out`, once an `.out` operator has run. `inputs` are its other arguments."""
    written = out if isinstance(out, torch.Tensor) else out.scale
    if isinstance(written, torch.Tensor) and (request is None or written is not request.scale):
        if quant.static_scale is not None:
            written.detach().copy_(quant.static_scale.detach())
        guard_written(written, *inputs, *quant)
    return out


def _block(group: int | None) -> tuple[int, int] | None:
    return None if group is None else (1, group)


def _check_out(out: Any, quant: Quant) -> None:
    checks.check_type("out", out, Quantized, "an octile.Quantized when quant is given")
    if out.block != _block(quant.group):
        raise ValueError(f"out.block is {out.block}, but must be {_block(quant.group)} for quant.group={quant.group}")
    if quant.scale is None:
        checks.check_type("out.scale", out.scale, torch.Tensor, "a tensor that receives the dynamic scale")
    elif not isinstance(out.scale, torch.Tensor):
        if isinstance(quant.scale, torch.Tensor) or out.scale != quant.scale:
            raise ValueError(f"out.scale is {out.scale}, but must be quant.scale, or a tensor that receives it")
    else:
        dtype = quant.scale.dtype if isinstance(quant.scale, torch.Tensor) else quant.scale_dtype
        checks.check_dtype("out.scale", out.scale.dtype, (dtype,))
        if out.scale.numel() != 1:
            raise ValueError(f"out.scale must have one element for a static scale, not shape {list(out.scale.shape)}")
        if out.scale is not quant.scale:
            check_not_leaf("out.scale", out.scale)
