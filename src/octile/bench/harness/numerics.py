"""Quantize inputs and measure errors in plain PyTorch, so that no kernel under test prepares or checks itself."""

from typing import Literal, NamedTuple

import torch

from octile import Quant, Quantized, quantize

Granularity = Literal["tensor", "head", "token", "channel"]

TENSORRT_PROBS_SCALE = 1 / 127

_SHARED_AXES = {"head": (0, 1, 3), "token": (3,), "channel": (0, 1)}  # of `[B, S, H, D]`


class Scaling(NamedTuple):
    """An 8-bit type, and what has a scale of its own. Heads never share the scale of a token or a channel."""

    dtype: torch.dtype
    per: Granularity

    def quantize(self, x: torch.Tensor, headroom: torch.Tensor | float = 1.0) -> Quantized:
        """Quantize `[B, S, H, D]`, or any shape per tensor. The codes reach `headroom` times as far as the values."""
        x = x.float()
        amax = x.abs().amax() if self.per == "tensor" else x.abs().amax(_SHARED_AXES[self.per], keepdim=True)
        largest_code = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max
        scale = amax.where(amax > 0, 1.0) * headroom / largest_code
        codes = x / scale
        return Quantized((codes if self.dtype.is_floating_point else codes.round()).to(self.dtype), scale)


def row_error(out: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the largest relative error of one head's row."""
    return ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def error_beyond_rounding(
    result: torch.Tensor | Quantized, rows: torch.Tensor, expected: torch.Tensor, quant: Quant
) -> float:
    """Return the largest relative error of the sampled rows, `[rows, N]`, less what rounding to int8 explains."""
    if isinstance(result, torch.Tensor):
        misses = result.reshape(-1, expected.shape[1])[rows] - expected
    else:
        ideal = quantize(expected, quant, backend="reference")  # a wrong scale must not widen its own allowance
        steps = Quantized(torch.ones_like(ideal.data), ideal.scale, ideal.block).dequantize()
        misses = ((result.dequantize().flatten(end_dim=-2)[rows] - expected).abs() - steps / 2).clamp(min=0)
    return float((misses.norm(dim=-1) / expected.norm(dim=-1)).max())
