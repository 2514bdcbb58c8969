"""`octile.route`, `grouped_gemm` and `moe`."""

from typing import Any, TypedDict, overload

import torch
from typing_extensions import Unpack

from octile.operands.gated import Gated
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.ops.core.operation import Operation
from octile.ops.core.plan_cache import planned
from octile.ops.core.quant import produce
from octile.ops.gemm.call import Weight
from octile.ops.moe.call import GroupedCall, MoeCall, RouteCall
from octile.ops.moe.plan import prepare_grouped, prepare_moe, prepare_route

_Tensor = torch.Tensor
_Operand = torch.Tensor | Quantized
_ROUTE = Operation("route", RouteCall, prepare_route, results=2)
_GROUPED_GEMM = Operation("grouped_gemm", GroupedCall, prepare_grouped, results=2)
_MOE = Operation("moe", MoeCall, prepare_moe, results=2)


class _RouteOptions(TypedDict, total=False):
    """For type checkers and editors."""

    scoring: str
    renormalize: bool
    bias: _Tensor | None
    groups: tuple[int, int] | None
    scale: float
    backend: str | None


class _Options(TypedDict, total=False):
    """What `grouped_gemm` and `moe` share. `quant` decides the result's type, so the overloads have it."""

    activation: Gated | Any
    out: _Operand | None
    out_dtype: torch.dtype | None
    backend: str | None


class _GroupedOptions(_Options, total=False):
    bias: _Tensor | None
    precision: str


class _MoeOptions(_Options, total=False):
    gate_up_bias: _Tensor | None
    down_bias: _Tensor | None
    inputs: Quant | None
    expert_map: _Tensor | None


@planned
@_ROUTE.public(positional=2)
def route(logits: _Tensor, top_k: int, **options: Unpack[_RouteOptions]) -> tuple[_Tensor, _Tensor]:
    """Choose each token's `top_k` experts and their weights, in one kernel. Ties go to the lower index.

    Args:
        logits: `[T, E]`, a float tensor with any strides. E is at most 1,024.
        top_k: From 1 to 16.
        scoring: The scores are the logits' `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`, in fp32.
        renormalize: Divides a token's weights by their sum.
        bias: `[E]`. It is added to the scores for the choice, and is no part of the weights.
        groups: `(n, kept)` cuts the experts into n equal runs, and chooses only from the `kept` runs whose two best
            sum highest.
        scale: Multiplies the weights last.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        The experts in int32 and their weights in fp32, both `[T, top_k]` with the best first.

    >>> experts, weights = route(torch.tensor([[0.0, 2.0, 1.0, 2.0]]), 2)
    >>> experts.tolist(), weights.tolist()
    ([[1, 3]], [[0.5, 0.5]])
    """
    experts, weights = _ROUTE({"logits": logits, "top_k": top_k, **options})
    return experts, weights


@overload
def grouped_gemm(
    a: _Operand, b: Weight, groups: Sequences, *, quant: None = None, **options: Unpack[_GroupedOptions]
) -> _Tensor: ...
@overload
def grouped_gemm(
    a: _Operand, b: Weight, groups: Sequences, *, quant: Quant, **options: Unpack[_GroupedOptions]
) -> Quantized: ...
@planned
@_GROUPED_GEMM.public(positional=3)
def grouped_gemm(a: _Operand, b: Weight, groups: Sequences, **options: Any) -> Any:
    """activation(a[rows] @ b[g] + bias[g]) for the rows of each group g.

    Args:
        a: `[M, K]`, with any strides.
        b: `[G, K, N]`, in any mix of types with a that `gemm` takes. G is at most 1,024.
        groups: G + 1 `starts`, and optionally G `lengths`. A group may be empty, and may start at any row.
        bias: `[G, N]`.
        activation: As for `gemm`.
        quant: Quantizes the result, after the activation.
        out: Receives the output. Its rows that are in no group are left alone; without `out` they are 0.
        out_dtype: As for `gemm`.
        precision: As for `gemm`.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        `[M, N]`, with half the columns under a gated activation; with `quant`, a `Quantized` of that shape.

    >>> b = torch.tensor([2.0, 3.0]).view(2, 1, 1)
    >>> grouped_gemm(torch.ones(4, 1), b, Sequences(torch.tensor([0, 1, 3]))).flatten().tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    return produce(_GROUPED_GEMM, {"a": a, "b": b, "groups": groups, **options})[0]


@overload
def moe(
    x: _Operand,
    gate_up: Weight,
    down: Weight,
    experts: _Tensor,
    weights: _Tensor,
    *,
    quant: None = None,
    **options: Unpack[_MoeOptions],
) -> _Tensor: ...
@overload
def moe(
    x: _Operand,
    gate_up: Weight,
    down: Weight,
    experts: _Tensor,
    weights: _Tensor,
    *,
    quant: Quant,
    **options: Unpack[_MoeOptions],
) -> Quantized: ...
@planned
@_MOE.public(positional=5)
def moe(x: _Operand, gate_up: Weight, down: Weight, experts: _Tensor, weights: _Tensor, **options: Any) -> Any:
    """A mixture-of-experts layer after routing: the weighted sum of each token's experts' MLPs.

    With `e = experts[t, j]`, token t's result is the sum over j, in fp32 and in that order, of
    `weights[t, j] · (activation(x[t] @ gate_up[e] + gate_up_bias[e]) @ down[e] + down_bias[e])`.

    Args:
        x: `[T, H]`, a float tensor or a `Quantized`.
        gate_up: `[E, H, 2I]`, or `[E, H, I]` under an elementwise activation: a float tensor, a `Quantized` or a
            `Quantized4`. Weights that are stored as `[E, 2I, H]` go in as `.mT`, or `.T` when quantized. E is at most
            1,024.
        down: `[E, I, H]`, likewise.
        experts: `[T, top_k]`, int32 or int64, with a top-k of at most 16. An expert of −1, or one equal to the number
            of experts, adds nothing.
        weights: `[T, top_k]`, any float.
        activation: Any that `gemm` takes, except None.
        gate_up_bias: `[E, 2I]`, or `[E, I]`.
        down_bias: `[E, H]`.
        inputs: Quantizes x, unless it is a `Quantized` already, and the hidden values. Without it, quantized weights
            meet 16-bit activations.
        expert_map: Each expert's index in these weights, or −1 if another rank has it.
        quant: Quantizes the sum.
        out: Receives the output, and sets its dtype. With `quant` it is a `Quantized`.
        out_dtype: By default x's. If x is quantized it is down's, and if that is too, bf16.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        `[T, H]`; with `quant`, a `Quantized` of that shape.

    >>> x, gate_up, down = torch.randn(5, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
    >>> moe(x, gate_up.mT, down.mT, *route(torch.randn(5, 8), 2)).shape
    torch.Size([5, 64])
    """
    if "activation" in options and options["activation"] is None:  # an operator would take it for the default
        raise TypeError("activation must be an octile.Gated or an elementwise activation, not None")
    return produce(_MOE, {"x": x, "gate_up": gate_up, "down": down, "experts": experts, "weights": weights, **options})[
        0
    ]
