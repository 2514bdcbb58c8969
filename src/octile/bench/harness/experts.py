"""A mixture-of-experts layer as a benchmark case: its shape, its weights, its routing and its check."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch.nn import functional

from octile import Gated, Quant, Quantized, Quantized4, moe, route
from octile.bench.harness.gemm import BLOCK, TOLERANCES, dequantized
from octile.bench.harness.numerics import row_error
from octile.bench.harness.routing import Choices, Load, random_logits
from octile.bench.harness.suite import Case, Peer, Trial, bound
from octile.operands.scale_grid import count_blocks

Format = Literal["bf16", "fp8", "mxfp4"]  # fp8 has 128 × 128 blocks of weights, and 1 × 128 of activations
Weight = torch.Tensor | Quantized | Quantized4
GroupedProduct = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # as `product_of_each`

DTYPE, FP8 = torch.bfloat16, torch.float8_e4m3fn
HASTE = 2

_FP8_TOLERANCE = 0.1  # the reference does not round x and the hidden values to e4m3, which gives about 0.05
_BITS = {"bf16": 16, "fp8": 8, "mxfp4": 4}
_CODE_SPREAD = 40
_E2M1_SPREAD = 2.9  # the RMS of its sixteen values
_MXFP4_GROUP, _MXFP4_ONE = 32, 127  # the exponent byte of a scale of 1
_BIAS_SPREAD = 0.2
_WEIGHTS_SEED = 1
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Layer:
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int
    gate: Gated = field(default_factory=Gated)
    has_biases: bool = False
    format: Format = "bf16"

    @property
    def parameters_each(self) -> int:
        return 3 * self.hidden * self.width

    @property
    def includes_routing(self) -> bool:
        """Whether a race starts from the logits. The peer for MXFP4 chooses and sorts in the same kernels."""
        return self.format == "mxfp4"

    @property
    def tolerance(self) -> float:
        return _FP8_TOLERANCE if self.format == "fp8" else TOLERANCES["exact"]


@dataclass(frozen=True, eq=False)
class Weights:
    """Stored as `[E, 2I, H]` and `[E, H, I]`, with fp32 biases under MXFP4 and otherwise bf16 ones."""

    layer: Layer
    gate_up: Weight
    down: Weight
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    @functools.cached_property
    def in_bf16(self) -> tuple[torch.Tensor, torch.Tensor]:
        return matrices_in_bf16(self.gate_up), matrices_in_bf16(self.down)


@dataclass(frozen=True, eq=False)
class Inputs:
    weights: Weights
    x: torch.Tensor
    logits: torch.Tensor
    choices: Choices  # those that the logits lead to

    @functools.cached_property
    def expected(self) -> torch.Tensor:
        return plain_layer(self.weights, self.x.float(), self.choices, product_of_each)

    def error(self, out: torch.Tensor) -> float:
        """Return the largest relative error of a token."""
        return float(row_error(out, self.expected))


OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]


def layer_case(layer: Layer, tokens: int, load: Load, optional: OptionalPeers, fallback: OptionalPeers) -> Case:
    """Return the case that races `moe`. Its trials share the weights, and take turns at the experts."""

    def rotation(device: torch.device, sets: int) -> list[Trial]:
        weights = random_weights(layer, device)
        trials = []
        for logits in _on_other_experts(random_logits(tokens, layer.experts, load, device).to(DTYPE), layer, sets):
            x = torch.randn(tokens, layer.hidden, dtype=DTYPE, device=device)
            inputs = Inputs(weights, x, logits, top_experts(logits, layer.top_k))
            ours = functools.partial(_in_octile, inputs)
            peers = bound(optional, inputs), bound(fallback, inputs)
            trials.append(Trial(ours, {}, inputs.error, optional_peers=peers[0], fallback_peers=peers[1]))
        return trials

    least_read = layer.top_k * layer.parameters_each * _BITS[layer.format] // 8 + tokens * layer.hidden * DTYPE.itemsize
    return Case(
        f"{layer.name}, {tokens}, {load}",
        2 * tokens * layer.top_k * layer.parameters_each,
        least_read,
        layer.tolerance,
        lambda device: rotation(device, 1)[0],
        rotation=rotation,
        haste=HASTE,
    )


def _in_octile(inputs: Inputs) -> torch.Tensor:
    weights, layer = inputs.weights, inputs.weights.layer
    gate_up, down = (each.mT if isinstance(each, torch.Tensor) else each.T for each in (weights.gate_up, weights.down))
    choices = route(inputs.logits, layer.top_k) if layer.includes_routing else inputs.choices
    return moe(
        inputs.x,
        gate_up,
        down,
        *choices,
        activation=layer.gate,
        gate_up_bias=weights.gate_up_bias,
        down_bias=weights.down_bias,
        inputs=Quant(FP8, group=BLOCK) if layer.format == "fp8" else None,
    )


def top_experts(logits: torch.Tensor, top_k: int) -> Choices:
    best, experts = logits.topk(top_k)
    return experts.int(), best.softmax(1, torch.float32)


def _on_other_experts(logits: torch.Tensor, layer: Layer, sets: int) -> list[torch.Tensor]:
    """Return one routing several times, with its experts renamed so that none is used again before all have been.

    A few tokens read only a few experts' weights, which L2 would otherwise keep from one call to the next.
    """
    if sets == 1:
        return [logits]
    in_use = logits.new_zeros(layer.experts, dtype=torch.int64).index_fill_(0, logits.topk(layer.top_k)[1].flatten(), 1)
    used_first, shuffle = in_use.argsort(descending=True), torch.randperm(layer.experts, device=logits.device)
    return [logits[:, used_first[(shuffle - turn * in_use.sum()) % layer.experts]] for turn in range(sets)]


@functools.lru_cache(maxsize=2)  # a layer's cases follow each other, and one peer has a wider layer of its own
def random_weights(layer: Layer, device: torch.device) -> Weights:
    """Return weights under which each GEMM's sums have a spread near that of its inputs."""
    shapes = (layer.experts, 2 * layer.width, layer.hidden), (layer.experts, layer.hidden, layer.width)
    bias_dtype = torch.float32 if layer.format == "mxfp4" else DTYPE
    with own_seed(device):
        biases = (
            torch.randn(shape[:2], dtype=bias_dtype, device=device) * _BIAS_SPREAD if layer.has_biases else None
            for shape in shapes
        )
        gate_up, down = (random_matrices(shape, layer.format, device) for shape in shapes)
        return Weights(layer, gate_up, down, *biases)


@contextlib.contextmanager
def own_seed(device: torch.device) -> Iterator[None]:
    """For weights that several cases share. Each case starts from one seed, so its tokens would repeat their values."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(_WEIGHTS_SEED)
        yield


def padded_to_blocks(inputs: Inputs) -> Inputs:
    """Return the same tokens and routing on other weights, whose width is rounded up to whole blocks."""
    layer = inputs.weights.layer
    wider = replace(layer, width=count_blocks(layer.width, BLOCK) * BLOCK)
    return replace(inputs, weights=random_weights(wider, inputs.x.device))


def random_matrices(shape: tuple[int, int, int], format: Format, device: torch.device) -> Weight:
    """Return `[E, N, K]` with a spread near 1 / √K. Codes are drawn directly, which spares a copy in fp32."""
    count, n, k = shape
    if format == "bf16":
        return torch.empty(shape, dtype=DTYPE, device=device).normal_(std=k**-0.5)
    if format == "fp8":
        return random_blocks(shape, BLOCK, k**-0.5, device)
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=device)
    exponent = _MXFP4_ONE + math.floor(math.log2(k**-0.5 / _E2M1_SPREAD))
    scale = draw(exponent, exponent + 2, (count, n, k // _MXFP4_GROUP))
    return Quantized4(draw(256, (count, n, k // 2)), scale, format=format)


def random_blocks(shape: tuple[int, ...], block_rows: int, spread: float, device: torch.device) -> Quantized:
    """Return e4m3 codes with a scale for each block of `block_rows` × 128."""
    codes = torch.empty(shape, dtype=DTYPE, device=device).normal_(std=_CODE_SPREAD).to(FP8)
    grid = *shape[:-2], count_blocks(shape[-2], block_rows), count_blocks(shape[-1], BLOCK)
    return Quantized(codes, (0.5 + torch.rand(grid, device=device)) * (spread / _CODE_SPREAD), (block_rows, BLOCK))


def matrices_in_bf16(weight: Weight) -> torch.Tensor:
    """Dequantize `[E, N, K]` one expert at a time, since the temporaries of all would take tens of gigabytes."""
    if isinstance(weight, torch.Tensor):
        return weight
    return torch.stack([dequantized(weight[expert], DTYPE) for expert in range(weight.shape[0])])


def product_of_each(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiply each run of rows, up to its entry of `ends`, by its `[N, K]` matrix, in the rows' dtype."""
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run @ matrix.to(run.dtype).T for run, matrix in zip(runs, matrices, strict=True) if len(run)])


def plain_layer(weights: Weights, x: torch.Tensor, choices: Choices, multiply: GroupedProduct) -> torch.Tensor:
    """Compute the layer in PyTorch, in x's dtype, on a copy of the tokens that is sorted by expert."""
    layer, (chosen, shares) = weights.layer, choices
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(layer.experts, device=x.device), right=True, out_int32=True)

    def linear(rows: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        sums = multiply(rows, matrices, ends)
        return sums if bias is None else sums.add_(bias[experts])

    gate_up, down = weights.in_bf16
    hidden = _gated(linear(x[order // layer.top_k], gate_up, weights.gate_up_bias), layer.gate)
    results = linear(hidden, down, weights.down_bias)
    by_token = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
    return (shares[:, None].to(x.dtype) @ by_token)[:, 0]


def _gated(sums: torch.Tensor, gate: Gated) -> torch.Tensor:
    gates, ups = (sums[:, ::2], sums[:, 1::2]) if gate.interleaved else sums.chunk(2, 1)
    function = _FUNCTIONS[gate.function]
    if gate.limit is not None:
        gates, ups = gates.clamp(max=gate.limit), ups.clamp(-gate.limit, gate.limit)
    if (gate.alpha, gate.shift) == (1, 0):  # the PyTorch peer is not made to run kernels that change nothing
        return function(gates) * ups
    return function(gates * gate.alpha) / gate.alpha * (ups + gate.shift)
