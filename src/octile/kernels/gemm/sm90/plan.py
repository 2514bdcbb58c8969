"""The host side of Hopper's GEMM kernel: which calls it can take, the choice of a tiling, and the launch."""

import math
from functools import cache, partial
from typing import Any

import torch

from octile.kernels.common.quant import quantizer_of
from octile.kernels.common.strided import VECTOR_BYTES, is_aligned, is_column_major, is_vectorized
from octile.kernels.gemm.arguments import Factor, GemmArgs, Packed
from octile.kernels.gemm.epilogue import epilogue_params, step_scales
from octile.kernels.gemm.heuristics import Candidate, CostModel, count_programs, second_pass_cycles
from octile.kernels.gemm.pairing import GATE_RUN, pair_offsets
from octile.kernels.gemm.problem import WHOLE_ROW, Oriented, Problem, Sizes, orient, problem_of
from octile.kernels.gemm.scheduler import SchedulerParams, Slicing, count_slices, scheduler_params
from octile.kernels.gemm.sm90.amax import amax_reduction
from octile.kernels.gemm.sm90.config import Config, Operands, Tiled, tiled
from octile.kernels.gemm.sm90.epilogue import Outputs, Quantization
from octile.kernels.gemm.sm90.kernel import gemm_kernel
from octile.kernels.gemm.sm90.speed import candidate_of
from octile.kernels.gemm.sm90.tilings import (
    SKINNY_TOKENS,
    TOKEN_RANGES,
    Tiling,
    configure,
    out_block,
    piece_widths,
    tilings_for,
)
from octile.kernels.gemm.sm90.weights import weights_of
from octile.kernels.gemm.split_k import split_k_of
from octile.kernels.sm90.hooks import needs_layouts
from octile.kernels.sm90.pipeline import launch_registers
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import decide, smaller


def cannot_implement(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why this kernel cannot run a call, or None if it can: CUTLASS's `can_implement`, with a reason."""
    if obstacle := operand_obstacle(args):
        return obstacle
    options = _options(problem_for(args)._replace(group=None), _range_of(args), gpu)
    return options if isinstance(options, str) else None


def operand_obstacle(args: GemmArgs) -> str | None:
    """What keeps every tiling from running a call, if anything does."""
    if args.a.data.itemsize > 2:
        return f"a is {args.a.data.dtype}, and it takes 16-bit and 8-bit operands"
    if args.config.unit == "simt":
        return 'it runs on tensor cores, and config.unit is "simt"'
    if args.activation and args.activation.kernel and (function := needs_layouts(args.activation.kernel)):
        return f"the activation calls {function}, which would need a layout in a Gluon kernel"
    if args.sizes[3] == 0:
        return "K is 0, and TMA cannot describe an empty matrix"
    for name, data in (("a", args.a.data), ("b", args.b.data)):
        if is_column_major(data) and data.itemsize == 1:
            return f"wgmma needs 8-bit operands contiguous along K, and {name} is not"
        if not is_aligned(data.mT if is_column_major(data) else data):
            return f"TMA needs one axis of {name} contiguous, and its address and other strides aligned to 16 bytes"
    if not is_vectorized(args.out) or (args.interleave and is_column_major(args.out)):
        return "TMA needs the output's rows, or its columns, to be whole aligned runs of 16 bytes"
    if args.in_halves and not _can_pair(args):
        return (
            f"TMA pairs gates with ups in halves only if b is contiguous along K and N is a multiple of {2 * GATE_RUN}"
        )
    return None if args.b.packed is None else _why_not_copied(args.b.packed, args)


def why_not_fused(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why a dynamic scale takes a second pass, if it does."""
    problem, sizes, tokens = problem_for(args), Sizes(*args.sizes), _range_of(args)
    if problem.group != WHOLE_ROW:
        fits = not isinstance(_options(problem, tokens, gpu), str)
        return None if fits else f"no tile holds whole groups of {problem.group}"
    if (problem.split_k or 1) > 1 or (problem.config.swizzle or 1) > 1:
        return "split_k or config.swizzle keeps a row's tiles from running at once"
    if isinstance(_options(problem, tokens, gpu), str):
        return "swapped operands, or the config, leave no tile that can wait for its rows' scales"
    first_pass = problem._replace(group=problem.first_pass_group, out_dtype=torch.int16)
    apart = None if isinstance(_options(first_pass, tokens, gpu), str) else _cost_model(first_pass, tokens, gpu)
    return decide(partial(_why_two_passes, _cost_model(problem, tokens, gpu), apart, problem, gpu), *sizes)


def _why_two_passes(fused: CostModel, apart: CostModel | None, problem: Problem, gpu: Gpu, *sizes: int) -> str | None:
    if (cycles := fused.cheapest(*sizes).cycles) == math.inf:
        return "a row has more tiles than the GPU has processors"
    if apart is not None and apart.cheapest(*sizes).cycles + second_pass_cycles(problem, Sizes(*sizes), gpu) < cycles:
        return "at this shape that is faster than running all of a row's tiles at once"
    return None


def _why_not_copied(packed: Packed, args: GemmArgs) -> str | None:
    """Why TMA cannot copy a 4-bit weight's scales or zero points, if it cannot."""
    for values in (packed.scale, packed.zero):
        if values is not None and values.dtype == torch.float64:
            return "b has scales in float64, which it does not convert"
        if values is not None and args.in_halves and args.sizes[2] % (multiple := 2 * VECTOR_BYTES // values.itemsize):
            return f"TMA pairs the scales of gates with those of their ups only if N is a multiple of {multiple}"
    return None


def _can_pair(args: GemmArgs) -> bool:
    """Whether TMA can gather b's columns as runs of gates and of ups."""
    return not is_column_major(args.b.data) and args.sizes[2] % (2 * GATE_RUN) == 0


def problem_for(args: GemmArgs) -> Problem:
    return problem_of(args, regroups=args.gate is not None and _can_pair(args))


def _range_of(args: GemmArgs) -> int:
    """The upper end of the range of M whose tilings the call may take."""
    if args.interleave or args.config.tile:
        return TOKEN_RANGES[-1]
    return decide(_range_with, args.sizes[1])


def _range_with(m: int) -> int:
    return next(tokens for tokens in TOKEN_RANGES if m <= tokens)


@cache
def _options(problem: Problem, tokens: int, gpu: Gpu) -> dict[Candidate, Config] | str:
    """Each tiling that can run, as the cost model sees it; or why there is none."""
    tilings = tilings_for(problem, tokens)
    offered = ", ".join(f"{m}×{n}" for m, n in sorted(set(map(_as_asked, tilings))))
    options, reason = {}, f"config.tile is {problem.config.tile}, and it takes {offered}"
    for tiling in tilings:
        if problem.config.tile and tuple(problem.config.tile[:2]) != _as_asked(tiling):
            continue
        if isinstance(config := configure(problem, tiling, gpu), str):
            reason = config
        else:
            options[candidate_of(problem, config)] = config
    return options or reason


def _as_asked(tiling: Tiling | Config) -> tuple[int, int]:
    return (tiling.block_n, tiling.block_m) if tiling.swapped else (tiling.block_m, tiling.block_n)


@cache
def kernel_for(problem: Problem, candidate: Candidate, config: Config, skinny: bool, split: bool) -> Kernel:
    choices = {
        "skinny": skinny,
        "swapped": config.swapped and not skinny,
        "alternating": candidate.hides_epilogue,
        "multicast": config.cluster > 1,
        "2ctas": config.ctas_per_sm > 1,
        "splitk": split,
        "fused": candidate.reduces_amax,
    }
    name = problem.kernel_name("hopper", (*_as_asked(config), config.block_k), choices)
    registers = launch_registers(config.warps // 4, config.registers, config.producer_registers)
    return Kernel(
        name,
        gemm_kernel,
        config,
        warps=config.warps // config.consumers,
        registers=registers,
        cluster=config.cluster,
        pdl=not candidate.reduces_amax,
        cooperative=candidate.reduces_amax,
    )


@cache
def _cost_model(problem: Problem, tokens: int, gpu: Gpu) -> CostModel:
    options = _options(problem, tokens, gpu)
    if isinstance(options, str):  # a first pass asks more of the caller's config than `cannot_implement` did
        raise ValueError(f"this quant takes two passes, and the first cannot run: {options}")
    return CostModel(options, problem, gpu)


def choose(problem: Problem, sizes: Sizes, tokens: int, gpu: Gpu) -> tuple[Kernel, Slicing]:
    candidate, slicing = _cost_model(problem, tokens, gpu).choose(sizes)
    options: Any = _options(problem, tokens, gpu)
    skinny, split = tokens <= SKINNY_TOKENS, count_slices(slicing) > 1
    return kernel_for(problem, candidate, options[candidate], skinny, split), slicing


def _cluster_tile(config: Config) -> tuple[int, int, int]:
    return config.cluster * config.block_m, config.block_n, config.block_k


def _slide_edges(params: SchedulerParams, args: GemmArgs, oriented: Oriented, config: Config) -> SchedulerParams:
    """Move the last tiles back inside the matrix, because TMA fills a missing row more slowly than it loads a real one.

    They then overlap their neighbours, which is harmless where both write the same bits and neither reads them.
    """
    in_place = args.c is not None and args.c.data_ptr() == args.out.data_ptr()
    partly_sliced = count_slices(params) > 1 and params.whole_tiles > 0
    if in_place or partly_sliced or (args.quant is not None and args.quant.group is not None):
        return params

    def last(factor: Factor, block: int, otherwise: int) -> int:
        rows = factor.data.shape[1]
        has_blocks = factor.block_rows > 1 or factor.packed is not None  # of scales, or of their boxes
        aligned = not has_blocks and (not is_column_major(factor.data) or rows % 8 == 0)
        return rows - block if aligned and rows >= block else otherwise

    return params._replace(
        last_row=last(oriented.left, config.cluster * config.block_m, params.last_row),
        last_column=last(oriented.right, config.block_n, params.last_column),
    )


def quantization_of(args: GemmArgs, problem: Problem, config: Config, down: int, across: int) -> Any:
    """For an output of at most so many tiles."""
    if args.quant is None:
        return ()
    reduction = amax_reduction(down, across, config, args.out) if problem.group == WHOLE_ROW else ()
    _, m, n, _ = args.sizes
    return Quantization(quantizer_of(args.quant, args.out.dtype), (m, n // problem.sums_per_result), reduction)


def operands_of(args: GemmArgs, problem: Problem, oriented: Oriented, config: Config) -> Operands:
    def blocks_of(side: int, rows: int) -> Tiled:
        factor, offsets = (oriented.left, oriented.right)[side], pair_offsets(args) if oriented.pairings[side] else None
        return tiled(factor.data, rows, config.block_k // (1 if factor.packed is None else 2), args.interleave, offsets)

    left, right = blocks_of(0, config.block_m), tuple(blocks_of(1, width) for width in piece_widths(config))
    return Operands(left, right, step_scales(oriented), weights_of(args, problem, config))


def prepare(args: GemmArgs, gpu: Gpu) -> Launch:
    problem = problem_for(args)
    kernel, slicing = choose(problem, Sizes(*args.sizes), _range_of(args), gpu)
    config = kernel.config
    oriented = orient(args, config.swapped, config.gate_run)
    params = _slide_edges(scheduler_params(oriented.sizes, _cluster_tile(config), slicing), args, oriented, config)
    tile_size, places = math.prod(_cluster_tile(config)[:2]), config.cluster * config.cooperating
    outputs = Outputs(
        tiled(args.out, *out_block(config), args.interleave),
        epilogue_params(args, oriented),
        quantization_of(args, problem, config, oriented.sizes.batch * params.m_tiles, params.n_tiles),
        split_k_of(params, tile_size, places, problem.acc_dtype, args.out),
    )
    programs = count_programs(config.cluster, config.ctas_per_sm, gpu)
    if kernel.cooperative:
        programs = programs // params.n_tiles * params.n_tiles
    operands = operands_of(args, problem, oriented, config)
    return Launch(kernel, smaller(programs, params.work_tiles), (operands, outputs, params))
