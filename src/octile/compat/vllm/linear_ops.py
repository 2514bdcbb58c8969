"""The steps of a quantized linear layer, each as one operator in the graphs that vLLM compiles.

Octile's public functions can be traced too, but Dynamo would walk through their checks again for every layer. These
operators are opaque, so they also choose their kernels for each token count after vLLM has dropped its guards. Each
is planned as a whole, because wrapping its tensors as Octile's operands costs a third of a call's time on the host.

Inputs are `[tokens, K]`. A weight is `[N, K]`, or *interleaved* as `[N / 2, 2, K]`, with each gate's row beside its
partner's, which is how Octile's SwiGLU reads them. Its scale is one for each row, in the same order, or one for each
block. An operator must return new tensors, so an empty one stands for a result that a call lacks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import octile
from octile import Quant, Quantized
from octile.checkpoints.scheme import BLOCK
from octile.operands.scale_grid import count_blocks
from octile.ops.core.library import define
from octile.ops.core.plan_cache import planned


def quantize(x: Tensor, dtype: torch.dtype, static_scale: Tensor | None, group: int | None) -> tuple[Tensor, Tensor]:
    """Return the codes of x and their dynamic scales."""
    return _unpacked(octile.quantize(x, Quant(dtype, scale=static_scale, group=group)), static_scale)


def norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    group: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes of RMSNorm(x + residual), their dynamic scales, and the sum."""
    quant = Quant(dtype, scale=static_scale, group=group)
    result = octile.rms_norm(x, weight, eps=eps, residual=residual, quant=quant)
    normed, total = (result, x.new_empty(0)) if residual is None else result
    return *_unpacked(normed, static_scale), total


def gemm(
    codes: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    group: int | None,
) -> Tensor:
    """Return the layer's output, `[tokens, N]`. Its columns are in the checkpoint's order, whatever the weight's is."""
    y: Tensor = _product(codes, scale, weight, weight_scale, group, bias=bias, out_dtype=out_dtype)
    return y.unflatten(1, weight.shape[:2]).mT.flatten(1) if is_interleaved(weight) else y


def gemm_swiglu_quantize(
    codes: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    out_dtype: torch.dtype,
    static_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the codes of SwiGLU over an interleaved layer's output, and their dynamic scales.

    A static scale is applied in the GEMM's epilogue. A dynamic one needs a whole row first, so `quantize` finds it.
    """
    operands, quant = (codes, scale, weight, weight_scale, None), Quant(codes.dtype, scale=static_scale)
    if static_scale is not None:
        return _unpacked(_product(*operands, activation="swiglu", quant=quant), static_scale)
    return _unpacked(octile.quantize(_product(*operands, activation="swiglu", out_dtype=out_dtype), quant), None)


def is_interleaved(weight: Tensor) -> bool:
    return weight.ndim == 3


def _product(
    codes: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, group: int | None, **epilogue: Any
) -> Any:
    if is_interleaved(weight):
        weight, weight_scale = weight.flatten(0, 1), weight_scale.flatten(0, 1)
    a = Quantized(codes, scale, (1, group) if group else None)
    b = Quantized(weight.mT, weight_scale.mT, (BLOCK, BLOCK) if group else None)
    # vLLM's CUTLASS kernels leave fp8's sums in the tensor cores too. Scales in blocks move them to fp32 regardless.
    is_fast = codes.is_floating_point() and not group
    return octile.gemm(a, b, precision="fast" if is_fast else "exact", **epilogue)


def _unpacked(x: Quantized, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    assert isinstance(x.scale, Tensor)
    return x.data, x.scale if static_scale is None else x.scale.new_empty(0)


# --- The fakes, which make each operator's results without computing them.


def fake_quantize(
    x: Tensor, dtype: torch.dtype, static_scale: Tensor | None, group: int | None
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    scales = (tokens, count_blocks(width, group or width)) if static_scale is None else (0,)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(scales, dtype=torch.float32)


def _fake_norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *quant: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return *fake_quantize(x, *quant), x.new_empty(0) if residual is None else residual.new_empty(x.shape)


def _fake_gemm(
    codes: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, out_dtype: torch.dtype, *others: Any
) -> Tensor:
    return codes.new_empty((codes.shape[0], weight.flatten(0, -2).shape[0]), dtype=out_dtype)


def _fake_gemm_swiglu_quantize(codes: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, static_scale = others
    return fake_quantize(codes.new_empty(codes.shape[0], weight.shape[0]), codes.dtype, static_scale, None)


def _operator(run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    schema = torch.library.infer_schema(run, mutates_args=(), op_name=f"_vllm_{run.__name__}")
    return define(schema, planned(run), fake)


QUANTIZE = _operator(quantize, fake_quantize)
NORM_QUANTIZE = _operator(norm_quantize, _fake_norm_quantize)
GEMM = _operator(gemm, _fake_gemm)
GEMM_SWIGLU_QUANTIZE = _operator(gemm_swiglu_quantize, _fake_gemm_swiglu_quantize)
