"""Keeping a scale in step with views of its data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class ScaleGrid(NamedTuple):
    """A scale with as many axes as its data. An axis of one entry serves the data's whole axis."""

    scale: torch.Tensor
    steps: tuple[int, ...]  # how many values share one entry, along each axis


def count_blocks(size: int, step: int) -> int:
    return (size + step - 1) // step


def spread(scale: torch.Tensor, axis: int, step: int, start: int, stop: int) -> torch.Tensor:
    """The entry of each value from `start` to `stop` along an axis."""
    return scale.index_select(axis, torch.arange(start, stop, device=scale.device) // step)


def transpose(grid: ScaleGrid) -> ScaleGrid:
    return ScaleGrid(grid.scale.transpose(-1, -2), (*grid.steps[:-2], grid.steps[-1], grid.steps[-2]))


def select(grid: ScaleGrid, axis: int, index: int) -> ScaleGrid:
    entry = 0 if grid.scale.shape[axis] == 1 else index // grid.steps[axis]
    return ScaleGrid(grid.scale.select(axis, entry), (*grid.steps[:axis], *grid.steps[axis + 1 :]))


def narrow(grid: ScaleGrid, axis: int, start: int, count: int, stride: int) -> ScaleGrid:
    """Follow a slice that takes `count` values, `stride` apart, from `start`."""
    step = grid.steps[axis]
    if grid.scale.shape[axis] == 1:
        return grid
    if step == 1:
        entries = slice(start, start + count * stride, stride)
    elif count == 0 or (stride == 1 and start % step == 0) or start % step + (count - 1) * stride < step:
        entries = slice(start // step, start // step + count_blocks(count, step))
    else:
        raise ValueError(
            f"a slice from {start} in steps of {stride} cuts across the scale's blocks of {step} on axis {axis}; "
            f"start at a multiple of {step} and take every value, or stay inside one block"
        )
    return ScaleGrid(grid.scale[(*[slice(None)] * axis, entries)], grid.steps)


def unflatten(grid: ScaleGrid, axis: int, sizes: Sequence[int]) -> ScaleGrid:
    """A block swallows the innermost new axes whole, and what is left of it becomes the step of the next."""
    entries, steps = [1] * len(sizes), [1] * len(sizes)
    left = grid.steps[axis]
    for index in reversed(range(len(sizes) if grid.scale.shape[axis] != 1 else 0)):
        size = sizes[index]
        if index == 0 or size % left == 0:
            entries[index], steps[index], left = count_blocks(size, left), left, 1
        elif left % size == 0:
            left //= size
        else:
            raise ValueError(
                f"sizes {list(sizes)} cut across the scale's blocks of {grid.steps[axis]} on axis {axis}; "
                "each new axis must hold whole blocks, or divide one"
            )
    return ScaleGrid(grid.scale.unflatten(axis, entries), (*grid.steps[:axis], *steps, *grid.steps[axis + 1 :]))


def flatten(grid: ScaleGrid, first: int, sizes: Sequence[int]) -> ScaleGrid:
    """Join the axes of these sizes, from `first`. The innermost ones that share an entry become a block."""
    end = first + len(sizes)
    entries, steps = grid.scale.shape[first:end], grid.steps[first:end]
    varying = [index for index, count in enumerate(entries) if count != 1]
    scale, step = grid.scale, 1
    if varying:
        inner = varying[-1]
        if any(steps[index] != 1 for index in varying[:-1]) or (inner > 0 and sizes[inner] % steps[inner]):
            raise ValueError(
                f"joining axes of sizes {list(sizes)} cuts across the scale's blocks of {list(steps)}; "
                "only the innermost axis may hold blocks, and they must be whole"
            )
        scale = scale.expand(*scale.shape[:first], *sizes[:inner], *scale.shape[first + inner :])
        step = steps[inner] * max(math.prod(sizes[inner + 1 :]), 1)
    return ScaleGrid(scale.flatten(first, end - 1), (*grid.steps[:first], step, *grid.steps[end:]))


def as_scale_and_block(
    grid: ScaleGrid, shape: Sequence[int], keep_block: bool
) -> tuple[torch.Tensor, tuple[int, int] | None]:
    """Blocks of the last two axes of data of this shape or, where that will do, a scale that broadcasts."""
    blocked = [axis for axis, step in enumerate(grid.steps) if step != 1 and grid.scale.shape[axis] != 1]
    if not blocked and not keep_block:
        return grid.scale, None
    if blocked and (len(shape) < 2 or blocked[0] < len(shape) - 2):
        raise ValueError(
            f"a view of shape {list(shape)} would have its scale in blocks along axis {blocked[0]}, "
            "but blocks must lie in the last two of at least two axes"
        )
    counts = [count_blocks(shape[axis], grid.steps[axis]) for axis in (-2, -1)]
    return grid.scale.expand(*grid.scale.shape[:-2], *counts), (grid.steps[-2], grid.steps[-1])
