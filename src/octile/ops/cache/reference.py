"""The rotary position embedding, and writing to a paged or a latent cache, a block of tokens at a time."""

import math
from collections.abc import Iterator

import torch

from octile.kernels.cache.arguments import Entries, LatentWriteArgs, RotateArgs, Rotation, WriteArgs
from octile.ops.core.reference import encode, hadamard, row_scales

_BLOCK_ELEMENTS = 2**22


def write(args: WriteArgs) -> None:
    if args.q is not None and args.rotation is not None:
        rotate(RotateArgs(args.q, args.q, args.rotation))
    for tokens, slots in _kept_tokens(args, args.k.x):
        _scatter(args.k, tokens, slots, args.rotation, args.hadamard)
        _scatter(args.v, tokens, slots, None, args.hadamard)


def write_latent(args: LatentWriteArgs) -> None:
    cache, rotation, (_, page_size, width) = args.cache, args.rotation, args.cache.kv.shape
    if args.q is not None and rotation is not None:
        rotate(RotateArgs(rotation.last_values(args.q), rotation.last_values(args.q), rotation))
    for tokens, slots in _kept_tokens(args, args.x):
        place, rows = (slots // page_size, slots % page_size), _widened(args.x, tokens)[:, 0]
        if rotation is not None:
            rows[:, -rotation.width :] = _turned(_widened(rotation.last_values(args.x), tokens), tokens, rotation)[:, 0]
        y, scale = rows[:, :width], cache.scale
        if (scales := cache.group_scales) is not None:
            scales[place] = row_scales(y.float().unflatten(1, (scales.shape[2], -1)), cache.kv.dtype, scales.dtype)[
                ..., 0
            ]
            scale = scales[place].repeat_interleave(width // scales.shape[2], 1)
        cache.kv[place] = _as_stored(y, scale, cache.kv.dtype)
        if cache.rope is not None:
            cache.rope[place] = rows[:, width:].to(cache.rope.dtype)


def _kept_tokens(args: WriteArgs | LatentWriteArgs, x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield blocks of the tokens whose slots are in the cache, each with those slots."""
    for block in _token_blocks(x):
        slots = args.slots[block].long()
        kept = (slots >= 0) & (slots < args.capacity)
        yield block[kept], slots[kept]


def _as_stored(y: torch.Tensor, scale: torch.Tensor | float | None, dtype: torch.dtype) -> torch.Tensor:
    if scale is None:
        return y.to(dtype)
    return encode(y.float() / torch.as_tensor(scale, dtype=torch.float32, device=y.device), dtype)


def _scatter(
    entries: Entries, tokens: torch.Tensor, slots: torch.Tensor, rotation: Rotation | None, transforms: bool
) -> None:
    _, _, panels, page_size, width = entries.pages.shape
    pages, offsets, dtype = slots // page_size, slots % page_size, entries.pages.dtype
    y, scale = _turned(_widened(entries.x, tokens), tokens, rotation), entries.static_scale
    y = hadamard(y) if transforms else y
    if entries.token_scale is not None:
        scale = row_scales(y.float(), dtype, entries.token_scale.dtype)
        entries.token_scale[pages, :, offsets] = scale[..., 0]
    entries.pages[pages, :, :, offsets] = _as_stored(y, scale, dtype).unflatten(2, (panels, width))


def rotate(args: RotateArgs) -> None:
    for tokens in _token_blocks(args.x):
        y = _widened(args.x, tokens)
        if args.norm_weight is not None:
            y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + args.norm_eps) * args.norm_weight
        args.out[tokens] = _turned(y, tokens, args.rotation).to(args.out.dtype)


def _token_blocks(x: torch.Tensor) -> Iterator[torch.Tensor]:
    step = max(_BLOCK_ELEMENTS // max(math.prod(x.shape[1:]), 1), 1)
    return iter(torch.arange(len(x), device=x.device).split(step))


def _widened(x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """A copy of some tokens of x, in the dtype that the reference computes in."""
    return x[tokens].to(torch.promote_types(x.dtype, torch.float32))


def _turned(y: torch.Tensor, tokens: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
    """Rotate y in place. Its rows are these tokens."""
    if rotation is None:
        return y
    rows = tokens if rotation.positions is None else rotation.positions[tokens].long().clamp(0, len(rotation.cos) - 1)
    cos, sin = (table[rows, None].to(y.dtype) for table in (rotation.cos, rotation.sin))
    turning = y[..., : rotation.width]
    first, second = (turning[..., 0::2], turning[..., 1::2]) if rotation.interleaved else turning.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return y
