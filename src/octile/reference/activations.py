"""The built-in activations, by name, and the twins of custom ones."""

from collections.abc import Callable

import torch
from torch.nn import functional

from octile.operands.gemm_call import Activation

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x[..., 0::2]) * x[..., 1::2],
}


def activate(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    if activation.name in ACTIVATIONS:
        return ACTIVATIONS[activation.name](x)
    if activation.reference is None:
        raise ValueError(
            "activation is a bare @triton.jit function, which the reference cannot run; "
            "pass the pair (jit_function, torch_function)"
        )
    result = activation.reference(x)
    if not isinstance(result, torch.Tensor) or result.shape != x.shape:
        returned = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
        raise ValueError(f"activation must return a tensor of its argument's shape {list(x.shape)}, not {returned}")
    return result
