"""The role that takes tiles from the grid's queue, posts them to the other roles and loads their queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.clipped import Clipped, load_into, moved, place_of
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.mailbox import post
from octile.kernels.parts.attention.tiles import Tile, Work, locate
from octile.kernels.parts.overlap import await_previous_kernel


@gluon.jit
def _claim(counter: gl.tensor, items: gl.tensor) -> gl.tensor:
    """The next item. Each item is followed by exactly one claim, so the last claim knows to reset the counter."""
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    if ticket == items - 1:
        gl.store(counter, 0)
    return gl.num_programs(0) + ticket


@gluon.jit
def _hand_out(channels: Channels, q: Clipped, count: gl.tensor, tile: Tile) -> None:
    """Q always comes from DRAM, so it sets out now and does not queue behind the previous tile's keys."""
    post(channels.tiles, count, tile)
    place = place_of(q, tile.batch, tile.head, tile.q_start, tile.row_end)
    for group in gl.static_range(len(channels.q)):
        load_into(channels.q[group], count, q, moved(place, tile.row + group * ROWS))


@gluon.jit
def schedule(channels: Channels, q: Clipped, work: Work, counter: gl.tensor, config: Config) -> None:
    # Trimming the first tile moves the others' diagonals. That is free only if they were off the key blocks anyway.
    GRAIN: gl.constexpr = config.block_m if config.block_m % config.block_n == 0 else ROWS
    await_previous_kernel()  # every other role waits for this one
    item, posted = gl.program_id(0), 0
    while item < work.items:
        tile = locate(work, item, config.block_m, config.block_n, GRAIN)
        if tile.row_end > 0:
            _hand_out(channels, q, posted, tile)
            # A tile claimed early is one that an idle processor cannot take.
            mbarrier.wait(channels.tile_wanted, posted & 1)
            posted += 1
        item = _claim(counter, work.items)
    _hand_out(channels, q, posted, Tile(*[0 * item for _ in channels.tiles.buffers]))  # an empty tile ends the stream
