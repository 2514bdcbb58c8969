"""The decode kernel in plain Triton: attention's own loop, on tiles whose rows are several heads of a few tokens."""

import triton
import triton.language as tl

from octile.kernels.parts.attention.terms import Terms, head_of
from octile.kernels.parts.attention.tiles import Work
from octile.kernels.parts.decode.partials import Partials, keep, store_softmax
from octile.kernels.parts.decode.shares import Teams, by_rows, find_share, has_more, take_piece
from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.portable.attention.tile import Config, Operands, load_queries, sweep

_LANES = tl.constexpr(128)


@triton.jit
def decode_kernel(
    operands: Operands, work: Work, teams: Teams, partials: Partials, terms: Terms, config: Config
) -> None:
    if config.pdl:
        await_previous_kernel(ADMITS_NEXT=False)
    share, cursor = find_share(work, teams, tl.arange(0, _LANES), config.block_n)
    while has_more(work, share, cursor):
        piece, cursor = take_piece(work, teams, share, cursor, config.block_n)
        if piece.tile.row_end > 0:
            tile, tokens, real = by_rows(work, teams, piece.tile, tl.arange(0, config.block_m))
            queries, head = load_queries(operands.q, terms, tile, tokens, config), head_of(terms, tile, tokens)
            row = tile.row & -16
            acc, peak, total = sweep(queries, operands, terms, work.window, tile, head, row, tokens - row, config)
            records = store_softmax(partials, work, share, piece, tile, tokens, real, peak, total)
            keep(records[:, None] + tl.arange(0, config.padded_v_dim)[None, :], acc, real[:, None])
