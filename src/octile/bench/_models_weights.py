"""Random weights for a network, made on its device, in floats for the peer and in 8 bits for us."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from octile.models._quantizing import quantize_sites
from octile.models._weights import Weights

_Network = TypeVar("_Network")


class _RandomWeights(Weights):
    def stored(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.tensors:
            values = torch.randn(shape, dtype=self.dtype, device=self.device)
            if len(shape) == 2:  # each layer adds less than the residual holds, as a trained one does
                self.tensors[name] = values.mul_(0.7 * shape[1] ** -0.5)
            else:
                self.tensors[name] = values.mul_(0.05).add_(name.endswith("weight"))
        return self.tensors[name]


def random_network(
    build: Callable[[Weights], _Network], shape: Any, codes: torch.dtype, dtype: torch.dtype, device: torch.device
) -> tuple[_Network, dict[str, torch.Tensor]]:
    """Return the network in 8 bits, and its float tensors.

    It is smoothed wherever that takes work at run time, so it runs the kernels of a calibrated one.
    """
    weights = _RandomWeights({}, device, dtype)
    build(weights)
    floats, sites = dict(weights.tensors), shape.sites()
    maxima = {site: torch.ones(site.inputs, device=device) for site in sites if site.source is None}
    quantize_sites(weights, sites, codes, maxima)
    return build(weights), floats
