"""The decode kernel. A program is one warp for a tile of 8 rows, or for each 16, and streams its share of one KV head.

With so few rows the work is all in moving K and V. Warps that never wait for each other, and each keep a few blocks
on their way, leave the memory no idle moment.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.hopper.decode.products import (
    add_values,
    by_column,
    first_rows,
    for_codes,
    fp16_unit,
    operand_layout,
    parts_of,
    result_layout,
    scores_of,
    zero_output,
    zero_scores,
)
from octile.kernels.hopper.decode.stream import (
    BALLAST_BYTES,
    PLAIN,
    Config,
    Operands,
    Stages,
    advance_stream,
    allocate_stages,
    start_stream,
    token_scales,
)
from octile.kernels.hopper.fragments import column_numbers, row_numbers
from octile.kernels.parts.attention.bias import load_bias
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.dropout import apply_dropout
from octile.kernels.parts.attention.scales import of_channels
from octile.kernels.parts.attention.terms import Terms, apply_terms, head_of, to_exponents
from octile.kernels.parts.attention.tiles import Tile, Work
from octile.kernels.parts.attention.variant import hook_query
from octile.kernels.parts.decode.partials import Partials, keep, store_softmax
from octile.kernels.parts.decode.shares import Piece, Share, Teams, by_rows, find_share, has_more, take_piece
from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.parts.strided import block_pointers

_SEQUENCES_EACH = gl.constexpr(4)  # whose lengths a thread reads at once


@gluon.jit
def decode_kernel(
    operands: Operands, work: Work, teams: Teams, partials: Partials, terms: Terms, config: Config
) -> None:
    stages = allocate_stages(operands, terms, config)
    ballast = gl.allocate_shared_memory(gl.int8, [config.ballast, BALLAST_BYTES], PLAIN)
    await_previous_kernel(ADMITS_NEXT=False)
    layout: gl.constexpr = gl.BlockedLayout([_SEQUENCES_EACH], [32], [gl.num_warps()], [0])
    lanes = gl.arange(0, _SEQUENCES_EACH * 32 * gl.num_warps(), layout)
    share, cursor = find_share(work, teams, lanes, config.block_n)
    while has_more(work, share, cursor):
        piece, cursor = take_piece(work, teams, share, cursor, config.block_n)
        if piece.tile.row_end > 0:
            _attend(stages, operands, work, teams, partials, terms, share, piece, config)
    async_copy.wait_group(0)
    ballast._keep_alive()


@gluon.jit
def _load_queries(
    operands: Operands, k: gl.tensor, work: Work, teams: Teams, terms: Terms, tile: Tile, config: Config
) -> gl.tuple:
    """Q as operands, and what each row of its products is in units of."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    layout: gl.constexpr = operand_layout(0, gl.num_warps(), 2 * parts_of(k.dtype, k.layout))
    tile, tokens, real = by_rows(work, teams, tile, gl.arange(0, ROWS, gl.SliceLayout(1, layout)))
    dims = gl.arange(0, config.padded_dim, gl.SliceLayout(0, layout))
    pointers = block_pointers(operands.q, tile.batch, tile.head, tile.q_start + tokens, dims)
    q = gl.load(pointers, real[:, None] & (dims < config.dim)[None, :], 0.0)
    q = hook_query(q, terms.variant, tile, tokens[:, None], dims[None, :], config.dim)
    if k.dtype.primitive_bitwidth == 8:
        return for_codes(q.to(gl.float32) * of_channels(terms.k_scale, tile, dims[None, :], config.dim))
    else:
        return (q,), gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, result_layout(gl.num_warps())))


@gluon.jit
def _attend(
    stages: Stages,
    operands: Operands,
    work: Work,
    teams: Teams,
    partials: Partials,
    terms: Terms,
    share: Share,
    piece: Piece,
    config: Config,
) -> None:
    no_scores = first_rows(zero_scores(config.block_n), config.block_m)
    layout: gl.constexpr = no_scores.type.layout
    PARTS: gl.constexpr = parts_of(stages.v.dtype, stages.v.layout)
    pages = start_stream(stages, operands, terms, piece.tile)
    q, q_unit = _load_queries(operands, stages.k, work, teams, terms, piece.tile, config)
    tile, tokens, real = by_rows(work, teams, piece.tile, gl.arange(0, config.block_m, gl.SliceLayout(1, layout)))
    head, row = head_of(terms, tile, tokens), tile.row & -16

    acc = [zero_output(config.padded_v_dim // PARTS, config.block_m) for _ in (0,) * PARTS]
    total = gl.zeros_like(tokens).to(gl.float32)
    peak, unit, stage = total - float("inf"), total + 1, 0
    reach = total
    for key in range(tile.key, tile.key_end, config.block_n):
        block = Block(row, key, (tokens - row)[:, None], column_numbers(no_scores))
        bias = load_bias(terms.bias, tile, block)
        pages = advance_stream(stages, stage, operands, terms, tile, key, pages)
        products = first_rows(scores_of(q, stages.k.index(stage)) * q_unit[:, None], config.block_m)
        key_scales = token_scales(stages.k_scales, stage, terms.k_scale, layout)
        scores, largest = apply_terms(products, key_scales, bias, terms, work.window, tile, head, block)
        exponents, shrink, peak = to_exponents(scores, largest, peak, key_scales, terms, head)
        weights = gl.exp2(exponents)
        total = total * shrink + gl.sum(weights, 1)
        weights = apply_dropout(weights, terms.dropout, head.stream, block)
        if len(terms.v_scale) > 0 and terms.v_scale.by_token:
            weights *= token_scales(stages.v_scales, stage, terms.v_scale, layout)
            weights, shrink, reach, unit = _in_range(weights, shrink, reach, unit)
        acc = add_values(acc, shrink, weights, stages.v.index(stage))
        stage = gl.where(stage == config.stages - 1, 0, stage + 1)

    records = store_softmax(partials, work, share, piece, tile, tokens, real, peak, total)
    first_sums, units, stored = by_column(records), by_column(unit), by_column(real)
    for part in gl.static_range(PARTS):
        keep(first_sums + PARTS * row_numbers(acc[part]) + part, acc[part] * units, stored)


@gluon.jit
def _in_range(weights: gl.tensor, shrink: gl.tensor, reach: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """Weights that carry V's scales may be of any size, so each row keeps its sums in a unit that suits its largest."""
    reach = gl.maximum(reach * shrink, gl.max(gl.abs(weights), 1))
    new_unit = fp16_unit(reach)
    inverse = 1.0 / new_unit
    return weights * inverse[:, None], shrink * unit * inverse, reach, new_unit
