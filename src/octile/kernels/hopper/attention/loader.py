"""The role that fills the Q, K and V rings, for dense tensors.

Consumers see only the rings, so any function that fills them in the same order can stand in for `load_dense`: Q once
a tile, and at each step that step's K and the previous step's V, with zeros for rows past the tile's ends.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.hopper.attention.shared import Channels, Config, last_block
from octile.kernels.hopper.clipped import load_into, moved, place_of
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.mailbox import read
from octile.kernels.hopper.ring import acquire
from octile.kernels.parts.attention_tiles import Tile


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    loader: Any  # the function that reads them


@gluon.jit
def load(channels: Channels, inputs: Inputs, config: Config) -> None:
    inputs.loader(channels, inputs, config)


@gluon.jit
def load_dense(channels: Channels, inputs: Inputs, config: Config) -> None:
    tiles, steps, more = 0, 0, True
    owed = place_of(inputs.v, tiles, tiles, tiles, tiles)  # no rows: the first step has no previous one
    while more:
        tile = Tile(*read(acquire(channels.tiles, tiles)))
        q = place_of(inputs.q, tile.batch, tile.head, tile.q_start, tile.row_end)
        k = place_of(inputs.k, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
        v = place_of(inputs.v, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
        last = last_block(tile, config.block_n)
        nearly_done = gl.minimum(tile.key + config.lookahead * config.block_n, last)
        for key in range(last, tile.key - 1, -config.block_n):
            mbarrier.arrive(channels.tile_wanted, pred=key == nearly_done)
            load_into(channels.k, steps, inputs.k, moved(k, key), config.named * 10, config.groups * 128 + 32)
            if key == last:
                for group in gl.static_range(config.groups):
                    load_into(channels.q[group], tiles, inputs.q, moved(q, tile.row + group * ROWS))
            load_into(channels.v, steps, inputs.v, owed, config.named * 13, config.groups * 128 + 32)
            owed = moved(v, key)
            steps += 1
        tiles += 1
        more = tile.row_end > 0
