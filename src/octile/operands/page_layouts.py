"""The axis orders of a paged cache and of its scales."""

from typing import NamedTuple

import torch

PAGE_LAYOUTS = {
    "pshd": "[pages, page_size, H, D]",
    "phsd": "[pages, H, page_size, D]",
    "phds": "[pages, H, D, page_size]",
    "phdsx": "[pages, H, D / X, page_size, X]",
}
SCALE_LAYOUTS = {
    "hs": "[H, slots]",
    "sh": "[slots, H]",
    "phs": "[pages, H, page_size]",
    "psh": "[pages, page_size, H]",
    "head": "[], [H] or [H, D]",
}
STATIC = "head"
PANEL_BYTES = 16  # X's worth


class Extents(NamedTuple):
    pages: int
    page_size: int
    heads: int
    dim: int

    @property
    def slots(self) -> int:
        return self.pages * self.page_size


def extents_of(tensor: torch.Tensor, layout: str) -> Extents:
    pages, page_size, heads, dim = (tensor.shape[layout.index(axis)] for axis in "pshd")
    return Extents(pages, page_size, heads, dim * tensor.shape[4] if layout == "phdsx" else dim)


def pages_shape(extents: Extents, layout: str, dtype: torch.dtype) -> tuple[int, ...]:
    """The inverse of `extents_of`."""
    width = PANEL_BYTES // dtype.itemsize if layout == "phdsx" else 1
    sizes = {"p": extents.pages, "s": extents.page_size, "h": extents.heads, "d": extents.dim // width, "x": width}
    return tuple(sizes[axis] for axis in layout)


def token_scales_shape(extents: Extents, scale_layout: str) -> tuple[int, ...]:
    sizes = {"p": extents.pages, "h": extents.heads, "s": extents.page_size if "p" in scale_layout else extents.slots}
    return tuple(sizes[axis] for axis in scale_layout)


def as_panels(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """View a cache as `[pages, heads, panels, page size, dim / panels]`."""
    if layout == "phdsx":
        return tensor
    return (tensor if layout == "phsd" else tensor.permute([layout.index(axis) for axis in "phsd"])).unsqueeze(2)


def as_token_scales(scale: torch.Tensor, scale_layout: str, panels: torch.Tensor) -> torch.Tensor:
    """View the scales of a cache, which is given `as_panels`, as `[pages, heads, page size]`."""
    if "p" in scale_layout:
        return scale if scale_layout == "phs" else scale.transpose(1, 2)
    pages, heads, _, page_size, _ = panels.shape
    head, slot = scale.stride() if scale_layout == "hs" else scale.stride()[::-1]
    return scale.as_strided((pages, heads, page_size), (page_size * slot, head, slot))


def static_strides(scale: torch.Tensor) -> tuple[int, int]:
    """Those of a static scale along heads and channels: 0 where it does not vary, which is how kernels tell."""
    head, channel, *_ = *(step if size > 1 else 0 for size, step in zip(scale.shape, scale.stride(), strict=True)), 0, 0
    return head, channel
