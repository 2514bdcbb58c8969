"""The Hopper GEMM kernel's operands and compile-time configuration, and how it budgets registers and shared memory."""

import math
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.common.strided import is_column_major
from octile.kernels.common.types import Constexpr, Descriptor, Int32
from octile.kernels.gemm.epilogue import StepScales
from octile.kernels.gemm.pairing import GATE_RUN
from octile.kernels.gemm.problem import WHOLE_ROW, Problem
from octile.kernels.sm90.pipeline import Pipeline
from octile.kernels.sm90.renames import tma_load, tma_store
from octile.kernels.sm90.tma import byte_strides
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.arguments import Box, Const, TensorMap
from octile.runtime.gpu import Gpu


class Tiled(NamedTuple):
    """A batch of matrices that TMA copies a block at a time. Blocks that pass a matrix's edge are clipped.

    In shared memory a block keeps the order that it has outside, with all of a box's axes but the last as one.
    """

    descriptor: Descriptor
    rows: Constexpr[int]  # of a block
    column_major: Constexpr[bool]
    interleave: Constexpr[int]  # the width of a group of columns, or 0
    paired_rows: Constexpr[int]  # a run of gates and a run of ups, if TMA gathers the rows in that order; or 0


def tiled(
    tensor: torch.Tensor, rows: int, columns: int, interleave: int | None, pair_offsets: tuple[int, int] | None = None
) -> Tiled:
    """With a `Pairing`'s offsets, the rows' axis becomes three: pairs of runs, gate or up, and the rows of a run."""
    column_major = not interleave and is_column_major(tensor)
    box: tuple[int, ...]
    if interleave:
        box = columns // interleave, rows, interleave
    else:
        tensor, box = (tensor.mT, (1, columns, rows)) if column_major else (tensor, (1, rows, columns))
    paired_rows = 0 if pair_offsets is None else 2 * GATE_RUN
    if pair_offsets is not None:
        (up, step), (outer, row, column) = pair_offsets, tensor.stride()
        shape = tensor.shape[0], tensor.shape[1] // paired_rows, 2, GATE_RUN, tensor.shape[2]
        tensor = tensor.as_strided(shape, (outer, GATE_RUN * step * row, up * row, step * row, column))
        box = box[0], rows // paired_rows, 2, GATE_RUN, box[2]
    array = TensorMap(tensor.data_ptr(), tuple(tensor.shape), byte_strides(tensor), Box(tensor.dtype, box))
    return Tiled(array, Const(rows), Const(column_major), Const(interleave or 0), Const(paired_rows))


@gluon.jit
def _coordinates(matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    if matrix.interleave:
        batch, column = column // matrix.interleave, 0
    if matrix.paired_rows:
        return batch, row // matrix.paired_rows, 0, 0, column
    elif matrix.column_major:
        return batch, column, row
    else:
        return batch, row, column


@gluon.jit
def load_block(
    matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor, buffer: gl.tensor, full: gl.tensor
) -> None:
    box = buffer.reshape(matrix.descriptor.block_shape)
    tma_load(matrix.descriptor, _coordinates(matrix, batch, row, column), full, box)


@gluon.jit
def store_block(matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor, buffer: gl.tensor) -> None:
    box = buffer.reshape(matrix.descriptor.block_shape)
    tma_store(matrix.descriptor, _coordinates(matrix, batch, row, column), box)


@gluon.jit
def rows_of(matrix: Tiled, buffer: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Some rows of a loaded block, as `[COUNT, columns]` views: one, or one for each interleaved group."""
    if matrix.column_major:
        return (buffer.slice(FIRST, COUNT, 1).permute((1, 0)),)
    else:
        views: gl.tuple = ()
        GROUPS: gl.constexpr = matrix.descriptor.block_shape[0]
        for group in gl.static_range(GROUPS):
            views += (buffer.slice(group * matrix.rows + FIRST, COUNT),)
        return views


# --- What the warp roles share.
#
# A consumer holds its part of a tile as fragments, each one wgmma's accumulator: a band of rows by a piece of the
# columns. They travel as a flat tuple, row by row.


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int  # of all consumers together
    stages: int
    swizzle: int
    swapped: bool
    consumers: int
    cooperating: int  # consumers that share a tile: 2 is cooperative, and 1 of 2 consumers is ping-pong
    band: int  # rows: 64 for each warpgroup of a consumer
    bands: int  # for each consumer
    piece_width: int  # of the columns; the last pieces may be narrower
    strip_width: int  # of the columns that the epilogue takes at a time
    staging: int  # strips that may be on their way out at once, for each consumer
    columns_in_smem: bool  # the columns' scales and biases have their own buffers in shared memory
    promoted: bool  # each step's sum leaves the tensor cores, and is added in fp32
    scale_per_column: bool  # a step's scales differ within a piece, other than between its gates and its ups
    gate_run: int  # as in `Problem`, like the next
    keeps_zero: bool
    group_strips: int  # strips that share a dynamic scale, or 1


class Corner(NamedTuple):
    """Where a block of a matrix begins."""

    batch: Int32
    top: Int32
    left: Int32


class Operands(NamedTuple):
    left: Tiled  # [batch, M, K]
    right: tuple[Tiled, ...]  # [batch, N, K], once for each piece of the tile's columns
    scales: StepScales


class Pipelines(NamedTuple):
    """All that passes from the producer to the consumers."""

    work_tiles: Pipeline  # a mailbox: a `WorkTile`'s fields, then the count of `stages` at its first step
    stages: Pipeline  # [stages, block_m, block_k] of left, then [stages, piece, block_k] of each piece of right


# --- The tilings on offer, and how each becomes a `Config`.

_SWIZZLE_BYTES = 128  # the widest row of a box that TMA can swizzle
_STRIP_COLUMNS = 64
_BARRIER_BYTES = 1024  # kept for barriers and the mailbox
_SCRATCH_BYTES = 1024  # and for Triton to spread the columns' values
_COLUMN_BYTES = 8  # a scale and a bias
_MOST_STAGES = 8
_ACC_REGISTERS = 192
_ROOMY_REGISTERS = 128


class Tiling(NamedTuple):
    """A tile as the kernel sees it, after any swap of the operands, and how many warpgroups cooperate on it."""

    block_m: int
    block_n: int
    cooperating: int


_COOPERATIVE = ((128, 256), (256, 128), (128, 192), (128, 128), (256, 64), (128, 64))
_PINGPONG = ((128, 192), (128, 160), (128, 128), (64, 320), (64, 256), (64, 192), (64, 160), (64, 128), (64, 64))
TILINGS = (
    *(Tiling(m, n, cooperating=1) for m, n in _PINGPONG),
    *(Tiling(m, n, cooperating=2) for m, n in _COOPERATIVE),
)
# A wgmma is 64 rows tall but may be narrow, so few tokens go on its columns and the weights stream through its rows.
SKINNY_TILINGS = tuple(
    Tiling(64 * cooperating, tokens, cooperating) for tokens in (16, 32, 64) for cooperating in (2, 1)
)


def _is_promoted(problem: Problem) -> bool:
    return problem.exact_fp8 or problem.weight_only or problem.scale_period is not None


def _shares_code(problem: Problem) -> bool:
    """Whether two cooperating warpgroups should run as one consumer. A promoted main loop needs them out of step."""
    return (problem.group is not None or problem.costly_activation) and not _is_promoted(problem)


def _block_k(problem: Problem, tiling: Tiling) -> int:
    streams_weights = problem.weight_only and tiling.block_n <= 64
    a_bits, b_bits = problem.bits
    return math.gcd(_SWIZZLE_BYTES * 8 // (b_bits if streams_weights else a_bits), problem.scale_period or 0)


def piece_widths(config: Config) -> list[int]:
    """The widths of the wgmmas across a tile. Blocks are powers of two, so 160 columns are pieces of 128 and 32."""
    whole, rest = divmod(config.block_n, config.piece_width)
    return [config.piece_width] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def efficiency(config: Config) -> float:
    """The main loop's share of the tensor cores' peak."""
    # In columns' worth of time. A narrow wgmma waits for shared memory, and each has a small cost of its own.
    busy = sum(max(width, 32 + width / 2) + 2 for width in piece_widths(config))
    if config.promoted:  # a consumer adds up each product before its next, and only a partner can fill that gap
        busy = max(busy, (busy + 0.6 * config.block_n + 70 * len(piece_widths(config))) / config.cooperating)
    return config.block_n / busy


def out_block(config: Config) -> tuple[int, int]:
    """The rows and columns of the output that one strip becomes."""
    rows, columns = (config.strip_width, ROWS.value) if config.swapped else (config.band, config.strip_width)
    return rows, columns // 2 if config.gate_run else columns


def _strip_width(problem: Problem, block_n: int, swapped: bool) -> int:
    if problem.interleave:
        return problem.interleave * problem.sums_per_result
    widest = min(_STRIP_COLUMNS, _SWIZZLE_BYTES // problem.out_dtype.itemsize * problem.sums_per_result)
    return math.gcd(widest, block_n, 0 if swapped else (problem.group or 0) * problem.sums_per_result)


def _group_strips(problem: Problem, block_n: int, strip_width: int, swapped: bool) -> int | None:
    """How many strips in a row share a dynamic scale; None if the tile cannot be cut that way."""
    if problem.group is None:
        return 1
    acc = problem.group * problem.sums_per_result
    if swapped:  # groups run down a strip, and the next strip down is another consumer's
        return 1 if acc == ROWS.value else None
    acc = acc or block_n
    return acc // strip_width if acc % max(strip_width, 32) == 0 and block_n % acc == 0 else None


def _piece_width(problem: Problem, block_n: int) -> int:
    if _is_promoted(problem):
        return min(block_n & -block_n, 128)  # all equal, so that they share their rows' scales
    widest = 256 if problem.a_dtype.is_floating_point else 128  # Triton 3.6 aborts on a 256-wide int8 wgmma
    return min(1 << block_n.bit_length() - 1, widest)


def _registers(config: Config) -> int:
    """The registers that a thread needs for `acc`, a product on its way there, and its columns' scales."""
    return (
        config.bands * config.block_n // 2 + config.piece_width * (2 * config.promoted + config.scale_per_column) // 4
    )


def _fitting_stages(problem: Problem, config: Config, gpu: Gpu) -> int:
    left_bits, right_bits = problem.bits[::-1] if config.swapped else problem.bits
    stage = (config.block_m * left_bits + config.block_n * right_bits) * config.block_k // 8
    staging = config.staging * math.prod(out_block(config)) * problem.out_dtype.itemsize
    gate_exchange = ROWS.value * config.strip_width * 4 if config.swapped and config.gate_run == 1 else 0
    columns = config.block_n * _COLUMN_BYTES if config.columns_in_smem else _SCRATCH_BYTES
    free = gpu.shared_bytes - _BARRIER_BYTES - columns - config.consumers * (staging + gate_exchange)
    return min(free // stage, _MOST_STAGES)


def _flaw(problem: Problem, config: Config, gpu: Gpu) -> str | None:
    asked, tile = problem.config, f"a {config.block_m}×{config.block_n} tile"
    width, fitting = problem.interleave, _fitting_stages(problem, config, gpu)
    # Left to choose, we keep registers free for a costly activation, which would otherwise spill.
    cramped = problem.costly_activation and not asked.tile and config.bands * config.block_n // 2 > _ROOMY_REGISTERS
    if config.warps not in (4, 8) or config.warps < 4 * config.cooperating:
        return f"config.warps is {config.warps}, and {tile} takes {'8' if config.cooperating == 2 else '4 or 8'}"
    if asked.tile and asked.tile[2] != config.block_k:
        return f"config.tile's K is {asked.tile[2]}, and these operands take {config.block_k}"
    if width and (config.block_k % width or min(piece_widths(config)) % config.strip_width):
        return f"{tile} does not hold whole groups of {width} interleaved columns"
    if _registers(config) > _ACC_REGISTERS or cramped:
        return f"the sums of {tile} do not fit in the registers of {config.cooperating * config.band // 16} warps"
    if problem.group == WHOLE_ROW and config.bands > 1:
        return "whole rows wait in registers for their scales, which leaves room for one band"
    if not 2 <= (asked.stages or fitting) <= fitting:
        return f"config.stages is {asked.stages}, and shared memory holds 2 to {fitting} of {tile}"
    return None


def configure(problem: Problem, tiling: Tiling, swapped: bool, gpu: Gpu) -> Config | str:
    """Fill in a tiling, honouring the caller's config; or say why that cannot be done."""
    asked = problem.config
    block_m, block_n, cooperating = tiling
    bands, strip_width = block_m // cooperating // ROWS.value, _strip_width(problem, block_n, swapped)
    warps = asked.warps or 8
    joined = 2 if cooperating == 2 and warps == 8 and not swapped and _shares_code(problem) else 1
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
        cooperating=cooperating // joined,
        band=ROWS.value * joined,
        bands=bands,
        piece_width=_piece_width(problem, block_n),
        strip_width=strip_width,
        staging=2,
        columns_in_smem=joined == 2,  # no main loop overlaps this epilogue, and two consumers would lack the room
        promoted=_is_promoted(problem),
        scale_per_column=problem.scale_heights[0 if swapped else 1] % _piece_width(problem, block_n) != 0,
        gate_run=problem.gate_run,
        keeps_zero=problem.keeps_zero,
        group_strips=group_strips,
    )
    return _flaw(problem, config, gpu) or config._replace(stages=asked.stages or _fitting_stages(problem, config, gpu))
