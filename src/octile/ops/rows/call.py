"""The declarations of the row operations, and every check of a call that needs no values."""

from typing import Any, NamedTuple

import torch

from octile.kernels.rows.arguments import MAX_WIDTH
from octile.operands import checks
from octile.operands.gated import Gated
from octile.operands.quant import Quant
from octile.ops.core.backends import Backend
from octile.ops.core.hooks import is_gated
from octile.runtime.plans.slots import fixed


class QuantizeCall(NamedTuple):
    x: torch.Tensor
    quant: Quant
    activation: Gated | Any = None
    backend: Backend = None


class NormCall(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    eps: float
    residual: torch.Tensor | None = None
    quant: Quant | None = None
    keep: checks.Written[torch.Tensor | None] = None
    backend: Backend = None


class LayerNormCall(NamedTuple):
    norm: NormCall
    bias: torch.Tensor | None = None


def checked_width(x: torch.Tensor, activation: Any = None) -> int:
    """That of the result. The tiles are made for it."""
    checks.check_dtype("x", x.dtype, checks.FLOATS)
    if x.ndim == 0:
        raise ValueError("x must be [..., width], but has shape []")
    if (width := fixed(x.shape[-1])) > MAX_WIDTH:
        raise ValueError(f"x's width is {width}, but may be at most {MAX_WIDTH}")
    if (gated := is_gated(activation)) and width % 2:
        raise ValueError(f"x's width is {width}, but must be a multiple of 2 for activation={activation!r}")
    return width // 2 if gated else width


def check_norm(call: NormCall, bias: torch.Tensor | None) -> None:
    width = checked_width(call.x)
    for name, tensor in {"weight": call.weight, "bias": bias, "residual": call.residual, "keep": call.keep}.items():
        if tensor is not None:
            checks.check_dtype(name, tensor.dtype, checks.FLOATS)
            checks.check_shape(name, tensor, (width,) if name in ("weight", "bias") else call.x.shape)
    checks.check_eps("eps", call.eps)
