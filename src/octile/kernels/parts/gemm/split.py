"""Split-K with no waiting: each slice parks its sum, and the last to finish adds them all up, in a fixed order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.gemm.tiles import Grid
from octile.kernels.parts.strided import VECTOR_BYTES
from octile.runtime.arguments import Aligned, Counters


class Split(NamedTuple):
    parked: Any  # [places, slices, a place's sums]
    finished: Any  # a counter for each place
    slices: Any


def split_of(
    grid: Grid, tile_size: int, places_per_tile: int, dtype: torch.dtype, device: torch.device
) -> Split | None:
    """A place is the share of a tile that one group of warps sums."""
    if grid.slices == 1:
        return None
    parked = torch.empty(grid.units * tile_size, dtype=dtype, device=device)
    return Split(Aligned(parked, VECTOR_BYTES), Counters(grid.units // grid.slices * places_per_tile), grid.slices)


@triton.jit
def park(
    split: Split, place: tl.tensor, part: tl.tensor, sums: tl.tuple, offsets: tl.tuple, SIZE: tl.constexpr
) -> tl.tensor:
    """Store one slice's sums at `offsets`, which run from 0 to SIZE. Returns whether it was the last to finish."""
    base = split.parked + (place * split.slices + part).to(tl.int64) * SIZE
    for i in tl.static_range(len(sums)):
        tl.store(base + offsets[i], sums[i], cache_modifier=".cg")
    tl.debug_barrier()  # one thread counts for all, and its release covers the stores that the barrier puts before it
    last = tl.atomic_add(split.finished + place, 1, sem="acq_rel") == split.slices - 1
    if last:
        tl.store(split.finished + place, 0)
    return last


@triton.jit
def add_up(split: Split, place: tl.tensor, offsets: tl.tuple, SIZE: tl.constexpr) -> tl.tuple:
    base = split.parked + (place * split.slices).to(tl.int64) * SIZE
    totals = [tl.load(base + each, cache_modifier=".cg") for each in offsets]
    for _ in range(1, split.slices):
        base += SIZE
        added: tl.tuple = ()
        for i in tl.static_range(len(offsets)):
            added += (totals[i] + tl.load(base + offsets[i], cache_modifier=".cg"),)
        totals = added
    return totals
