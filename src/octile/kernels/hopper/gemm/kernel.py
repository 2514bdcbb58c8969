"""One persistent program on each processor: a warp that loads, and one or two warpgroups that multiply.

Two consumers either split each tile's rows between them, or take alternate tiles. They are never in lockstep, so one
has the tensor cores to itself while the other is in its epilogue, and the stores drain under the next tile's loop.
Their code is separate, though, and a long epilogue outruns the instruction cache. Then both are one consumer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from octile.kernels.hopper.boxes import allocate_boxes
from octile.kernels.hopper.gemm.epilogue import Outputs, finish, load_edges
from octile.kernels.hopper.gemm.loader import load
from octile.kernels.hopper.gemm.main_loop import chained_sum, promoted_sum
from octile.kernels.hopper.gemm.meeting import await_clear_board, clear_board, leave
from octile.kernels.hopper.gemm.shared import Channels, Config, Corner, Operands
from octile.kernels.hopper.mailbox import make_mailbox, read
from octile.kernels.hopper.ring import acquire, make_ring, release
from octile.kernels.hopper.turns import await_turn, pass_turn
from octile.kernels.parts.gemm.tiles import Grid, Unit

CONSUMER_REGISTERS = gl.constexpr(240)
LOADER_REGISTERS = gl.constexpr(24)
_UNIT_FIELDS = gl.constexpr(len(Unit._fields))
_UNITS_IN_FLIGHT = gl.constexpr(2)  # even, so that consumers on alternate tiles never share a slot


@gluon.jit
def consume(
    channels: Channels,
    operands: Operands,
    outputs: Outputs,
    staging: gl.tensor,
    grid: Grid,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    TEAMS: gl.constexpr = config.consumers // config.team
    MEETS: gl.constexpr = len(outputs.quant) > 0 and len(outputs.quant.meeting) > 0
    if MEETS:
        clear_board(outputs.quant.meeting, GROUP, config)
    if TEAMS == 2 and GROUP == 1:
        pass_turn(GROUP, 2)
    units = gl.cdiv(grid.units - gl.program_id(0), gl.num_programs(0))
    for index in range(GROUP // config.team, units, TEAMS):
        letter = read(acquire(channels.units, index))
        release(channels.units, index)
        unit, count = Unit(*letter[:_UNIT_FIELDS]), letter[_UNIT_FIELDS]
        share = Corner(unit.batch, unit.row + GROUP % config.team * config.bands * config.band, unit.column)
        edges = load_edges(outputs.terms, share, config)
        if TEAMS == 2:
            await_turn(GROUP)
        if config.promoted:
            sums = promoted_sum(channels.stages, count, operands, unit, GROUP, config)
        else:
            sums = chained_sum(channels.stages, count, operands, unit, GROUP, config)
        if MEETS:  # noqa: SIM102  (the first is decided while compiling)
            if index < TEAMS:
                await_clear_board(outputs.quant.meeting, config)
        finish(outputs, staging, sums, edges, unit, share, GROUP % config.team, config)
    if MEETS:
        leave(outputs.quant.meeting, config)
    tma.store_wait(0)


@gluon.jit
def gemm_kernel(operands: Operands, outputs: Outputs, grid: Grid, config: Config) -> None:
    left = allocate_boxes(operands.left.descriptor, config.stages)
    right: gl.tuple = [allocate_boxes(piece.descriptor, config.stages) for piece in operands.right]
    mailbox = make_mailbox(_UNIT_FIELDS + 1, _UNITS_IN_FLIGHT, config.team)
    channels = Channels(mailbox, make_ring((left,) + right, config.team))
    staging = [allocate_boxes(outputs.out.descriptor, config.staging) for _ in (0,) * config.consumers]
    if config.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (channels, operands, outputs, staging[0], grid, 0, config)),
                (load, (channels, operands, grid, config)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (channels, operands, outputs, staging[0], grid, 0, config)),
                (consume, (channels, operands, outputs, staging[1], grid, 1, config)),
                (load, (channels, operands, grid, config)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, LOADER_REGISTERS],
        )
