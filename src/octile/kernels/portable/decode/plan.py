"""Tile choices and arguments for the portable decode kernel."""

from functools import cache

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.decode.problem import decode_launch
from octile.kernels.parts.decode.shares import tile_rows
from octile.kernels.portable.attention.plan import operands_of, padded_dims
from octile.kernels.portable.attention.tile import Config
from octile.kernels.portable.decode.kernel import decode_kernel
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_FEWEST_ROWS = 16  # that `dot` takes
_MOST_SUMS = 8192  # rows × V's head size
_STEP_ELEMENTS = 4096  # of K
_WARPS_EACH = 8  # that a processor holds


@cache
def choose(problem: Problem, rows: int, gpu: Gpu) -> Kernel:
    padded = padded_dims(problem)
    keys = min(max(_STEP_ELEMENTS // max(padded), 16), 64)
    on_tensor_cores = torch.float32 not in problem.dtypes
    warps = min(max(rows * max(padded) // 2048, 1), 8) if on_tensor_cores else 4
    stages = 3 if on_tensor_cores and gpu.platform == "cuda" and max(padded) <= 256 else 1
    config = Config._make((rows, keys, problem.dim, problem.v_dim, *padded, gpu.platform == "cuda", gpu.arch == 90))
    name = problem.kernel_name("decode_portable", rows, keys)
    return Kernel(name, decode_kernel, config, warps, stages, pdl=config.pdl)


def prepare(args: AttentionArgs, gpu: Gpu) -> Launch:
    problem = problem_of(args)
    most = _FEWEST_ROWS if torch.float32 in problem.dtypes else min(_MOST_SUMS // max(padded_dims(problem)), 64)
    plan = choose(problem, tile_rows(args, _FEWEST_ROWS, most), gpu)
    programs = gpu.sms * _WARPS_EACH // plan.warps
    return decode_launch(args, plan, programs, operands_of(args, gpu), terms_of(args, gpu, None), gpu)
