"""Balancing uneven block-sparse lists: a kernel that moves the tiles with long lists to the front of the queue.

Tiles are taken in order as SMs come free, so a call ends late only if a long tile is taken last. A list is long if it
has over twice the mean number of blocks. The other tiles keep the scheduler's order, and so still share K and V in L2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.kv_blocks import Lists, listed_blocks
from octile.kernels.attention.scheduler import SchedulerParams, locate
from octile.kernels.attention.score_mods import ScoreMods
from octile.runtime.kernel import Kernel, Launch

_LANES = tl.constexpr(1024)
_LONG = tl.constexpr(2)  # times the mean


class _NoConfig(NamedTuple):
    unused: int = 0


@triton.jit
def _are_long(lengths: tl.tensor, items: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (tl.load(lengths + items, items < count, 0) > limit).to(tl.int32)


@triton.jit
def tile_order_kernel(
    lists: Lists, params: SchedulerParams, lengths: tl.tensor, block_m: tl.tensor, config: _NoConfig
) -> None:
    """One CTA writes `lists.order`, a stable partition of the tiles' numbers. `lengths` is its scratch memory."""
    lanes, total, tiles = tl.arange(0, _LANES), tl.cast(0, tl.int64), 0
    for first in range(0, params.items, _LANES):
        inside = first + lanes < params.items
        tile = locate(params, tl.minimum(first + lanes, params.items - 1), block_m, 1, block_m)
        length = tl.where(inside, listed_blocks(lists, tile).end, 0)
        tl.store(lengths + first + lanes, length, inside)
        total += tl.sum(length.to(tl.int64), 0)
        tiles += tl.sum((length > 0).to(tl.int32), 0)
    tl.debug_barrier()

    limit, all_long = total * _LONG // tl.maximum(tiles, 1), 0
    for first in range(0, params.items, _LANES):
        all_long += tl.sum(_are_long(lengths, first + lanes, params.items, limit), 0)
    passed_long = 0
    for first in range(0, params.items, _LANES):
        items = first + lanes
        is_long = _are_long(lengths, items, params.items, limit)
        long_before = passed_long + tl.cumsum(is_long, 0) - is_long
        places = tl.where(is_long != 0, long_before, all_long + items - long_before)
        tl.store(lists.order[0] + places, items, items < params.items)
        passed_long += tl.sum(is_long, 0)


_TILE_ORDER = Kernel("attention_tile_order", tile_order_kernel, _NoConfig(), warps=8, helper=True)


def with_long_lists_first(
    args: AttentionArgs, mods: ScoreMods, params: SchedulerParams, block_m: int
) -> tuple[ScoreMods, list[Launch]]:
    """Return the mods with an order of tiles, and the launch that writes it. Without `counts`, no list is longer."""
    if args.blocks is None or args.blocks.counts is None:
        return mods, []
    order, lengths = (args.q.new_empty(params.items, dtype=torch.int32) for _ in range(2))
    lists = mods.lists._replace(order=(order,))
    return mods._replace(lists=lists), [Launch(_TILE_ORDER, 1, (lists, params, lengths, block_m))]
