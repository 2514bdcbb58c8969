"""The cross-CTA amax reduction, for per-row scales: CTAs exchange their rows' maxima while results wait in registers.

Each CTA posts its maxima in a workspace, waits for the others and reads them all. A posted value is its own flag, so
this takes no fence and no atomic: one store, and loads until all have landed. The CTAs clear the workspace themselves
while their first operands load, which saves a memset.

The wait cannot deadlock. The launch is cooperative, so all CTAs are resident. The grid is a multiple of the tiles in a
row, so those tiles fall to different CTAs in the same wave, which waits only for earlier waves.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.common.types import Int32, Long, Pointer
from octile.kernels.gemm.sm90.config import Config
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.wgmma import column_numbers, row_numbers, zero_result
from octile.runtime.arguments import Counters, Int64

_PEERS_AT_ONCE = gl.constexpr(16)
_POSTS_PER_THREAD = gl.constexpr(_PEERS_AT_ONCE.value // 2)
_POSTED = gl.constexpr(-(2**31))  # the sign bit, which a magnitude never has
_CLEARED_AT_ONCE = gl.constexpr(256)


class AmaxReduction(NamedTuple):
    """A place is the rows that one consumer holds. Its peers hold the same rows in the other tiles of that row."""

    workspace: Pointer  # [places, peers, rows] int32
    size: Long  # of the workspace
    peers: Int32
    counters: Pointer  # [2] int32: the consumers that have cleared their part, and those that have left


def amax_reduction(down: int, across: int, config: Config, like: torch.Tensor) -> AmaxReduction:
    """For an output of at most so many tiles."""
    workspace = like.new_empty(down * across * config.block_m, dtype=torch.int32)
    return AmaxReduction(workspace, Int64(workspace.shape[0]), across, Counters(2))


@gluon.jit
def _consumers(config: Config) -> gl.tensor:
    return gl.num_programs(0) * config.consumers


@gluon.jit
def clear_workspace(reduction: AmaxReduction, GROUP: gl.constexpr, config: Config) -> None:
    offsets = gl.arange(0, _CLEARED_AT_ONCE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    ours = (GROUP * gl.num_programs(0) + gl.program_id(0)).to(gl.int64) * _CLEARED_AT_ONCE
    for first in range(ours, reduction.size, _consumers(config) * _CLEARED_AT_ONCE):
        gl.store(reduction.workspace + first + offsets, 0, first + offsets < reduction.size)
    barrier()  # one thread counts for all, and its release covers the stores before this barrier
    gl.atomic_add(reduction.counters, 1, sem="release")


@gluon.jit
def wait_workspace_clear(reduction: AmaxReduction, config: Config) -> None:
    while gl.atomic_add(reduction.counters, 0, sem="acquire") < _consumers(config):
        pass


@gluon.jit
def leave(reduction: AmaxReduction, config: Config) -> None:
    """Count this consumer out; the last resets the counters.

    A fence here would delay the kernel's end, and none is needed.
    """
    if gl.atomic_add(reduction.counters + 1, 1, sem="relaxed") == _consumers(config) - 1:
        gl.store(reduction.counters, 0)
        gl.store(reduction.counters + 1, 0)


@gluon.constexpr_function
def _polling(count: int) -> str:
    loads = "".join(f"ld.relaxed.gpu.global.b32 ${i}, [${count + i}]; and.b32 all, all, ${i}; " for i in range(count))
    again = "setp.ge.s32 missing, all, 0; vote.sync.any.pred missing, missing, -1; @missing bra.uni poll;"
    return f"{{ .reg .b32 all; .reg .pred missing; poll: mov.b32 all, -1; {loads} {again} }}"


@gluon.constexpr_function
def _polling_operands(count: int) -> str:
    return ",".join(["=&r"] * count + ["l"] * count)


@gluon.jit
def _await_posts(posts: gl.tensor) -> gl.tensor:
    """Poll until every post has landed. Each warp polls alone: a Gluon loop would make all four agree on every try."""
    COUNT: gl.constexpr = _POSTS_PER_THREAD
    return gl.inline_asm_elementwise(_polling(COUNT), _polling_operands(COUNT), [posts], gl.int32, False, COUNT)


@gluon.jit
def reduce_amax(reduction: AmaxReduction, largest: gl.tensor, member: gl.tensor, config: Config) -> gl.tensor:
    """Turn each row's amax over this tile into that over all columns.

    `member` numbers all tiles' consumers in order.
    """
    tile = member // config.cooperating
    place, peer = tile // reduction.peers * config.cooperating + member % config.cooperating, tile % reduction.peers
    workspace = reduction.workspace + (place * reduction.peers).to(gl.int64) * config.band
    gl.store(
        workspace + peer * config.band + gl.arange(0, config.band, largest.type.layout),
        largest | _POSTED,
        cache_modifier=".cg",
    )

    block = zero_result(_PEERS_AT_ONCE)
    for first in range(0, reduction.peers, _PEERS_AT_ONCE):
        posts = (
            workspace
            + gl.minimum(first + column_numbers(block), reduction.peers - 1) * config.band
            + row_numbers(block)
        )
        largest = gl.maximum(largest, gl.convert_layout(gl.max(_await_posts(posts) ^ _POSTED, 1), largest.type.layout))
    return largest
