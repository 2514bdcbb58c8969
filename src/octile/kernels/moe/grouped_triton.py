"""Grouped GEMM in plain Triton: the portable GEMM's main loop and epilogue, under the grouped scheduler.

The grid has a CTA for the most work tiles that any grouping could have, and those past the device's count exit.
"""

import dataclasses
from functools import cache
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
from octile.kernels.gemm.gemm_triton import Config, choose, finish, mainloop, operands_of
from octile.kernels.gemm.pairing import source_of
from octile.kernels.gemm.problem import WHOLE_ROW, Sizes, orient, problem_of
from octile.kernels.gemm.scheduler import SchedulerParams, WorkTile, count_work_tiles
from octile.kernels.moe.assignments import Assignments
from octile.kernels.moe.scheduler import (
    TileList,
    locate_assignment,
    locate_in_groups,
    schedule_groups,
    schedule_one_token,
)
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import larger, smaller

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
    tiles: TileList,  # or None, for one token's `assignments`
    assignments: Assignments,
    params: SchedulerParams,
    config: Config,
) -> None:
    if tiles is None:
        work, row_end = locate_assignment(params, assignments, tl.program_id(0), config.block_n)
        if work.batch < 0:
            return
    else:
        if tl.program_id(0) >= count_work_tiles(params):
            return
        work, row_end = locate_in_groups(params, tiles, tl.program_id(0), config.block_n, config.swizzle)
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


@cache
def _kernel_for(dense: Kernel, prefix: str, helper: bool) -> Kernel:
    return dataclasses.replace(dense, name=f"{prefix}_{dense.name}", function=grouped_gemm_kernel, helper=helper)


class Planned(NamedTuple):
    launches: list[Launch]
    tiles: TileList | None  # to fill before them


def prepare(
    args: GemmArgs,
    expected_rows: int,
    gpu: Gpu,
    prefix: str,
    gather: torch.Tensor | None = None,
    one_token: Assignments | None = None,
    helper: bool = False,
) -> Planned:
    """Plan a GEMM as in `GroupedArgs`. `prefix` begins the kernel's name.

    Tiles are chosen for `expected_rows` in all, spread evenly over the groups.
    """
    (groups, _, n, k), rows = args.sizes, args.out.shape[1]
    problem = problem_of(args)._replace(column_major=False, split_k=1)
    busy = larger(smaller(groups, expected_rows), 1)
    dense, _ = choose(problem, Sizes(busy, larger(-(-expected_rows // busy), 1), n, k), gpu)
    sizes, tile = Sizes(groups, rows, n, k), dense.config[:3]
    params, tiles = (schedule_one_token(sizes, tile), None) if one_token else schedule_groups(sizes, tile, args.out)
    runs: list[RowMaxima | None] = [None]
    if problem.group == WHOLE_ROW:
        maxima = args.out.new_empty(rows, params.n_tiles, dtype=torch.int32)
        runs = [RowMaxima(maxima, params.n_tiles, measuring) for measuring in (1, 0)]
    kernel = _kernel_for(dense, prefix, helper)
    operands = operands_of(args, problem, orient(args, False, problem.gate_run))
    schedule = tiles, one_token, params
    return Planned([Launch(kernel, params.work_tiles, (*operands, gather, run, *schedule)) for run in runs], tiles)
