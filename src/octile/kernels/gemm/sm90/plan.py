"""The host side of Hopper's GEMM kernel: which calls it can take, the choice of a tiling, and the launch."""

import math
from functools import cache, partial
from typing import Any

import torch

from octile.kernels.common.quant import quantizer_of
from octile.kernels.common.strided import is_aligned, is_column_major, is_vectorized
from octile.kernels.gemm.arguments import Factor, GemmArgs
from octile.kernels.gemm.epilogue import epilogue_params, step_scales
from octile.kernels.gemm.heuristics import Candidate, CostModel, second_pass_cycles
from octile.kernels.gemm.pairing import GATE_RUN, pair_offsets
from octile.kernels.gemm.problem import WHOLE_ROW, Oriented, Problem, Sizes, orient, problem_of
from octile.kernels.gemm.scheduler import SchedulerParams, Slicing, scheduler_params
from octile.kernels.gemm.sm90.amax import amax_reduction
from octile.kernels.gemm.sm90.config import (
    SKINNY_TILINGS,
    TILINGS,
    Config,
    Operands,
    Tiled,
    Tiling,
    configure,
    efficiency,
    out_block,
    piece_widths,
    tiled,
)
from octile.kernels.gemm.sm90.epilogue import Outputs, Quantization
from octile.kernels.gemm.sm90.kernel import CONSUMER_REGISTERS, PRODUCER_REGISTERS, gemm_kernel
from octile.kernels.gemm.split_k import split_k_of
from octile.kernels.sm90.hooks import needs_layouts
from octile.kernels.sm90.pipeline import launch_registers
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import decide, smaller

_PEAK = 4096  # multiply-adds that an SM's tensor cores do each cycle, on one-byte operands
_FEW_ROWS = 64


def cannot_implement(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why this kernel cannot run a call, or None if it can: CUTLASS's `can_implement`, with a reason."""
    if args.a.data.itemsize > 2:
        return f"a is {args.a.data.dtype}, and it takes 16-bit and 8-bit operands"
    if args.b.packed is not None:
        return f"b is {args.b.packed.format}, and it takes 16-bit and 8-bit operands"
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
    options = _options(_problem(args)._replace(group=None), _is_skinny(args), gpu)
    return options if isinstance(options, str) else None


def why_not_fused(args: GemmArgs, gpu: Gpu) -> str | None:
    """Why a dynamic scale takes a second pass, if it does."""
    problem, sizes, skinny = _problem(args), Sizes(*args.sizes), _is_skinny(args)
    if problem.group != WHOLE_ROW:
        fits = not isinstance(_options(problem, skinny, gpu), str)
        return None if fits else f"no tile holds whole groups of {problem.group}"
    if (problem.split_k or 1) > 1 or (problem.config.swizzle or 1) > 1:
        return "split_k or config.swizzle keeps a row's tiles from running at once"
    if isinstance(_options(problem, skinny, gpu), str):
        return "swapped operands, or the config, leave no tile that can wait for its rows' scales"
    first_pass = problem._replace(group=problem.first_pass_group, out_dtype=torch.int16)
    apart = None if isinstance(_options(first_pass, skinny, gpu), str) else _cost_model(first_pass, skinny, gpu)
    return decide(partial(_why_two_passes, _cost_model(problem, skinny, gpu), apart, problem, gpu), *sizes)


def _why_two_passes(fused: CostModel, apart: CostModel | None, problem: Problem, gpu: Gpu, *sizes: int) -> str | None:
    if (cycles := fused.cheapest(*sizes).cycles) == math.inf:
        return "a row has more tiles than the GPU has processors"
    if apart is not None and apart.cheapest(*sizes).cycles + second_pass_cycles(problem, Sizes(*sizes), gpu) < cycles:
        return "at this shape that is faster than running all of a row's tiles at once"
    return None


def _can_pair(args: GemmArgs) -> bool:
    """Whether TMA can gather b's columns as runs of gates and of ups."""
    return not is_column_major(args.b.data) and args.sizes[2] % (2 * GATE_RUN) == 0


def _problem(args: GemmArgs) -> Problem:
    return problem_of(args, regroups=args.gate is not None and _can_pair(args))


def _is_skinny(args: GemmArgs) -> bool:
    return args.sizes[1] <= _FEW_ROWS and not args.interleave and args.config.tile is None


@cache
def _options(problem: Problem, skinny: bool, gpu: Gpu) -> dict[Candidate, Config] | str:
    """Each tiling that can run, as the cost model sees it; or why there is none."""
    swapped = skinny or problem.column_major or problem.weight_only
    options, reason = {}, f"config.tile is {problem.config.tile}, and it takes {_sizes_offered(swapped)}"
    for tiling in SKINNY_TILINGS if skinny else TILINGS:
        if problem.config.tile and tuple(problem.config.tile[:2]) != _as_asked(tiling, swapped):
            continue
        config = configure(problem, tiling, swapped, gpu)
        if isinstance(config, str):
            reason = config
            continue
        rate = _PEAK / problem.a_dtype.itemsize * efficiency(config)
        pingpong = config.consumers > config.cooperating
        tile = *_as_asked(tiling, swapped), config.block_k
        options[Candidate(tile, config.warps, rate, pingpong, reduces_amax=problem.group == WHOLE_ROW)] = config
    return options or reason


def _as_asked(tiling: Tiling, swapped: bool) -> tuple[int, int]:
    return (tiling.block_n, tiling.block_m) if swapped else (tiling.block_m, tiling.block_n)


def _sizes_offered(swapped: bool) -> str:
    return ", ".join(f"{m}×{n}" for m, n in sorted({_as_asked(tiling, swapped) for tiling in TILINGS}))


@cache
def _kernel_for(problem: Problem, candidate: Candidate, config: Config, skinny: bool, split: bool) -> Kernel:
    choices = {
        "skinny": skinny,
        "swapped": config.swapped and not skinny,
        "alternating": candidate.hides_epilogue,
        "splitk": split,
        "fused": candidate.reduces_amax,
    }
    name = problem.kernel_name("hopper", candidate.tile, choices)
    registers = launch_registers(config.warps // 4, CONSUMER_REGISTERS.value, PRODUCER_REGISTERS.value)
    return Kernel(
        name,
        gemm_kernel,
        config,
        warps=config.warps // config.consumers,
        registers=registers,
        pdl=not candidate.reduces_amax,
        cooperative=candidate.reduces_amax,
    )


@cache
def _cost_model(problem: Problem, skinny: bool, gpu: Gpu) -> CostModel:
    options = _options(problem, skinny, gpu)
    if isinstance(options, str):  # a first pass asks more of the caller's config than `cannot_implement` did
        raise ValueError(f"this quant takes two passes, and the first cannot run: {options}")
    return CostModel(options, problem, gpu)


def choose(problem: Problem, sizes: Sizes, skinny: bool, gpu: Gpu) -> tuple[Kernel, Slicing]:
    candidate, slicing = _cost_model(problem, skinny, gpu).choose(sizes)
    options: Any = _options(problem, skinny, gpu)
    return _kernel_for(problem, candidate, options[candidate], skinny, slicing.slices > 1), slicing


def _slide_edges(params: SchedulerParams, args: GemmArgs, oriented: Oriented, config: Config) -> SchedulerParams:
    """Move the last tiles back inside the matrix, because TMA fills a missing row more slowly than it loads a real one.

    They then overlap their neighbours, which is harmless where both write the same bits and neither reads them.
    """
    in_place = args.c is not None and args.c.data_ptr() == args.out.data_ptr()
    partly_sliced = params.slices > 1 and params.whole_tiles > 0
    if in_place or partly_sliced or (args.quant is not None and args.quant.group is not None):
        return params

    def last(factor: Factor, block: int, otherwise: int) -> int:
        rows = factor.data.shape[1]
        aligned = factor.block_rows == 1 and (not is_column_major(factor.data) or rows % 8 == 0)
        return rows - block if aligned and rows >= block else otherwise

    return params._replace(
        last_row=last(oriented.left, config.block_m, params.last_row),
        last_column=last(oriented.right, config.block_n, params.last_column),
    )


def _quantization(args: GemmArgs, problem: Problem, params: SchedulerParams, config: Config) -> Any:
    if args.quant is None:
        return ()
    reduction = amax_reduction(params, config, args.out) if problem.group == WHOLE_ROW else ()
    _, m, n, _ = args.sizes
    return Quantization(quantizer_of(args.quant, args.out.dtype), (m, n // problem.sums_per_result), reduction)


def prepare(args: GemmArgs, gpu: Gpu) -> Launch:
    problem = _problem(args)
    kernel, slicing = choose(problem, Sizes(*args.sizes), _is_skinny(args), gpu)
    config = kernel.config
    oriented = orient(args, config.swapped, config.gate_run)
    params = _slide_edges(scheduler_params(oriented.sizes, config[:3], slicing), args, oriented, config)

    def blocks_of(side: int, rows: int) -> Tiled:
        factor, offsets = (oriented.left, oriented.right)[side], pair_offsets(args) if oriented.pairings[side] else None
        return tiled(factor.data, rows, config.block_k, args.interleave, offsets)

    left, right = blocks_of(0, config.block_m), tuple(blocks_of(1, width) for width in piece_widths(config))
    outputs = Outputs(
        tiled(args.out, *out_block(config), args.interleave),
        epilogue_params(args, oriented),
        _quantization(args, problem, params, config),
        split_k_of(params, config.block_m * config.block_n, config.cooperating, problem.acc_dtype, args.out),
    )
    operands = Operands(left, right, step_scales(oriented))
    sms = gpu.sms // params.n_tiles * params.n_tiles if kernel.cooperative else gpu.sms
    return Launch(kernel, smaller(sms, params.work_tiles), (operands, outputs, params))
