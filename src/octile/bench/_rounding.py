"""The check of a result that may be quantized."""

import torch

from octile import Quant, Quantized, quantize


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
