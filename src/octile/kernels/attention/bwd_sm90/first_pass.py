"""The kernel before Hopper's backward kernel. It stores the rows' terms, and zeroes what that kernel adds to."""

from functools import cache

import triton
import triton.language as tl

from octile.kernels.attention.bwd_sums import RUN
from octile.kernels.attention.bwd_triton import (
    Config,
    Forward,
    Operands,
    begin_terms,
    end_terms,
    load_rows,
    probabilities,
    share_of_sink,
)
from octile.kernels.attention.epilogue import store_head
from octile.kernels.attention.fwd_triton import load_keys, padded_dims
from octile.kernels.attention.kv_blocks import block_at, listed_blocks
from octile.kernels.attention.mask import Block
from octile.kernels.attention.problem import Problem
from octile.kernels.attention.row_terms import BOUNDARY, RowTerms, store_term
from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate
from octile.kernels.attention.score_mods import ScoreMods, tile_mods_of
from octile.kernels.common.strided import Strided
from octile.runtime.kernel import Kernel

_PRECISE_LSE = tl.constexpr(1024.0)  # under it, the LSE's rounding changes p by far less than fp16's does
_KEYS = 16  # in a step. Few, because every CTA holds the registers and the shared memory of a loop that few run


@triton.jit
def _sum_again(
    operands: Operands, params: SchedulerParams, mods: ScoreMods, tile: Tile, lse: tl.tensor, config: Config
) -> tl.tensor:
    offsets, row_sum = tl.arange(0, config.block_m), tl.zeros_like(lse)
    q = load_rows(operands.q, tile, tile.row, config.block_m, config.dim, config.padded_dim)
    tile_mods, blocks = tile_mods_of(mods, tile, tile.row + offsets), listed_blocks(mods.lists, tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key, step = block_at(mods.lists, tile, blocks, cursor, config.block_n)
        block = Block(tile.row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        k = load_keys(operands.k, (), step, key, config.block_n, config.dim, config.padded_dim)
        p = probabilities(tl.dot(q, k.T), lse[:, None], 0.0, mods, params.window, step, tile_mods, block)
        row_sum += tl.sum(p, 1)
    return row_sum


@triton.jit
def first_pass_kernel(
    operands: Operands,
    forward: Forward,
    terms: RowTerms,
    sums: Strided,
    turns: Strided,
    d_sinks: Strided,
    params: SchedulerParams,
    mods: ScoreMods,
    config: Config,
) -> None:
    tile = locate(params, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end <= 0:
        return
    d_out = load_rows(operands.d_out, tile, tile.row, config.block_m, config.v_dim, config.padded_v_dim)
    natural_lse, lse, delta = begin_terms(forward, terms, d_out, params, mods, tile, config)
    row_sum = 1 - share_of_sink(mods, tile, natural_lse)
    if len(terms.excess) > 0:  # noqa: SIM102  (the first is decided while compiling)
        if tl.max(tl.where(natural_lse < float("inf"), tl.abs(natural_lse), 0.0), 0) > _PRECISE_LSE:
            row_sum = _sum_again(operands, params, mods, tile, lse, config)
    end_terms(terms, d_sinks, params, mods, tile, natural_lse, delta, row_sum)

    rows, zeros = tile.row + tl.arange(0, config.block_m), tl.zeros([config.block_m, config.padded_dim], tl.float32)
    WIDTH: tl.constexpr = (config.dim + RUN - 1) // RUN * RUN
    store_head(sums, (), zeros, tile.batch, tile.head, tile.q_start + rows, rows < tile.row_end, WIDTH, False)
    if len(turns) > 0:
        store_term(turns, params, tile, tl.zeros_like(rows))


@cache
def choose_first_pass(problem: Problem) -> Kernel:
    padded_dim, padded_v_dim = padded_dims(problem)
    config = Config(BOUNDARY.value, _KEYS, problem.dim, problem.v_dim, max(padded_dim, RUN.value), padded_v_dim)
    name = problem.kernel_name("backward_first_pass", config.block_m, config.block_n)
    return Kernel(name, first_pass_kernel, config, warps=8, helper=True)
