"""Prefill and encoder attention in plain Triton, after FlashAttention-2, for every GPU and the interpreter.

`mainloop` is the algorithm, and the portable decode kernel calls it too. Triton's software pipeliner overlaps the
loads:

    loads    K₀ V₀ │ K₁ V₁                 │ K₂ V₂                 │
    compute        │ Q·K₀  softmax₀  P₀·V₀ │ Q·K₁  softmax₁  P₁·V₁ │
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.convert import dequantized_dtype
from octile.kernels.attention.dropout import apply_dropout
from octile.kernels.attention.epilogue import Results, results_of, store_results
from octile.kernels.attention.kv_blocks import block_at, in_order, listed_blocks
from octile.kernels.attention.mask import Block, Window
from octile.kernels.attention.paged_kv import PageTable, in_pages, pages_of, rows_in, table_of
from octile.kernels.attention.problem import Problem, has_column_major_v, problem_of
from octile.kernels.attention.scales import of_channels, of_keys, varies
from octile.kernels.attention.scheduler import (
    TILE_ROWS,
    WIDEST_HEAD,
    EncoderParams,
    SchedulerParams,
    Tile,
    count_segments,
    encoder_params,
    encoder_scheduler_params,
    encoder_work_tile,
    locate,
    own_sequence,
    scheduler_params,
    segment_of,
    tile_at,
)
from octile.kernels.attention.score_mods import (
    ScoreMods,
    TileMods,
    apply_score_mods,
    finalize,
    hook_query,
    score_mods_of,
    tile_mods_of,
    to_exponents,
)
from octile.kernels.attention.softmax import normalizer
from octile.kernels.attention.tile_order import with_long_lists_first
from octile.kernels.common.hadamard import hadamard
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.rounding import converted, upcast
from octile.kernels.common.strided import Strided, block_pointers, in_panels, is_aligned, strided
from octile.kernels.common.types import Constexpr, Float32, Maybe
from octile.runtime.arguments import Const, Int64
from octile.runtime.compile.compiler import ELEMENTS
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    v_dim: int
    padded_dim: int  # blocks are powers of two, and `dot` needs 16 columns, or 32 of 8 bits
    padded_v_dim: int
    ptx: bool  # NVIDIA's own conversions may be used
    pdl: bool


class Operands(NamedTuple):
    """Tensors are `Strided`."""

    q: Strided  # [batch or pages, heads, rows, dim]
    k: Strided  # [batch or pages, heads, rows, dim]
    v: Strided  # [batch or pages, heads, rows, dim]
    table: Maybe[PageTable]  # only if K and V are paged
    int8_unit: Maybe[Float32]  # the value of one step of int8 probabilities
    p_dtype: Constexpr[tl.dtype]  # the float dtype in which P·V is computed


@triton.jit
def load_block(pointers: tl.tensor, in_rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load a block, with zeros for rows outside the sequence, which may hold NaN, and for columns past the head."""
    return tl.load(pointers, in_rows[:, None] & (tl.arange(0, pointers.shape[1]) < DIM)[None, :], 0.0)


@triton.jit
def load_keys(
    tensor: Strided,
    table: PageTable,
    tile: Tile,
    key: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    keys, columns = tl.arange(0, KEYS), tl.arange(0, WIDTH)
    if len(table) == 0:  # only a scalar then changes from step to step
        first_block = block_pointers(tensor, tile.kv_batch, tile.kv_head, tile.k_start + keys, columns)
        return load_block(first_block + tl.cast(key, tl.int64) * tensor.row, key + keys < tile.key_end, DIM)
    else:
        pages = pages_of(table, tile, key + keys)
        rows, present = rows_in(table, tile, key + keys, pages)
        return load_block(block_pointers(tensor, pages, tile.kv_head, rows, columns), present, DIM)


@triton.jit
def load_queries(q: Strided, mods: ScoreMods, tile: Tile, rows: tl.tensor, config: Config) -> tl.tensor:
    dims = tl.arange(0, config.padded_dim)
    pointers = block_pointers(q, tile.batch, tile.head, tile.q_start + rows, dims)
    queries = load_block(pointers, rows < tile.row_end, config.dim)
    queries = hook_query(queries, mods.variant, tile, rows[:, None], dims[None, :], config.dim)
    if len(mods.hadamard) > 0:
        queries = hadamard(queries.to(tl.float32), dims[None, :], mods.hadamard.dim).to(queries.dtype)
    return queries


@triton.jit
def _softmax_step(
    queries: tl.tensor,
    operands: Operands,
    row_max: tl.tensor,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    block: Block,
    config: Config,
) -> tl.tuple:
    """Compute one block's `s` and its softmax. Returns `p`, `acc_scale` and the new `row_max`."""
    bias, key_scales = load_bias(mods.bias, tile, block), of_keys(mods.k_scale, tile, block.key, block.columns)
    keys = load_keys(operands.k, operands.table, tile, block.key, config.block_n, config.dim, config.padded_dim)
    if len(mods.k_scale) > 0 and mods.k_scale.by_channel:
        keys = keys.to(tl.float32) * of_channels(mods.k_scale, tile, tl.arange(0, keys.shape[1])[None, :], config.dim)
    s = tl.dot(queries, upcast(keys, queries.dtype, config.ptx).T, input_precision="ieee")
    s, block_max = apply_score_mods(s, key_scales, bias, mods, window, tile, tile_mods, block)
    exponents, acc_scale, row_max = to_exponents(s, block_max, row_max, key_scales, mods, tile_mods)
    return tl.exp2(exponents), acc_scale, row_max


@triton.jit
def _mma_pv(
    acc: tl.tensor, p: tl.tensor, operands: Operands, mods: ScoreMods, tile: Tile, key: tl.tensor, config: Config
) -> tl.tensor:
    values = load_keys(operands.v, operands.table, tile, key, config.block_n, config.v_dim, config.padded_v_dim)
    if mods.factors.max_offset is not None:
        p = p.to(values.dtype)
    else:
        p *= of_keys(mods.v_scale, tile, key, tl.arange(0, config.block_n)[None, :])
    values = upcast(values, operands.p_dtype, config.ptx)
    return tl.dot(p.to(operands.p_dtype), values, acc, input_precision="ieee")


@triton.jit
def mainloop(
    queries: tl.tensor,
    operands: Operands,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    row: tl.tensor,
    offsets: tl.tensor,
    config: Config,
) -> tl.tuple:
    """Online softmax over a tile's keys, for the tokens `row + offsets`. Returns `acc`, `row_max` and `row_sum`."""
    acc = tl.zeros([config.block_m, config.padded_v_dim], tl.float32)
    row_max, row_sum = tl.full([config.block_m], -float("inf"), tl.float32), tl.zeros([config.block_m], tl.float32)
    blocks = listed_blocks(mods.lists, tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key, step = block_at(mods.lists, tile, blocks, cursor, config.block_n)
        block = Block(row, key, offsets[:, None], tl.arange(0, config.block_n)[None, :])
        p, acc_scale, row_max = _softmax_step(queries, operands, row_max, mods, window, step, tile_mods, block, config)
        row_sum = row_sum * acc_scale + tl.sum(p, 1)
        if operands.int8_unit is None:
            p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
            acc = _mma_pv(acc * acc_scale[:, None], p, operands, mods, step, key, config)
    return acc, row_max, row_sum


@triton.jit
def attend(operands: Operands, results: Results, mods: ScoreMods, window: Window, tile: Tile, config: Config) -> None:
    offsets = tl.arange(0, config.block_m)
    rows = tile.row + offsets
    queries, tile_mods = load_queries(operands.q, mods, tile, rows, config), tile_mods_of(mods, tile, rows)
    acc, row_max, row_sum = mainloop(queries, operands, mods, window, tile, tile_mods, tile.row, offsets, config)
    row_sum, lse = finalize(row_max, row_sum, mods, tile, rows)
    if operands.int8_unit is not None:
        factors = normalizer(row_sum * operands.int8_unit)
        acc = (
            _integer_output(queries, row_max, factors, operands, mods, window, tile, tile_mods, config)
            * operands.int8_unit
        )
        row_sum = tl.full([config.block_m], 1.0, tl.float32)
    store_results(results, acc, row_sum, lse, mods, tile, rows, config.v_dim, config.ptx)


@triton.jit
def _integer_output(
    queries: tl.tensor,
    row_max: tl.tensor,
    factors: tl.tensor,
    operands: Operands,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    config: Config,
) -> tl.tensor:
    """P·V in TensorRT's int8 arithmetic. That rounds normalized probabilities, so it is a second pass over the keys."""
    acc = tl.zeros([config.block_m, config.padded_v_dim], tl.int32)
    blocks = listed_blocks(mods.lists, tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key, step = block_at(mods.lists, tile, blocks, cursor, config.block_n)
        block = Block(tile.row, key, tl.arange(0, config.block_m)[:, None], tl.arange(0, config.block_n)[None, :])
        p, _, _ = _softmax_step(queries, operands, row_max, mods, window, step, tile_mods, block, config)
        p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
        values = load_keys(operands.v, operands.table, step, key, config.block_n, config.v_dim, config.padded_v_dim)
        acc = tl.dot(converted(p * factors[:, None], tl.int8), values, acc, out_dtype=tl.int32)
    return acc.to(tl.float32)


# --- The kernels: one for long sequences, and one for an encoder's many short ones.


@triton.jit
def attention_kernel(
    operands: Operands, results: Results, params: SchedulerParams, mods: ScoreMods, config: Config
) -> None:
    """One CTA for each work tile, the costliest first."""
    tile = locate(params, in_order(mods.lists, tl.program_id(0)), config.block_m, config.block_n, config.block_m)
    if tile.row_end > 0:
        attend(operands, results, mods, params.window, tile, config)


@triton.jit
def encoder_kernel(
    operands: Operands,
    results: Results,
    params: SchedulerParams,
    mods: ScoreMods,
    encoder: EncoderParams,
    config: Config,
) -> None:
    number, head, part = encoder_work_tile(params, encoder)
    if config.pdl:
        pdl_wait()
    sequence = own_sequence(params, number)
    for index in range(count_segments(params, encoder, sequence)):
        segment = segment_of(params, sequence, index)
        for row in range(part * config.block_m, segment.q_length, encoder.parts * config.block_m):
            tile = tile_at(params, segment, head, row, config.block_m, config.block_n)
            attend(operands, results, mods, params.window, tile, config)


# --- Tile choices and launches.


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# For heads of up to 64, 128, 256 and 512. Those for other NVIDIA GPUs fit in the 99 KB of sm_86, sm_89 and sm_120.
_SM_90 = _Tiling(64, 64, 4, 3), _Tiling(128, 128, 8, 3), _Tiling(128, 64, 8, 2), _Tiling(64, 32, 8, 2)
_OTHER_NVIDIA = _Tiling(128, 64, 4, 3), _Tiling(128, 64, 8, 2), _Tiling(64, 32, 8, 2), _Tiling(32, 16, 8, 2)
_AMD = _Tiling(128, 64, 4, 1), _Tiling(128, 64, 4, 1), _Tiling(64, 32, 4, 1), _Tiling(32, 16, 4, 1)
_FP32 = _Tiling(32, 32, 4, 1), _Tiling(32, 32, 8, 1), _Tiling(32, 16, 8, 1), _Tiling(16, 16, 8, 1)  # no tensor cores
_ENCODER = _Tiling(TILE_ROWS, 64, 4, 2)
_NARROWEST = 16  # that `dot` takes, and twice that in 8 bits


def _tiling(problem: Problem, width: int, encoder: bool, gpu: Gpu) -> _Tiling:
    if torch.float32 in problem.dtypes:
        return _FP32[(width // 128).bit_length()]
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    tiling = _ENCODER if encoder and width <= WIDEST_HEAD else by_gpu[(width // 128).bit_length()]
    if problem.bytes_by_score and tiling.stages > 1:  # Triton gives those loads stages in shared memory too
        cramped = problem.bytes_by_score > 8 and gpu.shared_bytes < 128 << 10  # a hook's loads beside an fp64 bias
        tiling = tiling._replace(block_n=max(tiling.block_n // (4 if cramped else 2), _NARROWEST), stages=2)
    return tiling._replace(block_n=max(tiling.block_n, 2 * _NARROWEST)) if problem.int8_probs else tiling


def padded_dims(problem: Problem) -> list[int]:
    narrowest = _NARROWEST * (2 if problem.dtypes[0].itemsize == 1 else 1)
    return [max(triton.next_power_of_2(dim), narrowest) for dim in (problem.dim, problem.v_dim)]


@cache
def choose(problem: Problem, family: str, gpu: Gpu) -> Kernel:
    encoder, padded = family.startswith("encoder"), padded_dims(problem)
    block_m, block_n, warps, stages = _tiling(problem, max(padded), encoder, gpu)
    if problem.block_size:
        block_m, block_n = min(block_m, problem.block_size), min(block_n, problem.block_size)
    pdl = encoder and gpu.arch == 90
    sizes = block_m, block_n, problem.dim, problem.v_dim, *padded
    config = Config._make((*sizes, gpu.platform == "cuda", pdl))
    function = encoder_kernel if encoder else attention_kernel
    return Kernel(problem.kernel_name(family, block_m, block_n), function, config, warps, stages, pdl=pdl)


def _p_dtype(args: AttentionArgs, gpu: Gpu) -> torch.dtype:
    """The dtype of P·V.

    Every float holds V's codes exactly; fp16 is the most precise, but P times V's scales overflows it.
    """
    dtype = next((x.dtype for x in (args.v, args.q) if x.itemsize > 1), torch.float16)
    by_token = varies(args.scales.v, 2) or (args.pages is not None and args.pages.v_scale is not None)
    return dequantized_dtype(gpu) if by_token and dtype == torch.float16 else dtype


def operands_of(args: AttentionArgs, gpu: Gpu) -> Operands:
    tensors: list[Strided | None]
    if args.panels is not None:
        tensors = list(map(in_panels, args.panels[:3]))
    elif args.pages is not None:
        tensors = [strided(args.q, is_aligned(args.q)), in_pages(args.pages.k), in_pages(args.pages.v)]
    else:
        aligned = is_aligned(args.q) and is_aligned(args.k)
        tensors = [strided(args.q, aligned), strided(args.k, aligned), _values(args, aligned)]
    unit = args.probs_scale if args.int8_probs else None
    return Operands._make((*tensors, table_of(args), unit, Const(ELEMENTS[_p_dtype(args, gpu)])))


def _values(args: AttentionArgs, aligned: bool) -> Strided | None:
    if has_column_major_v(args):  # so that neighbouring threads take neighbouring keys
        batch, head, _, column = map(Int64, args.v.stride())
        return Strided(args.v, batch, head, Const(1), column)
    return strided(args.v, aligned and is_aligned(args.v))


def _score_mods(args: AttentionArgs, gpu: Gpu) -> ScoreMods:
    return score_mods_of(args, gpu, None if args.int8_probs else args.probs_scale)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    kernel = choose(problem_of(args), "attention_portable", gpu)
    params = scheduler_params(args, gpu, kernel.config.block_m)
    mods, ordering = with_long_lists_first(args, _score_mods(args, gpu), params, kernel.config.block_m)
    return [*ordering, Launch(kernel, params.items, (operands_of(args, gpu), results_of(args), params, mods))]


def prepare_encoder(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> list[Launch]:
    encoder, programs, form = encoder_params(args, fill_padding, gpu)
    kernel = choose(problem_of(args), f"encoder_portable_{form}", gpu)
    arguments = (
        operands_of(args, gpu),
        results_of(args),
        encoder_scheduler_params(args, gpu),
        _score_mods(args, gpu),
        encoder,
    )
    return [Launch(kernel, programs, arguments)]
