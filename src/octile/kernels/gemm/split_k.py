"""Split-K with no waiting: each slice parks its sum, and the last to finish adds them all up, in a fixed order.

A place is the share of a sliced tile that one group of warps sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile
from octile.runtime.arguments import Aligned, Counters


class SplitK(NamedTuple):
    partials: Any  # [places, slices, a place's sums]
    finished: Any  # a counter for each place
    whole_tiles: Any
    slices: Any


def split_k_of(
    params: SchedulerParams, tile_size: int, cooperating: int, dtype: torch.dtype, like: torch.Tensor
) -> SplitK | None:
    """`cooperating` is the number of places in a tile."""
    if params.slices == 1:
        return None
    work_tiles = params.work_tiles - params.whole_tiles
    partials = Aligned(like.new_empty(work_tiles * tile_size, dtype=dtype), VECTOR_BYTES)
    return SplitK(partials, Counters(work_tiles // params.slices * cooperating), params.whole_tiles, params.slices)


@triton.jit
def reduce_slices(
    split: SplitK, work: WorkTile, acc: tl.tuple, offsets: tl.tuple, MEMBER: tl.constexpr, COOPERATING: tl.constexpr
) -> tl.tuple:
    """Whether this unit is the one to finish its tile and, if so, the sums over all of K.

    `offsets` gives each of the sums its own number, from 0 up.
    """
    SIZE: tl.constexpr = len(acc) * acc[0].numel
    last = work.tile < split.whole_tiles
    if not last:
        place = (work.tile - split.whole_tiles) * COOPERATING + MEMBER
        partials = split.partials + (place * split.slices).to(tl.int64) * SIZE
        for i in tl.static_range(len(acc)):
            tl.store(partials + work.slice.to(tl.int64) * SIZE + offsets[i], acc[i], cache_modifier=".cg")
        tl.debug_barrier()  # one thread counts for all, and its release covers the stores before this barrier
        last = tl.atomic_add(split.finished + place, 1, sem="acq_rel") == split.slices - 1
        if last:
            tl.store(split.finished + place, 0)
            acc = _add_up(partials, split.slices, offsets, SIZE)
    return last, acc


@triton.jit
def _add_up(partials: tl.tensor, slices: tl.tensor, offsets: tl.tuple, SIZE: tl.constexpr) -> tl.tuple:
    totals = [tl.load(partials + each, cache_modifier=".cg") for each in offsets]
    for _ in range(1, slices):
        partials += SIZE
        added: tl.tuple = ()
        for i in tl.static_range(len(offsets)):
            added += (totals[i] + tl.load(partials + offsets[i], cache_modifier=".cg"),)
        totals = added
    return totals
