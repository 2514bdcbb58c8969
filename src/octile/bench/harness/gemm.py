"""A linear layer's GEMM as a benchmark case: its shape, its inputs and its check."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile import Quantized, Quantized4, gemm
from octile.bench.harness.suite import Case, Contender, Peer, Trial, Unit, bound
from octile.operands.scale_grid import count_blocks

_SAMPLED_ROWS = 64
TOLERANCES = {"exact": 0.015, "fast": 0.04}  # bf16's rounding gives about 0.003; losing 64 of 14,336 terms gives 0.07
_CODE_SPREAD = 40  # the codes' standard deviation: int8 saturates at about three of them
_LARGEST_SHARED_CODE = 120  # that both int8 and e4m3 hold
BLOCK = 128

Operand = torch.Tensor | Quantized


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m}×{self.n}×{self.k}"


@dataclass(frozen=True)
class Recipe:
    """How a layer is stored and multiplied. An 8-bit operand has a scale for each row, or for each block."""

    name: str
    activations: torch.dtype
    weights: torch.dtype | str  # or the name of a 4-bit format, in its default groups
    blocks: bool = False  # of 1 × 128 activations and 128 × 128 weights
    precision: str = "exact"
    fits_fp8: bool = False  # int8 codes are ones that e4m3 holds too, so that an fp8 peer computes the same result


@dataclass(frozen=True)
class Inputs:
    """`a` is `[M, K]`, and `b` is `[K, N]`: a transposed view of weights that are stored `[N, K]`."""

    recipe: Recipe
    a: Operand
    b: Operand | Quantized4


# Given the inputs, a peer converts them to what it takes and returns the call to time.
Peers = Mapping[str, Callable[[Inputs], Contender]]
OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]


def matmul_case(
    shape: Shape, recipe: Recipe, peers: Peers, unit: Unit = "TFLOP/s", optional: OptionalPeers | None = None
) -> Case:
    """Return the case that races Octile against `peers` on `shape`. In GB/s, all are credited with Octile's bytes."""
    m, n, k = shape

    def prepare(device: torch.device) -> Trial:
        inputs = random_inputs(shape, recipe, device)
        return Trial(
            ours=functools.partial(gemm, inputs.a, inputs.b, precision=recipe.precision),
            peers={name: peer(inputs) for name, peer in peers.items()},
            error=functools.partial(sampled_error, inputs),
            optional_peers=bound(optional or {}, inputs),
        )

    weight_bytes = n * k // 2 if isinstance(recipe.weights, str) else n * k * recipe.weights.itemsize
    input_bytes = m * k * recipe.activations.itemsize + weight_bytes
    work = shape.operations if unit == "TFLOP/s" else input_bytes + m * n * torch.bfloat16.itemsize
    return Case(f"{shape} {recipe.name}", work, input_bytes, TOLERANCES[recipe.precision], prepare)


def random_inputs(shape: Shape, recipe: Recipe, device: torch.device) -> Inputs:
    m, n, k = shape
    a = _random_operand(torch.randn(m, k, device=device), recipe.activations, recipe, block_rows=1)
    noise = torch.randn(n, k, device=device)
    if isinstance(recipe.weights, str):
        return Inputs(recipe, a, Quantized4.from_float(noise.to(recipe.activations), recipe.weights).T)
    return Inputs(recipe, a, _random_operand(noise, recipe.weights, recipe, block_rows=BLOCK).T)


def _random_operand(noise: torch.Tensor, dtype: torch.dtype, recipe: Recipe, block_rows: int) -> Operand:
    if dtype.itemsize > 1:
        return noise.to(dtype)
    codes = noise * _CODE_SPREAD
    if dtype == torch.int8:
        codes = codes.round().clamp(-128, 127)
    if recipe.fits_fp8:
        codes = codes.clamp(-_LARGEST_SHARED_CODE, _LARGEST_SHARED_CODE).to(torch.float8_e4m3fn).float()
    block = (block_rows, BLOCK) if recipe.blocks else None
    entries = (len(noise), 1) if block is None else tuple(map(count_blocks, noise.shape, block))
    return Quantized(codes.to(dtype), (0.5 + torch.rand(entries, device=noise.device)) / _CODE_SPREAD, block)


def dequantized(operand: Operand | Quantized4, dtype: torch.dtype) -> torch.Tensor:
    return operand.to(dtype) if isinstance(operand, torch.Tensor) else operand.dequantize(dtype)


def in_8_bits(inputs: Inputs) -> tuple[Quantized, Quantized]:
    """Return a and b, for a peer that takes only those."""
    assert isinstance(inputs.a, Quantized)
    assert isinstance(inputs.b, Quantized)
    return inputs.a, inputs.b


def sampled_product(a: Operand, b: Operand | Quantized4) -> tuple[torch.Tensor, torch.Tensor]:
    """Return rows spread evenly from the first to the last, and those rows of `a @ b` in fp32."""
    m = a.shape[0]
    rows = torch.linspace(0, m - 1, min(m, _SAMPLED_ROWS), device=a.device).round().long()
    return rows, dequantized(a, torch.float32)[rows] @ dequantized(b, torch.float32)


def sampled_error(inputs: Inputs, out: torch.Tensor) -> float:
    """Return the largest relative error of a row."""
    scaled = out.is_floating_point()  # torch._int_mm multiplies the codes and stops there
    operands = (inputs.a, inputs.b) if scaled else (in_8_bits(inputs)[0].data, in_8_bits(inputs)[1].data)
    rows, expected = sampled_product(*operands)
    return ((out[rows] - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
