"""Latent attention (MLA) in plain Triton. All heads share one row for each key, so a tile is tokens times heads.

Blocks are powers of two, so a row of 576 is two pieces: its value, and the tail that only the key has. Each is loaded
once, and the value serves both products:

    s = Q_value · valueᵀ + Q_tail · tailᵀ ─► score mods, online softmax ─► acc += p · value

The decode kernel runs this under stream-K split-KV, and is followed by the combine kernel. The prefill kernel gives
each tile a CTA, and stores its results itself.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.dropout import apply_dropout
from octile.kernels.attention.epilogue import Results, store_results
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.latent_kv import (
    Found,
    LatentKV,
    Operands,
    as_scheduled,
    by_positions,
    find_rows,
    mods_of,
    operands_of,
    prefill_launch,
    static_scale_of,
)
from octile.kernels.attention.mask import Block, Window, mask_out
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate, with_head
from octile.kernels.attention.score_mods import (
    ScoreMods,
    apply_score_mods,
    finalize,
    tile_mods_of,
    to_exponents,
)
from octile.kernels.attention.split_kv import (
    GqaTiling,
    Partials,
    SplitKV,
    decode_launch,
    find_range,
    has_more,
    next_split,
    pack_gqa,
    store_in_l2,
    store_softmax,
    tile_rows,
)
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import Strided, block_pointers
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed

_LANES = tl.constexpr(128)


class Config(NamedTuple):
    block_m: int
    block_n: int
    dim: int
    v_dim: int
    padded_v_dim: int
    padded_tail: int  # 0 if the value is the whole row
    ptx: bool
    pdl: bool


@triton.constexpr_function
def _shared_run(*lengths: int) -> int:
    return math.gcd(*lengths)


@triton.jit
def _load_part(part: Strided, found: Found, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    pointers = block_pointers(part, found.pages, 0, found.offsets, columns)
    return tl.load(pointers, found.present[:, None] & inside[None, :], 0.0)


@triton.jit
def _load_kv(cache: LatentKV, found: Found, START: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Columns START to STOP of the rows' `kv`, padded to WIDTH. Codes come back as real values, in fp32."""
    columns = START + tl.arange(0, WIDTH)
    x = _load_part(cache.kv, found, columns, columns < STOP)
    if cache.group:  # each scale is loaded once for a run of columns, and not for each of them
        RUN: tl.constexpr = _shared_run(cache.group, START, WIDTH)
        firsts = START + tl.arange(0, WIDTH // RUN) * RUN
        scales = _load_part(cache.scales, found, firsts // cache.group, firsts < STOP).to(tl.float32)
        x = (x.to(tl.float32).reshape(x.shape[0], WIDTH // RUN, RUN) * scales[:, :, None]).reshape(x.shape)
    elif x.dtype.primitive_bitwidth == 8:
        x = x.to(tl.float32) * static_scale_of(cache)
    return x


@triton.jit
def _load_piece(
    cache: LatentKV, found: Found, START: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Columns START to STOP of the rows, padded to WIDTH, whether they lie in `kv`, in `rope` or in both."""
    if cache.width >= STOP:
        piece = _load_kv(cache, found, START, STOP, WIDTH).to(dtype)
    else:
        columns = START + tl.arange(0, WIDTH)
        in_rope = (columns >= cache.width) & (columns < STOP)
        piece = _load_part(cache.rope, found, columns - cache.width, in_rope).to(dtype)
        if cache.width > START:
            piece = tl.where(in_rope[None, :], piece, _load_kv(cache, found, START, cache.width, WIDTH).to(dtype))
    return piece


@triton.jit
def _load_queries(
    q: Strided, tile: Tile, tokens: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = START + tl.arange(0, WIDTH)
    pointers = block_pointers(q, tile.batch, tile.head, tile.q_start + tokens, columns)
    return tl.load(pointers, (tokens < tile.row_end)[:, None] & (columns < STOP)[None, :], 0.0)


@triton.jit
def _mainloop(
    operands: Operands, mods: ScoreMods, window: Window, tile: Tile, tokens: tl.tensor, config: Config
) -> tl.tuple:
    """Online softmax over a tile's keys, or over part of its token's list. Returns `acc`, `row_max` and `row_sum`."""
    q_value = _load_queries(operands.q, tile, tokens, 0, config.v_dim, config.padded_v_dim)
    if config.padded_tail:
        q_tail = _load_queries(operands.q, tile, tokens, config.v_dim, config.dim, config.padded_tail)
    acc = tl.zeros([config.block_m, config.padded_v_dim], tl.float32)
    row_max, row_sum = tl.full([config.block_m], -float("inf"), tl.float32), tl.zeros([config.block_m], tl.float32)
    tile_mods, seen = tile_mods_of(mods, tile, tokens), by_positions(operands.cache, tile)
    blocks, row, offsets = kv_blocks(tile), tile.row & -16, tl.arange(0, config.block_n)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        block = Block(row, key_at(blocks, cursor), (tokens - row)[:, None], offsets[None, :])
        found = find_rows(operands.cache, tile, seen, block.key + offsets)
        value = _load_piece(operands.cache, found, 0, config.v_dim, config.padded_v_dim, q_value.dtype)
        s = tl.dot(q_value, value.T, input_precision="ieee")
        if config.padded_tail:
            tail = _load_piece(operands.cache, found, config.v_dim, config.dim, config.padded_tail, q_value.dtype)
            s = tl.dot(q_tail, tail.T, s, input_precision="ieee")
        s, block_max = apply_score_mods(s, 1.0, load_bias(mods.bias, tile, block), mods, window, tile, tile_mods, block)
        if operands.cache.selects:
            s = mask_out(s, found.visible[None, :])
            block_max = tl.max(s, 1)
        exponents, acc_scale, row_max = to_exponents(s, block_max, row_max, 1.0, mods, tile_mods)
        p = tl.exp2(exponents)
        row_sum = row_sum * acc_scale + tl.sum(p, 1)
        p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
        acc = tl.dot(p.to(value.dtype), value, acc * acc_scale[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def latent_decode_kernel(
    operands: Operands, params: SchedulerParams, split_kv: SplitKV, partials: Partials, mods: ScoreMods, config: Config
) -> None:
    if config.pdl:
        pdl_wait(LAUNCH_DEPENDENTS=False)
    work_range, progress = find_range(params, split_kv, tl.arange(0, _LANES), config.block_n)
    while has_more(params, work_range, progress):
        split, progress = next_split(params, split_kv, work_range, progress, config.block_n)
        if split.tile.row_end > 0:
            tile, tokens, real = pack_gqa(params.heads, split_kv, split.tile, tl.arange(0, config.block_m))
            acc, row_max, row_sum = _mainloop(operands, mods, params.window, tile, tokens, config)
            records = store_softmax(partials, params, work_range, split, tile, tokens, real, row_max, row_sum)
            store_in_l2(records[:, None] + tl.arange(0, config.padded_v_dim)[None, :], acc, real[:, None])


@triton.jit
def latent_prefill_kernel(
    operands: Operands,
    results: Results,
    params: SchedulerParams,
    tiling: GqaTiling,
    heads: tl.tensor,
    mods: ScoreMods,
    config: Config,
) -> None:
    """`params` numbers runs of tokens, as if there were one head. A run's head tiles are neighbours, and share L2."""
    item, head = tl.program_id(0) // tiling.head_tiles, tl.program_id(0) % tiling.head_tiles << tiling.head_bits
    whole = locate(params, item, 1 << tiling.token_bits, config.block_n, 1 << tiling.token_bits)
    if whole.row_end > 0:
        tile, tokens, real = pack_gqa(heads, tiling, with_head(whole, head), tl.arange(0, config.block_m))
        acc, row_max, row_sum = _mainloop(operands, mods, params.window, tile, tokens, config)
        row_sum, lse = finalize(row_max, row_sum, mods, tile, tokens)
        store_results(
            results, acc, row_sum, lse, mods, tile, tl.where(real, tokens, tile.row_end), config.v_dim, config.ptx
        )


# --- Tile choices and launches.

_NARROWEST = 16  # that `dot` takes
_WARPS_EACH = 8  # that an SM holds


def _most_rows(problem: Problem, gpu: Gpu) -> int:
    """Q stays in shared memory, beside the rows of each stage."""
    return _NARROWEST if problem.dtypes[0] == torch.float32 or gpu.platform == "hip" else 32


@cache
def _choose(problem: Problem, decodes: bool, rows: int, gpu: Gpu) -> Kernel:
    value, tail = (max(triton.next_power_of_2(dim), _NARROWEST) for dim in (problem.v_dim, problem.dim - problem.v_dim))
    is_pipelined = problem.dtypes[0] != torch.float32 and gpu.platform == "cuda"
    keys = 32 if is_pipelined and gpu.shared_bytes >= 128 << 10 else _NARROWEST
    pdl = decodes and gpu.arch == 90
    sizes = rows, keys, problem.dim, problem.v_dim, value, tail * (problem.dim > problem.v_dim)
    config = Config._make((*sizes, gpu.platform == "cuda", pdl))
    name = problem.kernel_name(f"latent_{'decode' if decodes else 'prefill'}_portable", rows, keys)
    function = latent_decode_kernel if decodes else latent_prefill_kernel
    return Kernel(name, function, config, 8 if gpu.platform != "hip" else 4, 2 if is_pipelined else 1, pdl=pdl)


def _kernel_for(args: AttentionArgs, decodes: bool, gpu: Gpu) -> Kernel:
    problem = problem_of(args)
    rows = _most_rows(problem, gpu)
    if args.indices is not None:  # a tile has one token
        rows = min(max(triton.next_power_of_2(fixed(args.q.shape[1])), _NARROWEST), rows)
    return _choose(problem, decodes, tile_rows(args, _NARROWEST, rows) if decodes else rows, gpu)


def prepare_decode(args: AttentionArgs, gpu: Gpu) -> Launch:
    kernel, mods = _kernel_for(args, True, gpu), mods_of(args, gpu)
    programs = gpu.sms * _WARPS_EACH // kernel.warps
    return decode_launch(as_scheduled(args), kernel, programs, operands_of(args), mods, gpu)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    return [prefill_launch(args, _kernel_for(args, False, gpu), gpu)]
