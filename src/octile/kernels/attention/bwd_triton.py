"""Attention's backward pass in plain Triton, for every GPU and the interpreter.

    p  = exp(s − lse)              dV = dropped(p)ᵀ · dO
    dP = dropped(dO · Vᵀ)          delta = Σ dO · O − dLSE, for each row
    dS = p · (dP − delta)          dQ = dS · K and dK = dSᵀ · Q

Two kernels each keep their sums in registers, so there are no atomics and the bits repeat. That takes seven products
for each block, where FlashAttention-2 takes five and adds dQ to memory in fp32.

    dq_kernel     a tile of queries walks its keys, as in the forward pass    ─► dQ, and each row's `RowTerms`
    dkv_kernel    a tile of keys walks its queries, in every head of its GQA group    ─► dK, dV

The second computes its blocks transposed, so that p and dS go from one product to the next in registers.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import BackwardArgs
from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.dropout import apply_dropout, dropout_derivative, kept_factor
from octile.kernels.attention.epilogue import store_head
from octile.kernels.attention.fwd_triton import Tiling, load_block, load_keys, padded_dims
from octile.kernels.attention.kv_blocks import block_at, in_order, listed_blocks
from octile.kernels.attention.mask import Block, Window
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.q_blocks import Readers, query_blocks, readers_of, row_at
from octile.kernels.attention.scheduler import (
    SchedulerParams,
    Tile,
    key_scheduler_params,
    locate,
    locate_keys,
    scheduler_params,
    tile_at,
    with_head,
)
from octile.kernels.attention.score_mods import (
    ScoreMods,
    TileMods,
    apply_score_mods,
    load_by_head,
    scaling_derivative,
    score_mods_of,
    tile_mods_of,
)
from octile.kernels.attention.softmax import final_exponents, in_softmax_units, sink_share
from octile.kernels.attention.tile_order import with_long_lists_first
from octile.kernels.common.strided import Strided, block_pointers, is_aligned, row_pointers, strided
from octile.kernels.common.types import Maybe
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Config(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    dim: int
    v_dim: int
    padded_dim: int
    padded_v_dim: int


class Operands(NamedTuple):
    """Each is `[batch, heads, rows, dim]`."""

    q: Strided
    k: Strided
    v: Strided
    d_out: Strided


class Forward(NamedTuple):
    out: Strided  # [batch, heads, rows, v_dim]
    lse: Strided  # [batch, heads, rows] fp32
    d_lse: Maybe[Strided]  # the same


class RowTerms(NamedTuple):
    """What a row's p and dS depend on beside its scores. Each is `[batch, heads, rows]` fp32.

    Beside a huge bias, such as a whole row of the lowest float, the LSE has lost the row's sum to rounding. So with a
    float bias the first kernel sums p again, and `excess` is the base-2 logarithm of that sum.
    """

    lse: Strided  # `in_softmax_units`. It is +inf for a row that sees no key, whose p is then 0
    delta: Strided
    excess: Maybe[Strided]


@triton.jit
def load_rows(
    tensor: Strided, tile: Tile, row: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A block of Q, of the output or of its gradient. Only a scalar changes from step to step."""
    rows = tl.arange(0, ROWS)
    first_block = block_pointers(tensor, tile.batch, tile.head, tile.q_start + rows, tl.arange(0, WIDTH))
    return load_block(first_block + tl.cast(row, tl.int64) * tensor.row, row + rows < tile.row_end, DIM)


@triton.jit
def load_key_tile(operands: Operands, tile: Tile, key: tl.tensor, config: Config) -> tl.tuple:
    """A tile's K and V. Keys that no query of the sequence sees may hold NaN, so they read as zeros."""
    keys, dims, v_dims = (
        key + tl.arange(0, config.block_n),
        tl.arange(0, config.padded_dim),
        tl.arange(0, config.padded_v_dim),
    )
    rows, seen = tile.k_start + keys, (keys >= tile.key) & (keys < tile.key_end)
    k = load_block(block_pointers(operands.k, tile.kv_batch, tile.kv_head, rows, dims), seen, config.dim)
    v = load_block(block_pointers(operands.v, tile.kv_batch, tile.kv_head, rows, v_dims), seen, config.v_dim)
    return k, v


@triton.jit
def _load_by_row(tensor: Strided, tile: Tile, rows: tl.tensor, other: tl.constexpr) -> tl.tensor:
    return tl.load(row_pointers(tensor, tile.batch, tile.head, tile.q_start + rows), rows < tile.row_end, other)


@triton.jit
def _store_by_row(tensor: Strided, tile: Tile, rows: tl.tensor, values: tl.tensor) -> None:
    tl.store(row_pointers(tensor, tile.batch, tile.head, tile.q_start + rows), values, rows < tile.row_end)


@triton.jit
def load_row_terms(terms: RowTerms, tile: Tile, rows: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The terms of some rows, with a new axis along which the keys lie. Rows past the sequence get a p of 0."""
    lse = tl.expand_dims(_load_by_row(terms.lse, tile, rows, float("inf")), AXIS)
    delta = tl.expand_dims(_load_by_row(terms.delta, tile, rows, 0.0), AXIS)
    excess = tl.expand_dims(_load_by_row(terms.excess, tile, rows, 0.0), AXIS) if len(terms.excess) > 0 else 0.0
    return lse, delta, excess


@triton.jit
def softmax_backward(
    s: tl.tensor,
    d_p: tl.tensor,
    row_terms: tl.tuple,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    block: Block,
) -> tl.tuple:
    """From a block's Q·K and dO·V to its `p`, before dropout, and the gradient of its scores."""
    lse, delta, excess = row_terms
    scores, _ = apply_score_mods(s, 1.0, load_bias(mods.bias, tile, block), mods, window, tile, tile_mods, block)
    p = tl.exp2(final_exponents(scores, lse, mods.scaling.last) - excess)
    return p, p * (dropout_derivative(d_p, mods.dropout, tile_mods.stream, block) - delta)


# --- dQ.


@triton.jit
def _lse_and_delta(forward: Forward, d_out: tl.tensor, tile: Tile, rows: tl.tensor, config: Config) -> tl.tuple:
    """The LSE is in natural units, and +inf for a row that sees no key. Its gradient may be NaN there."""
    out = load_rows(forward.out, tile, tile.row, config.block_m, config.v_dim, config.padded_v_dim)
    lse, delta = _load_by_row(forward.lse, tile, rows, -float("inf")), tl.sum(out.to(tl.float32) * d_out, 1)
    if len(forward.d_lse) > 0:
        delta -= _load_by_row(forward.d_lse, tile, rows, 0.0)
    empty = lse == -float("inf")
    return tl.where(empty, float("inf"), lse), tl.where(empty, 0.0, delta)


@triton.jit
def dq_kernel(
    operands: Operands,
    forward: Forward,
    terms: RowTerms,
    dq: Strided,
    d_sinks: Strided,
    params: SchedulerParams,
    mods: ScoreMods,
    scale: tl.tensor,
    config: Config,
) -> None:
    tile = locate(params, in_order(mods.lists, tl.program_id(0)), config.block_m, config.block_n, config.block_m)
    if tile.row_end <= 0:
        return
    offsets = tl.arange(0, config.block_m)
    rows = tile.row + offsets
    q = load_rows(operands.q, tile, tile.row, config.block_m, config.dim, config.padded_dim)
    d_out = load_rows(operands.d_out, tile, tile.row, config.block_m, config.v_dim, config.padded_v_dim)
    natural_lse, delta = _lse_and_delta(forward, d_out, tile, rows, config)
    lse, tile_mods = in_softmax_units(natural_lse, mods.scaling.last), tile_mods_of(mods, tile, rows)
    _store_by_row(terms.lse, tile, rows, lse)
    _store_by_row(terms.delta, tile, rows, delta)

    acc, row_sum = tl.zeros([config.block_m, config.padded_dim], tl.float32), tl.zeros([config.block_m], tl.float32)
    blocks = listed_blocks(mods.lists, tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key, step = block_at(mods.lists, tile, blocks, cursor, config.block_n)
        block = Block(tile.row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        k = load_keys(operands.k, (), step, key, config.block_n, config.dim, config.padded_dim)
        v = load_keys(operands.v, (), step, key, config.block_n, config.v_dim, config.padded_v_dim)
        s, d_p = tl.dot(q, k.T, input_precision="ieee"), tl.dot(d_out, v.T, input_precision="ieee")
        row_terms = lse[:, None], delta[:, None], 0.0
        p, d_scores = softmax_backward(s, d_p, row_terms, mods, params.window, step, tile_mods, block)
        acc = tl.dot(scaling_derivative(d_scores, s, mods.scaling).to(k.dtype), k, acc, input_precision="ieee")
        if len(terms.excess) > 0:
            row_sum += tl.sum(p, 1)

    of_sink = (
        sink_share(load_by_head(mods.sinks, tile.sequence, tile.head), natural_lse) if len(mods.sinks) > 0 else 0.0
    )
    if len(terms.excess) > 0:
        row_sum = tl.where(row_sum + of_sink == 0, 1.0, row_sum + of_sink)
        _store_by_row(terms.excess, tile, rows, tl.log2(row_sum))
        acc, of_sink = acc * (1.0 / row_sum)[:, None], of_sink / row_sum
    if len(d_sinks) > 0:
        _store_by_row(d_sinks, tile, rows, -of_sink * delta)
    store_head(dq, (), acc * scale, tile.batch, tile.head, tile.q_start + rows, rows < tile.row_end, config.dim, False)


# --- dK and dV.


@triton.jit
def dkv_kernel(
    operands: Operands,
    terms: RowTerms,
    dk: Strided,
    dv: Strided,
    params: SchedulerParams,
    by_keys: SchedulerParams,
    readers: Readers,
    mods: ScoreMods,
    scale: tl.tensor,
    config: Config,
) -> None:
    sequence, kv_head, key = locate_keys(params, by_keys, tl.program_id(0), config.block_n)
    if key >= sequence.k_length:
        return
    first = tile_at(params, sequence, kv_head * params.heads_per_kv, 0 * key, sequence.q_length, config.block_n)
    k, v = load_key_tile(operands, first, key, config)
    offsets, columns = tl.arange(0, config.block_m), tl.arange(0, config.block_n)

    k_acc = tl.zeros([config.block_n, config.padded_dim], tl.float32)
    v_acc = tl.zeros([config.block_n, config.padded_v_dim], tl.float32)
    for member in range(params.heads_per_kv):
        tile = with_head(first, first.head + member)
        tile_mods = tile_mods_of(mods, tile, offsets)
        blocks = query_blocks(readers, params.window, tile, key, config.block_m, config.block_n)
        for cursor in range(blocks.begin, blocks.end, config.block_m):
            row = row_at(readers, tile, blocks, cursor)
            block = Block(row, key, offsets[None, :], columns[:, None])
            q = load_rows(operands.q, tile, row, config.block_m, config.dim, config.padded_dim)
            d_out = load_rows(operands.d_out, tile, row, config.block_m, config.v_dim, config.padded_v_dim)
            row_terms = load_row_terms(terms, tile, row + offsets, 0)
            s, d_p = tl.dot(k, q.T, input_precision="ieee"), tl.dot(v, d_out.T, input_precision="ieee")
            p, d_scores = softmax_backward(s, d_p, row_terms, mods, params.window, tile, tile_mods, block)
            p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
            v_acc = tl.dot(p.to(q.dtype), d_out, v_acc, input_precision="ieee")
            k_acc = tl.dot(scaling_derivative(d_scores, s, mods.scaling).to(q.dtype), q, k_acc, input_precision="ieee")

    rows, in_rows = sequence.k_start + key + columns, key + columns < sequence.k_length
    store_head(dk, (), k_acc * scale, sequence.batch, kv_head, rows, in_rows, config.dim, False)
    store_head(dv, (), v_acc * kept_factor(mods.dropout), sequence.batch, kv_head, rows, in_rows, config.v_dim, False)


# --- Tile choices and launches.


class _Tilings(NamedTuple):
    dq: Tiling
    dkv: Tiling


# For heads of up to 64, 128, 256 and 512. Those for other NVIDIA GPUs fit in the 99 KB of sm_86, sm_89 and sm_120.
_SM_90 = (
    _Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    _Tilings(Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3)),
    _Tilings(Tiling(128, 32, 8, 2), Tiling(32, 64, 8, 2)),
    _Tilings(Tiling(32, 16, 8, 2), Tiling(16, 32, 8, 2)),
)
_OTHER_NVIDIA = (
    _Tilings(Tiling(128, 32, 4, 3), Tiling(32, 128, 4, 3)),
    _Tilings(Tiling(128, 32, 8, 2), Tiling(32, 128, 8, 2)),
    _Tilings(Tiling(64, 16, 8, 2), Tiling(16, 64, 8, 2)),
    _Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
)
_AMD = (
    _Tilings(Tiling(128, 32, 4, 1), Tiling(32, 128, 4, 1)),
    _Tilings(Tiling(64, 32, 4, 1), Tiling(32, 64, 4, 1)),
    _Tilings(Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1)),
    _Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
)
_FP32 = tuple(
    _Tilings(Tiling(size, size, warps, 1), Tiling(size, size, warps, 1)) for size, warps in ((32, 8), (32, 8), (16, 8))
)
_WIDEST_FP32 = 256


def cannot_implement(args: BackwardArgs) -> str | None:
    if args.dq.dtype == torch.float32 and max(args.dq.shape[3], args.dv.shape[3]) > _WIDEST_FP32:
        return f"its backward kernels take fp32 heads of up to {_WIDEST_FP32}"
    return None


def _tilings(problem: Problem, gpu: Gpu) -> _Tilings:
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    return (_FP32 if torch.float32 in problem.dtypes else by_gpu)[(max(padded_dims(problem)) // 128).bit_length()]


def kernel_of(family: str, function: triton.JITFunction, tiling: Tiling, problem: Problem, helper: bool) -> Kernel:
    block_m, block_n = (min(size, problem.block_size or size) for size in tiling[:2])
    config = Config(block_m, block_n, problem.dim, problem.v_dim, *padded_dims(problem))
    name = problem.kernel_name(f"{family}_portable", block_m, block_n)
    return Kernel(name, function, config, tiling.warps, tiling.stages, helper=helper)


@cache
def _choose(problem: Problem, gpu: Gpu) -> tuple[Kernel, Kernel]:
    tilings = _tilings(problem, gpu)
    return (
        kernel_of("backward_dq", dq_kernel, tilings.dq, problem, helper=True),
        kernel_of("backward_dkv", dkv_kernel, tilings.dkv, problem, helper=False),
    )


def backward_problem(args: BackwardArgs) -> Problem:
    return problem_of(args.forward)._replace(lse=False, column_major_v=False)


def _by_rows(tensor: torch.Tensor) -> Strided:
    described = strided(tensor, is_aligned(tensor))
    assert described is not None
    return described


def operands_of(args: BackwardArgs) -> Operands:
    return Operands(*map(_by_rows, (*args.forward[:3], args.d_out)))


def new_row_terms(args: BackwardArgs) -> RowTerms:
    def new() -> Strided:
        described = strided(args.dq.new_empty(args.dq.shape[:3], dtype=torch.float32))
        assert described is not None
        return described._replace(row=Const(1))

    return RowTerms(new(), new(), new() if "bias" in args.forward.scores.flags else ())


def key_tile_mods(args: BackwardArgs, gpu: Gpu) -> ScoreMods:
    """The score mods of a kernel whose tiles are keys. Those are laid from key 0, wherever a window begins."""
    mods = score_mods_of(args.forward, gpu, None)._replace(lists=(), sinks=())
    return mods._replace(dropout=mods.dropout and mods.dropout._replace(from_key_0=Const(True)))


def prepare(args: BackwardArgs, terms: RowTerms, gpu: Gpu) -> list[Launch]:
    """The launches that fill `terms` and write dQ, dK, dV and `d_sinks`, in the rows that belong to a sequence."""
    call, operands = args.forward, operands_of(args)
    by_queries, by_keys = _choose(backward_problem(args), gpu)
    params, scale = scheduler_params(call, gpu, by_queries.config.block_m), call.scale * 1.0
    mods, ordering = with_long_lists_first(call, score_mods_of(call, gpu, None), params, by_queries.config.block_m)
    forward = Forward._make((_by_rows(call.out), strided(call.lse), strided(args.d_lse) or ()))
    first = operands, forward, terms, _by_rows(args.dq), strided(args.d_sinks) or (), params, mods, scale
    key_params = key_scheduler_params(call, params, by_keys.config.block_n)
    results = _by_rows(args.dk), _by_rows(args.dv)
    second = operands, terms, *results, params, key_params, readers_of(call), key_tile_mods(args, gpu), scale
    return [*ordering, Launch(by_queries, params.items, first), Launch(by_keys, key_params.items, second)]
