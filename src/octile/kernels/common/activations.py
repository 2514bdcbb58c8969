"""The built-in activations, on fp32 or fp64 values."""

import triton
import triton.language as tl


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
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    return x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def swiglu(x: tl.tensor) -> tl.tensor:
    """Columns 2n and 2n + 1 are the gate and its partner."""
    gate, up = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
    return silu(gate) * up


BY_NAME = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu, "swiglu": swiglu}
