"""Grouped GEMM for Hopper: the dense kernel's consumers, under a producer that follows the grouped scheduler.

The group is a coordinate of the weights' TMA descriptor. A tile's rows may run on into the next group's, which costs
nothing but their loads: no row of a product depends on another, and the epilogue's stores stop at the group's end.

TMA cannot gather rows. So to read the tokens where they lie, the producer is a whole warpgroup:

    one thread     post the tile │ weights₀ by TMA      │ weights₁ by TMA      │
    128 threads    its token ids │ tokens₀ by cp.async  │ tokens₁ by cp.async  │     both complete the stage's `full`
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import Matrix
from octile.kernels.common.types import Maybe
from octile.kernels.gemm.epilogue import Gather
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.config import Config, Operands, Pipelines, Ragged
from octile.kernels.gemm.sm90.epilogue import Outputs
from octile.kernels.gemm.sm90.kernel import load_step, run_roles
from octile.kernels.gemm.sm90.tilings import SKINNY_TOKENS
from octile.kernels.moe.scheduler import Cutting, Schedule, Waves, locate_work, waves_of
from octile.kernels.sm90.gather import gather_rows, rows_to_gather
from octile.kernels.sm90.mailbox import post

_SKINNY, _TALL = gl.constexpr(SKINNY_TOKENS), gl.constexpr(128)  # rows
_TILES_IN_FLIGHT = gl.constexpr(4)  # a narrow expert's tiles are two steps each, and the stages should stay full


class Work(NamedTuple):
    schedule: Schedule
    cutting: Maybe[Cutting]
    x: Maybe[Matrix]  # the tokens, if `config.gathers`
    gather: Maybe[Gather]


@gluon.jit
def grouped_gemm_kernel(operands: Operands, outputs: Outputs, work: Work, config: Config) -> None:
    run_roles(operands, outputs, work, produce, _count_own, _TILES_IN_FLIGHT, True, config)


@gluon.jit
def _waves(work: Work) -> Waves:
    pdl_wait()  # the previous kernel writes the list
    return waves_of(work.schedule, work.cutting, gl.num_programs(0))


@gluon.jit
def _count_own(work: Work, config: Config) -> gl.tensor:
    return gl.cdiv(_waves(work).work_tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _opaque(x: gl.tensor) -> gl.tensor:
    """Hide that x counts up. LLVM would keep an address in shared memory for each copy, and update them all."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def produce(pipelines: Pipelines, operands: Operands, work: Work, config: Config) -> None:
    TOKENS: gl.constexpr = 1 if config.swapped else 0  # their place among a stage's buffers
    WIDTH: gl.constexpr = config.block_m if config.swapped else config.block_n
    # A tall tile is mostly full, so its spare rows copy any tokens, which takes fewer instructions than a mask.
    MASKED: gl.constexpr = config.block_m * config.block_n // WIDTH <= _SKINNY
    waves, posted, count = _waves(work), 0, 0
    for index in range(gl.program_id(0), waves.work_tiles, gl.num_programs(0)):
        tile, row_end = locate_work(work.schedule, waves, index, WIDTH)
        if config.gathers:
            rows = tile.row + rows_to_gather(pipelines.stages.buffers[TOKENS].index(0))
            spare = -1 if MASKED else gl.minimum(rows % _TALL, work.x.rows - 1)
            tokens = gl.load(work.gather.rows + rows, rows < row_end, spare)
        if config.swapped:
            tile = WorkTile(tile.tile, tile.slice, tile.batch, tile.column, tile.row, tile.step, tile.step_end)
        post(pipelines.work_tiles, posted, tile + (count,) + Ragged(row_end, waves.whole_tiles, waves.slices))
        for k in range(tile.step * config.block_k, tile.step_end * config.block_k, config.block_k):
            buffers, full = load_step(pipelines.stages, _opaque(count), operands, tile, k, config)
            if config.gathers:
                gather_rows(buffers[TOKENS], work.x, tokens, k, MASKED)
                async_copy.mbarrier_arrive(full, increment_count=False)  # each thread, once its copies have landed
            count += 1
        posted += 1
