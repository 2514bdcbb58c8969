"""`octile.gemm`: from Python's arguments to the torch operator's."""

from typing import Any, overload

import torch

from octile.operands import checks
from octile.operands.gemm_config import GemmConfig
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.backends import check_backend
from octile.ops.gemm_operator import gemm_into, gemm_new
from octile.ops.hooks import hook_key
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.replay import replayed
from octile.reference.activations import ACTIVATIONS

_Operand = torch.Tensor | Quantized


@overload
def gemm(
    a: _Operand, b: _Operand, c: torch.Tensor | None = ..., *, quant: None = ..., **options: Any
) -> torch.Tensor: ...
@overload
def gemm(a: _Operand, b: _Operand, c: torch.Tensor | None = ..., *, quant: Quant, **options: Any) -> Quantized: ...
@replayed  # type: ignore[misc]
def gemm(
    a: torch.Tensor | Quantized,
    b: torch.Tensor | Quantized,
    c: torch.Tensor | None = None,
    *,
    alpha: float | torch.Tensor = 1.0,
    beta: float | torch.Tensor = 1.0,
    bias: torch.Tensor | None = None,
    activation: Any = None,
    quant: Quant | None = None,
    out: torch.Tensor | Quantized | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str | None = None,
    precision: str = "exact",
    split_k: int | None = None,
    config: GemmConfig | None = None,
    backend: str | None = None,
) -> torch.Tensor | Quantized:
    """activation(alpha · a @ b + beta · c + bias), with the epilogue fused into the product's kernel.

    Args:
        a: `[..., M, K]`, with any strides: a float, int8 or fp8 tensor, or a `Quantized`.
        b: `[K, N]`, or `[..., K, N]` with a's leading axes. It is of a's kind, or a `Quantized` under a 16-bit a.
        c: Broadcasts to `[..., M, N]`. When beta is 0, its values never reach the result.
        alpha: A float, or a tensor of one element.
        beta: Likewise.
        bias: `[N]`.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, `"swiglu"` (columns 2n and 2n + 1 are gate and up,
            so N / 2 come out), a `@triton.jit` function, or the pair of one and its PyTorch twin, which the
            reference needs.
        quant: Quantizes the result, after the activation.
        out: Receives the output, and sets its dtype. It may be c. With `quant` it is a `Quantized`.
        out_dtype: By default a's if that is a float of 16 bits or more, int32 for plain int8, and otherwise bf16.
            Integer outputs round ties to even and saturate.
        layout: With `"interleaved"`, a is `[K / 32, M, 32]` and b `[K / 32, N, 32]`, both int8, and c and the output
            are `[N / 32, M, 32]`. The last axis may also be 64.
        precision: `"fast"` lets fp32 use TF32, and leaves fp8's sums in the tensor cores.
        split_k: How many slices of K are summed apart, and then added in a fixed order; by default chosen for you.
        config: Overrides the choice of tiles.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        `[..., M, N]`; with `quant`, a `Quantized` of that shape.

    >>> x, weight = torch.randn(4, 10, 64), torch.randn(256, 64)
    >>> gemm(x, weight.T, bias=torch.zeros(256), activation="gelu").shape
    torch.Size([4, 10, 256])
    """
    checks.check_type("c", c, torch.Tensor, "a tensor", optional=True)
    checks.check_type("bias", bias, torch.Tensor, "a tensor", optional=True)
    checks.check_choice("layout", layout, (None, "interleaved"))
    checks.check_choice("precision", precision, ("exact", "fast"))
    if split_k is not None:
        checks.check_positive("split_k", split_k)
    check_backend(backend)

    factors = (*_factor("a", a), *_factor("b", b))
    terms = (c, *_tensor_or_float("alpha", alpha), *_tensor_or_float("beta", beta), bias)
    activation_key = None if activation is None else hook_key("activation", activation, tuple(ACTIVATIONS))
    quant_args = quant_arguments(quant, factors[0].device, out, out_dtype)
    options = (activation_key, layout is not None, precision == "fast", split_k, *_fields(config), backend, *quant_args)
    if out is None:
        values, scale = gemm_new(*factors, *terms, *options, out_dtype)
        return new_result(values, scale, quant_args, *factors, *terms)
    gemm_into(*factors, *terms, *options, *out_tensors(out, quant_args))
    return written_result(out, quant, quant_args, *factors, *terms)


def _factor(name: str, operand: Any) -> tuple[Any, ...]:
    """The data, the scale as a tensor or as a float, and the block."""
    checks.check_type(name, operand, (torch.Tensor, Quantized), "a tensor or an octile.Quantized")
    if isinstance(operand, torch.Tensor):
        return operand, None, None, None
    return operand.data, *_tensor_or_float(f"{name}.scale", operand.scale), operand.block


def _tensor_or_float(name: str, value: Any) -> tuple[torch.Tensor | None, float | None]:
    checks.check_type(name, value, checks.NUMBER_OR_TENSOR, "a float or a tensor")
    if isinstance(value, torch.Tensor):
        return value, None
    checks.check_number(name, value)
    return None, value * 1.0


def _fields(config: Any) -> tuple[Any, ...]:
    checks.check_type("config", config, GemmConfig, "an octile.GemmConfig", optional=True)
    return (None,) * 5 if config is None else (config.tile, config.warps, config.stages, config.swizzle, config.unit)
