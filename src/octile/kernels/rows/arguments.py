"""A checked row operation, in the one form that every back end reads."""

from typing import NamedTuple

import torch

from octile.kernels.common.arguments import Activation, Quantizing

MAX_WIDTH = 131_072  # one CTA may have to take a whole row


class Norm(NamedTuple):
    weight: torch.Tensor  # [width], any stride
    bias: torch.Tensor | None
    eps: float
    centered: bool  # the mean is taken out first: a layer norm, and otherwise an RMS norm


class RowsArgs(NamedTuple):
    """Add the residual, normalize or activate, and quantize. Tensors are `[batch, rows, width]`, with any strides."""

    x: torch.Tensor  # twice as wide as `out` under a gated activation
    out: torch.Tensor
    quant: Quantizing | None
    activation: Activation | None = None
    norm: Norm | None = None
    residual: torch.Tensor | None = None  # only with a norm, as are the two below
    sum: torch.Tensor | None = None  # receives x + residual
    keep: torch.Tensor | None = None  # receives the result before it is smoothed and quantized

    @property
    def operation(self) -> str:
        if self.norm is None:
            return "quantize"
        return "layer_norm" if self.norm.centered else "rms_norm"
