"""Decode attention in plain Triton: the portable main loop, on packed-GQA tiles under stream-K split-KV."""

from functools import cache

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.fwd_triton import Config, Operands, load_queries, mainloop, operands_of, padded_dims
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.scheduler import SchedulerParams
from octile.kernels.attention.score_mods import ScoreMods, score_mods_of, tile_mods_of
from octile.kernels.attention.split_kv import (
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
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_LANES = tl.constexpr(128)


@triton.jit
def decode_kernel(
    operands: Operands, params: SchedulerParams, split_kv: SplitKV, partials: Partials, mods: ScoreMods, config: Config
) -> None:
    if config.pdl:
        pdl_wait(LAUNCH_DEPENDENTS=False)
    work_range, progress = find_range(params, split_kv, tl.arange(0, _LANES), config.block_n)
    while has_more(params, work_range, progress):
        split, progress = next_split(params, split_kv, work_range, progress, config.block_n)
        if split.tile.row_end > 0:
            tile, tokens, real = pack_gqa(params.heads_per_kv, split_kv, split.tile, tl.arange(0, config.block_m))
            queries, tile_mods = load_queries(operands.q, mods, tile, tokens, config), tile_mods_of(mods, tile, tokens)
            row = tile.row & -16
            acc, row_max, row_sum = mainloop(
                queries, operands, mods, params.window, tile, tile_mods, row, tokens - row, config
            )
            records = store_softmax(partials, params, work_range, split, tile, tokens, real, row_max, row_sum)
            store_in_l2(records[:, None] + tl.arange(0, config.padded_v_dim)[None, :], acc, real[:, None])


# --- Tile choices and the launch.

_FEWEST_ROWS = 16  # that `dot` takes
_MOST_ACC_ELEMENTS = 8192  # rows × V's head size
_MOST_STAGES = 3
_SCRATCH_BYTES = 8 << 10  # of shared memory, for Triton to change layouts in
_STEP_ELEMENTS = 4096  # of K
_WARPS_EACH = 8  # that an SM holds


def _fitting_stages(problem: Problem, rows: int, keys: int, gpu: Gpu) -> int:
    """How many stages shared memory holds. Triton pipelines a block of the bias too, which can outweigh K and V."""
    dim, v_dim = padded_dims(problem)
    stage = keys * (
        dim * problem.dtypes[1].itemsize + v_dim * problem.dtypes[2].itemsize + rows * problem.bytes_by_score
    )
    q_and_p = 2 * rows * (dim + keys)
    in_registers = gpu.arch not in (90, 100)  # `mma.sync` takes the current block from there, which frees its buffer
    return min((gpu.shared_bytes - q_and_p - _SCRATCH_BYTES) // stage + in_registers, _MOST_STAGES)


@cache
def choose(problem: Problem, rows: int, gpu: Gpu) -> Kernel:
    padded = padded_dims(problem)
    keys = min(max(_STEP_ELEMENTS // max(padded), 16), 64)
    on_tensor_cores = torch.float32 not in problem.dtypes
    warps = min(max(rows * max(padded) // 2048, 1), 8) if on_tensor_cores else 4
    is_pipelined = on_tensor_cores and gpu.platform == "cuda" and max(padded) <= 256
    stages = _fitting_stages(problem, rows, keys, gpu) if is_pipelined else 1
    config = Config._make((rows, keys, problem.dim, problem.v_dim, *padded, gpu.platform == "cuda", gpu.arch == 90))
    name = problem.kernel_name("decode_portable", rows, keys)
    return Kernel(name, decode_kernel, config, warps, stages, pdl=config.pdl)


def prepare(args: AttentionArgs, gpu: Gpu) -> Launch:
    problem = problem_of(args)
    most = _FEWEST_ROWS if torch.float32 in problem.dtypes else min(_MOST_ACC_ELEMENTS // max(padded_dims(problem)), 64)
    kernel = choose(problem, tile_rows(args, _FEWEST_ROWS, most), gpu)
    programs = gpu.sms * _WARPS_EACH // kernel.warps
    return decode_launch(args, kernel, programs, operands_of(args, gpu), score_mods_of(args, gpu, None), gpu)
