"""The role that walks this program's units, announces each, and streams its operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octile.kernels.hopper.boxes import bytes_in
from octile.kernels.hopper.gemm.shared import Channels, Config, Operands
from octile.kernels.hopper.gemm.tiled import load_block
from octile.kernels.hopper.mailbox import post
from octile.kernels.hopper.ring import reserve
from octile.kernels.parts.gemm.tiles import Grid, locate
from octile.kernels.parts.overlap import await_previous_kernel


@gluon.jit
def load(channels: Channels, operands: Operands, grid: Grid, config: Config) -> None:
    BYTES: gl.constexpr = bytes_in((operands.left.descriptor,)) + bytes_in(
        [piece.descriptor for piece in operands.right]
    )
    units, steps = 0, 0
    for index in range(gl.program_id(0), grid.units, gl.num_programs(0)):
        unit = locate(grid, index, config.block_m, config.block_n, config.swizzle)
        if units == 0:
            await_previous_kernel()  # the consumers wait for this role
        post(channels.units, units, unit + (steps,))
        for k in range(unit.step * config.block_k, unit.step_end * config.block_k, config.block_k):
            buffers, full = reserve(channels.stages, steps)
            mbarrier.expect(full, BYTES)
            load_block(operands.left, unit.batch, unit.row, k, buffers[0], full)
            column = unit.column
            for i in gl.static_range(len(operands.right)):
                load_block(operands.right[i], unit.batch, column, k, buffers[1 + i], full)
                column += operands.right[i].rows
            steps += 1
        units += 1
