"""Random experts in each format, and the comparison of `moe` with its oracle."""

import torch

import octile
from support.four_bit import KINDS
from support.guards import poisoned_allocations
from support.machine import DEVICE
from support.moe_oracle import naive_moe
from support.tensors import randn


def quantized(*shape, dtype=torch.int8, block=None, size=1.0):
    """Values of about `size`, with a scale for each row or block."""
    *leading, rows, columns = shape
    grid = (rows, 1) if block is None else (-(-rows // block[0]), -(-columns // block[1]))
    scale = (0.5 + torch.rand(*leading, *grid, device=DEVICE)) * size / 30
    return octile.Quantized((randn(*shape) * 30).clamp(-127, 127).to(dtype), scale, block)


def expert_weights(kind, count, k, n):
    """`[count, k, n]`, stored with K last. `kind` is a dtype, the pair of one and a block, or a name in `KINDS`."""
    if kind in KINDS:
        return KINDS[kind].weight(count, n, k).T
    dtype, block = kind if isinstance(kind, tuple) else (kind, None)
    if dtype.itemsize == 1:
        return quantized(count, n, k, dtype=dtype, block=block, size=k**-0.5).T
    return (randn(count, n, k, dtype=dtype) * k**-0.5).mT


def layer(tokens=7, count=4, top_k=2, hidden=64, width=32, kind=torch.half, dtype=torch.half, activation=None):
    """The arguments of a call. A token may name an expert twice."""
    activation = activation or octile.Gated()
    columns = 2 * width if isinstance(activation, octile.Gated) else width
    return {
        "x": randn(tokens, hidden, dtype=dtype) * (hidden**-0.5 if kind in KINDS else 1),
        "gate_up": expert_weights(kind, count, hidden, columns),
        "down": expert_weights(kind, count, width, hidden),
        "experts": torch.randint(max(count, 1), (tokens, top_k), dtype=torch.int32, device=DEVICE),
        "weights": torch.rand(tokens, top_k, device=DEVICE) + 0.1,
        "activation": activation,
    }


def checked_moe(arguments, backend, **options):
    """Run a call, and hold each token's result against the oracle's."""
    with poisoned_allocations():
        result = octile.moe(**arguments, backend=backend, **options)
    exact = naive_moe(**arguments)
    assert result.shape == exact.shape
    errors = (result.double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
    # Weights, hidden values, each expert's result and the sum may each be rounded once.
    usual = worst = max(3 * torch.finfo(result.dtype).eps, 1e-5)
    if (inputs := arguments.get("inputs")) is not None:  # a few codes lie at a rounding boundary
        usual, worst = (usual, usual + 0.01) if inputs.dtype == torch.int8 else (usual + 0.01, 0.08)
    assert errors.max() <= worst, f"token {errors.argmax()} is off by {errors.max():.3g}"
    assert errors.median() <= usual
    return result
