"""An 8-bit or 4-bit stand-in for `torch.nn.Linear`."""

import torch
from torch import nn

from octile import Quant, Quantized4, gemm, quantize
from octile.models._quantized_layer import FormatName, QuantizedLayer
from octile.operands.checks import check_type


class Linear(QuantizedLayer):
    """A copy of a `torch.nn.Linear` in 8 bits, or with its weight in 4.

    It maps `[..., in_features]` to `[..., out_features]`, in the input's dtype. It is forward-only.

    Args:
        linear: The layer to copy, on any device. It is not changed.
        weights: `"int8"` or `"fp8"`, for the weight and the input alike, with a scale for each output channel and for
            each token. Or `"int4"`, `"mxfp4"` or `"nvfp4"` for the weight alone, which an fp32 input meets as bf16. Or
            a `Quantized4`, which is copied in place of the layer's own weight.
        group: For a 4-bit format, as in `Quantized4.from_float`.
        smooth: For 8 bits, `[in_features]` positive factors. The input is multiplied by them, and the weight divided.

    >>> layer = Linear(torch.nn.Linear(64, 32), weights="int8")
    >>> layer.weight.dtype, layer(torch.randn(4, 10, 64)).shape
    (torch.int8, torch.Size([4, 10, 32]))
    """

    def __init__(
        self,
        linear: nn.Linear,
        *,
        weights: FormatName | Quantized4 = "int8",
        group: int | None = None,
        smooth: torch.Tensor | None = None,
    ) -> None:
        check_type("linear", linear, nn.Linear, "a torch.nn.Linear")
        check_type("smooth", smooth, torch.Tensor, "a tensor", optional=True)
        super().__init__(linear.weight, linear.bias, weights, group, smooth)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        a = self.float_input(rows) if self.bits == 4 else quantize(rows, Quant(self.codes.dtype, smooth=self.smooth))
        return gemm(a, self.weight.T, bias=self.bias, out_dtype=x.dtype).view(*x.shape[:-1], self.out_features)
