"""`octile.gemm`."""

from typing import Any, TypedDict, overload

import torch
from typing_extensions import Unpack

from octile.operands.gated import Gated
from octile.operands.gemm_config import GemmConfig
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4
from octile.ops.core.operation import Operation
from octile.ops.core.plan_cache import planned
from octile.ops.core.quant import produce
from octile.ops.gemm.call import GemmCall
from octile.ops.gemm.plan import in_place, prepare

_Operand = torch.Tensor | Quantized
_Weight = _Operand | Quantized4
_GEMM = Operation("gemm", GemmCall, prepare, results=2, in_place=in_place)


class _Options(TypedDict, total=False):
    """For type checkers and editors. `quant` decides the result's type, so the overloads have it."""

    alpha: float | torch.Tensor
    beta: float | torch.Tensor
    bias: torch.Tensor | None
    activation: Gated | Any
    out: _Operand | None
    out_dtype: torch.dtype | None
    layout: str | None
    precision: str
    split_k: int | None
    config: GemmConfig | None
    backend: str | None


@overload
def gemm(
    a: _Operand, b: _Weight, c: torch.Tensor | None = None, *, quant: None = None, **options: Unpack[_Options]
) -> torch.Tensor: ...
@overload
def gemm(
    a: _Operand, b: _Weight, c: torch.Tensor | None = None, *, quant: Quant, **options: Unpack[_Options]
) -> Quantized: ...
@planned
@_GEMM.public(positional=3)
def gemm(a: _Operand, b: _Weight, c: torch.Tensor | None = None, **options: Any) -> Any:
    """activation(alpha · a @ b + beta · c + bias), with the epilogue fused into the product's kernel.

    Args:
        a: `[..., M, K]`, with any strides: a float, int8 or fp8 tensor, or a `Quantized`.
        b: `[K, N]`, or `[..., K, N]` with a's leading axes. It is of a's kind. Under a 16-bit a it may also be a
            `Quantized`, or the `.T` of a `Quantized4`.
        c: Broadcasts to `[..., M, N]`. When beta is 0, its values never reach the result.
        alpha: A float, or a tensor of one element.
        beta: Likewise.
        bias: `[N]`.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, a `@triton.jit` function, or the pair of one and its
            PyTorch reference function, which the reference back end needs. Or a `Gated`, under which N / 2 columns
            come out; `"swiglu"` is `Gated(interleaved=True)`.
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
    return produce(_GEMM, {"a": a, "b": b, "c": c, **options})[0]
