"""One persistent program on each processor, whose warps have three roles.

    scheduler ──tiles──► loader ──K, V──► consumers ──► output
        └─────────────tiles, Q───────────────┘

The scheduler is a warp, as is the loader unless it reads a paged cache. Each consumer is a warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.attention.consumer import consume
from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.loader import KeysAndValues, load
from octile.kernels.hopper.attention.paged import make_cache_ring
from octile.kernels.hopper.attention.scheduler import schedule
from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.clipped import Clipped, allocate
from octile.kernels.hopper.mailbox import make_mailbox
from octile.kernels.hopper.registers import FEWEST_REGISTERS
from octile.kernels.hopper.ring import make_barriers, make_ring
from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Tile, Work

_TILE_FIELDS = gl.constexpr(len(Tile._fields))
_TILES_IN_FLIGHT = gl.constexpr(4)  # the consumers hold two, and the loader can be two short ones ahead
_FEWEST_REGISTERS = gl.constexpr(FEWEST_REGISTERS)


@gluon.jit
def _make_channels(q: Clipped, source: gl.tuple, config: Config) -> Channels:
    """`source` is `KeysAndValues`, or a paged `Cache`."""
    queries = [make_ring(allocate(q, config.q_stages), 1) for _ in (0,) * config.groups]
    if config.loader_warps == 1:
        keys, values = allocate(source.k, config.k_stages), allocate(source.v, config.v_stages)
        k, v = make_ring(keys, config.groups), make_ring(values, config.groups)
    else:
        dtype: gl.constexpr = queries[0].buffers[0].dtype
        k = make_cache_ring(source.k, source.k_widths, dtype, config.k_stages, config)
        v = make_cache_ring(source.v, source.v_widths, dtype, config.v_stages, config)
    return Channels(
        make_mailbox(_TILE_FIELDS, _TILES_IN_FLIGHT, config.groups), make_barriers(1, 1).index(0), queries, k, v
    )


@gluon.jit
def attention_kernel(
    q: Clipped,
    source: KeysAndValues,
    outputs: Outputs,
    work: Work,
    terms: Terms,
    counter: gl.tensor,
    config: Config,
) -> None:
    channels = _make_channels(q, source, config)
    staging = allocate(outputs.out, config.groups)
    MAIN: gl.constexpr = config.registers
    HELPER: gl.constexpr = config.helper_registers
    if config.groups == 2:
        gl.warp_specialize(
            [
                (consume, (channels, outputs, staging, work.window, terms, 0, config)),
                (consume, (channels, outputs, staging, work.window, terms, 1, config)),
                (load, (channels, source, config)),
                (schedule, (channels, q, work, counter, config)),
            ],
            [4, config.loader_warps, 1],
            [MAIN, HELPER, _FEWEST_REGISTERS if config.loader_warps == 4 else HELPER],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (channels, outputs, staging, work.window, terms, 0, config)),
                (consume, (channels, outputs, staging, work.window, terms, 1, config)),
                (consume, (channels, outputs, staging, work.window, terms, 2, config)),
                (load, (channels, source, config)),
                (schedule, (channels, q, work, counter, config)),
            ],
            [4, 4, 1, 1],
            [MAIN, MAIN, HELPER, HELPER],
        )
