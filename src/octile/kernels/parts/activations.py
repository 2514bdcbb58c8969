"""The built-in activations, on fp32 or fp64 values."""

import triton
import triton.language as tl


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # `maximum` would turn NaN into 0


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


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
