"""What the Hopper decode kernel takes, its tile choices and its arguments."""

from functools import cache

import triton

from octile.kernels.hopper.attention.objections import operand_objection
from octile.kernels.hopper.attention.sources import gathered
from octile.kernels.hopper.decode.kernel import decode_kernel
from octile.kernels.hopper.decode.stream import Config, Operands
from octile.kernels.parts.attention.lookup import table_of
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.decode.problem import decode_launch
from octile.kernels.parts.decode.shares import tile_rows
from octile.kernels.parts.strided import is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

objection = operand_objection

_WARP_ROWS = 16
_WARPS_EACH = 8  # that a processor holds, with all the registers that a thread may have
_STEP_BYTES = 8 << 10  # for each warp
_STAGES = 3


@cache
def choose(problem: Problem, rows: int) -> Plan:
    padded, padded_v = (max(triton.next_power_of_2(dim), 32) for dim in (problem.dim, problem.v_dim))
    key_bytes = padded * problem.dtypes[1].itemsize + padded_v * problem.dtypes[2].itemsize
    warps, most_keys = rows // _WARP_ROWS, 64 if max(padded, padded_v) <= 128 else 32
    keys = min(max(warps * _STEP_BYTES // triton.next_power_of_2(key_bytes), 16), most_keys)
    config = Config(rows, keys, _STAGES, problem.dim, padded, padded_v)
    return Plan(problem.kernel_name("decode_hopper", rows, keys), decode_kernel, config, warps, starts_early=True)


def _resident(plan: Plan, problem: Problem, gpu: Gpu) -> int:
    """How many programs a processor holds."""
    config, (_, k, v) = plan.config, problem.dtypes
    ring = config.stages * config.block_n * (config.padded_dim * k.itemsize + config.padded_v_dim * v.itemsize)
    return min(_WARPS_EACH // plan.warps, gpu.shared_bytes // (ring + 2048))


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    problem = problem_of(call)
    plan = choose(problem, tile_rows(call, _WARP_ROWS, _WARP_ROWS * _WARPS_EACH))
    k, v = gathered(call, runs=True)
    operands = Operands(strided(call.q, is_aligned(call.q)), k, v, table_of(call))
    programs = gpu.processors * _resident(plan, problem, gpu)
    return decode_launch(call, plan, programs, operands, terms_of(call, gpu, None), gpu)
