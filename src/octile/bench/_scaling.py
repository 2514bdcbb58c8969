"""Attention's operands in 8 bits, quantized by plain PyTorch: no kernel under test prepares its own inputs."""

from typing import Literal, NamedTuple

import torch

from octile import Quantized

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
        peak = x.abs().amax() if self.per == "tensor" else x.abs().amax(_SHARED_AXES[self.per], keepdim=True)
        largest_code = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max
        scale = peak.where(peak > 0, 1.0) * headroom / largest_code
        codes = x / scale
        return Quantized((codes if self.dtype.is_floating_point else codes.round()).to(self.dtype), scale)
