"""A decoder's layers, for prefill and decode alike. Each is an attention block and an MLP block."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from octile import Rotary
from octile.checkpoints.reader import Weights
from octile.checkpoints.sites import ExpertsSite, Site
from octile.models._attention_blocks import CacheFormat, GroupedShape, LatentShape
from octile.models._blocks import Parts, Residual
from octile.models._mlp_blocks import DenseShape, SparseShape
from octile.models._pages import Step
from octile.models._projection import Projection


class LayerShape(NamedTuple):
    attention: GroupedShape | LatentShape
    mlp: DenseShape | SparseShape


class Rotation(NamedTuple):
    """The rotary embedding."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # of its cosines and sines
    interleaved: bool = False


@dataclass(frozen=True)
class StackShape:
    layers: tuple[LayerShape, ...]
    width: int
    positions: int
    rotation: Rotation
    eps: float = 1e-5
    unused_layers: int = 0  # that the checkpoint may hold after these, for speculative decoding

    def layer_name(self, index: int) -> str:
        return f"model.layers.{index}"

    def sites(self) -> list[Site | ExpertsSite]:
        blocks = ((self.layer_name(index), block) for index, layer in enumerate(self.layers) for block in layer)
        return [site for name, block in blocks for site in block.sites(name, self.width)]


class Stack:
    def __init__(self, shape: StackShape, weights: Weights, cache: CacheFormat) -> None:
        sites = (site for site in shape.sites() if isinstance(site, Site))
        self.shape = shape
        self.projections = {site: Projection.of(weights.matrix(site), weights.dtype) for site in sites}
        parts, names = (
            Parts(weights, self.projections, shape.width, shape.eps),
            map(shape.layer_name, itertools.count()),
        )
        self._layers: list[tuple[Any, Any]] = [
            (attention.build(name, parts, cache), mlp.build(name, parts))
            for (attention, mlp), name in zip(shape.layers, names, strict=False)
        ]
        self._final_norm = parts.norm("model.norm")
        positions = torch.arange(shape.positions, dtype=torch.float32, device=weights.device)
        angles = torch.outer(positions, positions.new_tensor(shape.rotation.frequencies))
        self._rotary_tables = angles.cos() * shape.rotation.amplitude, angles.sin() * shape.rotation.amplitude

    def empty_caches(self, pages: int) -> list[Any]:
        return [attention.empty_cache(pages) for attention, _ in self._layers]

    def __call__(self, embedded: torch.Tensor, step: Step) -> torch.Tensor:
        """From `[tokens, width]` to the same, after the final norm. The tokens' keys and values join the caches."""
        rotary = Rotary(*self._rotary_tables, step.positions, self.shape.rotation.interleaved)
        stream = Residual(embedded)
        for (attention, mlp), cache in zip(self._layers, step.caches, strict=True):
            stream = mlp(attention(stream, cache, rotary, step))
        result: torch.Tensor = self._final_norm(stream)[0]
        return result
