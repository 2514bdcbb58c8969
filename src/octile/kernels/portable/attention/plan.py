"""Tile choices and arguments for the portable attention kernel."""

from functools import cache
from typing import NamedTuple

import triton

from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.softmax import scoring_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import is_aligned, strided
from octile.kernels.portable.attention.kernel import Config, attention_kernel
from octile.operands.calls import AttentionCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# For heads of up to 64, 128 and 256. Those for other NVIDIA GPUs fit in the 99 KB of sm_86, sm_89 and sm_120.
_SM_90 = {64: _Tiling(64, 64, 4, 3), 128: _Tiling(128, 128, 8, 3), 256: _Tiling(128, 64, 8, 2)}
_OTHER_NVIDIA = {64: _Tiling(128, 64, 4, 3), 128: _Tiling(128, 64, 8, 2), 256: _Tiling(64, 32, 8, 2)}
_AMD = {64: _Tiling(128, 64, 4, 1), 128: _Tiling(128, 64, 4, 1), 256: _Tiling(64, 32, 4, 1)}
_FP32 = {64: _Tiling(32, 32, 4, 1), 128: _Tiling(32, 32, 8, 1), 256: _Tiling(32, 16, 8, 1)}  # no tensor cores


def _tiling(problem: Problem, width: int, gpu: Gpu) -> _Tiling:
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    return (_FP32 if problem.dtype.itemsize == 4 else by_gpu)[max(width, 64)]


@cache
def choose(problem: Problem, gpu: Gpu) -> Plan:
    padded_dim, padded_v_dim = (max(triton.next_power_of_2(dim), 16) for dim in (problem.dim, problem.v_dim))
    block_m, block_n, warps, stages = _tiling(problem, max(padded_dim, padded_v_dim), gpu)
    config = Config(block_m, block_n, problem.dim, problem.v_dim, padded_dim, padded_v_dim)
    return Plan(problem.kernel_name("portable", block_m, block_n), attention_kernel, config, warps, stages)


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    plan = choose(problem_of(call), gpu)
    work = work_of(call, gpu, plan.config.block_m)
    tensors = call.q, call.k, call.v, call.out
    aligned = all(map(is_aligned, tensors))
    arguments = (
        *(strided(tensor, aligned) for tensor in tensors),
        quantizer_of(call.quant, call.out.dtype),
        strided(call.lse),
        work,
        scoring_of(call.scale),
    )
    return Launch(plan, work.items, arguments)
