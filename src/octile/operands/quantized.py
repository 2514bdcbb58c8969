"""8-bit values together with their scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch

from octile.operands import checks, scale_grid
from octile.operands.devices import moved
from octile.operands.interleaved import has_interleaved_groups
from octile.operands.scale_grid import ScaleGrid

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)  # AMD's
EIGHT_BIT = (torch.int8, *FP8, *FP8_FNUZ)

_Index = int | slice | EllipsisType


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor whose real value is `data * scale`. Its views copy nothing, and keep the scale in step.

    Attributes:
        data: int8, float8_e4m3fn or float8_e5m2; on AMD, the fnuz types.
        scale: A float, or a float tensor that broadcasts to `data`: its shape alone says whether it is per tensor,
            head, token or channel.
        block: `(r, c)`: each block of r × c values in the last two axes has its own scale. For data `[..., R, C]`
            the scale is then `[..., ceil(R / r), ceil(C / c)]`. Interleaved data `[K / width, M, width]` may
            instead have `block=(1, c)` of the matrix `[M, K]`, with c a multiple of the width: `[M, ceil(K / c)]`.

    >>> data = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)
    >>> Quantized(data, torch.tensor([[0.5], [2.0]])).T.dequantize().tolist()
    [[0.5, 6.0], [1.0, 8.0]]
    """

    data: torch.Tensor
    scale: torch.Tensor | float
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        checks.check_type("data", self.data, torch.Tensor, "a tensor")
        checks.check_dtype("data", self.data.dtype, EIGHT_BIT)
        checks.check_type("scale", self.scale, checks.NUMBER_OR_TENSOR, "a float or a tensor")
        if self.block is not None:
            object.__setattr__(self, "block", checks.checked_extents("block", self.block, ("rows", "columns")))
            _check_blocks(self.data, self.scale, self.block)
        if isinstance(self.scale, torch.Tensor):
            checks.check_dtype("scale", self.scale.dtype, checks.FLOATS)
            checks.check_same_device({"data": self.data, "scale": self.scale})
            if self.block is None:
                checks.check_broadcasts("scale", self.scale.shape, self.data.shape, "data's shape")

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def dtype(self) -> torch.dtype:
        """The data's 8-bit type."""
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: Any) -> "Quantized":
        """The same codes and scale on another device. Tensors that are already there are not copied."""
        return moved(self, device)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The real values, in the data's shape. They are computed in fp32 or better, and then rounded to `dtype`."""
        checks.check_dtype("dtype", dtype, checks.FLOATS)
        scale, block = self._scale_and_block()
        if isinstance(scale, torch.Tensor) and block is not None:
            for axis in (-2, -1):
                scale = scale_grid.spread(scale, axis, block[axis], 0, self.data.shape[axis])
        return (self.data.to(torch.float64 if dtype == torch.float64 else torch.float32) * scale).to(dtype)

    @property
    def T(self) -> "Quantized":
        """A view with the last two axes swapped."""
        if self.data.ndim < 2:
            raise ValueError(f".T swaps the last two axes, but the data has shape {list(self.data.shape)}")
        return self._view(self.data.transpose(-1, -2), scale_grid.transpose, keep_block=True)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Quantized":
        """A view with one axis split into several. Blocks that become whole axes give a scale that broadcasts."""
        data, axis = self.data.unflatten(dim, sizes), self._axis(dim)
        return self._view(data, lambda grid: scale_grid.unflatten(grid, axis, data.shape[axis : axis + len(sizes)]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Quantized":
        """The inverse of `unflatten`. As with a tensor, it is a view where the strides allow and otherwise a copy."""
        first, last = self._axis(start_dim), self._axis(end_dim)
        if first > last:
            raise ValueError(f"start_dim is {start_dim}, but must not come after end_dim, which is {end_dim}")
        sizes = self.data.shape[first : last + 1]
        return self._view(self.data.flatten(first, last), lambda grid: scale_grid.flatten(grid, first, sizes))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple["Quantized", ...]:
        """Views of consecutive parts, as `torch.Tensor.split` gives. No part may straddle blocks unevenly."""
        axis, start, parts = self._axis(dim), 0, []
        for data in self.data.split(split_size, axis):
            parts.append(self._slice(axis, slice(start, start + data.shape[axis])))
            start += data.shape[axis]
        return tuple(parts)

    def unbind(self, dim: int = 0) -> tuple["Quantized", ...]:
        """A view of each entry along an axis."""
        axis = self._axis(dim)
        return tuple(self._select(axis, index) for index in range(self.data.shape[axis]))

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> "Quantized":
        """A view by ints, slices and `...`. A slice starts on a block's edge, or stays inside one block."""
        view = self
        for axis, item in reversed(list(enumerate(_one_per_axis(index, self.data.ndim)))):
            view = view._slice(axis, item) if isinstance(item, slice) else view._select(axis, item)
        return view

    def _scale_and_block(self) -> tuple[torch.Tensor | float, tuple[int, int] | None]:
        """In terms of the data's own axes: interleaved groups become a scale for each panel and row."""
        if not has_interleaved_groups(self.data, self.scale, self.block):
            return self.scale, self.block
        assert isinstance(self.scale, torch.Tensor)
        assert self.block is not None
        panels, _, width = self.data.shape
        scale, step = self.scale.T[..., None], self.block[1] // width
        return scale if step == 1 else scale_grid.spread(scale, 0, step, 0, panels), None

    def _axis(self, dim: int) -> int:
        checks.check_type("dim", dim, int, "an int")
        if not -self.data.ndim <= dim < self.data.ndim:
            raise ValueError(f"dim is {dim}, but must name an axis of the data's shape {list(self.data.shape)}")
        return dim % self.data.ndim

    def _select(self, axis: int, index: int) -> "Quantized":
        data, position = self.data.select(axis, index), index + self.data.shape[axis] if index < 0 else index
        return self._view(data, lambda grid: scale_grid.select(grid, axis, position), axis < self.data.ndim - 2)

    def _slice(self, axis: int, span: slice) -> "Quantized":
        before = (slice(None),) * axis
        data = self.data[(*before, span)]
        start = (
            0 if span.start is None else self.data[(*before, slice(span.start))].shape[axis]
        )  # clamped as torch does
        stride = 1 if span.step is None else span.step
        return self._view(data, lambda grid: scale_grid.narrow(grid, axis, start, data.shape[axis], stride), True)

    def _view(
        self, data: torch.Tensor, follow: Callable[[ScaleGrid], ScaleGrid], keep_block: bool = False
    ) -> "Quantized":
        """Pair a view of the data with the view of the scale that `follow` takes."""
        scale, block = self._scale_and_block()
        if not isinstance(scale, torch.Tensor) or scale.ndim == 0:
            return Quantized(data, scale)
        ndim = self.data.ndim
        steps = (1,) * ndim if block is None else (*(1,) * (ndim - 2), *block)
        grid = follow(ScaleGrid(scale[(None,) * (ndim - scale.ndim)], steps))
        return Quantized(data, *scale_grid.as_scale_and_block(grid, data.shape, keep_block and block is not None))


def _check_blocks(data: torch.Tensor, scale: Any, block: tuple[int, int]) -> None:
    checks.check_type("scale", scale, torch.Tensor, "a tensor when block is given")
    if data.ndim < 2:
        raise ValueError(f"block describes the last two axes, but data has shape {list(data.shape)}")
    if has_interleaved_groups(data, scale, block):
        return
    counts = [scale_grid.count_blocks(data.shape[axis], block[axis]) for axis in (-2, -1)]
    if list(scale.shape[-2:]) != counts:
        raise ValueError(
            f"scale must have shape [..., {counts[0]}, {counts[1]}] for data of shape {list(data.shape)} "
            f"with block={block}, not {list(scale.shape)}"
        )
    checks.check_broadcasts("scale", scale.shape, (*data.shape[:-2], *counts), "one entry for each block,")


def _one_per_axis(index: Any, ndim: int) -> list[Any]:
    """An index's ints and slices, with `...` spelled out."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        if item is not Ellipsis and (isinstance(item, bool) or not isinstance(item, (int, torch.SymInt, slice))):
            raise TypeError(f"a Quantized is indexed by ints, slices and ..., not by {type(item).__name__}")
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > ndim:
        raise IndexError(f"the index {index!r} must name at most {ndim} axes, with at most one ...")
    return [*items[: gaps[0]], *[slice(None)] * (ndim - len(items) + 1), *items[gaps[0] + 1 :]] if gaps else items
