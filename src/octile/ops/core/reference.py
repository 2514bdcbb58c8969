"""The epilogue in plain PyTorch: the activations, and the quantization in which every producer ends."""

from collections.abc import Callable

import torch
from torch.nn import functional

from octile.kernels.common.arguments import Activation, Quantizing
from octile.operands.scale_grid import count_blocks, spread

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def activate(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    """x holds whole rows."""
    if (options := activation.gate) is None:
        return _elementwise(activation, x)
    gate, up = (x[..., 0::2], x[..., 1::2]) if options.interleaved else x.chunk(2, -1)
    if options.limit is not None:
        gate, up = gate.clamp(max=options.limit), up.clamp(-options.limit, options.limit)
    return (
        _elementwise(activation, gate * options.alpha) / options.alpha * (up + options.shift if options.shift else up)
    )


def _elementwise(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    if activation.name in ACTIVATIONS:
        return ACTIVATIONS[activation.name](x)
    if activation.reference is None:
        raise ValueError(
            "activation is a bare @triton.jit function, which the reference cannot run; "
            "pass the pair (jit_function, torch_function)"
        )
    result = activation.reference(x)
    if not isinstance(result, torch.Tensor) or result.shape != x.shape:
        returned = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
        raise ValueError(f"activation must return a tensor of its argument's shape {list(x.shape)}, not {returned}")
    return result


def quantize(
    y: torch.Tensor, quant: Quantizing, dtype: torch.dtype, batches: int | slice, rows: slice = slice(None)
) -> torch.Tensor:
    """The codes of whole rows `[..., rows, columns]`. A dynamic scale is written to `quant.scale[batches, rows]`."""
    z = y.float() if quant.smooth is None else y.float() * quant.smooth.float()
    if quant.static:
        return encode(z / quant.scale.reshape(1).float(), dtype, quant.truncate)
    columns = z.shape[-1]
    group = quant.group or max(columns, 1)
    scale = _dynamic_scale(_largest_magnitudes(z, group), dtype, quant.scale.dtype)
    quant.scale[batches, rows] = scale
    return encode(z / spread(scale.float(), -1, group, 0, columns), dtype, quant.truncate)


def quantize_heads(
    y: torch.Tensor, quant: Quantizing, dtype: torch.dtype, batches: int | slice, rows: slice = slice(None)
) -> torch.Tensor:
    """The same for `[..., heads, rows, dim]`, where a row is one token's heads side by side."""
    by_token = y.transpose(-3, -2)
    return quantize(by_token.flatten(-2), quant, dtype, batches, rows).reshape(by_token.shape).transpose(-3, -2)


def round_rows(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp32 rows after a round trip through an 8-bit dtype, each under its own dynamic scale."""
    scale = row_scales(x, dtype, torch.float32)
    return encode(x / scale, dtype).float() * scale


def row_scales(x: torch.Tensor, dtype: torch.dtype, scale_dtype: torch.dtype) -> torch.Tensor:
    """The dynamic scales of fp32 rows, `[..., 1]`."""
    return _dynamic_scale(x.abs().amax(-1, keepdim=True), dtype, scale_dtype)


def fill_zero_scales(quant: Quantizing | None) -> None:
    """Give every row the scale of a row of zeros."""
    if quant is not None and not quant.static:
        quant.scale.fill_(torch.finfo(quant.scale.dtype).tiny)


def _largest_magnitudes(z: torch.Tensor, group: int) -> torch.Tensor:
    groups = max(count_blocks(z.shape[-1], group), 1)
    return functional.pad(z.abs(), (0, groups * group - z.shape[-1])).unflatten(-1, (groups, group)).amax(-1)


def _dynamic_scale(magnitude: torch.Tensor, dtype: torch.dtype, scale_dtype: torch.dtype) -> torch.Tensor:
    largest_code = torch.full_like(magnitude, _limits(dtype).max)  # by a number, PyTorch may multiply by the inverse
    return (magnitude / largest_code).clamp(min=torch.finfo(scale_dtype).tiny).to(scale_dtype)


def encode(x: torch.Tensor, dtype: torch.dtype, truncate: bool = False) -> torch.Tensor:
    if not dtype.is_floating_point:
        x = (x.trunc() if truncate else x.round()).nan_to_num(0)
    return x.clamp(_limits(dtype).min, _limits(dtype).max).to(dtype)


def _limits(dtype: torch.dtype) -> torch.finfo | torch.iinfo:
    return torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """The normalized Walsh-Hadamard transform of a head, in blocks of the largest power of two that divides it."""
    block = x.shape[-1] & -x.shape[-1]
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack((first + second, first - second), -2).flatten(-3)
    return x * block**-0.5
