"""Split-K with no waiting: each slice stores its partials, and the last to finish adds them all up in a fixed order.

A place is the part of a sliced tile that one group of warps accumulates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.common.types import Int32, Pointer
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile
from octile.runtime.arguments import Aligned, Counters


class SplitK(NamedTuple):
    partials: Pointer  # [places, slices, a place's elements], in the accumulator's dtype
    finished: Pointer  # [places] int32: how many slices are done
    whole_tiles: Int32
    slices: Int32


def split_k_of(
    params: SchedulerParams, tile_size: int, cooperating: int, dtype: torch.dtype, like: torch.Tensor
) -> SplitK | None:
    """Allocate split-K's workspace, or return None if nothing is split.

    `cooperating` is the number of places in a tile.
    """
    if params.slices == 1:
        return None
    work_tiles = params.work_tiles - params.whole_tiles
    partials = Aligned(like.new_empty(work_tiles * tile_size, dtype=dtype), VECTOR_BYTES)
    return SplitK(partials, Counters(work_tiles // params.slices * cooperating), params.whole_tiles, params.slices)


@triton.jit
def reduce_slices(
    split: SplitK, work: WorkTile, acc: tl.tuple, offsets: tl.tuple, MEMBER: tl.constexpr, COOPERATING: tl.constexpr
) -> tl.tuple:
    """Return whether this slice is the last of its tile to finish and, if so, the accumulator over all of K.

    `offsets` gives each element of `acc` its own number, from 0 up.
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
