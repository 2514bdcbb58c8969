"""Where a consumer gets the scales for its strips.

A group's maximum is in the consumer's own registers. A whole row's is spread over a row of tiles, whose programs meet
to share it: each posts its maxima, waits for the others and reads them all, while the results stay in registers.
A posted value is its own flag, so a meeting takes no fence and no atomic: one store, and loads until all have landed.

The wait cannot deadlock. The launch is cooperative, so all programs are resident; and the grid is a multiple of the
tiles in a row, so those tiles fall to different programs in the same wave, which waits only for earlier waves.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.fragments import ROWS, column_numbers, row_magnitudes, row_numbers, zero_result
from octile.kernels.hopper.gemm.shared import Config, Corner
from octile.kernels.parts.quant import dynamic_scale, static_scale, store_scale

_PEERS_AT_ONCE = gl.constexpr(16)
_POSTED = gl.constexpr(-(2**31))  # the sign bit, which a magnitude never has


class Meeting(NamedTuple):
    """A place is the rows that one consumer holds. Its peers hold the same rows of the other tiles in that row."""

    posts: Any  # [places, peers, ROWS], zeroed before the launch
    peers: Any


class Quantization(NamedTuple):
    quantizer: Any
    size: Any  # the output's rows and columns
    meeting: Any  # empty unless a scale spans the whole row


@gluon.jit
def _largest_in(quant: Quantization, z: gl.tuple, corner: Corner) -> gl.tensor:
    """Each row's largest magnitude in strips that lie side by side from `corner`."""
    WIDTH: gl.constexpr = z[0].shape[1]
    if corner.left + len(z) * WIDTH <= quant.size[1]:
        largest = row_magnitudes(z)
    else:  # a column past the end still has a bias
        inside: gl.tuple = ()
        for i in gl.static_range(len(z)):
            inside += (gl.where(column_numbers(z[i]) < quant.size[1] - corner.left - i * WIDTH, z[i], 0.0),)
        largest = row_magnitudes(inside)
    return largest


@gluon.jit
def _meet(meeting: Meeting, largest: gl.tensor, member: gl.tensor, config: Config) -> gl.tensor:
    """From the rows' maxima over this tile to those over all columns."""
    tile = member // config.team
    place, peer = tile // meeting.peers * config.team + member % config.team, tile % meeting.peers
    board = meeting.posts + (place * meeting.peers).to(gl.int64) * ROWS
    gl.store(board + peer * ROWS + gl.arange(0, ROWS, largest.type.layout), largest | _POSTED, cache_modifier=".cg")

    block = zero_result(_PEERS_AT_ONCE)
    for first in range(0, meeting.peers, _PEERS_AT_ONCE):
        posts = board + gl.minimum(first + column_numbers(block), meeting.peers - 1) * ROWS + row_numbers(block)
        theirs = gl.load(posts, volatile=True)
        while gl.max(gl.max(theirs, 1), 0) >= 0:
            theirs = gl.load(posts, volatile=True)
        largest = gl.maximum(largest, gl.convert_layout(gl.max(theirs ^ _POSTED, 1), largest.type.layout))
    return largest


@gluon.jit
def scale_for(quant: Quantization, z: gl.tuple, corner: Corner, member: gl.tensor, config: Config) -> gl.tensor:
    """The static scale; or else the `[rows, 1]` dynamic ones of these strips, which it also stores.

    `member` counts the consumers of all tiles in order.
    """
    if quant.quantizer.static:
        return static_scale(quant.quantizer)
    else:
        largest = _largest_in(quant, z, corner)
        if len(quant.meeting) > 0:
            largest, group, ours = _meet(quant.meeting, largest, member, config), 0, corner.left == 0
        else:
            group, ours = corner.left // (len(z) * z[0].shape[1]), corner.left < quant.size[1]
        scale = dynamic_scale(quant.quantizer, largest)
        rows = corner.top + gl.arange(0, scale.shape[0], scale.type.layout)
        store_scale(quant.quantizer, corner.batch, rows, group, scale, (rows < quant.size[0]) & ours)
        return scale[:, None]
