"""The host side of Hopper's grouped GEMM: which calls it can take, the choice of a tiling, and the launch."""

import math
from functools import cache, partial

from octile.kernels.common.strided import is_column_major, is_vectorized, matrix
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.gemm.epilogue import epilogue_params, gather_of
from octile.kernels.gemm.heuristics import Candidate, count_programs
from octile.kernels.gemm.problem import Problem, Sizes, orient
from octile.kernels.gemm.sm90.config import Config
from octile.kernels.gemm.sm90.epilogue import Outputs
from octile.kernels.gemm.sm90.plan import kernel_for, operand_obstacle, operands_of, problem_for, quantization_of
from octile.kernels.gemm.sm90.speed import candidate_of
from octile.kernels.gemm.sm90.tilings import Tiling, configure, out_block, piece_widths
from octile.kernels.gemm.split_k import split_k_for
from octile.kernels.moe.grouped import Grouping, Planned, grouped_kernel
from octile.kernels.moe.heuristics import GroupedCostModel
from octile.kernels.moe.scheduler import schedule_of
from octile.kernels.moe.sm90.kernel import Work, grouped_gemm_kernel
from octile.kernels.sm90.tma import clipped
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import decide, smaller

# The tilings are few, because a server meets every one that some number of tokens makes the fastest.
_WIDTHS = 16, 32, 64
_SKINNY = [*(Tiling(128, width, 2, swapped=True) for width in _WIDTHS), Tiling(64, 16, 1, swapped=True)]
_TWO_TO_AN_SM = [Tiling(128, width, 2, swapped=True, ctas_per_sm=2) for width in _WIDTHS[:2]]
# A scale for 128 gated results needs 256 of the weights' rows in one consumer.
_SKINNY_IN_GROUPS = [Tiling(256, width, 1, swapped=True) for width in _WIDTHS[:2]]
_FOR_CONVERSION = [Tiling(*each, 2, swapped=True) for each in ((128, 128), (256, 96), (256, 128))]
_LARGE = [Tiling(128, 128, 1), Tiling(128, 192, 1), Tiling(64, 256, 1), *(Tiling(128, n, 2) for n in (128, 192, 256))]


def tilings_for(problem: Problem) -> list[Tiling]:
    is_busy = problem.weight_only or problem.exact_fp8 or problem.scale_period is not None  # on the CUDA cores
    skinny = _SKINNY + _TWO_TO_AN_SM * is_busy + _SKINNY_IN_GROUPS * bool(problem.group and not problem.weight_only)
    if problem.weight_only and problem.scale_period is not None and problem.gathers:
        return skinny + _FOR_CONVERSION[:-1]  # the last needs the registers that gathering takes
    return skinny + (_FOR_CONVERSION if problem.weight_only else _LARGE)


def _problem(args: GemmArgs) -> Problem:
    """A tile starts at any row, so whatever a's blocks are, each of its rows is taken to have a scale of its own."""
    problem = problem_for(args)
    return problem._replace(scale_heights=(min(problem.scale_heights[0], 1), problem.scale_heights[1]))


@cache
def _options(problem: Problem, gpu: Gpu) -> dict[Candidate, Config]:
    configs = (configure(problem, tiling, gpu) for tiling in tilings_for(problem))
    # Gathered tokens fill one buffer.
    usable = (
        each for each in configs if isinstance(each, Config) and (len(piece_widths(each)) == 1 or not each.swapped)
    )
    # Experts' GEMMs gain nothing by taking turns, and those with a short K lose.
    return {candidate_of(problem, config): config._replace(takes_turns=False) for config in usable}


@cache
def _cost_model(problem: Problem, gpu: Gpu) -> GroupedCostModel:
    return GroupedCostModel(_options(problem, gpu), problem, gpu)


def cannot_implement(args: GemmArgs, gathers: bool) -> str | None:
    """Why this kernel cannot run a GEMM, whatever its `quant`; or None if it can."""
    if args.sizes[0] == 0:
        return "there are no groups, and TMA cannot describe an empty tensor"
    if is_column_major(args.a.data) or is_column_major(args.out):
        return "a group may start at any row, so TMA needs a and the output contiguous along their rows"
    if gathers and not is_vectorized(args.a.data):
        return "cp.async needs a's rows to be whole aligned runs of 16 bytes"
    return operand_obstacle(args)


def why_not_fused(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why no tiling can end in the GEMM's `quant`, if none can."""
    problem = _problem(args)
    if decide(_cost_model(problem, gpu).can_run, args.sizes[2]):
        return None
    if problem.group:
        return f"no tile holds whole groups of {problem.group}"
    return "swapped operands, or a row of more tiles than the GPU has SMs, leave no tile that can wait for its scales"


def choose(problem: Problem, sizes: Sizes, longest: int, gpu: Gpu) -> tuple[Candidate, Config]:
    candidate = decide(_cost_model(problem, gpu).cheapest_for_groups, *sizes, longest)
    return candidate, _options(problem, gpu)[candidate]


def prepare(args: GemmArgs, grouping: Grouping, gpu: Gpu) -> Planned:
    """Plan a GEMM as in `GroupedArgs`."""
    args = args._replace(a=args.a._replace(gather=grouping.gather))
    problem, (groups, _, n, k), rows = _problem(args), args.sizes, args.out.shape[1]
    candidate, config = choose(problem, Sizes(groups, grouping.expected_rows, n, k), grouping.longest, gpu)
    schedule = schedule_of(Sizes(groups, rows, n, k), candidate.tile, config.swizzle, grouping.one_token, args.out)
    programs = count_programs(1, config.ctas_per_sm, gpu)
    if cutting := decide(partial(_cost_model(problem, gpu).cutting, candidate), k):
        tile_size = math.prod(candidate.tile[:2])
        split = split_k_for(programs, programs // 2, tile_size, config.cooperating, problem.acc_dtype, args.out)
    else:
        programs = programs // schedule.across * schedule.across if candidate.reduces_amax else programs
        programs, split = smaller(programs, schedule.most_row_tiles * schedule.across), None

    oriented, (height, width) = orient(args, config.swapped, config.gate_run), out_block(config)
    quantization = quantization_of(args, problem, config, schedule.most_row_tiles, schedule.across)
    outputs = Outputs(clipped(args.out[None], height, (width,)), epilogue_params(args, oriented), quantization, split)
    work = Work(schedule, cutting, matrix(args.a.data, None) if problem.gathers else (), gather_of(args.a))
    arguments = operands_of(args, problem, oriented, config), outputs, work
    dense = kernel_for(problem, candidate, config, False, split is not None)
    return Planned(
        [Launch(grouped_kernel(dense, grouped_gemm_kernel, grouping.prefix), programs, arguments)], schedule.tiles
    )
