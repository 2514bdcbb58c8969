"""The rotary position embedding, and writing to a paged cache, a block of tokens at a time."""

import math
from collections.abc import Iterator

import torch

from octile.kernels.cache.arguments import Entries, Rotation, WriteArgs
from octile.ops.core.reference import encode, hadamard, row_scales

_BLOCK_ELEMENTS = 2**22


def write(args: WriteArgs) -> None:
    if args.q is not None and args.rotation is not None:
        rotate(args.q, args.q, args.rotation)
    for block in _token_blocks(args.k.x):
        slots = args.slots[block].long()
        kept = (slots >= 0) & (slots < args.capacity)
        _scatter(args.k, block[kept], slots[kept], args.rotation, args.hadamard)
        _scatter(args.v, block[kept], slots[kept], None, args.hadamard)


def _scatter(
    entries: Entries, tokens: torch.Tensor, slots: torch.Tensor, rotation: Rotation | None, transforms: bool
) -> None:
    _, _, panels, page_size, width = entries.pages.shape
    pages, offsets, dtype = slots // page_size, slots % page_size, entries.pages.dtype
    y, scale = _rotated(entries.x, tokens, rotation), entries.static_scale
    y = hadamard(y) if transforms else y
    if entries.token_scale is not None:
        scale = row_scales(y.float(), dtype, entries.token_scale.dtype)
        entries.token_scale[pages, :, offsets] = scale[..., 0]
    if scale is not None:
        y = encode(y.float() / torch.as_tensor(scale, dtype=torch.float32, device=y.device), dtype)
    entries.pages[pages, :, :, offsets] = y.to(dtype).unflatten(2, (panels, width))


def rotate(x: torch.Tensor, out: torch.Tensor, rotation: Rotation) -> None:
    """Both are `[tokens, heads, dim]`, and `out` may be x."""
    for tokens in _token_blocks(x):
        out[tokens] = _rotated(x, tokens, rotation).to(out.dtype)


def _token_blocks(x: torch.Tensor) -> Iterator[torch.Tensor]:
    step = max(_BLOCK_ELEMENTS // max(math.prod(x.shape[1:]), 1), 1)
    return iter(torch.arange(len(x), device=x.device).split(step))


def _rotated(x: torch.Tensor, tokens: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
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
