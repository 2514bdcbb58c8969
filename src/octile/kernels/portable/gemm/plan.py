"""Tile choices and arguments for the portable GEMM kernel."""

import math
from functools import cache
from typing import Any

import torch
import triton.language as tl

from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.parts.gemm.cost import Candidate, CostModel
from octile.kernels.parts.gemm.epilogue import terms_of
from octile.kernels.parts.gemm.matrix import matrix
from octile.kernels.parts.gemm.problem import WHOLE_ROW, Problem, Sizes, orient, problem_of
from octile.kernels.parts.gemm.scales import step_scales
from octile.kernels.parts.gemm.split import split_of
from octile.kernels.parts.gemm.tiles import Slicing, grid_of
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.portable.gemm import products
from octile.kernels.portable.gemm.kernel import Config, gemm_kernel
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_FAST_TILES = {(128, 128): 1500, (64, 64): 1000, (16, 64): 400}  # multiply-adds each cycle, with 16-bit operands
_SLOW_TILES = {(64, 64): 100, (16, 64): 50}
_MOST_SUM_BYTES = 1024  # that one thread may hold
_MOST_UNROLLED = 64  # columns of K, for the products that take them one at a time


def _product(problem: Problem, gpu: Gpu) -> Any:
    if problem.config.unit != "simt":
        return products.fast_dot if problem.fast else products.dot
    if gpu.platform != "cuda" or problem.a_dtype == torch.float64:
        return products.scalar_dot
    return products.dp4a_dot if problem.a_dtype == torch.int8 else products.fp32_dot


def _on_tensor_cores(problem: Problem) -> bool:
    return problem.config.unit != "simt" and (problem.a_dtype != torch.float32 or problem.fast)


def _stage_bytes(problem: Problem, tile: tuple[int, int, int]) -> int:
    return (tile[0] + tile[1]) * tile[2] * max(problem.a_dtype.itemsize, 1 if _on_tensor_cores(problem) else 4)


def _candidates(problem: Problem) -> list[Candidate]:
    """All that the caller's config allows, whether or not they can run."""
    asked = problem.config
    if _on_tensor_cores(problem) and problem.a_dtype != torch.float64:
        rates, block_k = _FAST_TILES, 128 // problem.a_dtype.itemsize
    else:
        rates, block_k = _SLOW_TILES, 16
    block_k = math.gcd(block_k, problem.scale_period or 0)
    least_n = (problem.group or 0) * problem.sums_per_result  # a tile holds whole groups
    tiles = {(m, max(n, least_n), block_k): rate for (m, n), rate in rates.items() if m * least_n <= 128 * 128}
    if asked.tile:
        tiles = {(asked.tile[0], asked.tile[1], asked.tile[2]): 1}
    return [
        Candidate((m, n, k), asked.warps or (8 if m * n >= 128 * 128 else 4), rate * 2 / problem.a_dtype.itemsize)
        for (m, n, k), rate in tiles.items()
    ]


def _stages(problem: Problem, candidate: Candidate, gpu: Gpu) -> int:
    fitting = gpu.shared_bytes // _stage_bytes(problem, candidate.tile)
    return problem.config.stages or max(min(fitting, 2 if gpu.platform == "hip" else 3), 1)


def _flaw(problem: Problem, candidate: Candidate, gpu: Gpu) -> str | None:
    (block_m, block_n, block_k), warps = candidate.tile, candidate.warps
    least_k = 32 if _on_tensor_cores(problem) and problem.a_dtype.itemsize == 1 else 16
    stages = _stages(problem, candidate, gpu)
    needed = stages * _stage_bytes(problem, candidate.tile)
    if any(size & (size - 1) or size < least for size, least in zip(candidate.tile, (16, 16, least_k), strict=True)):
        return f"config.tile is {candidate.tile}, and it takes powers of two from (16, 16, {least_k})"
    if warps & (warps - 1) or warps * gpu.warp_size > 1024:
        return f"config.warps is {warps}, and it takes a power of two up to {1024 // gpu.warp_size}"
    if block_m * block_n * problem.sum_dtype.itemsize > min(_MOST_SUM_BYTES * warps * gpu.warp_size, 2**17):
        return f"the sums of a {block_m}×{block_n} tile do not fit in the registers of {warps} warps"
    if problem.scale_period and problem.scale_period % block_k:
        return f"config.tile's K is {block_k}, and must divide the scales' blocks of {problem.scale_period}"
    if problem.config.unit == "simt" and block_k > _MOST_UNROLLED:
        return f'config.tile\'s K is {block_k}, and unit="simt" takes at most {_MOST_UNROLLED}'
    if problem.group and block_n % (problem.group * problem.sums_per_result):
        return f"config.tile's N is {block_n}, and must hold whole groups of {problem.group} results"
    if needed > gpu.shared_bytes:
        return f"{stages} stages of tile {candidate.tile} need {needed} bytes of shared memory, over {gpu.shared_bytes}"
    return None


@cache
def _usable(problem: Problem, gpu: Gpu) -> list[Candidate]:
    return [candidate for candidate in _candidates(problem) if _flaw(problem, candidate, gpu) is None]


def objection(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why this kernel cannot take a call, if it cannot. Only a config can be the cause."""
    problem = problem_of(args)._replace(group=None)
    return None if _usable(problem, gpu) else _flaw(problem, _candidates(problem)[-1], gpu)


def why_not_fused(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why a dynamic scale takes a second pass, if it does."""
    problem = problem_of(args)
    if problem.group == WHOLE_ROW:
        return "a row may span several programs, and these cannot wait for each other"
    return None if _usable(problem, gpu) else f"no tile holds whole groups of {problem.group}"


@cache
def _plan(problem: Problem, candidate: Candidate, split: bool, gpu: Gpu) -> Kernel:
    block_m, block_n, block_k = candidate.tile
    swapped = problem.column_major
    stages = _stages(problem, candidate, gpu)
    config = Config(
        *((block_n, block_m) if swapped else (block_m, block_n)),
        block_k,
        candidate.warps,
        stages,
        swizzle=problem.config.swizzle or 8,
        swapped=swapped,
        group=problem.group or 0,
        product=_product(problem, gpu),
        product_dtype={torch.int8: tl.int32, torch.float64: tl.float64}.get(problem.a_dtype, tl.float32),
    )
    choices = {"simt": problem.config.unit == "simt", "swapped": swapped, "splitk": split}
    return Kernel(
        problem.kernel_name("portable", candidate.tile, choices), gemm_kernel, config, candidate.warps, stages
    )


@cache
def _cost_model(problem: Problem, gpu: Gpu) -> CostModel:
    if not (usable := _usable(problem, gpu)):  # a first pass asks more of the caller's config than `objection` did
        flaw = _flaw(problem, _candidates(problem)[-1], gpu)
        raise ValueError(f"this quant takes two passes, and the first cannot run: {flaw}")
    return CostModel(usable, problem, gpu)


def choose(problem: Problem, sizes: Sizes, gpu: Gpu) -> tuple[Kernel, Slicing]:
    candidate, slicing = _cost_model(problem, gpu).choose(sizes)
    return _plan(problem, candidate, slicing.slices > 1, gpu), slicing


def prepare(args: GemmArgs, gpu: Gpu) -> Launch:
    problem = problem_of(args)
    plan, slicing = choose(problem, Sizes(*args.sizes), gpu)
    config = plan.config
    oriented = orient(args, config.swapped)
    grid = grid_of(oriented.sizes, config[:3], slicing)
    matrices = (matrix(tensor, args.interleave) for tensor in (oriented.left.data, oriented.right.data, args.out))
    epilogue = (
        quantizer_of(args.quant, args.out.dtype),
        step_scales(oriented.left, oriented.right),
        terms_of(args, oriented),
    )
    split = split_of(grid, config.block_m * config.block_n, 1, problem.sum_dtype, args.out)
    return Launch(plan, grid.units, (*matrices, *epilogue, split, grid))
