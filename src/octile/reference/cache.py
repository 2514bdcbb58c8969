"""Writing to a paged cache: rotate, quantize and scatter."""

import torch

from octile.operands.cache_call import Entries, Rotation, WriteCall
from octile.reference.quant import encode, row_scales
from octile.reference.rotary import rotate, rotated, token_blocks


@torch.no_grad()  # a cache holds values, and no history
def write(call: WriteCall) -> None:
    if call.q is not None and call.rotation is not None:
        rotate(call.q, call.q, call.rotation)
    for block in token_blocks(call.k.x):
        slots = call.slots[block].long()
        kept = (slots >= 0) & (slots < call.capacity)
        _scatter(call.k, block[kept], slots[kept], call.rotation)
        _scatter(call.v, block[kept], slots[kept], None)


def _scatter(entries: Entries, tokens: torch.Tensor, slots: torch.Tensor, rotation: Rotation | None) -> None:
    _, _, panels, page_size, width = entries.pages.shape
    pages, offsets, dtype = slots // page_size, slots % page_size, entries.pages.dtype
    y, scale = rotated(entries.x, tokens, rotation), entries.static_scale
    if entries.token_scale is not None:
        scale = row_scales(y.float(), dtype, entries.token_scale.dtype)
        entries.token_scale[pages, :, offsets] = scale[..., 0]
    if scale is not None:
        y = encode(y.float() / torch.as_tensor(scale, dtype=torch.float32, device=y.device), dtype)
    entries.pages[pages, :, :, offsets] = y.to(dtype).unflatten(2, (panels, width))
