"""The tilings that Hopper's GEMM offers, how each becomes a `Config` that fits an SM, and how fast its steps are."""

import math
from typing import NamedTuple

from octile.kernels.gemm.arguments import MAX_EXTENT
from octile.kernels.gemm.problem import WHOLE_ROW, Problem
from octile.kernels.gemm.sm90.config import Config, power_of_two_from
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.gpu import Gpu


class Tiling(NamedTuple):
    """A tile as the kernel sees it, and how many warpgroups cooperate on it. Swapped, its columns are the tokens."""

    block_m: int
    block_n: int
    cooperating: int
    swapped: bool = False
    cluster: int = 1
    ctas_per_sm: int = 1


def _tilings(cooperating: int, widths: dict[int, tuple[int, ...]], **others: int) -> list[Tiling]:
    return [Tiling(m, n, cooperating)._replace(**others) for m in widths for n in widths[m]]  # type: ignore[arg-type]


_PINGPONG, _COOPERATIVE = 1, 2
# Any call may name one of these.
NAMED_TILINGS = [
    *_tilings(_PINGPONG, {128: (192, 160, 128), 64: (320, 256, 192, 160, 128, 64)}),
    *_tilings(_COOPERATIVE, {128: (256, 224, 192, 128, 64), 256: (128, 64)}),
]
# With larger tiles multicast gains nothing, because L2 keeps up with them.
_MULTICAST = _tilings(_PINGPONG, {64: (128,)}, cluster=2)
# A promoted main loop needs both consumers at work on one tile, and has no registers for a tall one.
_FOR_PROMOTION = _tilings(_COOPERATIVE, {128: (160, 144, 96, 80)})
# A wgmma is 64 rows tall but may have any width. So tokens that would leave a tile partly empty go on its columns.
_FITTED = [
    *_tilings(_COOPERATIVE, {128: (224, 208, 176, 160, 144, 112), 256: (208, 192, 160)}, swapped=True),
    *_tilings(_PINGPONG, {64: (96, 80)}, swapped=True),
]
_FOR_CONVERSION = [
    *_tilings(_COOPERATIVE, {128: (256, 208, 192, 160, 128, 96), 256: (192, 160, 128, 96)}, swapped=True),
    *_tilings(_PINGPONG, {64: (128, 96)}, swapped=True),
]
_SKINNY = [
    *_tilings(_COOPERATIVE, {128: (16, 32, 64)}, swapped=True),
    *_tilings(_PINGPONG, {64: (16, 32, 64)}, swapped=True),
]
# With so few tokens the CUDA cores' work is the limit, and two CTAs hide each other's latencies.
_TWO_TO_AN_SM = Tiling(128, 16, _COOPERATIVE, swapped=True, ctas_per_sm=2)


SKINNY_TOKENS = 64
FITTED_TOKENS = 2048  # past this padding costs little, so every tile is a multiple of 64 and fewer M need a choice
# The upper ends of the ranges of M that have tilings of their own. Few tokens are always in one tile, because two would
# both wait for the same weights from memory.
TOKEN_RANGES = 16, 32, SKINNY_TOKENS, FITTED_TOKENS, MAX_EXTENT


def tilings_for(problem: Problem, tokens: int) -> list[Tiling]:
    """The tilings on offer for the range of M that ends at `tokens`."""
    named = [each._replace(swapped=problem.column_major or problem.weight_only) for each in NAMED_TILINGS]
    if problem.config.tile or problem.interleave:
        return named
    if tokens <= SKINNY_TOKENS:
        skinny = [*_SKINNY, _TWO_TO_AN_SM] if problem.weight_only or _is_promoted(problem) else _SKINNY
        return [each for each in skinny if each.block_n == tokens]
    if problem.weight_only and not _is_promoted(problem) and problem.config.warps is None:
        return [each for each in _FOR_CONVERSION if tokens == FITTED_TOKENS or each.block_n % ROWS.value == 0]
    if named[0].swapped or not problem.k_major or problem.group == WHOLE_ROW:
        return named
    if _is_promoted(problem):
        return named + _FOR_PROMOTION
    suits_swap = not (_shares_code(problem) or problem.gate_run == 1 or "c" in problem.features)
    return named + _MULTICAST + _FITTED * suits_swap if tokens == FITTED_TOKENS else named


# --- From a tiling to a `Config`.

_SWIZZLE_BYTES = 128  # the widest row of a box that TMA can swizzle, and the alignment of any box
_STRIP_COLUMNS = 64
_SCALE_GRAIN = 16  # columns that are worth choosing between two blocks' scales for
_BARRIER_BYTES = 1024  # kept for barriers and the mailbox
_SCRATCH_BYTES = 1024  # and for Triton to spread the columns' values
_DRIVER_BYTES = 1024  # of shared memory, that each CTA costs besides its own
_COLUMN_BYTES = 8  # a scale and a bias
_MOST_STAGES = 16
# Of a consumer's thread and of the producer's, by the CTAs on an SM and whether the producer gathers.
_REGISTERS = {(1, False): (240, 24), (1, True): (232, 40), (2, False): (104, 24), (2, True): (104, 32)}
_ACC_REGISTERS = 208
_PROMOTED_REGISTERS = 192  # a promoted loop has more addresses and scales to hold
_NARROW_TILE = 128  # columns, up to which a barrier before each wgmma costs more than it saves
_CONVERTING_REGISTERS = 160  # up to which there is room for two parts of 64
_ROOMY_REGISTERS = 128


def _is_promoted(problem: Problem) -> bool:
    """8-bit weights take this loop too if the caller names what only it allows: any stages, or a tile of two pieces."""
    asked = problem.config
    is_named = asked.stages is not None or (asked.tile is not None and asked.tile[0] > _widest_piece(problem))
    return problem.exact_fp8 or problem.scale_period is not None or (is_named and problem.bits == (16, 8))


def _shares_code(problem: Problem) -> bool:
    """Whether two cooperating warpgroups should run as one consumer. A promoted main loop needs them out of step."""
    return (problem.group is not None or problem.costly_activation) and not _is_promoted(problem)


def _block_k(problem: Problem, tiling: Tiling) -> int:
    """A step is 128 bytes of a row of a, or with few tokens, of the weights. Conversion likes longer ones."""
    a_bits, b_bits = problem.bits
    depth = _SWIZZLE_BYTES * 8 // (b_bits if problem.weight_only and tiling.block_n <= 64 else a_bits)
    if problem.weight_only and not _is_promoted(problem):
        asked = problem.config.tile and problem.config.tile[2]
        return asked if asked in (64, 128) else max(depth, 128 * (tiling.block_n <= 128))
    return math.gcd(depth, problem.scale_period or 0)


def _is_narrowed(problem: Problem, tiling: Tiling) -> bool:
    """Whether to pay for one wgmma of the tile's width with a buffer that is a power of two, and so with stages.

    TMA can leave out the end of a box only along an outer axis. Conversion needs one piece, at any cost in loads.
    """
    block_m, block_n, cooperating, swapped, *_ = tiling
    if problem.config.stages and (_is_promoted(problem) or not problem.weight_only):
        return False
    if _is_promoted(problem):  # then the only piece must be the whole tile
        registers = (block_m // cooperating // ROWS.value + 1) * block_n // 2
        one_piece = block_n <= _widest_piece(problem) and registers <= _PROMOTED_REGISTERS
        return problem.k_major and one_piece and _scale_blocks(problem, block_n, block_n, swapped) > 0
    needs_stages = block_m == ROWS.value and block_n % 64 == 0  # and pieces of 64 run at the full rate
    return problem.weight_only or (problem.k_major and not needs_stages)


def _widest_piece(problem: Problem) -> int:
    return 256 if problem.a_dtype.is_floating_point else 128  # Triton 3.6 aborts on a 256-wide int8 wgmma


def _piece_width(problem: Problem, block_n: int, narrowed: bool) -> int:
    if narrowed:
        return min(power_of_two_from(block_n), _widest_piece(problem))
    if _is_promoted(problem):
        return min(block_n & -block_n, 128)  # all equal, so that they share a product's registers
    return min(1 << block_n.bit_length() - 1, _widest_piece(problem))


def piece_widths(config: Config) -> list[int]:
    """The widths of the wgmmas across a tile. Unless it is narrowed, 160 columns are pieces of 128 and 32."""
    whole, rest = divmod(config.block_n, config.piece_width)
    powers = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
    return [config.piece_width] * whole + ([rest] if rest and config.narrowed else powers)


def _scale_blocks(problem: Problem, block_n: int, piece_width: int, swapped: bool) -> int:
    """A piece begins at a multiple of its width. Only a tile's sole piece may take two blocks' numbers."""
    height, width = problem.scale_heights[0 if swapped else 1], min(piece_width, block_n)
    grain = math.gcd(width, height)
    spans_two = width == block_n and grain % _SCALE_GRAIN == 0 and width - grain <= height and not problem.gate_run
    return 1 if grain == width else 2 if spans_two else 0


def out_block(config: Config) -> tuple[int, int]:
    """The rows and columns of the output that one strip becomes."""
    rows, columns = (config.strip_width, ROWS.value) if config.swapped else (config.band, config.strip_width)
    return rows, columns // 2 if config.gate_run else columns


def _strip_width(problem: Problem, block_n: int, swapped: bool) -> int:
    if problem.interleave:
        return problem.interleave * problem.sums_per_result
    widest = min(_STRIP_COLUMNS, _SWIZZLE_BYTES // problem.out_dtype.itemsize * problem.sums_per_result)
    return math.gcd(widest, block_n, 0 if swapped else (problem.group or 0) * problem.sums_per_result)


def _group_strips(problem: Problem, tiling: Tiling, strip_width: int) -> int | None:
    """How many strips in a row share a dynamic scale; None if the tile cannot be cut that way."""
    if problem.group is None:
        return 1
    acc = problem.group * problem.sums_per_result
    if tiling.swapped:  # groups run down the tile, as a lone consumer's strips do if each spans its width
        tall = tiling.block_m if tiling.cooperating == 1 and tiling.block_n == strip_width else ROWS.value
        return acc // ROWS.value if acc > 0 and acc % ROWS.value == 0 and tall % acc == 0 else None
    acc = acc or tiling.block_n
    return acc // strip_width if acc % max(strip_width, 32) == 0 and tiling.block_n % acc == 0 else None


def _has_registers(problem: Problem, config: Config) -> bool:
    """For `acc`, and in a promoted loop for a product on its way there and for its columns' scales."""
    acc, piece = config.bands * config.block_n // 2, piece_widths(config)[0]
    if problem.costly_activation and not problem.config.tile and acc > _ROOMY_REGISTERS:
        return False  # left to choose, we keep registers free for an activation that would otherwise spill
    if config.promoted:
        return acc + piece // 2 + piece // 4 * (config.scale_blocks == 0) <= _PROMOTED_REGISTERS
    return acc <= _ACC_REGISTERS and not (config.part_k and len(piece_widths(config)) > 1)


def group_rows(problem: Problem, config: Config, itemsize: int) -> int:
    """How many groups' scales or zero points are copied for a step: its own, and enough to align the next stage."""
    assert problem.weights is not None
    own = config.block_k // (problem.weights.group or config.block_k)
    return max(own, 1, _SWIZZLE_BYTES // (config.block_m * itemsize))


def _fitting_stages(problem: Problem, config: Config, gpu: Gpu) -> int:
    left_bits, right_bits = problem.bits[::-1] if config.swapped else problem.bits
    right_rows = sum(map(power_of_two_from, piece_widths(config)))
    stage = (config.block_m * left_bits + right_rows * right_bits) * config.block_k // 8
    for itemsize in () if problem.weights is None else problem.weights.group_bytes:
        stage += group_rows(problem, config, itemsize) * config.block_m * itemsize
    staging = config.staging * math.prod(out_block(config)) * problem.out_dtype.itemsize
    gate_exchange = ROWS.value * config.strip_width * 4 if config.swapped and config.gate_run == 1 else 0
    columns = config.block_n * _COLUMN_BYTES if config.columns_in_smem else _SCRATCH_BYTES
    room = (gpu.shared_bytes + _DRIVER_BYTES) // config.ctas_per_sm - _DRIVER_BYTES
    free = room - _BARRIER_BYTES - columns - config.consumers * (staging + gate_exchange)
    return min(free // stage, _MOST_STAGES)


def _flaw(problem: Problem, config: Config, gpu: Gpu) -> str | None:
    asked, tile = problem.config, f"a {config.block_m}×{config.block_n} tile"
    width, fitting = problem.interleave, _fitting_stages(problem, config, gpu)
    if config.warps not in (4, 8) or config.warps < 4 * config.cooperating:
        return f"config.warps is {config.warps}, and {tile} takes {'8' if config.cooperating == 2 else '4 or 8'}"
    if asked.tile and asked.tile[2] != config.block_k:
        return f"config.tile's K is {asked.tile[2]}, and these operands take {config.block_k}"
    if width and (config.block_k % width or min(piece_widths(config)) % config.strip_width):
        return f"{tile} does not hold whole groups of {width} interleaved columns"
    if out_block(config)[1] * problem.out_dtype.itemsize < 16:
        return f"the strips of {tile} are too narrow for TMA"
    if not _has_registers(problem, config):
        return f"the sums of {tile} do not fit in the registers of {config.cooperating * config.band // 16} warps"
    if problem.group == WHOLE_ROW and config.bands > 1:
        return "whole rows wait in registers for their scales, which leaves room for one band"
    if not 2 <= (asked.stages or fitting) <= fitting:
        return f"config.stages is {asked.stages}, and shared memory holds 2 to {fitting} of {tile}"
    return None


def configure(problem: Problem, tiling: Tiling, gpu: Gpu) -> Config | str:
    """Fill in a tiling, honouring the caller's config; or say why that cannot be done."""
    asked, promoted = problem.config, _is_promoted(problem)
    block_m, block_n, cooperating, swapped, cluster, ctas_per_sm = tiling
    bands, strip_width = block_m // cooperating // ROWS.value, _strip_width(problem, block_n, swapped)
    warps, block_k = asked.warps or 8, _block_k(problem, tiling)
    narrowed = _is_narrowed(problem, tiling)
    joined = 2 if cooperating == 2 and warps == 8 and not swapped and _shares_code(problem) else 1
    piece_width = _piece_width(problem, block_n, narrowed)
    long_parts = block_k * bands > 64 and bands * block_n // 2 <= _CONVERTING_REGISTERS  # a step has at least two
    registers, producer_registers = _REGISTERS[ctas_per_sm, problem.gathers]
    group_strips = _group_strips(problem, tiling, strip_width)
    if group_strips is None:
        return f"a {block_m}×{block_n} tile does not hold whole groups of {problem.group} results"
    config = Config(
        block_m,
        block_n,
        block_k,
        warps=warps,
        stages=0,
        swizzle=1 if problem.group == WHOLE_ROW else asked.swizzle or 16,
        swapped=swapped,
        consumers=warps // 4 // joined,
        cooperating=cooperating // joined,
        band=ROWS.value * joined,
        bands=bands,
        piece_width=piece_width,
        strip_width=strip_width,
        staging=2,
        columns_in_smem=joined == 2,  # no main loop overlaps this epilogue, and two consumers would lack the room
        promoted=promoted,
        scale_blocks=_scale_blocks(problem, block_n, piece_width, swapped),
        gate_run=problem.gate_run,
        keeps_zero=problem.keeps_zero,
        group_strips=group_strips,
        narrowed=narrowed,
        part_k=0 if promoted or not problem.weight_only else 64 if long_parts else 32,
        cluster=cluster,
        ctas_per_sm=ctas_per_sm,
        registers=registers,
        producer_registers=producer_registers,
        gathers=problem.gathers,
        takes_turns=problem.scale_period is not None and cooperating == 2 and block_n > _NARROW_TILE,
    )
    if flaw := _flaw(problem, config, gpu):
        return flaw
    config = config._replace(stages=asked.stages or _fitting_stages(problem, config, gpu))
    # What the stages leave goes to the epilogue, which then seldom waits for a store.
    deeper = (config._replace(staging=staging) for staging in range(bands * block_n // strip_width, 2, -1))
    return next((each for each in deeper if _fitting_stages(problem, each, gpu) >= config.stages), config)
