"""What a decode kernel leaves for the kernel that joins its pieces: each piece's softmax, as it stood at the end.

A record is one head of one token from one team. Teams take the tokens in order, so `token + team × tokens in a tile`
numbers them with no prefix sum.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.tiles import Tile, Work
from octile.kernels.parts.decode.shares import Piece, Share, Teams
from octile.kernels.parts.strided import VECTOR_BYTES
from octile.runtime.arguments import Aligned, Const
from octile.runtime.plans.slots import smaller

# After a record's sums. The last two are kept where team 0's record would be, and say which teams have one.
_PEAK, _TOTAL, FIRST_TEAM, LAST_TEAM = map(tl.constexpr, range(4))
_FIELDS = tl.constexpr(4)
_NO_KEYS = tl.constexpr(0xFF800000)  # a peak of −inf and a total of 0, as one int64


class Partials(NamedTuple):
    records: Any
    tokens: Any
    width: Any  # of the sums


def partials_of(args: AttentionArgs, teams: Teams, width: int) -> Partials:
    batches, heads, rows, _ = args.q.shape
    tokens = smaller(1 << teams.token_bits, rows)
    shape = batches * rows + teams.count * tokens, heads, width + _FIELDS.value
    return Partials(Aligned(args.q.new_empty(shape, dtype=torch.float32), VECTOR_BYTES), tokens, Const(width))


@triton.jit
def record_of(
    partials: Partials, work: Work, tile: Tile, token: tl.tensor, head: tl.tensor, team: tl.tensor
) -> tl.tensor:
    row = tile.batch.to(tl.int64) * work.q_spans.rows + tile.q_start + token + tl.cast(team, tl.int64) * partials.tokens
    return partials.records + (row * work.heads + head) * (partials.width + _FIELDS)


@triton.jit
def teams_at(partials: Partials, work: Work, tile: Tile, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (record_of(partials, work, tile, token, head, 0) + partials.width).to(tl.pointer_type(tl.int32))


@triton.jit
def keep(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """A store that K and V do not push out of L2. Writing records to memory amid those reads would cost up to 6%."""
    tl.store(pointers, values, mask, eviction_policy="evict_last")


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
    records = record_of(partials, work, tile, tokens, tile.head, share.team)
    teams = teams_at(partials, work, tile, tokens, tile.head)
    keep(records + partials.width + _PEAK, peak, real)
    keep(records + partials.width + _TOTAL, total, real)
    keep(teams + FIRST_TEAM, share.team, real & piece.is_first)
    keep(teams + LAST_TEAM, piece.last_team, real & piece.is_first)
    return records


@triton.jit
def team_stride(partials: Partials, work: Work) -> tl.tensor:
    return tl.cast(partials.tokens, tl.int64) * work.heads * (partials.width + _FIELDS)


@triton.jit
def load_records(partials: Partials, records: tl.tensor, used: tl.tensor) -> tl.tuple:
    """Their sums, peaks and totals. This is their last use, so they give up their hold on L2."""
    columns = tl.arange(0, partials.width)[None, :]
    sums = tl.load(records[:, None] + columns, used[:, None], 0.0, eviction_policy="evict_first")
    pairs = (records + partials.width + _PEAK).to(tl.pointer_type(tl.int64))
    both = tl.load(pairs, used, _NO_KEYS, eviction_policy="evict_first")
    return sums, both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
