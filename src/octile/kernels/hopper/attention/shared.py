"""What the attention kernel's roles have in common."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.parts.attention.tiles import Tile

_LOOKAHEAD = gl.constexpr(3)  # steps: enough to claim the next tile and find its sequence


class Config(NamedTuple):
    block_m: int  # 64 rows for each consumer
    block_n: int
    dim: int
    v_dim: int
    column_major_v: bool
    promoted: bool  # V is fp8
    clears_output: bool  # for each tile; or else the first P·V is told to overwrite it
    groups: int  # consumer warpgroups
    q_stages: int
    k_stages: int
    v_stages: int
    staging_bytes: int  # for each consumer's output
    held_chunks: int  # of Q, that stay in registers
    take_turns: bool
    overlapped_keys: int  # those of a block whose exponentials run under P·V: all, half or none
    registers: int  # for each thread of a consumer
    helper_registers: int  # and of the scheduler and the loader
    loader_warps: int


class Channels(NamedTuple):
    """All that passes between roles."""

    tiles: Any  # a mailbox, from the scheduler to everyone
    tile_wanted: Any  # a barrier, from the loader to the scheduler
    q: Any  # a ring for each consumer
    k: Any
    v: Any


@gluon.jit
def last_block(tile: Tile, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The first key of a tile's last block, where its steps begin. A tile that sees no key has one masked block."""
    return tile.key + gl.maximum(tile.key_end - tile.key - 1, 0) // BLOCK_N * BLOCK_N


@gluon.jit
def nearly_done(tile: Tile, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The block at which a loader asks for the next tile."""
    return gl.minimum(tile.key + _LOOKAHEAD * BLOCK_N, last_block(tile, BLOCK_N))
