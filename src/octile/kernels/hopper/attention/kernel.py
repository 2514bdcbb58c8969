"""One persistent program on each processor, whose warps have three roles.

    scheduler ──tiles──► loader ──Q, K, V──► consumers ──► output
    (1 warp)             (1 warp)            (2 or 3 warpgroups)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.attention.consumer import consume
from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.loader import Inputs, load
from octile.kernels.hopper.attention.scheduler import schedule
from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.clipped import allocate
from octile.kernels.hopper.mailbox import make_mailbox
from octile.kernels.hopper.ring import make_barriers, make_ring
from octile.kernels.parts.attention_tiles import Tile, Work
from octile.kernels.parts.softmax import Scoring

_TILE_FIELDS = gl.constexpr(len(Tile._fields))
_TILES_IN_FLIGHT = gl.constexpr(4)  # the consumers hold two, and the loader can be two short ones ahead


@gluon.jit
def _make_channels(inputs: Inputs, config: Config) -> Channels:
    q = [make_ring(allocate(inputs.q, config.q_stages), 1) for _ in (0,) * config.groups]
    k = make_ring(allocate(inputs.k, config.k_stages), config.groups)
    v = make_ring(allocate(inputs.v, config.v_stages), config.groups)
    return Channels(make_mailbox(_TILE_FIELDS, _TILES_IN_FLIGHT, config.groups), make_barriers(1, 1).index(0), q, k, v)


@gluon.jit
def attention_kernel(
    inputs: Inputs, outputs: Outputs, work: Work, scoring: Scoring, counter: gl.tensor, config: Config
) -> None:
    channels = _make_channels(inputs, config)
    shared = channels, outputs, allocate(outputs.out, config.groups), work.window, scoring
    MAIN: gl.constexpr = config.registers
    HELPER: gl.constexpr = config.helper_registers
    if config.groups == 2:
        gl.warp_specialize(
            [
                (consume, (shared, 0, config)),
                (consume, (shared, 1, config)),
                (load, (channels, inputs, config)),
                (schedule, (channels, work, counter, config)),
            ],
            [4, 1, 1],
            [MAIN, HELPER, HELPER],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (shared, 0, config)),
                (consume, (shared, 1, config)),
                (consume, (shared, 2, config)),
                (load, (channels, inputs, config)),
                (schedule, (channels, work, counter, config)),
            ],
            [4, 4, 1, 1],
            [MAIN, MAIN, HELPER, HELPER],
        )
