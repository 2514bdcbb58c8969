"""The interleaved layout: columns in groups of 32 or 64, with each group's rows stored together."""

from collections.abc import Sequence

import torch

from octile.operands.checks import check_choice, check_positive, check_type, listing
from octile.operands.scale_grid import count_blocks

_WIDTHS = (32, 64)


def interleave(x: torch.Tensor, width: int = 32) -> torch.Tensor:
    """Copy `[M, K]` to `[K / width, M, width]`, as `gemm(..., layout="interleaved")` takes it. `width` is 32 or 64.

    >>> interleave(torch.zeros(5, 96, dtype=torch.int8)).shape
    torch.Size([3, 5, 32])
    """
    check_type("x", x, torch.Tensor, "a tensor")
    check_positive("width", width)
    check_choice("width", width, _WIDTHS)
    if x.ndim != 2 or x.shape[1] % width:
        raise ValueError(f"x must be [M, K] with K a multiple of the width {width}, but has shape {list(x.shape)}")
    return _swap_outer_axes(x.unflatten(1, (x.shape[1] // width, width)))


def deinterleave(x: torch.Tensor) -> torch.Tensor:
    """Copy `[K / width, M, width]` back to `[M, K]`.

    >>> x = torch.arange(128).view(2, 64)
    >>> torch.equal(deinterleave(interleave(x)), x)
    True
    """
    check_type("x", x, torch.Tensor, "a tensor")
    check_interleaved("x", x)
    return _swap_outer_axes(x).flatten(1)


def check_interleaved(name: str, x: torch.Tensor) -> None:
    if x.ndim != 3 or x.shape[2] not in _WIDTHS:
        raise ValueError(
            f"interleaved, {name} must be [K / width, rows, width] with a width of {listing(_WIDTHS)}, "
            f"but has shape {list(x.shape)}"
        )


def has_interleaved_groups(data: torch.Tensor, scale: torch.Tensor | float | None, block: Sequence[int] | None) -> bool:
    """Whether `scale` is `[M, groups]`, for blocks of the `[M, K]` matrix that `data` interleaves.

    Blocks of the data's own last two axes never have that shape: if they are as wide as the data, a row has one.
    """
    if block is None or not isinstance(scale, torch.Tensor) or data.ndim != 3 or scale.ndim != 2:
        return False
    panels, rows, width = data.shape
    if block[0] != 1 or width not in _WIDTHS or block[1] % width or scale.shape[1] == 1:
        return False
    return tuple(scale.shape) == (rows, count_blocks(panels * width, block[1]))


def _swap_outer_axes(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format)
