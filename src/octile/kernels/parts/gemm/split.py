"""Split-K with no waiting: each slice parks its sum, and the last to finish adds them all up, in a fixed order.

A place is the share of a sliced tile that one group of warps sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.gemm.tiles import Grid, Unit
from octile.kernels.parts.strided import VECTOR_BYTES
from octile.runtime.arguments import Aligned, Counters


class Split(NamedTuple):
    parked: Any  # [places, slices, a place's sums]
    finished: Any  # a counter for each place
    whole_tiles: Any
    slices: Any


def split_of(grid: Grid, tile_size: int, team: int, dtype: torch.dtype, like: torch.Tensor) -> Split | None:
    """`team` is the number of places in a tile."""
    if grid.slices == 1:
        return None
    units = grid.units - grid.whole_tiles
    parked = Aligned(like.new_empty(units * tile_size, dtype=dtype), VECTOR_BYTES)
    return Split(parked, Counters(units // grid.slices * team), grid.whole_tiles, grid.slices)


@triton.jit
def join_slices(
    split: Split, unit: Unit, sums: tl.tuple, offsets: tl.tuple, MEMBER: tl.constexpr, TEAM: tl.constexpr
) -> tl.tuple:
    """Whether this unit is the one to finish its tile and, if so, the sums over all of K.

    `offsets` gives each of the sums its own number, from 0 up.
    """
    SIZE: tl.constexpr = len(sums) * sums[0].numel
    last = unit.tile < split.whole_tiles
    if not last:
        place = (unit.tile - split.whole_tiles) * TEAM + MEMBER
        parked = split.parked + (place * split.slices).to(tl.int64) * SIZE
        for i in tl.static_range(len(sums)):
            tl.store(parked + unit.slice.to(tl.int64) * SIZE + offsets[i], sums[i], cache_modifier=".cg")
        tl.debug_barrier()  # one thread counts for all, and its release covers the stores before this barrier
        last = tl.atomic_add(split.finished + place, 1, sem="acq_rel") == split.slices - 1
        if last:
            tl.store(split.finished + place, 0)
            sums = _add_up(parked, split.slices, offsets, SIZE)
    return last, sums


@triton.jit
def _add_up(parked: tl.tensor, slices: tl.tensor, offsets: tl.tuple, SIZE: tl.constexpr) -> tl.tuple:
    totals = [tl.load(parked + each, cache_modifier=".cg") for each in offsets]
    for _ in range(1, slices):
        parked += SIZE
        added: tl.tuple = ()
        for i in tl.static_range(len(offsets)):
            added += (totals[i] + tl.load(parked + offsets[i], cache_modifier=".cg"),)
        totals = added
    return totals
