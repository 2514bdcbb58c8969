"""Tile choices and arguments for the portable attention kernel."""

from functools import cache
from typing import NamedTuple

import triton

from octile.kernels.parts.attention.problem import Problem, has_column_major_v, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import Strided, is_aligned, strided
from octile.kernels.portable.attention.kernel import Config, attention_kernel
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan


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
_NARROWEST = 16  # that `dot` takes


def _tiling(problem: Problem, width: int, gpu: Gpu) -> _Tiling:
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    tiling = (_FP32 if problem.dtype.itemsize == 4 else by_gpu)[(width // 128).bit_length()]
    if problem.bytes_by_score and tiling.stages > 1:  # Triton gives those loads stages in shared memory too
        return tiling._replace(block_n=max(tiling.block_n // 2, _NARROWEST), stages=2)
    return tiling


@cache
def choose(problem: Problem, gpu: Gpu) -> Plan:
    padded_dim, padded_v_dim = (max(triton.next_power_of_2(dim), _NARROWEST) for dim in (problem.dim, problem.v_dim))
    block_m, block_n, warps, stages = _tiling(problem, max(padded_dim, padded_v_dim), gpu)
    config = Config(block_m, block_n, problem.dim, problem.v_dim, padded_dim, padded_v_dim)
    return Plan(problem.kernel_name("portable", block_m, block_n), attention_kernel, config, warps, stages)


def _values(call: AttentionCall, aligned: bool) -> Strided | None:
    if has_column_major_v(call):  # so that neighbouring threads take neighbouring keys
        batch, head, _, column = map(Int64, call.v.stride())
        return Strided(call.v, batch, head, Const(1), column)
    return strided(call.v, aligned and is_aligned(call.v))


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    plan = choose(problem_of(call), gpu)
    work = work_of(call, gpu, plan.config.block_m)
    aligned = all(map(is_aligned, (call.q, call.k, call.out)))
    arguments = (
        strided(call.q, aligned),
        strided(call.k, aligned),
        _values(call, aligned),
        strided(call.out, aligned),
        quantizer_of(call.quant, call.out.dtype),
        strided(call.lse),
        work,
        terms_of(call, gpu),
    )
    return Launch(plan, work.items, arguments)
