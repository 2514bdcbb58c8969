"""Split-K with no waiting: each slice stores its partials, and the last to finish adds them all up in a fixed order.

A first slice that is meant to finish last looks first, and if the others are done, keeps its sums in registers. A place
is the part of a sliced tile that one group of warps accumulates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.strided import VECTOR_BYTES
from octile.kernels.common.types import Int32, Pointer
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile, count_slices
from octile.runtime.arguments import Aligned, Counters

_LOADS_IN_FLIGHT = tl.constexpr(8192)  # elements: small tiles load several slices at once, and pay one latency


class SplitK(NamedTuple):
    partials: Pointer  # [places, slices, a place's elements], in the accumulator's dtype
    finished: Pointer  # [places] int32: how many slices are done
    whole_tiles: Int32
    slices: Int32
    lead: Int32  # as in `Slicing`


def split_k_of(
    params: SchedulerParams, tile_size: int, cooperating: int, dtype: torch.dtype, like: torch.Tensor
) -> SplitK | None:
    """Allocate split-K's workspace, or return None if nothing is split.

    `cooperating` is the number of places in a tile.
    """
    if (slices := count_slices(params)) == 1:
        return None
    cut = params.work_tiles - params.whole_tiles
    split = split_k_for(cut, cut // slices, tile_size, cooperating, dtype, like)
    return split._replace(whole_tiles=params.whole_tiles, slices=slices, lead=params.lead)


def split_k_for(
    slices: int, tiles: int, tile_size: int, cooperating: int, dtype: torch.dtype, like: torch.Tensor
) -> SplitK:
    """A workspace for so many slices of so many tiles at most. The caller or the kernel fills in how they are cut."""
    partials = Aligned(like.new_empty(slices * tile_size, dtype=dtype), VECTOR_BYTES)
    return SplitK(partials, Counters(tiles * cooperating), whole_tiles=0, slices=1, lead=0)


@triton.jit
def reduce_slices(
    split: SplitK, work: WorkTile, acc: tl.tuple, offsets: tl.tuple, member: tl.tensor, COOPERATING: tl.constexpr
) -> tl.tuple:
    """Return whether this slice is the last of its tile to finish and, if so, the accumulator over all of K.

    `offsets` gives each element of `acc` its own number, from 0 up.
    """
    SIZE: tl.constexpr = len(acc) * acc[0].numel
    last = work.tile < split.whole_tiles
    if not last:
        place = (work.tile - split.whole_tiles) * COOPERATING + member
        partials = split.partials + (place * split.slices).to(tl.int64) * SIZE
        if work.slice == 0 and split.lead > 0:
            last = tl.atomic_add(split.finished + place, 0, sem="acquire") == split.slices - 1
        if not last:
            own = partials + work.slice.to(tl.int64) * SIZE
            for i in tl.static_range(len(acc)):
                tl.store(own + offsets[i], acc[i], cache_modifier=".cg")
            tl.debug_barrier()  # one thread counts for all, and its release covers the stores before this barrier
            last = tl.atomic_add(split.finished + place, 1, sem="acq_rel") == split.slices - 1
        if last:
            tl.store(split.finished + place, 0)
            if work.slice != 0:
                acc = [tl.load(partials + each, cache_modifier=".cg") for each in offsets]
            acc = _add_the_rest(acc, partials, split.slices, offsets, SIZE)
    return last, acc


@triton.jit
def _add_the_rest(
    totals: tl.tuple, partials: tl.tensor, slices: tl.tensor, offsets: tl.tuple, SIZE: tl.constexpr
) -> tl.tuple:
    AT_ONCE: tl.constexpr = min(max(_LOADS_IN_FLIGHT // SIZE, 1), 8)
    for first in range(1, slices, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            partials += SIZE
            added: tl.tuple = ()
            for i in tl.static_range(len(offsets)):
                exists = ahead == 0 or first + ahead < slices
                added += (totals[i] + tl.load(partials + offsets[i], exists, 0, cache_modifier=".cg"),)
            totals = added
    return totals
