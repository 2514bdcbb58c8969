"""What the two halves of a decoder's layer share. Each is a norm, and then attention or an MLP."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from octile import Quant, rms_norm
from octile.checkpoints.reader import Weights
from octile.checkpoints.sites import Site
from octile.models._projection import Projection


class Residual(NamedTuple):
    """The residual stream is `hidden + update`. The next norm does the adding."""

    update: torch.Tensor
    hidden: torch.Tensor | None = None


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float

    def __call__(self, stream: Residual, quant: Quant | None = None, keep: torch.Tensor | None = None) -> Any:
        """Return the norm as the next GEMM reads it, and the sum."""
        result = rms_norm(stream.update, self.weight, eps=self.eps, residual=stream.hidden, quant=quant, keep=keep)
        return (result, stream.update) if stream.hidden is None else result


class Parts(NamedTuple):
    """What a block is built from."""

    weights: Weights
    projections: Mapping[Site, Projection]
    width: int
    eps: float

    def norm(self, name: str, width: int | None = None, eps: float | None = None) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight", width or self.width), eps or self.eps)
