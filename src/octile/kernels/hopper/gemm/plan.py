"""The choice of a tiling, and the arguments, for the Hopper GEMM kernel."""

from functools import cache, lru_cache

from octile.kernels.hopper.gemm.epilogue import Outputs
from octile.kernels.hopper.gemm.kernel import CONSUMER_REGISTERS, LOADER_REGISTERS, gemm_kernel
from octile.kernels.hopper.gemm.shared import Config, Operands
from octile.kernels.hopper.gemm.tiled import tiled
from octile.kernels.hopper.gemm.tilings import (
    SKINNY_TILINGS,
    TILINGS,
    Tiling,
    configure,
    efficiency,
    out_block,
    piece_widths,
)
from octile.kernels.hopper.registers import launch_registers
from octile.kernels.parts.gemm.cost import Candidate, cheapest
from octile.kernels.parts.gemm.epilogue import terms_of
from octile.kernels.parts.gemm.matrix import is_vectorized
from octile.kernels.parts.gemm.problem import Oriented, Problem, Sizes, is_column_major, orient, problem_of
from octile.kernels.parts.gemm.scales import step_scales
from octile.kernels.parts.gemm.split import split_of
from octile.kernels.parts.gemm.tiles import Grid, grid_of
from octile.kernels.parts.strided import is_aligned
from octile.operands.gemm_call import Factor, GemmCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_PEAK = 4096  # multiply-adds that a processor's tensor cores do each cycle, on one-byte operands
_FEW_ROWS = 64


def objection(call: GemmCall, gpu: Gpu) -> str | None:
    """Why this kernel cannot take a call, if it cannot."""
    if call.a.data.itemsize > 2:
        return f"a is {call.a.data.dtype}, and it takes 16-bit and 8-bit operands"
    if call.config.unit == "simt":
        return 'it runs on tensor cores, and config.unit is "simt"'
    if call.sizes[3] == 0:
        return "K is 0, and TMA cannot describe an empty matrix"
    for name, data in (("a", call.a.data), ("b", call.b.data)):
        if is_column_major(data) and data.itemsize == 1:
            return f"wgmma needs 8-bit operands contiguous along K, and {name} is not"
        if not is_aligned(data.mT if is_column_major(data) else data):
            return f"TMA needs one axis of {name} contiguous, and its address and other strides aligned to 16 bytes"
    if not is_vectorized(call.out) or (call.interleave and is_column_major(call.out)):
        return "TMA needs the output's rows, or its columns, to be whole aligned runs of 16 bytes"
    options = _options(problem_of(call), _is_skinny(call), gpu)
    return options if isinstance(options, str) else None


def _is_skinny(call: GemmCall) -> bool:
    return call.sizes[1] <= _FEW_ROWS and not call.interleave and call.config.tile is None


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
        alternating = config.warps > 4 * config.team
        options[Candidate((*_as_asked(tiling, swapped), config.block_k), config.warps, rate, alternating)] = config
    return options or reason


def _as_asked(tiling: Tiling, swapped: bool) -> tuple[int, int]:
    return (tiling.block_n, tiling.block_m) if swapped else (tiling.block_m, tiling.block_n)


def _sizes_offered(swapped: bool) -> str:
    return ", ".join(f"{m}×{n}" for m, n in sorted({_as_asked(tiling, swapped) for tiling in TILINGS}))


@cache
def _plan(problem: Problem, candidate: Candidate, config: Config, skinny: bool, split: bool) -> Plan:
    choices = {
        "skinny": skinny,
        "swapped": config.swapped and not skinny,
        "alternating": candidate.hides_epilogue,
        "splitk": split,
    }
    name = problem.kernel_name("hopper", candidate.tile, choices)
    registers = launch_registers(config.warps // 4, CONSUMER_REGISTERS.value, LOADER_REGISTERS.value)
    return Plan(name, gemm_kernel, config, warps=4, registers=registers, starts_early=True)


@lru_cache(maxsize=4096)
def choose(problem: Problem, sizes: Sizes, skinny: bool, gpu: Gpu) -> tuple[Plan, int]:
    options = _options(problem, skinny, gpu)
    assert not isinstance(options, str)
    candidate, slices = cheapest(list(options), problem, sizes, gpu)
    return _plan(problem, candidate, options[candidate], skinny, slices > 1), slices


def _slide_edges(grid: Grid, oriented: Oriented, config: Config) -> Grid:
    """Move the last tiles back inside the matrix, because TMA fills a missing row more slowly than it loads a real one.

    They then overlap their neighbours and write the same values twice, which is harmless unless c is the output.
    """
    if oriented.c is not None and oriented.c.data_ptr() == oriented.out.data_ptr():
        return grid

    def last(factor: Factor, block: int, otherwise: int) -> int:
        rows = factor.data.shape[1]
        aligned = factor.block_rows == 1 and (rows % 8 == 0 or not is_column_major(factor.data))
        return rows - block if aligned and rows >= block else otherwise

    return grid._replace(
        last_row=last(oriented.left, config.block_m, grid.last_row),
        last_column=last(oriented.right, config.block_n, grid.last_column),
    )


def prepare(call: GemmCall, gpu: Gpu) -> Launch:
    problem = problem_of(call)
    plan, slices = choose(problem, Sizes(*call.sizes), _is_skinny(call), gpu)
    config = plan.config
    oriented = orient(call, config.swapped)
    grid = grid_of(oriented.sizes, config[:3], slices)
    grid = _slide_edges(grid, oriented, config)
    left = tiled(oriented.left.data, config.block_m, config.block_k, call.interleave)
    right = tuple(tiled(oriented.right.data, width, config.block_k, call.interleave) for width in piece_widths(config))
    out = tiled(oriented.out, *out_block(config), call.interleave)
    split = split_of(grid, config.block_m * config.block_n, config.team, problem.sum_dtype, call.out.device)
    operands = Operands(left, right, step_scales(oriented.left, oriented.right))
    outputs = Outputs(out, terms_of(call, oriented), split)
    return Launch(plan, min(gpu.processors, grid.units), (operands, outputs, grid))
