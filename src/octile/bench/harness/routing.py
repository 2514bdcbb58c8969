"""Tokens' choices of experts: how they are drawn, and `route` as a benchmark case."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from octile import route
from octile.bench.harness.suite import Case, Peer, Trial, bound

Load = Literal["even", "skewed"]
Choices = tuple[torch.Tensor, torch.Tensor]  # experts and their weights, both [tokens, top_k]

_TOLERANCE = 1e-3  # an approximate exponential may give 1e-4, and one wrong expert gives about 0.1
_BIAS_SPREAD = 0.05
_NUDGE = 1e-4  # a choice that so small a change of the bias turns may be decided by rounding


def popularity(count: int, load: Load, device: torch.device) -> torch.Tensor:
    """Return how much each expert is in demand. A skewed load follows Zipf's law, with the experts in random order."""
    if load == "even":
        return torch.ones(count, device=device)
    return 1 / (1 + torch.randperm(count, device=device))


def random_logits(tokens: int, count: int, load: Load, device: torch.device) -> torch.Tensor:
    """Return fp32 `[tokens, count]`, whose best experts are drawn by `popularity` without replacement.

    A token's logits are quantiles of a normal distribution, so the best ones differ even in bf16, and no contender's
    way of breaking ties matters.
    """
    arrivals = torch.empty(tokens, count, device=device).exponential_() / popularity(count, load, device)
    best_first = -torch.special.ndtri((torch.arange(count, device=device) + 0.5) / count)
    spreads = 0.5 + torch.rand(tokens, 1, device=device) / 2
    return torch.empty_like(arrivals).scatter_(1, arrivals.argsort(1), best_first * spreads)


@dataclass(frozen=True)
class Router:
    """A model's arguments to `route`. One that has a bias has fp32 logits, and the others bf16."""

    name: str
    experts: int
    top_k: int
    scoring: str = "softmax"
    has_bias: bool = False
    groups: tuple[int, int] | None = None
    scale: float = 1.0

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None, backend: str | None = None) -> Choices:
        return route(
            logits, self.top_k, scoring=self.scoring, bias=bias, groups=self.groups, scale=self.scale, backend=backend
        )


@dataclass(frozen=True)
class Inputs:
    router: Router
    logits: torch.Tensor
    bias: torch.Tensor | None


OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]


def route_case(router: Router, tokens: int, optional: OptionalPeers, fallback: OptionalPeers) -> Case:
    """Return the case that races `route`. Its logits stay in L2, where the GEMM before it leaves them in a model."""
    dtype = torch.float32 if router.has_bias else torch.bfloat16

    def prepare(device: torch.device) -> Trial:
        bias = torch.randn(router.experts, device=device) * _BIAS_SPREAD if router.has_bias else None
        inputs = Inputs(router, random_logits(tokens, router.experts, "even", device).to(dtype), bias)
        return Trial(
            ours=functools.partial(router, inputs.logits, bias),
            peers={},
            error=functools.partial(_error, inputs),
            optional_peers=bound(optional, inputs),
            fallback_peers=bound(fallback, inputs),
        )

    size = tokens * router.experts * dtype.itemsize
    return Case(f"{router.name}, {tokens}", size, size, _TOLERANCE, prepare, rotation=lambda on, _: [prepare(on)])


def _error(inputs: Inputs, choices: Choices) -> float:
    """Return the largest relative error of a token's weights. Its experts may come in any order."""
    router, logits, bias = inputs.router, inputs.logits, inputs.bias

    def by_expert(experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits, dtype=torch.float32).scatter_add_(1, experts.long(), weights.float())

    expected = by_expert(*router(logits, bias, "reference"))
    errors = (by_expert(*choices) - expected).norm(dim=1) / expected.norm(dim=1)
    if bias is not None:
        nudge = _NUDGE * torch.randn_like(bias)
        above, below = (by_expert(*router(logits, bias + each, "reference")) > 0 for each in (nudge, -nudge))
        errors = errors.where((above == below).all(1), 0)
    return float(errors.max())
