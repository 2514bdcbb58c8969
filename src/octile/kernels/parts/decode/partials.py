"""What a decode kernel leaves for the kernel that joins its pieces: each piece's softmax, as it stood at the end.

A record is one head of one token from one team. Teams take the tokens in order, so `token + team × tokens in a tile`
numbers them with no prefix sum.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.tiles import Tile, Work
from octile.kernels.parts.decode.shares import Piece, Share, Teams
from octile.kernels.parts.strided import VECTOR_BYTES
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Aligned, Const

# After a record's sums. The last two are kept where team 0's record would be, and say which teams have one.
_PEAK, _TOTAL, FIRST_TEAM, LAST_TEAM = map(tl.constexpr, range(4))
_FIELDS = tl.constexpr(4)


class Partials(NamedTuple):
    records: Any
    tokens: Any
    width: Any  # of the sums


def partials_of(call: AttentionCall, teams: Teams, width: int) -> Partials:
    batches, heads, rows, _ = call.q.shape
    tokens = min(teams.tokens, rows)
    shape = batches * rows + teams.count * tokens, heads, width + _FIELDS.value
    return Partials(Aligned(call.q.new_empty(shape, dtype=torch.float32), VECTOR_BYTES), tokens, Const(width))


@triton.jit
def _record_of(
    partials: Partials, work: Work, tile: Tile, token: tl.tensor, head: tl.tensor, team: tl.tensor
) -> tl.tensor:
    row = tile.batch.to(tl.int64) * work.q_spans.rows + tile.q_start + token + tl.cast(team, tl.int64) * partials.tokens
    return partials.records + (row * work.heads + head) * (partials.width + _FIELDS)


@triton.jit
def teams_at(partials: Partials, work: Work, tile: Tile, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (_record_of(partials, work, tile, token, head, 0) + partials.width).to(tl.pointer_type(tl.int32))


@triton.jit
def store_softmax(
    partials: Partials,
    work: Work,
    share: Share,
    piece: Piece,
    tile: Tile,
    tokens: tl.tensor,
    real: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """Returns where each row's sums belong."""
    records = _record_of(partials, work, tile, tokens, tile.head, share.team)
    teams = teams_at(partials, work, tile, tokens, tile.head)
    tl.store(records + partials.width + _PEAK, peak, real)
    tl.store(records + partials.width + _TOTAL, total, real)
    tl.store(teams + FIRST_TEAM, share.team, real & piece.is_first)
    tl.store(teams + LAST_TEAM, piece.last_team, real & piece.is_first)
    return records


@triton.jit
def load_records(partials: Partials, work: Work, tile: Tile, teams: tl.tensor, used: tl.tensor) -> tl.tuple:
    """The sums, peaks and totals of a tile's first token, with a head and a team for each row."""
    records = _record_of(partials, work, tile, tile.row, tile.head, teams)
    sums = tl.load(records[:, None] + tl.arange(0, partials.width)[None, :], used[:, None], 0.0)
    peaks = tl.load(records + partials.width + _PEAK, used, -float("inf"))
    return sums, peaks, tl.load(records + partials.width + _TOTAL, used, 0.0)
