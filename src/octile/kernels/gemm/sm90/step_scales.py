"""The promoted main loop's loads of scales that change along K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.gemm.epilogue import RowValues, StepScales, values_at
from octile.kernels.gemm.pairing import Pairing, source_of
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.config import Config
from octile.kernels.sm90.wgmma import column_each, column_numbers, row_numbers, spread


@gluon.jit
def load_step_scales(
    scales: StepScales,
    work: WorkTile,
    step: gl.tensor,
    fragment: gl.tensor,
    PIECES: gl.constexpr,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Load a step's scales for each band of rows, and a tuple of them for each piece.

    A piece inside one block needs one number. It needs two if it spans two blocks, or has gates and ups from halves.
    Threads ask by different columns, or ptxas would move a number to a uniform register at once, and so wait for it.
    """
    IN_HALVES: gl.constexpr = len(scales.right) > 0 and len(scales.right_pairing) > 0 and scales.right_pairing.step == 1
    k = step * config.block_k
    of_rows: gl.tuple = ()
    for band in gl.static_range(config.bands):
        rows = work.row + (GROUP % config.cooperating * config.bands + band) * config.band + row_numbers(fragment)
        of_rows += (_scales_at(scales.left, scales.left_pairing, work, rows, k),)
    of_pieces: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        columns = work.column + piece * config.piece_width
        columns += _lane() % 2 if config.scale_blocks else column_each(config.piece_width)
        own: gl.tuple = (_scales_at(scales.right, scales.right_pairing, work, columns, k),)
        if config.scale_blocks == 2:
            own += (_scales_at(scales.right, scales.right_pairing, work, columns + config.block_n - 2, k),)
        elif config.scale_blocks == 1 and IN_HALVES:
            own += (_scales_at(scales.right, scales.right_pairing, work, columns + config.gate_run, k),)
        of_pieces += (own,)
    return of_rows, of_pieces


@gluon.jit
def column_scales(own: gl.tuple, scales: StepScales, work: WorkTile, fragment: gl.tensor, config: Config) -> gl.tensor:
    """What a piece's tuple from `load_step_scales` means for each column of a fragment."""
    if len(own) == 1:
        return spread(own[0], fragment)
    elif config.scale_blocks == 2:
        HEIGHT: gl.constexpr = scales.right.block_rows
        GRAIN: gl.constexpr = (config.block_n | HEIGHT) & -(config.block_n | HEIGHT)  # blocks meet at its multiples
        return gl.where(column_numbers(fragment) & -GRAIN < HEIGHT - work.column % HEIGHT, own[0], own[1])
    else:
        return gl.where(column_numbers(fragment) & config.gate_run == 0, own[0], own[1])


@gluon.jit
def _lane() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@gluon.jit
def _scales_at(scales: RowValues, pairing: Pairing, work: WorkTile, rows: gl.tensor, k: gl.tensor) -> gl.tensor:
    return values_at(scales, work.batch, source_of(pairing, rows), k, 1.0).to(gl.float32)
