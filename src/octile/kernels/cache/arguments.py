"""A checked write to a paged cache, in the one form that every back end reads. Tensors have any strides."""

from typing import NamedTuple

import torch

from octile.operands.latent_tensors import LatentTensors


class Rotation(NamedTuple):
    """A checked `Rotary`."""

    cos: torch.Tensor  # [positions, pairs]
    sin: torch.Tensor
    positions: torch.Tensor | None  # [tokens]
    interleaved: bool

    @property
    def width(self) -> int:
        """How many of a head's values turn."""
        return 2 * self.cos.shape[1]

    def last_values(self, x: torch.Tensor) -> torch.Tensor:
        """A view of the part of `[tokens, heads, dim]` that turns on its way to a latent cache."""
        first = x.storage_offset() + (x.shape[2] - self.width) * x.stride(2)
        return x.as_strided((*x.shape[:2], self.width), x.stride(), first)


class RotateArgs(NamedTuple):
    x: torch.Tensor  # [tokens, heads, dim]
    out: torch.Tensor  # of x's shape. Without a norm it may be x
    rotation: Rotation
    norm_weight: torch.Tensor | None = None  # [dim], of an RMS norm of each head that comes first
    norm_eps: float = 0.0


class Entries(NamedTuple):
    """New keys or new values, and where they go. Codes have one of the two scales."""

    x: torch.Tensor  # [tokens, heads, dim]
    pages: torch.Tensor  # [pages, heads, panels, page size, dim / panels]
    token_scale: torch.Tensor | None  # [pages, heads, page size], to write
    static_scale: torch.Tensor | float | None  # a tensor is [heads, dim], broadcast by strides of 0


class WriteArgs(NamedTuple):
    k: Entries
    v: Entries
    slots: torch.Tensor  # [tokens]
    rotation: Rotation | None
    q: torch.Tensor | None  # [tokens, heads, dim], to rotate in place
    hadamard: bool  # K, after its rotation, and V are transformed before they are quantized

    @property
    def capacity(self) -> int:
        """The cache's slots."""
        return self.k.pages.shape[0] * self.k.pages.shape[3]


class LatentWriteArgs(NamedTuple):
    cache: LatentTensors
    x: torch.Tensor  # [tokens, 1, dim]
    slots: torch.Tensor  # [tokens]
    rotation: Rotation | None  # of the last values of x and of q
    q: torch.Tensor | None  # [tokens, heads, any size], to rotate in place

    @property
    def capacity(self) -> int:
        """The cache's slots."""
        return self.cache.kv.shape[0] * self.cache.kv.shape[1]
