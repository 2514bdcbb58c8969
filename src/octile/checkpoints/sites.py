"""Where a checkpoint keeps the weights of one GEMM, or of one layer's experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# What checkpoints call an expert's gate, up and down matrices.
EXPERT_NAMES, MIXTRAL_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Site(NamedTuple):
    """Linear layers of a checkpoint that read the same input, and so run as one GEMM."""

    names: tuple[str, ...]
    outputs: tuple[int, ...]
    inputs: int
    bias: bool = True
    interleaved: bool = False  # their rows alternate, as SwiGLU takes them
    smoothed: bool = True  # by calibration
    source: str | None = None  # the module whose outputs can absorb this input's smoothing factors
    shared_heads: tuple[int, int] = (1, 1)  # how many heads in a row read one head of `source`, and a head's size

    @property
    def layers(self) -> list[tuple[str, int]]:
        """Each layer's name, and its number of rows."""
        return list(zip(self.names, self.outputs, strict=True))

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Join a tensor of each layer along its rows."""
        if len(parts) == 1:
            return parts[0]
        return torch.stack(list(parts), dim=1).flatten(0, 1) if self.interleaved else torch.cat(list(parts))

    def parts(self, joined: Tensor) -> Sequence[Tensor]:
        """Return views that undo `joined`."""
        return joined.unflatten(0, (-1, len(self.names))).unbind(1) if self.interleaved else joined.split(self.outputs)


class ExpertsSite(NamedTuple):
    """A layer's gated experts.

    A checkpoint holds three linear layers for each of them, or else two stacks, `gate_up_proj` and `down_proj`.
    """

    name: str
    experts: int
    hidden: int
    width: int
    bias: bool = False
    names: tuple[str, ...] = EXPERT_NAMES
    transposed: bool = False  # float stacks are `[E, K, N]`
    interleaved: bool = False  # in a stack, gates and ups alternate

    @property
    def stacks(self) -> list[tuple[str, int, int]]:
        """Each stack's name, and the N and K of its matrices."""
        return [
            (f"{self.name}.gate_up_proj", 2 * self.width, self.hidden),
            (f"{self.name}.down_proj", self.hidden, self.width),
        ]

    def sites(self, expert: int) -> tuple[Site, Site]:
        """Return the two GEMMs of one expert."""
        gate, up, down = (f"{self.name}.{expert}.{name}" for name in self.names)
        return (
            Site((gate, up), (self.width, self.width), self.hidden, self.bias, smoothed=False),
            Site((down,), (self.hidden,), self.width, self.bias, smoothed=False),
        )


def linear_sites(sites: Sequence[Site | ExpertsSite]) -> list[Site]:
    """Return the sites, with one expert's in place of each layer's experts."""
    return [each for site in sites for each in (site.sites(0) if isinstance(site, ExpertsSite) else [site])]
