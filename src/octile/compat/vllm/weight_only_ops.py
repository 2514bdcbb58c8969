"""A layer with quantized weights and 16-bit inputs, as one operator in vLLM's graphs; `linear_ops` says why.

An operator takes only tensors and constants, so the weight crosses it as its *fields*, which are the arguments that
stand for it in `gemm`'s own operator. Nothing here knows what they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

import octile
from octile import Gated, Quantized, Quantized4
from octile.ops.core.library import define
from octile.ops.core.plan_cache import planned
from octile.ops.core.schema import Schema

_SWIGLU = Gated()  # it reads the gates and ups in the checkpoint's order, so no weight is rearranged for it


class _Weight(NamedTuple):
    b: Quantized | Quantized4  # [K, N]


_WEIGHT = Schema("weight_only", _Weight)


def fields_of(weight: Quantized | Quantized4) -> list[Any]:
    """Return the tensors and constants that stand for an `[N, K]` weight. The tensors are the weight's own."""
    return _WEIGHT.flatten({"b": weight.T})


def _b(fields: Sequence[Any]) -> Any:
    return _WEIGHT.keywords([*fields, *[None] * (_WEIGHT.length - len(fields))])["b"]  # PyTorch drops trailing Nones


def weight_only(x: Tensor, bias: Tensor | None, may_gate: bool, *fields: Any) -> Tensor:
    """Return the layer's output, `[tokens, N]`. `may_gate` tells `fusion` that `weight_only_swiglu` is warmed up."""
    return octile.gemm(x.contiguous(), _b(fields), bias=bias)  # other strides could need a kernel that is not loaded


def weight_only_swiglu(x: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    """Return SwiGLU over the layer's output, `[tokens, N / 2]`."""
    return octile.gemm(x.contiguous(), _b(fields), bias=bias, activation=_SWIGLU)


def _fake(x: Tensor, bias: Tensor | None, may_gate: bool, *fields: Any) -> Tensor:
    return x.new_empty(x.shape[0], _b(fields).shape[1])


def _fake_swiglu(x: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    return x.new_empty(x.shape[0], _b(fields).shape[1] // 2)


_FIELDS = _WEIGHT.text(writes=False)
WEIGHT_ONLY = define(
    f"_vllm_weight_only(Tensor x, Tensor? bias, bool may_gate, {_FIELDS}) -> Tensor", planned(weight_only), _fake
)
WEIGHT_ONLY_SWIGLU = define(
    f"_vllm_weight_only_swiglu(Tensor x, Tensor? bias, {_FIELDS}) -> Tensor", planned(weight_only_swiglu), _fake_swiglu
)
