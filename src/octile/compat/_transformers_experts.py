"""transformers' experts interface on `moe`, for float weights and for fp8 ones with block scales."""

from typing import Any

import torch

from octile import Quant, Quantized, moe
from octile.checkpoints.transformers_experts import Projection, checked_activation, read_projections
from octile.compat._autocast import autocast
from octile.operands.checks import FLOATS
from octile.operands.quantized import FP8
from octile.operands.scale_grid import count_blocks

_INPUT_GROUPS = (32, 64, 128)


def run_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The experts interface: `[T, H]` and each token's `[T, top_k]` choices in, and `[T, H]` of the same dtype out."""
    first, down = read_projections(module)
    try:
        activation = checked_activation(module, hidden_states.dtype)
        operands, inputs = _operands(module, hidden_states, first, down)
    except ValueError as error:
        raise ValueError(
            f'experts_implementation="octile" does not support {type(module).__name__}, because {error}; "eager" does'
        ) from error
    return moe(
        *operands,
        top_k_index,
        top_k_weights,
        activation=activation,
        gate_up_bias=first.bias,
        down_bias=down.bias,
        inputs=inputs,
        out_dtype=hidden_states.dtype,
    )


def _operands(
    module: Any, x: torch.Tensor, first: Projection, down: Projection
) -> tuple[tuple[Any, Any, Any], Quant | None]:
    """Return `moe`'s x, gate_up and down, and its `inputs`."""
    if first.weight.dtype in FLOATS:
        x, up_weight, down_weight = autocast(x, first.weight, down.weight)
        return (x, up_weight, down_weight) if module.is_transposed else (x, up_weight.mT, down_weight.mT), None
    block = _checked_block(module, first)
    operands = x, _in_blocks(module, first, block), _in_blocks(module, down, block)
    return operands, Quant(first.weight.dtype, group=block[1])


def _checked_block(module: Any, first: Projection) -> tuple[int, int]:
    if not hasattr(module, f"{first.name}_scale_inv") or module.is_transposed:
        raise ValueError(f"its weights are {first.weight.dtype}, in another format than transformers' fine-grained fp8")
    if first.weight.dtype not in FP8:
        raise ValueError("its weights are fp4, which kernels cannot read in place")
    if module.activation_scheme != "dynamic":
        raise ValueError(f"its `activation_scheme` is {module.activation_scheme!r}, and not 'dynamic'")
    if module.block_size is None or module.block_size[1] not in _INPUT_GROUPS:
        raise ValueError(f"its `block_size` is {module.block_size}, and not 32, 64 or 128 wide")
    return module.block_size[0], module.block_size[1]


def _in_blocks(module: Any, projection: Projection, block: tuple[int, int]) -> Quantized:
    """Despite its name, `scale_inv` multiplies the codes. It is fp32, or e8m0, which fp32 holds exactly."""
    name, weight = f"{projection.name}_scale_inv", projection.weight
    scale, (count, rows, depth) = getattr(module, name), weight.shape
    shape = count, count_blocks(rows, block[0]), count_blocks(depth, block[1])
    if scale.shape != shape or not scale.is_floating_point():
        raise ValueError(
            f"its `{name}` is {scale.dtype} {list(scale.shape)}, and not one float for each block, {list(shape)}"
        )
    return Quantized(weight, scale.float(), block).T
