"""The role that fills the K and V rings, for dense tensors.

Consumers see only the rings, so any function that fills them in the same order can stand in for `load_dense`: at
each step that step's K and the previous step's V, with zeros for the rows past the tile's last key.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.hopper.attention.shared import Channels, Config, last_block, nearly_done
from octile.kernels.hopper.clipped import Place, load_into, moved, place_of
from octile.kernels.hopper.mailbox import read
from octile.kernels.hopper.ring import acquire
from octile.kernels.parts.attention.mask import origin
from octile.kernels.parts.attention.pages import PAGE, first_page
from octile.kernels.parts.attention.tiles import Tile


class KeysAndValues(NamedTuple):
    k: Any
    v: Any
    paging: Any  # empty unless V was transposed
    window: Any
    loader: Any  # the function that reads them


@gluon.jit
def load(channels: Channels, source: KeysAndValues, config: Config) -> None:
    source.loader(channels, source, config)


@gluon.jit
def _place_of_values(source: KeysAndValues, tile: Tile, key: gl.tensor) -> Place:
    if len(source.paging) == 0:
        return moved(place_of(source.v, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end), key)
    else:
        position = key - origin(source.window, tile.shift)
        page = first_page(source.paging, tile.sequence, tile.k_start) + position // PAGE
        return place_of(source.v, page, tile.kv_head, position % PAGE, tile.key_end - key)


@gluon.jit
def load_dense(channels: Channels, source: KeysAndValues, config: Config) -> None:
    tiles, steps, more = 0, 0, True
    owed = place_of(source.v, tiles, tiles, tiles, tiles)  # no rows: the first step has no previous one
    while more:
        tile = Tile(*read(acquire(channels.tiles, tiles)))
        k = place_of(source.k, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
        last, asking = last_block(tile, config.block_n), nearly_done(tile, config.block_n)
        for key in range(last, tile.key - 1, -config.block_n):
            mbarrier.arrive(channels.tile_wanted, pred=key == asking)
            load_into(channels.k, steps, source.k, moved(k, key))
            load_into(channels.v, steps, source.v, owed)
            owed = _place_of_values(source, tile, key)
            steps += 1
        tiles += 1
        more = tile.row_end > 0
