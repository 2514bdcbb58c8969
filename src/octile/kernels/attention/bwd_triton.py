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
from octile.kernels.attention.dropout import after_dropout, dropout_derivative, kept_factor, mark_dropped, random_bytes
from octile.kernels.attention.epilogue import store_head
from octile.kernels.attention.fwd_triton import load_block, load_keys, padded_dims
from octile.kernels.attention.kv_blocks import block_at, in_order, listed_blocks
from octile.kernels.attention.mask import Block, Window
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.q_blocks import Readers, query_blocks, readers_of, row_at
from octile.kernels.attention.row_terms import RowTerms, load_delta, load_lse, row_terms_of, store_term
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
    load_by_head,
    scaling_derivative,
    score_mods_of,
    scores_again,
    tile_mods_of,
)
from octile.kernels.attention.softmax import final_exponents, in_softmax_units, sink_share, softmax_derivative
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
def probabilities(
    s: tl.tensor,
    lse: tl.tensor,
    excess: tl.tensor,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    block: Block,
) -> tl.tensor:
    """From a block's Q·K to its `p`, before dropout."""
    scores = scores_again(s, load_bias(mods.bias, tile, block), mods, window, tile, tile_mods, block)
    return tl.exp2(final_exponents(scores, lse, mods.scaling.last) - excess)


@triton.jit
def with_marks(p: tl.tensor, mods: ScoreMods, tile_mods: TileMods, block: Block) -> tl.tensor:
    if len(mods.dropout) > 0:
        p = mark_dropped(p, mods.dropout, random_bytes(mods.dropout, tile_mods.stream, block))
    return p


# --- The rows' terms, which a back end's first kernel stores.


@triton.jit
def begin_terms(
    forward: Forward,
    terms: RowTerms,
    d_out: tl.tensor,
    params: SchedulerParams,
    mods: ScoreMods,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """Store a tile's `lse` and `delta`. Returns the LSE in natural units, and those two.

    Where a row sees no key, the LSE's gradient may be NaN.
    """
    rows = tile.row + tl.arange(0, config.block_m)
    out = load_rows(forward.out, tile, tile.row, config.block_m, config.v_dim, config.padded_v_dim)
    lse, delta = _load_by_row(forward.lse, tile, rows, -float("inf")), tl.sum(out.to(tl.float32) * d_out, 1)
    if len(forward.d_lse) > 0:
        delta -= _load_by_row(forward.d_lse, tile, rows, 0.0)
    empty = lse == -float("inf")
    natural_lse, delta = tl.where(empty, float("inf"), lse), tl.where(empty, 0.0, delta)
    lse = in_softmax_units(natural_lse, mods.scaling.last)
    store_term(terms.lse, params, tile, lse)
    store_term(terms.delta, params, tile, delta)
    return natural_lse, lse, delta


@triton.jit
def share_of_sink(mods: ScoreMods, tile: Tile, natural_lse: tl.tensor) -> tl.tensor:
    if len(mods.sinks) > 0:
        return sink_share(load_by_head(mods.sinks, tile.sequence, tile.head), natural_lse)
    else:
        return tl.zeros_like(natural_lse)


@triton.jit
def end_terms(
    terms: RowTerms,
    d_sinks: Strided,
    params: SchedulerParams,
    mods: ScoreMods,
    tile: Tile,
    natural_lse: tl.tensor,
    delta: tl.tensor,
    row_sum: tl.tensor,
) -> tl.tensor:
    """Store a tile's `excess`, from the sum of its p, and its terms of the sinks' gradient. Returns the whole sum."""
    rows, of_sink = tile.row + tl.arange(0, delta.shape[0]), share_of_sink(mods, tile, natural_lse)
    if len(terms.excess) > 0:
        row_sum = tl.where(row_sum + of_sink == 0, 1.0, row_sum + of_sink)
        store_term(terms.excess, params, tile, tl.log2(row_sum))
        of_sink /= row_sum
    if len(d_sinks) > 0:
        pointers = row_pointers(d_sinks, tile.batch, tile.head, tile.q_start + rows)
        tl.store(pointers, -of_sink * delta, rows < tile.row_end)
    return row_sum


# --- dQ.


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
    natural_lse, lse, delta = begin_terms(forward, terms, d_out, params, mods, tile, config)
    tile_mods = tile_mods_of(mods, tile, rows)

    acc, row_sum = tl.zeros([config.block_m, config.padded_dim], tl.float32), tl.zeros([config.block_m], tl.float32)
    blocks = listed_blocks(mods.lists, tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key, step = block_at(mods.lists, tile, blocks, cursor, config.block_n)
        block = Block(tile.row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        k = load_keys(operands.k, (), step, key, config.block_n, config.dim, config.padded_dim)
        v = load_keys(operands.v, (), step, key, config.block_n, config.v_dim, config.padded_v_dim)
        s = tl.dot(q, k.T, input_precision="ieee")
        p = probabilities(s, lse[:, None], 0.0, mods, params.window, step, tile_mods, block)
        d_p = tl.dot(d_out, v.T, input_precision="ieee")
        marked = with_marks(p, mods, tile_mods, block)
        d_scores = softmax_derivative(*dropout_derivative(marked, d_p, mods.dropout), delta[:, None])
        acc = tl.dot(scaling_derivative(d_scores, s, mods.scaling).to(k.dtype), k, acc, input_precision="ieee")
        if len(terms.excess) > 0:
            row_sum += tl.sum(p, 1)

    row_sum = end_terms(terms, d_sinks, params, mods, tile, natural_lse, delta, row_sum)
    if len(terms.excess) > 0:
        acc *= (1.0 / row_sum)[:, None]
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
    sequence, part, key = locate_keys(params, by_keys, tl.program_id(0), config.block_n)
    if key >= sequence.k_length:
        return
    members = params.heads // by_keys.heads
    first = tile_at(params, sequence, part * members, 0 * key, sequence.q_length, config.block_n)
    k, v = load_key_tile(operands, first, key, config)
    offsets, columns = tl.arange(0, config.block_m), tl.arange(0, config.block_n)

    k_acc = tl.zeros([config.block_n, config.padded_dim], tl.float32)
    v_acc = tl.zeros([config.block_n, config.padded_v_dim], tl.float32)
    for member in range(members):
        tile = with_head(first, first.head + member)
        tile_mods = tile_mods_of(mods, tile, offsets)
        blocks = query_blocks(readers, params.window, tile, key, config.block_m, config.block_n)
        for cursor in range(blocks.begin, blocks.end, config.block_m):
            row = row_at(readers, tile, blocks, cursor)
            block = Block(row, key, offsets[None, :], columns[:, None])
            q = load_rows(operands.q, tile, row, config.block_m, config.dim, config.padded_dim)
            d_out = load_rows(operands.d_out, tile, row, config.block_m, config.v_dim, config.padded_v_dim)
            s = tl.dot(k, q.T, input_precision="ieee")
            lse, excess = load_lse(terms, params, tile, block, len(readers) > 0)
            p = probabilities(s, lse, excess, mods, params.window, tile, tile_mods, block)
            p = with_marks(p, mods, tile_mods, block)
            v_acc = tl.dot(after_dropout(p, mods.dropout).to(q.dtype), d_out, v_acc, input_precision="ieee")
            d_p = tl.dot(v, d_out.T, input_precision="ieee")
            delta = load_delta(terms, params, tile, block, len(readers) > 0)
            d_scores = softmax_derivative(*dropout_derivative(p, d_p, mods.dropout), delta)
            k_acc = tl.dot(scaling_derivative(d_scores, s, mods.scaling).to(q.dtype), q, k_acc, input_precision="ieee")

    rows, in_rows = sequence.k_start + key + columns, key + columns < sequence.k_length
    store_head(dk, (), k_acc * scale, sequence.batch, part, rows, in_rows, config.dim, False)
    store_head(dv, (), v_acc * kept_factor(mods.dropout), sequence.batch, part, rows, in_rows, config.v_dim, False)


# --- Tile choices and launches.


class Walk(NamedTuple):
    """A tiling of either kernel: a CTA holds `tile` queries or keys, and takes `step` of the others at a time."""

    tile: int
    step: int
    warps: int
    stages: int


# For heads of up to 64, 128, 256 and 512. Registers limit them: the second kernel holds two sums as wide as a head.
_SM_90 = Walk(64, 64, 4, 3), Walk(128, 64, 8, 3), Walk(64, 32, 8, 3), Walk(32, 16, 8, 3)
_OTHER_NVIDIA = Walk(128, 32, 4, 3), Walk(128, 32, 8, 3), Walk(64, 16, 8, 3), Walk(16, 16, 8, 3)
_AMD = Walk(128, 32, 4, 1), Walk(64, 32, 4, 1), Walk(32, 16, 4, 1), Walk(16, 16, 4, 1)
_FP32 = Walk(32, 32, 8, 1), Walk(32, 16, 8, 1), Walk(16, 16, 8, 1)  # no tensor cores
_WIDEST_FP32 = 256
_NARROWEST = 16  # that `dot` takes
_SPARE_BYTES = 2 << 10  # of shared memory, for the rows' terms


def cannot_implement(args: BackwardArgs) -> str | None:
    if args.dq.dtype == torch.float32 and max(args.dq.shape[3], args.dv.shape[3]) > _WIDEST_FP32:
        return f"its backward kernels take fp32 heads of up to {_WIDEST_FP32}"
    return None


def _shared_bytes(walk: Walk, problem: Problem, gpu: Gpu) -> int:
    """A bound. A wgmma reads its stage in place, so it needs one more buffer, and Triton gives a bias stages too."""
    row_bytes = sum(padded_dims(problem)) * problem.dtypes[0].itemsize
    buffers, by_score = max(walk.stages - (gpu.arch != 90), 1), walk.tile * walk.step * problem.bytes_by_score
    return walk.tile * row_bytes + buffers * (walk.step * row_bytes + by_score) + _SPARE_BYTES


def walk_of(problem: Problem, gpu: Gpu, holds_keys: bool) -> Walk:
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    walk = (_FP32 if torch.float32 in problem.dtypes else by_gpu)[(max(padded_dims(problem)) // 128).bit_length()]
    if problem.block_size and walk.tile > problem.block_size:
        walk = walk._replace(tile=problem.block_size, warps=4)
    has_mods = problem.bytes_by_score or problem.dropout or set(problem.score_flags) - {"sinks"}
    is_full = gpu.arch != 90 or (holds_keys and walk.warps > 4)  # it has no registers left for them
    serializes = "mask" in problem.score_flags and walk.warps > 4  # ptxas would wait for each wgmma of a long step
    if (has_mods and is_full) or serializes or problem.bytes_by_score > 4:
        walk = walk._replace(step=max(walk.step // 2, _NARROWEST))
    while walk.stages > 1 and _shared_bytes(walk, problem, gpu) > gpu.shared_bytes:
        walk = walk._replace(stages=walk.stages - 1)
    return walk


def kernel_of(family: str, function: triton.JITFunction, walk: Walk, problem: Problem) -> Kernel:
    block_m, block_n = (walk.tile, walk.step) if function is dq_kernel else (walk.step, walk.tile)
    config = Config(block_m, block_n, problem.dim, problem.v_dim, *padded_dims(problem))
    name = problem.kernel_name(f"backward_{family}_portable", block_m, block_n)
    return Kernel(name, function, config, walk.warps, walk.stages, helper=function is not dkv_kernel)


@cache
def _choose(problem: Problem, gpu: Gpu) -> tuple[Kernel, Kernel]:
    by_queries, by_keys = (walk_of(problem, gpu, holds_keys) for holds_keys in (False, True))
    return kernel_of("dq", dq_kernel, by_queries, problem), kernel_of("dkv", dkv_kernel, by_keys, problem)


def backward_problem(args: BackwardArgs) -> Problem:
    return problem_of(args.forward)._replace(lse=False, column_major_v=False)


def _by_rows(tensor: torch.Tensor) -> Strided:
    described = strided(tensor, is_aligned(tensor))
    assert described is not None
    return described


def operands_of(args: BackwardArgs) -> Operands:
    return Operands(*map(_by_rows, (*args.forward[:3], args.d_out)))


def key_tile_mods(args: BackwardArgs, gpu: Gpu) -> ScoreMods:
    """The score mods of a kernel whose tiles are keys. Those are laid from key 0, wherever a window begins."""
    mods = score_mods_of(args.forward, gpu, None)._replace(lists=(), sinks=())
    return mods._replace(dropout=mods.dropout and mods.dropout._replace(from_key_0=Const(True)))


def forward_of(args: BackwardArgs) -> Forward:
    return Forward._make((_by_rows(args.forward.out), strided(args.forward.lse), strided(args.d_lse) or ()))


def prepare(args: BackwardArgs, row_terms: torch.Tensor, gpu: Gpu) -> list[Launch]:
    """The launches that fill `row_terms` and write dQ, dK, dV and `d_sinks`, in the rows that belong to a sequence."""
    call, operands, terms = args.forward, operands_of(args), row_terms_of(row_terms)
    by_queries, by_keys = _choose(backward_problem(args), gpu)
    params, scale = scheduler_params(call, gpu, by_queries.config.block_m), call.scale * 1.0
    mods, ordering = with_long_lists_first(call, score_mods_of(call, gpu, None), params, by_queries.config.block_m)
    first = operands, forward_of(args), terms, _by_rows(args.dq), strided(args.d_sinks) or (), params, mods, scale
    key_params = key_scheduler_params(args, params, by_keys.config.block_n)
    results = _by_rows(args.dk), _by_rows(args.dv)
    second = operands, terms, *results, params, key_params, readers_of(call), key_tile_mods(args, gpu), scale
    return [*ordering, Launch(by_queries, params.items, first), Launch(by_keys, key_params.items, second)]
