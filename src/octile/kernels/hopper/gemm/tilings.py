"""The tilings that the Hopper GEMM kernel offers, and how each is laid out in registers and shared memory."""

import math
from typing import NamedTuple

from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.gemm.shared import Config
from octile.kernels.parts.gemm.problem import WHOLE_ROW, Problem
from octile.runtime.gpu import Gpu

_SWIZZLE_BYTES = 128  # the widest row of a box that TMA can swizzle
_STRIP_COLUMNS = 64
_BARRIER_BYTES = 1024  # kept for barriers and the mailbox
_SCRATCH_BYTES = 1024  # and for Triton to spread the columns' values
_COLUMN_BYTES = 8  # a scale and a bias
_MOST_STAGES = 8
_SUM_REGISTERS = 192
_ROOMY_REGISTERS = 128


class Tiling(NamedTuple):
    """As the kernel sees it, so after any swap."""

    block_m: int
    block_n: int
    team: int


_SHARED = ((128, 256), (256, 128), (128, 192), (128, 128), (256, 64), (128, 64))
_ALONE = ((128, 192), (128, 160), (128, 128), (64, 320), (64, 256), (64, 192), (64, 160), (64, 128), (64, 64))
TILINGS = (*(Tiling(m, n, team=1) for m, n in _ALONE), *(Tiling(m, n, team=2) for m, n in _SHARED))
# A wgmma is 64 rows tall but may be narrow, so few tokens go on its columns and the weights stream through its rows.
SKINNY_TILINGS = tuple(Tiling(64 * team, tokens, team) for tokens in (16, 32, 64) for team in (2, 1))


def _is_promoted(problem: Problem) -> bool:
    return problem.exact_fp8 or problem.weight_only or problem.scale_period is not None


def _shares_code(problem: Problem) -> bool:
    """Whether a team should be one consumer of two warpgroups. A promoted loop needs them out of step."""
    return (problem.group is not None or problem.costly_activation) and not _is_promoted(problem)


def _block_k(problem: Problem, tiling: Tiling) -> int:
    streams_weights = problem.weight_only and tiling.block_n <= 64
    dtype = problem.b_dtype if streams_weights else problem.a_dtype
    return math.gcd(_SWIZZLE_BYTES // dtype.itemsize, problem.scale_period or 0)


def piece_widths(config: Config) -> list[int]:
    """Blocks are powers of two, so 160 columns are pieces of 128 and 32."""
    whole, rest = divmod(config.block_n, config.piece_width)
    return [config.piece_width] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def efficiency(config: Config) -> float:
    """The main loop's share of the tensor cores' peak."""
    # In columns' worth of time. A narrow wgmma waits for shared memory, and each has a small cost of its own.
    busy = sum(max(width, 32 + width / 2) + 2 for width in piece_widths(config))
    if config.promoted:  # a consumer adds up each product before its next, and only a partner can fill that gap
        busy = max(busy, (busy + 0.6 * config.block_n + 70 * len(piece_widths(config))) / config.team)
    return config.block_n / busy


def out_block(config: Config) -> tuple[int, int]:
    """What one strip becomes, the right way up."""
    rows, columns = (config.strip_width, ROWS.value) if config.swapped else (config.band, config.strip_width)
    return rows, columns // 2 if config.gated else columns


def _strip_width(problem: Problem, block_n: int, swapped: bool) -> int:
    if problem.interleave:
        return problem.interleave * problem.sums_per_result
    widest = min(_STRIP_COLUMNS, _SWIZZLE_BYTES // problem.out_dtype.itemsize * problem.sums_per_result)
    return math.gcd(widest, block_n, 0 if swapped else (problem.group or 0) * problem.sums_per_result)


def _group_strips(problem: Problem, block_n: int, strip_width: int, swapped: bool) -> int | None:
    """How many strips in a row share a dynamic scale; None if the tile cannot be cut that way."""
    if problem.group is None:
        return 1
    sums = problem.group * problem.sums_per_result
    if swapped:  # groups run down a strip, and the next strip down is another consumer's
        return 1 if sums == ROWS.value else None
    sums = sums or block_n
    return sums // strip_width if sums % max(strip_width, 32) == 0 and block_n % sums == 0 else None


def _piece_width(problem: Problem, block_n: int) -> int:
    if _is_promoted(problem):
        return min(block_n & -block_n, 128)  # all equal, so that they share their rows' scales
    widest = 256 if problem.a_dtype.is_floating_point else 128  # Triton 3.6 aborts on a 256-wide int8 wgmma
    return min(1 << block_n.bit_length() - 1, widest)


def _registers(problem: Problem, config: Config) -> int:
    """That each thread needs for its sums, a product on its way to them, and its columns' scales."""
    scale_per_column = problem.scale_heights[0 if config.swapped else 1] % config.piece_width != 0
    return config.bands * config.block_n // 2 + config.piece_width * (2 * config.promoted + scale_per_column) // 4


def _fitting_stages(problem: Problem, config: Config, gpu: Gpu) -> int:
    left, right = (problem.b_dtype, problem.a_dtype) if config.swapped else (problem.a_dtype, problem.b_dtype)
    stage = (config.block_m * left.itemsize + config.block_n * right.itemsize) * config.block_k
    staging = config.staging * math.prod(out_block(config)) * problem.out_dtype.itemsize
    gate_exchange = ROWS.value * config.strip_width * 4 if config.swapped and config.gated else 0
    columns = config.block_n * _COLUMN_BYTES if config.shelves_columns else _SCRATCH_BYTES
    free = gpu.shared_bytes - _BARRIER_BYTES - columns - config.consumers * (staging + gate_exchange)
    return min(free // stage, _MOST_STAGES)


def _flaw(problem: Problem, config: Config, gpu: Gpu) -> str | None:
    asked, tile = problem.config, f"a {config.block_m}×{config.block_n} tile"
    width, fitting = problem.interleave, _fitting_stages(problem, config, gpu)
    # Left to choose, we keep registers free for a costly activation, which would otherwise spill.
    cramped = problem.costly_activation and not asked.tile and config.bands * config.block_n // 2 > _ROOMY_REGISTERS
    if config.warps not in (4, 8) or config.warps < 4 * config.team:
        return f"config.warps is {config.warps}, and {tile} takes {'8' if config.team == 2 else '4 or 8'}"
    if asked.tile and asked.tile[2] != config.block_k:
        return f"config.tile's K is {asked.tile[2]}, and these operands take {config.block_k}"
    if width and (config.block_k % width or min(piece_widths(config)) % config.strip_width):
        return f"{tile} does not hold whole groups of {width} interleaved columns"
    if _registers(problem, config) > _SUM_REGISTERS or cramped:
        return f"the sums of {tile} do not fit in the registers of {config.team * config.band // 16} warps"
    if problem.group == WHOLE_ROW and config.bands > 1:
        return "whole rows wait in registers for their scales, which leaves room for one band"
    if not 2 <= (asked.stages or fitting) <= fitting:
        return f"config.stages is {asked.stages}, and shared memory holds 2 to {fitting} of {tile}"
    return None


def configure(problem: Problem, tiling: Tiling, swapped: bool, gpu: Gpu) -> Config | str:
    """Fill in a tiling, honouring the caller's config; or say why that cannot be done."""
    asked = problem.config
    block_m, block_n, team = tiling
    bands, strip_width = block_m // team // ROWS.value, _strip_width(problem, block_n, swapped)
    warps = asked.warps or 8
    joined = 2 if team == 2 and warps == 8 and not swapped and _shares_code(problem) else 1
    group_strips = _group_strips(problem, block_n, strip_width, swapped)
    if group_strips is None:
        return f"a {block_m}×{block_n} tile does not hold whole groups of {problem.group} results"
    config = Config(
        block_m,
        block_n,
        _block_k(problem, tiling),
        warps=warps,
        stages=0,
        swizzle=1 if problem.group == WHOLE_ROW else asked.swizzle or 16,
        swapped=swapped,
        consumers=warps // 4 // joined,
        team=team // joined,
        band=ROWS.value * joined,
        bands=bands,
        piece_width=_piece_width(problem, block_n),
        strip_width=strip_width,
        staging=2,
        shelves_columns=joined == 2,  # no main loop covers this epilogue, and two consumers would lack the room
        promoted=_is_promoted(problem),
        gated=problem.gated,
        keeps_zero="custom" not in problem.features,
        group_strips=group_strips,
    )
    return _flaw(problem, config, gpu) or config._replace(stages=asked.stages or _fitting_stages(problem, config, gpu))
