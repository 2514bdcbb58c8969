"""`octile.quantize`, `rms_norm` and `layer_norm`: from Python's arguments to the torch operators'."""

from typing import Any

import torch

from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.backends import check_backend
from octile.ops.hooks import hook_key
from octile.ops.library import guard_written
from octile.ops.quant_results import new_result, quant_arguments
from octile.ops.replay import replayed
from octile.ops.rows_arguments import RowsArguments, check_inputs, check_x
from octile.ops.rows_operator import flattened, rows_into, rows_new
from octile.reference.activations import ACTIVATIONS


@replayed
def quantize(x: torch.Tensor, quant: Quant, *, activation: Any = None, backend: str | None = None) -> Quantized:
    """Quantize the rows of x, or of activation(x), in one kernel.

    Args:
        x: `[..., width]`, a float tensor with any strides. The width is at most 131,072.
        quant: The 8-bit type, and how the scale is found.
        activation: As for `gemm`; it is applied in fp32. With `"swiglu"`, half the columns come out.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        A `Quantized` of x's shape.

    >>> y = quantize(torch.tensor([[254.0, 5.0, -1.8]]), Quant(torch.int8))
    >>> y.data.tolist(), y.scale.tolist()
    ([[127, 2, -1]], [[2.0]])
    """
    checks.check_type("quant", quant, Quant, "an octile.Quant")
    key = None if activation is None else hook_key("activation", activation, tuple(ACTIVATIONS))
    return _call(x, quant, backend, None, activation=key)


@replayed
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
    return _call(x, quant, backend, keep, **_norm(weight, None, eps, residual))


@replayed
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
    return _call(x, quant, backend, keep, **_norm(weight, bias, eps, residual), centered=True)


def _norm(weight: Any, bias: Any, eps: Any, residual: Any) -> dict[str, Any]:
    checks.check_type("weight", weight, torch.Tensor, "a tensor")
    checks.check_type("bias", bias, torch.Tensor, "a tensor", optional=True)
    checks.check_number("eps", eps)
    checks.check_type("residual", residual, torch.Tensor, "a tensor", optional=True)
    return {"weight": weight, "bias": bias, "eps": eps * 1.0, "residual": residual}


def _call(x: torch.Tensor, quant: Quant | None, backend: str | None, keep: torch.Tensor | None, **steps: Any) -> Any:
    check_x(x)
    checks.check_type("keep", keep, torch.Tensor, "a tensor", optional=True)
    check_backend(backend)
    args = RowsArguments(x, backend, quant_arguments(quant, x.device), **steps)
    flat = flattened(args)
    if keep is None:
        out, scale, total = rows_new(*flat)
    else:  # an operator that writes to an argument cannot have a backward pass, not even one that raises
        if not torch.compiler.is_compiling():  # while compiling, the operator's own checks come before any allocation
            check_inputs(args)
        out, scale, total = args.new_outputs()
        rows_into(*flat, out, scale, total, keep)
        for written in (out if quant is None else scale, total, keep):
            guard_written(written, *args.tensors().values(), *args.quant.tensors().values())
    result = new_result(out, scale, args.quant, *flat)
    return result if args.residual is None else (result, total)
