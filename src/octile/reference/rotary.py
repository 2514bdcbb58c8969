"""The rotary position embedding, a block of tokens at a time."""

import math
from collections.abc import Iterator

import torch

from octile.operands.cache_call import Rotation

_BLOCK_ELEMENTS = 2**22


@torch.no_grad()
def rotate(x: torch.Tensor, out: torch.Tensor, rotation: Rotation) -> None:
    """Both are `[tokens, heads, dim]`, and `out` may be x."""
    for tokens in token_blocks(x):
        out[tokens] = rotated(x, tokens, rotation).to(out.dtype)


def token_blocks(x: torch.Tensor) -> Iterator[torch.Tensor]:
    step = max(_BLOCK_ELEMENTS // max(math.prod(x.shape[1:]), 1), 1)
    return iter(torch.arange(len(x), device=x.device).split(step))


def rotated(x: torch.Tensor, tokens: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
    """Some tokens of x, in the dtype that the reference computes in."""
    y = x[tokens].to(torch.promote_types(x.dtype, torch.float32))
    if rotation is None:
        return y
    rows = tokens if rotation.positions is None else rotation.positions[tokens].long().clamp(0, len(rotation.cos) - 1)
    cos, sin = (table[rows, None].to(y.dtype) for table in (rotation.cos, rotation.sin))
    turning = y[..., : rotation.width]
    first, second = (turning[..., 0::2], turning[..., 1::2]) if rotation.interleaved else turning.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return y
