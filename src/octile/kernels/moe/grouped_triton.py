"""Grouped GEMM in plain Triton: the portable GEMM's main loop and epilogue, under the grouped scheduler.

The grid has a CTA for the most work tiles that any grouping could have, and those past the device's count exit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.activations import activate
from octile.kernels.common.quant import Quantizer, dynamic_scale, encode, magnitudes, store_scale
from octile.kernels.common.strided import Matrix, elements
from octile.kernels.common.types import Int32, Pointer
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.gemm.epilogue import EpilogueParams, StepScales, edge_values, linear_combination
from octile.kernels.gemm.gemm_triton import Config, choose, finish, mainloop, operands_of, why_not_fused
from octile.kernels.gemm.pairing import source_of
from octile.kernels.gemm.problem import WHOLE_ROW, Sizes, orient, problem_of
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.moe.grouped import Grouping, Planned, grouped_kernel
from octile.kernels.moe.scheduler import Schedule, count_tiles, locate_tile, schedule_of
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import larger, smaller

__all__ = ["prepare", "why_not_fused"]

_MAXIMA_AT_ONCE = tl.constexpr(16)


class RowMaxima(NamedTuple):
    """For a scale that spans all of a row's CTAs, with no wider copy of the results: the kernel runs twice."""

    pointer: Pointer  # [rows, across] int32: each work tile's largest `magnitudes`
    across: Int32
    measuring: Int32  # 1 in the first run, which stores only the maxima; 0 in the second, which encodes


@triton.jit
def _finish_whole_rows(
    acc: tl.tensor,
    epilogue: EpilogueParams,
    out: Matrix,
    quantizer: Quantizer,
    maxima: RowMaxima,
    work: WorkTile,
) -> None:
    z = activate(acc, epilogue.activation, epilogue.gating)
    rows, place, batch = work.row + tl.arange(0, z.shape[0])[:, None], work.column // acc.shape[1], 0 * work.batch
    pointers, inside = elements(out, batch, rows, place * z.shape[1] + tl.arange(0, z.shape[1])[None, :])
    row_maxima, in_rows = maxima.pointer + rows.to(tl.int64) * maxima.across, rows < out.rows
    if maxima.measuring != 0:
        tl.store(row_maxima + place, tl.max(tl.where(inside, magnitudes(z), 0), 1, keep_dims=True), in_rows)
    else:
        largest = tl.zeros([z.shape[0], _MAXIMA_AT_ONCE], tl.int32)
        for first in range(0, maxima.across, _MAXIMA_AT_ONCE):
            places = first + tl.arange(0, _MAXIMA_AT_ONCE)[None, :]
            largest = tl.maximum(largest, tl.load(row_maxima + places, in_rows & (places < maxima.across), 0))
        scale = dynamic_scale(quantizer, tl.max(largest, 1, keep_dims=True))
        if place == 0:
            store_scale(quantizer, batch, rows, 0, scale, in_rows)
        tl.store(pointers, encode(quantizer, z, scale, out.pointer.dtype.element_ty), inside)


@triton.jit
def _finish_group(
    acc: tl.tensor,
    epilogue: EpilogueParams,
    out: Matrix,
    quantizer: Quantizer,
    maxima: RowMaxima,
    work: WorkTile,
    config: Config,
) -> None:
    if maxima is None:
        finish(acc, epilogue, out, quantizer, 0 * work.batch, work.row, work.column, config)
    else:
        _finish_whole_rows(acc, epilogue, out, quantizer, maxima, work)


@triton.jit
def grouped_gemm_kernel(
    a: Matrix,
    b: Matrix,
    out: Matrix,
    quantizer: Quantizer,
    dequantizers: tl.tuple,
    scales: StepScales,
    epilogue: EpilogueParams,
    gather: tl.tensor,  # int32: the row of a for each row of the output; None if they are the same
    maxima: RowMaxima,
    schedule: Schedule,
    config: Config,
) -> None:
    if tl.program_id(0) >= count_tiles(schedule):
        return
    work, row_end = locate_tile(schedule, tl.program_id(0), config.block_n)
    if work.row == row_end:
        return
    rows = work.row + tl.arange(0, config.block_m)[:, None]
    columns = work.column + tl.arange(0, config.block_n)[None, :]
    # Rows past the group's end are sent past a's, where nothing is loaded.
    if gather is None:
        a_rows = tl.where(rows < row_end, rows, a.rows)
    else:
        a_rows = tl.load(gather + rows, rows < row_end, a.rows)
    acc = mainloop(a, b, dequantizers, scales, work, a_rows, source_of(scales.right_pairing, columns), config)

    of_rows = edge_values(epilogue.rows, work.batch, a_rows)
    of_columns = edge_values(epilogue.columns, work.batch, columns)
    x = linear_combination(acc, epilogue, of_rows, of_columns, work.batch, rows, columns)
    _finish_group(
        x,
        epilogue,
        # The output ends where the group does. Triton 3.6 would lose its constants if this were a variable.
        Matrix(out.pointer, out.outer, out.row, out.column, row_end, out.columns, out.interleave),
        quantizer,
        maxima,
        work,
        config,
    )


def prepare(args: GemmArgs, grouping: Grouping, gpu: Gpu) -> Planned:
    """Plan a GEMM as in `GroupedArgs`. Tiles are chosen for rows that are spread evenly over the groups."""
    (groups, _, n, k), rows = args.sizes, args.out.shape[1]
    problem = problem_of(args)._replace(column_major=False, split_k=1)
    busy = larger(smaller(groups, grouping.expected_rows), 1)
    dense, _ = choose(problem, Sizes(busy, larger(-(-grouping.expected_rows // busy), 1), n, k), gpu)
    schedule = schedule_of(
        Sizes(groups, rows, n, k), dense.config[:3], dense.config.swizzle, grouping.one_token, args.out
    )
    runs: list[RowMaxima | None] = [None]
    if problem.group == WHOLE_ROW:
        maxima = args.out.new_empty(rows, schedule.across, dtype=torch.int32)
        runs = [RowMaxima(maxima, schedule.across, measuring) for measuring in (1, 0)]
    kernel = grouped_kernel(dense, grouped_gemm_kernel, grouping.prefix)
    operands = *operands_of(args, problem, orient(args, False, problem.gate_run)), grouping.gather
    programs = schedule.most_row_tiles * schedule.across
    return Planned([Launch(kernel, programs, (*operands, run, schedule)) for run in runs], schedule.tiles)
