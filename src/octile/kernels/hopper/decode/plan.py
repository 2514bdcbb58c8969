"""What the Hopper decode kernel takes, its tile choices and its arguments."""

from functools import cache

import triton

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.hopper.attention.sources import gathered
from octile.kernels.hopper.decode.kernel import decode_kernel
from octile.kernels.hopper.decode.stream import BALLAST_BYTES, Config, Operands
from octile.kernels.parts.attention.lookup import table_of
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.decode.problem import decode_launch
from octile.kernels.parts.decode.shares import tile_rows
from octile.kernels.parts.strided import is_aligned, strided
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_FEWEST_ROWS, _WARP_ROWS = 8, 16
_WARPS_EACH = 8  # that a processor holds, with all the registers that a thread may have
_STEP_BYTES = 8 << 10  # for each warp
_STAGES = 2
_SMALL_BYTES = 3 << 10  # at most, for each program: the driver's, the scales' and Triton's


@cache
def choose(problem: Problem, rows: int, gpu: Gpu) -> tuple[Kernel, int]:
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
    return Kernel(name, decode_kernel, config, warps, pdl=True), resident


def prepare(args: AttentionArgs, gpu: Gpu) -> Launch:
    plan, resident = choose(problem_of(args), tile_rows(args, _FEWEST_ROWS, _WARP_ROWS * _WARPS_EACH), gpu)
    k, v = gathered(args, runs=True)
    operands = Operands(strided(args.q, is_aligned(args.q)), k, v, table_of(args))
    return decode_launch(args, plan, gpu.sms * resident, operands, terms_of(args, gpu, None), gpu)
