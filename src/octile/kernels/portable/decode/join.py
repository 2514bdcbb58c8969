"""Joins the pieces that either decode kernel leaves, always in the same order, and ends in attention's epilogue.

A program works on one token. Its rows are several heads or, where a token has many pieces, shares of one head's.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.attention.softmax import relative_weight
from octile.kernels.parts.attention.terms import Terms, conclude
from octile.kernels.parts.attention.tiles import Tile, Work, sequence_of, tile_at
from octile.kernels.parts.decode.partials import FIRST_TEAM, LAST_TEAM, Partials, load_records, teams_at
from octile.kernels.parts.decode.problem import Decoding
from octile.kernels.parts.decode.routing import most_queries
from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.portable.attention.output import Results, results_of, store_results
from octile.operands.calls import AttentionCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_BLOCK_ELEMENTS = 1024
_MANY_PIECES = 16  # for each tile


class Config(NamedTuple):
    rows: int
    depth: int  # records that each row reads at once
    v_dim: int
    ptx: bool
    starts_early: bool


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
def _joined(partials: Partials, work: Work, terms: Terms, tile: Tile, one_head: tl.tensor, config: Config) -> tl.tuple:
    teams = teams_at(partials, work, tile, tile.row, 0)
    first, last = tl.load(teams + FIRST_TEAM), tl.load(teams + LAST_TEAM)
    ahead, stride = tl.where(one_head, tl.arange(0, config.rows), 0), tl.where(one_head, config.rows, 1)
    acc = tl.zeros([config.rows, partials.width], tl.float32)
    peak, total = tl.full([config.rows], -float("inf"), tl.float32), tl.zeros([config.rows], tl.float32)
    for team in range(first, last + 1, stride * config.depth):
        records: tl.tuple = ()
        for i in tl.static_range(config.depth):
            members = team + i * stride + ahead
            records += (load_records(partials, work, tile, members, members <= last),)
        acc, peak, total = _added(acc, peak, total, records, terms)
    if one_head:
        highest = tl.max(peak, 0) + tl.zeros_like(peak)
        weights = relative_weight(peak, highest, terms.scaling.last)
        acc = tl.sum(weights[:, None] * acc, 0, keep_dims=True) + tl.zeros_like(acc)
        peak, total = highest, tl.sum(weights * total, 0) + tl.zeros_like(total)
    return acc, peak, total


@triton.jit
def join_kernel(
    results: Results, work: Work, partials: Partials, terms: Terms, parts: int, heads_each: int, config: Config
) -> None:
    """`parts` programs take turns at a sequence's tokens. Rows that share a head end up storing the same values."""
    groups = tl.cdiv(work.heads, heads_each)
    item, first = tl.program_id(0) // groups, tl.program_id(0) % groups * heads_each
    heads = tl.minimum(first + tl.arange(0, config.rows), tl.minimum(first + heads_each, work.heads) - 1)
    sequence = sequence_of(work, item // parts)  # the decode kernel has already waited for whatever wrote this
    if config.starts_early:
        await_previous_kernel()
    for token in range(item % parts, sequence.q_length, parts):
        tile, rows = tile_at(work, sequence, heads, token, 1, 1), token + 0 * heads
        acc, peak, total = _joined(partials, work, terms, tile, heads_each == 1, config)
        total, lse = conclude(peak, total, terms, tile, rows)
        store_results(results, acc, total, lse, terms, tile, rows, config.v_dim, config.ptx)


@cache
def _choose(v_dim: int, width: int, many: bool, gpu: Gpu) -> Plan:
    """Latency is all. Many pieces are read in one round of loads, and with few, all programs are resident at once."""
    depth, warps = (17, 4) if many else (3, 2)  # 8 rows of 17 take a piece from each of an H100's processors
    config = Config(min(_BLOCK_ELEMENTS // width, 16), depth, v_dim, gpu.platform == "cuda", gpu.arch == 90)
    return Plan("decode_join", join_kernel, config, warps=warps, starts_early=config.starts_early, helper=True)


def prepare(call: AttentionCall, decode: Launch, gpu: Gpu) -> Launch:
    work, teams, partials, terms = Decoding(*decode.arguments[1:])
    terms = terms._replace(q_scale=(), k_scale=(), bias=(), slopes=(), variant=(), dropout=())
    parts = most_queries(call)
    many = teams.count >= _MANY_PIECES * call.sequences * triton.cdiv(parts, teams.tokens)
    plan = _choose(call.v.shape[3], decode.plan.config.padded_v_dim, many, gpu)
    heads_each = 1 if many else plan.config.rows
    programs = call.sequences * parts * triton.cdiv(work.heads, heads_each)
    return Launch(plan, programs, (results_of(call), work, partials, terms, parts, heads_each))
