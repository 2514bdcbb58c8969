"""The built-in activations and gating, on fp32 or fp64 values."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.arguments import Activation
from octile.kernels.common.types import Constexpr
from octile.runtime.arguments import Const, constants

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_LIMIT = tl.constexpr(0.0)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """x · Φ(x) is relu(x) − |x| · Φ(−|x|), and log₂ Φ(−|x|) is nearly a polynomial.

    This minimax fit is within 1.3e-7, which is as close as fp32's own `erf` comes, in a third of the instructions.
    """
    if x.dtype == tl.float64:
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        a = tl.minimum(tl.abs(x), 10.0)
        high = 7.8856795e-3 + a * (-7.11013868e-4 + a * 2.65736291e-5)
        log_tail = -1 + a * (-1.15112768 + a * (-0.459001825 + a * (-0.053105221 + a * high)))
        return relu(x) - a * tl.exp2(log_tail)


@triton.jit
def _gelu_logit(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """FACTOR times 2u, where u is the argument of GELU's tanh: (1 + tanh u) / 2 is the sigmoid of 2u."""
    return x * (FACTOR * 1.5957691216057308) * (1 + 0.044715 * x * x)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(_gelu_logit(x, -1)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


BY_NAME = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}


# --- Gating.


@triton.jit
def _over_one_plus_exp2(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x / (1 + 2^exponent), within a few ulps, in five instructions.

    `exp` and `/` each test and rescale for extreme values, which doubles that. `exp2` and `rsqrt` are single
    instructions on every GPU, and Triton has no such reciprocal.
    """
    root = tl.rsqrt(1 + tl.exp2(exponent))
    return x * root * root


@triton.jit
def silu_gate(x: tl.tensor) -> tl.tensor:
    return _over_one_plus_exp2(x, x * -_LOG2_E)


@triton.jit
def gelu_tanh_gate(x: tl.tensor) -> tl.tensor:
    return _over_one_plus_exp2(x, _gelu_logit(x, -_LOG2_E))


_GATES = BY_NAME | {"silu": silu_gate, "gelu_tanh": gelu_tanh_gate}


class Gating(NamedTuple):
    run: Constexpr[int]  # a tile's columns alternate between so many gates and their ups
    limit: Constexpr[float]
    alpha: Constexpr[float]
    shift: Constexpr[float]


def function_of(activation: Activation | None) -> Const | None:
    """An activation's elementwise function, as a kernel's argument."""
    if activation is None:
        return None
    return Const(activation.kernel or (BY_NAME if activation.gate is None else _GATES)[activation.name])


def gating_of(activation: Activation | None, run: int) -> Gating | tuple[()]:
    if activation is None or (gate := activation.gate) is None:
        return ()
    return Gating(*constants((run, gate.limit or _NO_LIMIT.value, gate.alpha, gate.shift)))


@triton.jit
def _gated(x: tl.tensor, function: tl.constexpr, gating: Gating) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    PAIRS: tl.constexpr = x.shape[1] // 2
    if gating.run > 1:
        x = x.reshape([ROWS, PAIRS // gating.run, 2, gating.run]).permute(0, 1, 3, 2)
    gate, up = x.reshape([ROWS, PAIRS, 2]).split()
    if gating.limit != _NO_LIMIT:
        limit = tl.cast(1, x.dtype) * gating.limit  # `minimum` would round a plain number to fp32
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    if gating.shift != 0:
        up += gating.shift
    return function(gate * gating.alpha) * (1 / gating.alpha) * up  # an alpha of 1 compiles out


@triton.jit
def activate(x: tl.tensor, function: tl.constexpr, gating: Gating) -> tl.tensor:
    """Apply the activation, if there is one, to a matrix. Gating halves its columns."""
    if len(gating) > 0:
        x = _gated(x, function, gating)
    elif function is not None:
        x = function(x)
    return x
