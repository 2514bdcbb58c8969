"""GEMM from its definition in fp64, with a bound on each value's error. It shares no code with Octile."""

from typing import NamedTuple

import torch

from support.four_bit import values_of
from support.machine import rounding_in_ulps

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
STEEPEST_SLOPE = 1.2  # of any activation; GELU's is 1.13


def silu(x):
    return x / (1 + (-x).exp())


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x / 2 * (1 + (x / 2**0.5).erf()),
    "gelu_tanh": lambda x: x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()),
    "silu": silu,
}


class Product(NamedTuple):
    exact: torch.Tensor
    slack: torch.Tensor  # how far a right kernel may be from it, the output's rounding included


def is_4bit(operand):
    return hasattr(operand, "unpack")


def codes(operand):
    if is_4bit(operand):
        return torch.empty(operand.shape, dtype=torch.uint8, device="meta")
    return operand if isinstance(operand, torch.Tensor) else operand.data


def real_values(operand):
    if isinstance(operand, torch.Tensor):
        return operand.double()
    if is_4bit(operand):
        return values_of(operand)
    scale = operand.scale.double() if isinstance(operand.scale, torch.Tensor) else operand.scale
    if operand.block is not None:
        for axis, size in zip((-2, -1), operand.block, strict=True):
            scale = scale.index_select(axis, torch.arange(operand.data.shape[axis], device=scale.device) // size)
    return operand.data.double() * scale


def to_panels(matrix, width):
    return torch.stack(matrix.split(width, dim=1))


def from_panels(panels):
    return torch.cat(panels.unbind(), dim=1)


def summing_error(a, b, fast):
    """Relative to the sum of the terms' magnitudes."""
    a_dtype, b_dtype = codes(a).dtype, codes(b).dtype
    if a_dtype == torch.float64:
        return 2**-48
    if a_dtype in FP8:  # tensor cores keep about 14 bits between promotions
        return 2**-8 if fast else 2**-9
    if a_dtype == torch.float32 and fast:  # TF32 cuts both factors to 11 bits
        return 2**-9
    if a_dtype != b_dtype:  # a weight times its scale may be rounded to a's dtype
        return torch.finfo(a_dtype).eps / 2
    return 2**-18


def activation_error(dtype):
    """Relative to the argument. A fast approximation will do if it is as fine as the output."""
    return max(torch.finfo(dtype if dtype.is_floating_point else torch.half).eps / 2, 2**-48)


def is_gated(activation):
    return activation == "swiglu" or hasattr(activation, "limit")


def result_columns(columns, activation):
    return columns // 2 if is_gated(activation) else columns


def gate(x, slack, dtype, function="silu", interleaved=True, limit=None, alpha=1.0, shift=0.0):
    half, limit = x.shape[-1] // 2, limit or torch.inf
    gates, ups = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    factor, factor_slack = activate(alpha * x[..., gates].clamp(max=limit), alpha * slack[..., gates], function, dtype)
    up = x[..., ups].clamp(-limit, limit) + shift
    up_slack = STEEPEST_SLOPE * (slack[..., ups] + activation_error(dtype) * (up.abs() + abs(shift)))
    return factor / alpha * up, (factor_slack * (up.abs() + up_slack) + up_slack * factor.abs()) / alpha


def activate(x, slack, activation, dtype):
    if is_gated(activation):
        return gate(x, slack, dtype, **({} if activation == "swiglu" else vars(activation)))
    function = activation[1] if isinstance(activation, tuple) else ACTIVATIONS[activation]
    if activation is not None:
        slack = STEEPEST_SLOPE * (slack + activation_error(dtype) * x.abs())
    return function(x), slack


def store(x, slack, dtype):
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        return x, slack + rounding_in_ulps(dtype) * limits.eps * (x.abs() + slack + limits.smallest_normal)
    limits = torch.iinfo(dtype)
    return x.clamp(limits.min, limits.max), slack + 0.5


def naive_gemm(
    a, b, c=None, *, out_dtype, alpha=1.0, beta=1.0, bias=None, activation=None, layout=None, precision="exact"
):
    left, right = real_values(a), real_values(b)
    if layout == "interleaved":
        left, right, c = from_panels(left), from_panels(right).T, None if c is None else from_panels(c)
    alpha, beta = float(alpha), float(beta)
    terms = [beta * c.double()] if c is not None and beta != 0 else []
    terms += [] if bias is None else [bias.double()]

    x = alpha * (left @ right) + sum(terms)
    slack = abs(alpha) * (left.abs() @ right.abs()) + sum(term.abs() for term in terms)
    plain_int8 = isinstance(a, torch.Tensor) and a.dtype == torch.int8
    is_exact_sum = plain_int8 and out_dtype == torch.int32 and alpha == 1 and not terms and activation is None
    slack *= 0 if is_exact_sum else summing_error(a, b, precision == "fast")

    product = store(*activate(x, slack, activation, out_dtype), out_dtype)
    return Product(*(to_panels(part, codes(a).shape[-1]) if layout else part for part in product))
