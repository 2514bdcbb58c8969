"""Joins the pieces that either decode kernel leaves, always in the same order, and ends in attention's epilogue.

A program works on one token. Its rows are several heads or, the fewer the tokens, shares of the pieces of fewer heads.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.softmax import relative_weight
from octile.kernels.parts.attention.terms import Terms, conclude
from octile.kernels.parts.attention.tiles import Tile, Work, sequence_of, tile_at
from octile.kernels.parts.decode.partials import (
    FIRST_TEAM,
    LAST_TEAM,
    Partials,
    load_records,
    record_of,
    team_stride,
    teams_at,
)
from octile.kernels.parts.decode.problem import Decoding
from octile.kernels.parts.decode.routing import most_queries
from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.portable.attention.output import Results, results_of, store_results
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import larger, smaller

_BLOCK_ELEMENTS = 1024
_MANY_PIECES = 16  # for each tile
_PROGRAMS_EACH = 4  # on a processor; more would slow each other


class Config(NamedTuple):
    rows: int
    depth: int  # records that each row reads at once
    sharings: int  # rows share a head if `head_bits` is less than this
    v_dim: int
    ptx: bool
    pdl: bool


@triton.jit
def _added(acc: tl.tensor, peak: tl.tensor, total: tl.tensor, records: tl.tuple, terms: Terms) -> tl.tuple:
    """A step of each row's softmax, in which the peaks of some records stand for scores."""
    new_peak = peak
    for i in tl.static_range(len(records)):
        new_peak = tl.maximum(new_peak, records[i][1])
    shrink = relative_weight(peak, new_peak, terms.scaling.last)
    acc, total = acc * shrink[:, None], total * shrink
    for i in tl.static_range(len(records)):
        weight = relative_weight(records[i][1], new_peak, terms.scaling.last)
        acc, total = acc + weight[:, None] * records[i][0], total + weight * records[i][2]
    return acc, new_peak, total


@triton.jit
def _pooled(acc: tl.tensor, peak: tl.tensor, total: tl.tensor, terms: Terms, HEADS: tl.constexpr) -> tl.tuple:
    """Give each row the whole of its head, of which it has a share."""
    SHARES: tl.constexpr = acc.shape[0] // HEADS
    peaks, sums = peak.reshape(SHARES, HEADS), acc.reshape(SHARES, HEADS, acc.shape[1])
    highest = tl.max(peaks, 0, keep_dims=True) + tl.zeros_like(peaks)
    weights = relative_weight(peaks, highest, terms.scaling.last)
    sums = tl.sum(weights[:, :, None] * sums, 0, keep_dims=True) + tl.zeros_like(sums)
    totals = tl.sum(weights * total.reshape(SHARES, HEADS), 0, keep_dims=True) + tl.zeros_like(peaks)
    return sums.reshape(acc.shape), highest.reshape(peak.shape), totals.reshape(peak.shape)


@triton.jit
def _whole(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, terms: Terms, head_bits: tl.tensor, SHARINGS: tl.constexpr
) -> tl.tuple:
    """`_pooled`, for heads that are counted at run time. The branches nest, because a chain crashes Triton 3.8."""
    if SHARINGS > 0:
        if head_bits == SHARINGS - 1:
            acc, peak, total = _pooled(acc, peak, total, terms, 2 ** (SHARINGS - 1))
        else:
            acc, peak, total = _whole(acc, peak, total, terms, head_bits, SHARINGS - 1)
    return acc, peak, total


@triton.jit
def _joined(partials: Partials, work: Work, terms: Terms, tile: Tile, head_bits: tl.tensor, config: Config) -> tl.tuple:
    teams = teams_at(partials, work, tile, tile.row, 0)
    first, last = tl.load(teams + FIRST_TEAM), tl.load(teams + LAST_TEAM)
    ahead, shares = tl.arange(0, config.rows) >> head_bits, tl.cast(config.rows, tl.int32) >> head_bits
    acc = tl.zeros([config.rows, partials.width], tl.float32)
    peak, total = tl.full([config.rows], -float("inf"), tl.float32), tl.zeros([config.rows], tl.float32)
    for team in range(first, last + 1, shares * config.depth):
        pointers = record_of(partials, work, tile, tile.row, tile.head, team + ahead)
        records: tl.tuple = ()
        for i in tl.static_range(config.depth):
            records += (load_records(partials, pointers, ahead <= last - team - i * shares),)
            pointers += shares * team_stride(partials, work)
        acc, peak, total = _added(acc, peak, total, records, terms)
    return _whole(acc, peak, total, terms, head_bits, config.sharings)


@triton.jit
def join_kernel(
    results: Results, work: Work, partials: Partials, terms: Terms, parts: int, head_bits: int, config: Config
) -> None:
    """`parts` programs take turns at a sequence's tokens, each with `2**head_bits` heads.

    Rows that share a head end up storing the same values.
    """
    groups = (work.heads - 1 >> head_bits) + 1
    item, first = tl.program_id(0) // groups, tl.program_id(0) % groups << head_bits
    heads = tl.minimum(first + (tl.arange(0, config.rows) & (1 << head_bits) - 1), work.heads - 1)
    sequence = sequence_of(work, item // parts)  # the decode kernel has already waited for whatever wrote this
    if config.pdl:
        await_previous_kernel()
    for token in range(item % parts, sequence.q_length, parts):
        tile, rows = tile_at(work, sequence, heads, token, 1, 1), token + 0 * heads
        acc, peak, total = _joined(partials, work, terms, tile, head_bits, config)
        total, lse = conclude(peak, total, terms, tile, rows)
        store_results(results, acc, total, lse, terms, tile, rows, config.v_dim, config.ptx)


@cache
def _choose(v_dim: int, width: int, many: bool, gpu: Gpu) -> Kernel:
    """Latency is all. Many pieces are read in one round of loads, and with few, all programs are resident at once."""
    depth, warps = (17, 4) if many else (3, 2)  # 8 rows of 17 take a piece from each of an H100's processors
    rows = min(_BLOCK_ELEMENTS // width, 16)
    config = Config(rows, depth, 1 if many else rows.bit_length() - 1, v_dim, gpu.platform == "cuda", gpu.arch == 90)
    return Kernel("decode_join", join_kernel, config, warps=warps, pdl=config.pdl, helper=True)


def prepare(args: AttentionArgs, decode: Launch, gpu: Gpu) -> Launch:
    work, teams, partials, terms = Decoding(*decode.arguments[1:])
    terms = terms._replace(q_scale=(), k_scale=(), bias=(), slopes=(), variant=(), dropout=())
    parts = most_queries(args)
    many = teams.count >= _MANY_PIECES * args.sequences * triton.cdiv(parts, 1 << teams.token_bits)
    plan = _choose(args.v.shape[3], decode.kernel.config.padded_v_dim, many, gpu)
    items = args.sequences * parts
    # One sequence may hold most of the pieces, so spread the heads over as many programs as come free of charge.
    head_bits = 0 if many else (larger(items * work.heads - 1, 0) // (_PROGRAMS_EACH * gpu.sms)).bit_length()
    head_bits = smaller(head_bits, plan.config.sharings)
    programs = items * triton.cdiv(work.heads, 1 << head_bits)
    return Launch(plan, programs, (results_of(args), work, partials, terms, parts, head_bits))
