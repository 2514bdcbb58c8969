"""How the decode kernels share out a batch, whatever its lengths turn out to be.

A tile is a few query tokens times the heads that share a KV head. Lay all tiles' blocks of keys end to end, and cut
that line into equal shares. Each goes to a team, which has a program for every KV head. So a long sequence is spread
over many teams and short ones share one, and the grid never depends on a length. Each program works the cuts out for
itself, which is quicker than a launch to do so.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.mask import end_key
from octile.kernels.parts.attention.tiles import Sequence, Tile, Work, first_seen, sequence_of, tile_at
from octile.kernels.parts.decode.routing import most_queries, query_limit
from octile.runtime.arguments import Const
from octile.runtime.plans.slots import fixed

_LEAST_SHARE = tl.constexpr(2)  # blocks
_MOST_SPLITS = 256
_SHORT_LINE = 2**30  # places; they and their sums then fit in 32 bits


class Teams(NamedTuple):
    count: Any
    head_tiles: Any  # programs for each KV head
    head_bits: Any  # a tile's row r is head `r % 2**head_bits` of its token
    token_bits: Any  # a tile has `2**token_bits` tokens
    long_line: Any
    one_head: Any  # hooks are promised a scalar


class Share(NamedTuple):
    """A program's stretch of the line."""

    team: Any
    head: Any  # the first in its tiles
    size: Any
    end: Any


class Cursor(NamedTuple):
    place: Any
    sequence: Any  # the one that holds it
    sequence_place: Any  # where that begins


class Piece(NamedTuple):
    """A tile whose keys are cut down to a share."""

    tile: Any
    is_first: Any
    last_team: Any


def tile_rows(args: AttentionArgs, fewest: int, most: int) -> int:
    """One of three heights, so that varying batches compile little: for one token, for 16 rows, and for 16 tokens."""
    heads = triton.next_power_of_2(fixed(args.q.shape[1] // args.k.shape[1]))
    heights = [min(max(rows, fewest), most) for rows in (heads, 16, 16 * heads)]
    return next((rows for rows in heights if rows >= most_queries(args) * heads), heights[-1])


def _is_line_long(args: AttentionArgs, tokens: int, keys: int) -> bool:
    """Whether any lengths, even bad ones, could make it so."""
    if args.packed and args.pages is None:  # any sequence might span all rows, so the bound is soon passed
        return True
    tiles = args.sequences * triton.cdiv(query_limit(args), tokens)
    return bool(tiles * (args.k.shape[2] // keys + 2) > _SHORT_LINE)


def teams_of(args: AttentionArgs, rows: int, keys: int, programs: int) -> tuple[Teams, int]:
    """Teams for steps of `rows` × `keys`, and how many programs they make up. `programs` would fill the GPU."""
    kv_heads, one_head = args.k.shape[1], any(args.hooks[:3])
    group = fixed(args.q.shape[1] // kv_heads)
    heads = 1 if one_head else min(triton.next_power_of_2(group), rows)
    head_tiles, tokens = triton.cdiv(group, heads), rows // heads
    count = max(programs // (kv_heads * head_tiles), 1)
    if args.splits is not None:
        count = min(args.splits, _MOST_SPLITS) * args.sequences * triton.cdiv(most_queries(args), tokens)
    bits = heads.bit_length() - 1, tokens.bit_length() - 1
    teams = Teams(count, head_tiles, *bits, Const(_is_line_long(args, tokens, keys)), Const(one_head))
    return teams, count * kv_heads * head_tiles if args.sequences else 0


@triton.jit
def _as_place(x: tl.tensor, teams: Teams) -> tl.tensor:
    """No key is read until a share is found, and 64 bits would make that take half as long again."""
    return tl.cast(x, tl.int64 if teams.long_line else tl.int32)


@triton.jit
def _extent(work: Work, teams: Teams, sequence: Sequence, BLOCK_N: tl.constexpr) -> tl.tuple:
    """A sequence's tiles, and the places that each takes: its blocks, and one for the cost of starting."""
    keys = end_key(work.window, sequence.q_length - 1 + sequence.shift, sequence.k_length) - first_seen(work, sequence)
    blocks = (tl.maximum(keys, 0) + BLOCK_N - 1) // BLOCK_N
    return _as_place((sequence.q_length - 1 >> teams.token_bits) + 1, teams), blocks + 1


@triton.jit
def _places(work: Work, teams: Teams, numbers: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    tiles, each = _extent(work, teams, sequence_of(work, tl.minimum(numbers, work.sequences - 1)), BLOCK_N)
    return tl.where(numbers < work.sequences, tiles * each, 0)


@triton.jit
def find_share(work: Work, teams: Teams, lanes: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's share, and a cursor at its start. `lanes` counts from 0: so many sequences are read at once."""
    width = work.heads // work.heads_per_kv * teams.head_tiles
    team, member = tl.program_id(0) // width, tl.program_id(0) % width
    head = member // teams.head_tiles * work.heads_per_kv + (member % teams.head_tiles << teams.head_bits)

    total = _as_place(0, teams)
    for first in range(0, work.sequences, lanes.shape[0]):
        total += tl.sum(_places(work, teams, first + lanes, BLOCK_N), 0)
    size = tl.maximum((total + teams.count - 1) // teams.count, _LEAST_SHARE)
    begin = tl.minimum(team * size, total)

    first, passed, passed_places = 0, 0, _as_place(0, teams)
    while (passed == first) & (first < work.sequences):
        places = _places(work, teams, first + lanes, BLOCK_N)
        is_passed = passed_places + tl.cumsum(places, 0) <= begin
        passed += tl.sum(is_passed.to(tl.int32), 0)
        passed_places += tl.sum(tl.where(is_passed, places, 0), 0)
        first += lanes.shape[0]
    return Share(team, head, size, tl.minimum(begin + size, total)), Cursor(begin, passed, passed_places)


@triton.jit
def has_more(work: Work, share: Share, cursor: Cursor) -> tl.tensor:
    return (cursor.place < share.end) & (cursor.sequence < work.sequences)


@triton.jit
def take_piece(work: Work, teams: Teams, share: Share, cursor: Cursor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The piece at the cursor, and the cursor after it. A sequence with no queries gives a tile with no rows."""
    sequence = sequence_of(work, cursor.sequence)
    tiles, each = _extent(work, teams, sequence, BLOCK_N)
    index = (cursor.place - cursor.sequence_place) // each
    tile_place = cursor.sequence_place + index * each
    stop = tl.where(tiles > 0, tl.minimum(tile_place + each, share.end), cursor.place)

    whole = tile_at(work, sequence, share.head, index.to(tl.int32) << teams.token_bits, 1 << teams.token_bits, BLOCK_N)
    key = whole.key + (cursor.place - tile_place).to(tl.int32) * BLOCK_N
    key_end = tl.minimum(whole.key + (stop - tile_place).to(tl.int32) * BLOCK_N, whole.key_end)
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, _, _ = whole
    tile = Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)
    piece = Piece(tile, cursor.place == tile_place, ((tile_place + each - 1) // share.size).to(tl.int32))

    done = stop == cursor.sequence_place + tiles * each
    return piece, Cursor(stop, cursor.sequence + done.to(tl.int32), tl.where(done, stop, cursor.sequence_place))


@triton.jit
def by_rows(work: Work, teams: Teams, tile: Tile, offsets: tl.tensor) -> tl.tuple:
    """The tile with a head for each of its rows, each row's token, and which rows are real."""
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end = tile
    tokens = row + (offsets >> teams.head_bits)
    real = tokens < row_end
    if not teams.one_head:
        heads, last = head + (offsets & (1 << teams.head_bits) - 1), (kv_head + 1) * work.heads_per_kv - 1
        head, real = tl.minimum(heads, last), real & (heads <= last)
    tile = Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)
    return tile, tokens, real
