"""`octile.quantize`, `rms_norm` and `layer_norm`."""

from typing import Any

import torch

from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.core.operation import Operation
from octile.ops.core.plan_cache import planned
from octile.ops.core.quant import produce
from octile.ops.rows.call import LayerNormCall, NormCall, QuantizeCall
from octile.ops.rows.plan import prepare_norm, prepare_quantize

_QUANTIZE = Operation("quantize", QuantizeCall, prepare_quantize, results=2)
_RMS_NORM = Operation("rms_norm", NormCall, prepare_norm, results=3)
_LAYER_NORM = Operation("layer_norm", LayerNormCall, prepare_norm, results=3)


@planned
def quantize(x: torch.Tensor, quant: Quant, *, activation: Any = None, backend: str | None = None) -> Quantized:
    """Quantize the rows of x, or of activation(x), in one kernel.

    Args:
        x: `[..., width]`, a float tensor with any strides. The width is at most 131,072.
        quant: The 8-bit type, and how the scale is found.
        activation: As for `gemm`; it is applied in fp32. With a `Gated` or `"swiglu"`, half the columns come out.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        A `Quantized` of x's shape.

    >>> y = quantize(torch.tensor([[254.0, 5.0, -1.8]]), Quant(torch.int8))
    >>> y.data.tolist(), y.scale.tolist()
    ([[127, 2, -1]], [[2.0]])
    """
    return produce(_QUANTIZE, {"x": x, "quant": quant, "activation": activation, "backend": backend})[0]


@planned
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor | None = None,
    quant: Quant | None = None,
    keep: torch.Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """x / √(mean(x²) + eps) · weight along each row, in fp32 and in one kernel.

    Args:
        x: `[..., width]`, a float tensor with any strides. The width is at most 131,072.
        weight: `[width]`.
        eps: At least 0.
        residual: Of x's shape. It is added to x first, and the sum is normalized before it is rounded.
        quant: Quantizes the result.
        keep: A float tensor of x's shape, which also receives the result before it is smoothed and quantized.
        backend: As for `quantize`.

    Returns:
        A tensor of x's shape and dtype or, with `quant`, a `Quantized`. With `residual`, the pair of that and the
        sum, which has the residual's dtype.

    >>> x, residual = torch.randn(2, 10, 768)
    >>> y, residual = rms_norm(x, torch.ones(768), residual=residual, quant=Quant(torch.int8))
    >>> y.dtype, y.scale.shape, residual.shape
    (torch.int8, torch.Size([10, 1]), torch.Size([10, 768]))
    """
    return _normalize(
        _RMS_NORM, x=x, weight=weight, eps=eps, residual=residual, quant=quant, keep=keep, backend=backend
    )


@planned
def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: torch.Tensor | None = None,
    quant: Quant | None = None,
    keep: torch.Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """(x − mean(x)) / √(variance(x) + eps) · weight + bias along each row, in fp32 and in one kernel.

    x is `[..., width]`, and `weight` and `bias` are `[width]`. The other arguments, and the result, are as for
    `rms_norm`.

    >>> layer_norm(torch.tensor([[1.0, 3.0]]), torch.ones(2), torch.full((2,), 10.0), eps=0).tolist()
    [[9.0, 11.0]]
    """
    return _normalize(
        _LAYER_NORM, x=x, weight=weight, bias=bias, eps=eps, residual=residual, quant=quant, keep=keep, backend=backend
    )


def _normalize(operation: Operation[Any], **arguments: Any) -> Any:
    y, total = produce(operation, arguments)
    return y if arguments["residual"] is None else (y, total)
