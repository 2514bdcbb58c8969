"""The kinds of MLP in a decoder's layer. Each is a shape, which names its weights, and the block that it builds."""

from dataclasses import dataclass, field
from typing import Any

import torch

from octile import Gated, route
from octile.checkpoints.experts import read_experts
from octile.checkpoints.sites import EXPERT_NAMES, ExpertsSite, Site
from octile.models._blocks import Parts, Residual
from octile.models._projection import Activation, Mixture, Projection


def _swiglu_sites(name: str, width: int, mlp_width: int, bias: bool, norm: str | None) -> list[Site]:
    """`norm` is the one before it, if nothing else reads that, so that it can absorb smoothing factors."""
    gate, up, down = (f"{name}.{part}" for part in EXPERT_NAMES)
    return [
        Site((gate, up), (mlp_width, mlp_width), width, bias, interleaved=True, smoothed=bool(norm), source=norm),
        Site((down,), (width,), mlp_width, bias, source=up),
    ]


def _swiglu(gate_up: Projection, down: Projection, x: Activation, **epilogue: Any) -> torch.Tensor:
    result: torch.Tensor = down(gate_up.activated(x, gate_up.swiglu, down), **epilogue)
    return result


@dataclass(frozen=True)
class DenseShape:
    width: int
    bias: bool = False

    def sites(self, layer: str, width: int) -> list[Site]:
        return _swiglu_sites(f"{layer}.mlp", width, self.width, self.bias, f"{layer}.post_attention_layernorm")

    def build(self, layer: str, parts: Parts) -> "DenseMlp":
        return DenseMlp(self, layer, parts)


class DenseMlp:
    def __init__(self, shape: DenseShape, layer: str, parts: Parts) -> None:
        self._norm = parts.norm(f"{layer}.post_attention_layernorm")
        self._gate_up, self._down = (parts.projections[site] for site in shape.sites(layer, parts.width))

    def __call__(self, stream: Residual) -> Residual:
        x, hidden = self._norm(stream, self._gate_up.quant)
        return Residual(_swiglu(self._gate_up, self._down, x), hidden)


@dataclass(frozen=True)
class SparseShape:
    """A mixture of experts."""

    experts: int
    top_k: int
    width: int
    routing: dict[str, Any] = field(default_factory=dict)  # options of `route`
    corrected: bool = False  # the router has a bias for its choice alone
    activation: Gated = field(default_factory=Gated)
    bias: bool = False  # of the router and the experts
    shared_width: int = 0  # of an MLP that every token goes through as well
    module: str = "mlp"
    router: str = "gate"
    names: tuple[str, ...] = EXPERT_NAMES
    transposed: bool = False

    def sites(self, layer: str, width: int) -> list[Any]:
        """The experts, and any shared MLP's GEMMs. The router stays floats: an error there changes its choice."""
        name = f"{layer}.{self.module}"
        stacks = {"transposed": self.transposed, "interleaved": self.activation.interleaved}
        experts = ExpertsSite(f"{name}.experts", self.experts, width, self.width, self.bias, self.names, **stacks)
        shared = _swiglu_sites(f"{name}.shared_experts", width, self.shared_width, False, None)
        return [experts, *shared] if self.shared_width else [experts]

    def build(self, layer: str, parts: Parts) -> "SparseMlp":
        return SparseMlp(self, layer, parts)


class SparseMlp:
    def __init__(self, shape: SparseShape, layer: str, parts: Parts) -> None:
        weights, router = parts.weights, f"{layer}.{shape.module}.{shape.router}"
        experts, *shared = shape.sites(layer, parts.width)
        self._norm, self._top_k = parts.norm(f"{layer}.post_attention_layernorm"), shape.top_k
        matrix = weights.matrix(Site((router,), (shape.experts,), parts.width, shape.bias))
        self._router = Projection.of(matrix, torch.float32)
        correction = weights.floats(f"{router}.e_score_correction_bias", shape.experts) if shape.corrected else None
        self._routing: dict[str, Any] = shape.routing | {"bias": correction}
        self._mixture = Mixture(*read_experts(weights, experts), shape.activation)
        self._shared = [parts.projections[site] for site in shared]

    def __call__(self, stream: Residual) -> Residual:
        quant = self._mixture.gate_up.inputs
        kept = None if quant is None else torch.empty_like(stream.update)
        x, hidden = self._norm(stream, quant, kept)
        floats = x if kept is None else kept
        update = self._mixture(x, *route(self._router(floats), self._top_k, **self._routing), floats.dtype)
        if self._shared:
            update = _swiglu(self._shared[0], self._shared[1], floats, c=update)
        return Residual(update, hidden)
