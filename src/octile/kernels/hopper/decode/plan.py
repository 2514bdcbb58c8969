"""What the Hopper decode kernel takes, its tile choices and its arguments."""

from functools import cache

import triton

from octile.kernels.hopper.attention.sources import gathered
from octile.kernels.hopper.decode.kernel import decode_kernel
from octile.kernels.hopper.decode.stream import BALLAST_BYTES, Config, Operands
from octile.kernels.parts.attention.lookup import table_of
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.decode.problem import decode_launch
from octile.kernels.parts.decode.shares import tile_rows
from octile.kernels.parts.strided import is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_FEWEST_ROWS, _WARP_ROWS = 8, 16
_WARPS_EACH = 8  # that a processor holds, with all the registers that a thread may have
_STEP_BYTES = 8 << 10  # for each warp
_STAGES = 2
_SMALL_BYTES = 3 << 10  # at most, for each program: the driver's, the scales' and Triton's


@cache
def choose(problem: Problem, rows: int, gpu: Gpu) -> tuple[Plan, int]:
    """And how many programs a processor is to hold.

    Ballast leaves it no room for one more. Programs that start early crowd onto the processors that come free first,
    and an uneven spread costs 5%.
    """
    padded, padded_v = (max(triton.next_power_of_2(dim), 32) for dim in (problem.dim, problem.v_dim))
    key_bytes = padded * problem.dtypes[1].itemsize + padded_v * problem.dtypes[2].itemsize
    warps, most_keys = triton.cdiv(rows, _WARP_ROWS), 64 if max(padded, padded_v) <= 128 else 32
    keys = min(max(warps * _STEP_BYTES // triton.next_power_of_2(key_bytes), 16), most_keys)
    ring = _STAGES * keys * key_bytes
    resident = min(_WARPS_EACH // warps, gpu.shared_bytes // (ring + _SMALL_BYTES))
    ballast = max((gpu.shared_bytes // (resident + 1) - ring) // BALLAST_BYTES.value, 1)
    config = Config(rows, keys, _STAGES, problem.dim, padded, padded_v, ballast)
    name = problem.kernel_name("decode_hopper", rows, keys)
    return Plan(name, decode_kernel, config, warps, starts_early=True), resident


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    plan, resident = choose(problem_of(call), tile_rows(call, _FEWEST_ROWS, _WARP_ROWS * _WARPS_EACH), gpu)
    k, v = gathered(call, runs=True)
    operands = Operands(strided(call.q, is_aligned(call.q)), k, v, table_of(call))
    return decode_launch(call, plan, gpu.processors * resident, operands, terms_of(call, gpu, None), gpu)
