"""The kernel that computes dS once more, and adds it to the bias's gradient in the bias's own shape.

It runs only for a bias that needs a gradient. A CTA takes some of the bias's columns, in one head of one sequence, and
adds with atomics, since a broadcast bias has many such CTAs. For repeatable bits one CTA takes all the heads and
sequences that share its columns, in order.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import BackwardArgs
from octile.kernels.attention.bias import ByScore, by_score, elements_of
from octile.kernels.attention.bwd_triton import (
    Config,
    Operands,
    backward_problem,
    kernel_of,
    key_tile_mods,
    load_key_tile,
    load_rows,
    operands_of,
    probabilities,
    walk_of,
    with_marks,
)
from octile.kernels.attention.dropout import dropout_derivative
from octile.kernels.attention.mask import Block
from octile.kernels.attention.problem import Problem
from octile.kernels.attention.q_blocks import Readers, query_blocks, readers_of, row_at
from octile.kernels.attention.row_terms import RowTerms, load_delta, load_lse
from octile.kernels.attention.scheduler import SchedulerParams, Tile, scheduler_params, sequence_of, tile_at
from octile.kernels.attention.score_mods import ScoreMods, tile_mods_of
from octile.kernels.attention.softmax import softmax_derivative
from octile.kernels.common.types import Constexpr, Int32
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import larger


class Shares(NamedTuple):
    """How much one CTA takes, and along which axes it sums a block before it adds that."""

    sequences: Int32
    heads: Int32
    columns: Int32
    parts: Int32  # CTAs side by side along the columns
    sums_rows: Constexpr[bool]
    sums_columns: Constexpr[bool]


@triton.jit
def _add(d_bias: ByScore, d_scores: tl.tensor, shares: Shares, tile: Tile, block: Block) -> None:
    """No two threads add to one element at once, and the barrier keeps each element's terms in order."""
    rows, columns = block.rows, block.columns
    if shares.sums_rows:
        d_scores, rows = tl.sum(d_scores, 0, keep_dims=True), tl.arange(0, 1)[:, None]
    if shares.sums_columns:
        d_scores, columns = tl.sum(d_scores, 1, keep_dims=True), tl.arange(0, 1)[None, :]
    pointers, inside = elements_of(d_bias, tile, Block(block.row, block.key, rows, columns))
    tl.atomic_add(pointers, d_scores, inside, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _add_key_tile(
    operands: Operands,
    terms: RowTerms,
    d_bias: ByScore,
    shares: Shares,
    readers: Readers,
    mods: ScoreMods,
    params: SchedulerParams,
    tile: Tile,
    key: tl.tensor,
    is_own: tl.tensor,
    config: Config,
) -> None:
    k, v = load_key_tile(operands, tile, key, config)
    offsets = tl.arange(0, config.block_m)
    tile_mods = tile_mods_of(mods, tile, offsets)
    blocks = query_blocks(readers, params.window, tile, key, config.block_m, config.block_n)
    for cursor in range(blocks.begin, blocks.end, config.block_m):
        row = row_at(readers, tile, blocks, cursor)
        block = Block(row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        q = load_rows(operands.q, tile, row, config.block_m, config.dim, config.padded_dim)
        s = tl.dot(q, k.T, input_precision="ieee")
        d_out = load_rows(operands.d_out, tile, row, config.block_m, config.v_dim, config.padded_v_dim)
        d_p = tl.dot(d_out, v.T, input_precision="ieee")
        lse, excess = load_lse(terms, params, tile, block, len(readers) > 0)
        p = probabilities(s, lse, excess, mods, params.window, tile, tile_mods, block)
        delta = load_delta(terms, params, tile, block, len(readers) > 0)
        marked = with_marks(p, mods, tile_mods, block)
        d_scores = softmax_derivative(*dropout_derivative(marked, d_p, mods.dropout), delta)
        _add(d_bias, tl.where(is_own[None, :], d_scores, 0.0), shares, tile, block)


@triton.jit
def bias_kernel(
    operands: Operands,
    terms: RowTerms,
    d_bias: ByScore,
    shares: Shares,
    params: SchedulerParams,
    readers: Readers,
    mods: ScoreMods,
    config: Config,
) -> None:
    column, group = tl.program_id(0) % shares.parts * shares.columns, tl.program_id(0) // shares.parts
    head_groups = params.heads // shares.heads
    for index in range(shares.sequences):
        sequence = sequence_of(params, group // head_groups * shares.sequences + index)
        # Tiles are laid from a sequence's first key, so under left padding the CTA's columns lie in two of them.
        first = column if params.packed else column - sequence.k_start
        end = tl.minimum(first + shares.columns, sequence.k_length)
        for member in range(shares.heads):
            head = group % head_groups * shares.heads + member
            tile = tile_at(params, sequence, head, 0 * head, sequence.q_length, config.block_n)
            for key in range(tl.maximum(first, 0) // config.block_n * config.block_n, end, config.block_n):
                keys = key + tl.arange(0, config.block_n)
                is_own = (keys >= first) & (keys < end)
                _add_key_tile(operands, terms, d_bias, shares, readers, mods, params, tile, key, is_own, config)


@cache
def _choose(problem: Problem, gpu: Gpu) -> Kernel:
    """The tiles of the kernel for dK and dV. The barrier leaves nothing for more stages to overlap."""
    return kernel_of("bias", bias_kernel, walk_of(problem, gpu, holds_keys=True)._replace(stages=1), problem)


def prepare(args: BackwardArgs, terms: RowTerms, gpu: Gpu) -> list[Launch]:
    if args.d_bias is None:
        return []
    call, kernel, d_bias = args.forward, _choose(backward_problem(args), gpu), args.d_bias_by_score
    one_entry, one_head, one_row, one_column = (bool(size == 1) for size in args.d_bias.shape)
    shared_by_sequences = one_row if call.packed else one_entry  # packed sequences have rows of their own
    sequences = larger(call.sequences, 1) if args.deterministic and shared_by_sequences else 1
    heads = call.q.shape[1] if args.deterministic and one_head else 1
    columns = larger(d_bias.shape[3], 1) if one_column else kernel.config.block_n
    parts = triton.cdiv(d_bias.shape[3], columns)
    shares = Shares(sequences, heads, columns, parts, Const(one_row), Const(one_column))
    params = scheduler_params(call, gpu, kernel.config.block_m)
    arguments = (
        operands_of(args),
        terms,
        by_score(d_bias, call),
        shares,
        params,
        readers_of(call),
        key_tile_mods(args, gpu),
    )
    return [Launch(kernel, call.sequences // sequences * (call.q.shape[1] // heads) * parts, arguments)]
