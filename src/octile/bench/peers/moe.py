"""Routing and experts in plain PyTorch, on `grouped_mm` in bf16. They race where vLLM's kernels cannot."""

import functools
import itertools

import torch
from torch.nn import functional

from octile.bench.harness import experts, grouped, routing
from octile.bench.harness.suite import Peer

_GROUPING_GENERATIONS = 9, 10  # of GPUs. On others `grouped_mm` reads the groups' ends on the host


def _require_grouped_mm(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in _GROUPING_GENERATIONS:
        raise RuntimeError("on this GPU, PyTorch's grouped_mm cannot be captured in a CUDA graph")


def _grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return functional.grouped_mm(rows, matrices.mT, offs=ends)


def _layer(inputs: experts.Inputs) -> Peer:
    _require_grouped_mm(inputs.x.device)
    layer = inputs.weights.layer

    def call() -> torch.Tensor:
        choices = experts.top_experts(inputs.logits, layer.top_k) if layer.includes_routing else inputs.choices
        return experts.plain_layer(inputs.weights, inputs.x, choices, _grouped_mm)

    return Peer(call)


def _grouped(inputs: grouped.Inputs) -> Peer:
    """It has no masked layout, so it always gets the groups back to back."""
    _require_grouped_mm(inputs.a.device)
    values, ends = inputs.packed(experts.DTYPE)
    call = functools.partial(_grouped_mm, values, inputs.weights.in_bf16, ends)
    return Peer(call, inputs.check([0, *itertools.accumulate(inputs.lengths)]))


def _route(inputs: routing.Inputs) -> Peer:
    router, bias = inputs.router, inputs.bias
    if bias is None:
        return Peer(functools.partial(experts.top_experts, inputs.logits, router.top_k))

    def call() -> routing.Choices:
        scores = inputs.logits.sigmoid() if router.scoring == "sigmoid" else functional.softplus(inputs.logits).sqrt()
        keys = scores + bias
        if router.groups is not None:
            count, kept = router.groups
            runs = keys.unflatten(1, (count, -1))
            dropped = runs.topk(2)[0].sum(2).topk(count - kept, largest=False)[1]
            runs.scatter_(1, dropped[..., None].expand(-1, -1, runs.shape[2]), -torch.inf)
        chosen = keys.topk(router.top_k)[1]
        weights = scores.gather(1, chosen)
        return chosen, weights * (router.scale / weights.sum(1, keepdim=True))

    return Peer(call)


PLAIN_LAYER: experts.OptionalPeers = {"PyTorch bf16": _layer}
PLAIN_GROUPED: grouped.OptionalPeers = {"PyTorch bf16": _grouped}
PLAIN_ROUTE: routing.OptionalPeers = {"PyTorch": _route}
