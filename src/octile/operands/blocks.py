"""Which blocks of keys each block of queries sees."""

from dataclasses import dataclass
from typing import Any

import torch

from octile.operands import checks
from octile.operands.devices import moved

_SIZES = (64, 128)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block-sparse attention: a list of key blocks for each query block. Blocks count from a sequence's start.

    Attributes:
        indices: `[B or 1, H or 1, query blocks, n]`, int32 or int64, in any order. A list names a block at most once.
            A negative index, or one past the sequence's keys, names none.
        counts: `[B or 1, H or 1, query blocks]`, int32 or int64: how many of each list's first entries hold. By default
            all do.
        size: The queries, and the keys, in a block: 64 or 128.

    >>> diagonal = Blocks(torch.arange(3).view(1, 1, 3, 1), size=64)
    >>> q, k, v = torch.randn(3, 2, 192, 8, 64)
    >>> attention(q, k, v, blocks=diagonal).shape
    torch.Size([2, 192, 8, 64])
    """

    indices: torch.Tensor
    counts: torch.Tensor | None = None
    size: int = 128

    def __post_init__(self) -> None:
        checks.check_type("blocks.indices", self.indices, torch.Tensor, "a tensor")
        checks.check_dtype("blocks.indices", self.indices.dtype, checks.INDICES)
        if self.indices.ndim != 4:
            raise ValueError(
                f"blocks.indices must be [B or 1, H or 1, query blocks, n], but has shape {list(self.indices.shape)}"
            )
        checks.check_type("blocks.counts", self.counts, torch.Tensor, "a tensor", optional=True)
        if self.counts is not None:
            checks.check_dtype("blocks.counts", self.counts.dtype, checks.INDICES)
            checks.check_shape("blocks.counts", self.counts, self.indices.shape[:3])
        checks.check_choice("blocks.size", self.size, _SIZES)

    @staticmethod
    def from_mask(mask: torch.Tensor, size: int = 128) -> "Blocks":
        """List the true entries of a bool `[B or 1, H or 1, query blocks, key blocks]`, without waiting for the device.

        >>> blocks = Blocks.from_mask(torch.tensor([[[[False, True, True], [True, False, False]]]]))
        >>> blocks.indices.tolist(), blocks.counts.tolist()
        ([[[[1, 2, -1], [0, -1, -1]]]], [[[2, 1]]])
        """
        checks.check_type("mask", mask, torch.Tensor, "a tensor")
        checks.check_dtype("mask", mask.dtype, (torch.bool,))
        if mask.ndim != 4:
            raise ValueError(
                f"mask must be [B or 1, H or 1, query blocks, key blocks], but has shape {list(mask.shape)}"
            )
        listed, order = mask.to(torch.uint8).sort(dim=3, descending=True, stable=True)
        return Blocks(order.to(torch.int32).masked_fill(listed == 0, -1), mask.sum(3, dtype=torch.int32), size)

    def to(self, device: Any) -> "Blocks":
        """The same lists on another device. Tensors that are already there are not copied."""
        return moved(self, device)
