"""The Hopper backward kernel's compile-time configuration: who computes what, and what passes between the roles."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.fwd_sm90.config import TILE_FIELDS
from octile.kernels.attention.problem import Problem
from octile.kernels.attention.q_blocks import QueryBlocks, Readers, row_at
from octile.kernels.attention.scheduler import Tile
from octile.kernels.common.types import Barriers, Int32, Maybe
from octile.kernels.sm90.mailbox import read
from octile.kernels.sm90.pipeline import FEWEST_REGISTERS, Pipeline, consumer_release, consumer_wait
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.gpu import Gpu

GROUPS = gl.constexpr(2)  # consumer warpgroups
STRIP = gl.constexpr(64)  # columns of 16 bits in a swizzled row. TMA pads a head to a multiple of it
PIECE_BYTES = gl.constexpr(ROWS.value * STRIP.value * 4)  # of a piece of dQ, and so of a stage on its way out
_CONSUMER_REGISTERS = 240
_WIDEST_CHUNK = 128
_HELD_COLUMNS = 256  # of dK and dV together, in a consumer's registers
_SMALL_BYTES = 2 << 10  # for barriers and the mailbox
_TERM_BYTES = 16  # for each row

# How a bias reaches the consumers. They load it themselves if all queries share a row, or if it is misaligned.
BiasLoads = Literal["tma", "by key", "by score"] | None


class Config(NamedTuple):
    block_n: int  # keys in a tile: 64 for each consumer, or the same 64 for both if the heads are wide
    strips: int  # in a head of Q
    kv_stages: int
    q_stages: int
    d_out_stages: int
    bias_stages: int  # 0 if TMA does not load a bias
    staging_stages: int  # for each consumer that computes dQ
    early_dp: bool  # dO·V is issued before the exponentials, and runs under them
    early_lse: bool  # it is loaded before Q·K is issued, whose reads would hold it up
    early_delta: bool  # likewise, before dV
    deterministic: bool  # tiles take turns to add to dQ
    block_m: int = ROWS.value  # queries in each step
    registers: int = _CONSUMER_REGISTERS  # for each thread of a consumer
    helper_registers: int = FEWEST_REGISTERS


class Pipelines(NamedTuple):
    """All that passes between the warp roles."""

    sweeps: Pipeline  # a mailbox, from the scheduler to every other role
    tile_wanted: Barriers  # one, by which the producer asks the scheduler for a tile
    kv: Pipeline  # [kv_stages, block_n, chunk] for each chunk of K, and then of V
    q: Pipeline  # [q_stages, block_m, chunk] for each chunk, and then the rows' terms as [q_stages, terms, block_m]
    d_out: Pipeline  # [d_out_stages, block_m, chunk] for each chunk
    bias: Maybe[Pipeline]  # [bias_stages, block_m, 64] for each 64 keys
    d_scores: Pipeline  # [1, block_n, block_m], from the consumers to themselves
    staging: Sequence[Pipeline]  # [stages, 64, 64] fp32, from each consumer to its writer


class Sweep(NamedTuple):
    """The steps that a tile of keys takes through one head's queries."""

    tile: Tile  # that head of the whole sequence
    key: Int32  # the tile's first. A negative one ends the stream
    begin: Int32  # the steps' numbers. They are taken from the last to the first
    end: Int32
    first_term: Int32  # the place of the sequence's row 0 among the rows' terms
    shared_end: Int32  # it must follow the tile before it in adding to dQ's rows up to here
    part: Int32  # the head of dK and dV
    k_length: Int32


SWEEP_FIELDS = gl.constexpr(TILE_FIELDS.value + len(Sweep._fields) - 1)


@gluon.jit
def has_tile(pipelines: Pipelines, count: gl.tensor) -> gl.tensor:
    return read(consumer_wait(pipelines.sweeps, count))[TILE_FIELDS] >= 0


@gluon.jit
def peek_sweep(pipelines: Pipelines, count: gl.tensor) -> Sweep:
    fields = read(consumer_wait(pipelines.sweeps, count))
    return Sweep(Tile(*fields[:TILE_FIELDS]), *fields[TILE_FIELDS:])


@gluon.jit
def take_sweep(pipelines: Pipelines, count: gl.tensor) -> Sweep:
    sweep = peek_sweep(pipelines, count)
    consumer_release(pipelines.sweeps, count)
    return sweep


@gluon.jit
def row_of(readers: Readers, sweep: Sweep, step: gl.tensor, config: Config) -> gl.tensor:
    blocks = QueryBlocks(sweep.begin.to(gl.int64) * config.block_m, sweep.end.to(gl.int64) * config.block_m)
    return row_at(readers, sweep.tile, blocks, gl.cast(step, gl.int64) * config.block_m)


# --- The consumers' shares.
#
# Each usually has 64 keys of its own, and takes every other piece of dQ. Where one cannot hold both dK and dV, the two
# share their keys: the first computes dV and dQ, and the second dS and dK. That is three products each, with Q·K twice.


@gluon.constexpr_function
def holds_dv(block_n: int, group: int) -> bool:
    return block_n > ROWS.value or group == 0


@gluon.constexpr_function
def holds_dk(block_n: int, group: int) -> bool:
    return block_n > ROWS.value or group == 1


@gluon.constexpr_function
def band_of(block_n: int, group: int) -> int:
    """Which 64 of the tile's keys are a consumer's."""
    return group % (block_n // ROWS.value)


@gluon.constexpr_function
def count_pieces(block_n: int, strips: int, group: int) -> int:
    """How many of a step's pieces of dQ a consumer computes. A piece is one strip."""
    bands = block_n // ROWS.value
    return len(range(group, strips, bands)) if group < bands else 0


@gluon.constexpr_function
def piece_at(block_n: int, group: int, index: int) -> int:
    """The first column of a consumer's piece."""
    return (group + index * (block_n // ROWS.value)) * STRIP.value


# --- Choosing a `Config`.


def chunks(dim: int) -> tuple[int, ...]:
    padded = -(-dim // STRIP.value) * STRIP.value
    return tuple(min(padded - first, _WIDEST_CHUNK) for first in range(0, padded, _WIDEST_CHUNK))


def tile_keys(problem: Problem) -> int:
    """Beside dK and dV, a consumer has registers for only one piece of dQ."""
    columns, v_columns = (sum(chunks(dim)) for dim in (problem.dim, problem.v_dim))
    is_wide = columns + v_columns > _HELD_COLUMNS or columns > GROUPS.value * STRIP.value
    return ROWS.value * (1 if is_wide else GROUPS.value)


def _shared_bytes(problem: Problem, config: Config) -> int:
    q_bytes, d_out_bytes = (2 * sum(chunks(dim)) for dim in (problem.dim, problem.v_dim))
    operands = config.kv_stages * config.block_n * (q_bytes + d_out_bytes)
    operands += config.block_m * (config.q_stages * (q_bytes + _TERM_BYTES) + config.d_out_stages * d_out_bytes)
    by_score = config.block_m * config.block_n * (2 + config.bias_stages * problem.bias_bytes)
    dropout = problem.dropout * GROUPS.value * ROWS.value * config.block_m
    pieces = (count_pieces(config.block_n, config.strips, group) for group in range(GROUPS.value))
    staging = sum(config.staging_stages if count else 1 for count in pieces) * PIECE_BYTES.value
    return operands + by_score + dropout + staging + _SMALL_BYTES


def configure(problem: Problem, bias_loads: BiasLoads, deterministic: bool, gpu: Gpu) -> Config:
    """The deepest pipelines that fit."""
    bias_by_tma, loads_by_score = bias_loads == "tma", bias_loads == "by score" or problem.mask_hook
    is_narrow = max(problem.dim, problem.v_dim) <= STRIP.value  # which leaves registers and shared memory to spare
    is_plain = not (problem.mask_hook or set(problem.score_flags) - {"sinks"})
    depths = [(4, 4)] * is_narrow + [(2, 2), (2, 1), (1, 1)]
    configs = (
        Config(
            block_n=tile_keys(problem),
            strips=sum(chunks(problem.dim)) // STRIP.value,
            kv_stages=kv_stages,
            q_stages=q_stages,
            d_out_stages=d_out_stages,
            bias_stages=bias_stages,
            staging_stages=staging_stages,
            early_dp=not loads_by_score,
            early_lse=is_narrow or (is_plain and problem.v_dim <= _WIDEST_CHUNK),
            early_delta=is_narrow,
            deterministic=deterministic,
        )
        for q_stages, d_out_stages in depths
        for bias_stages in ((2, 1) if bias_by_tma else (0,))
        for staging_stages in (2, 1)
        for kv_stages in (2, 1)
    )
    return next(config for config in configs if _shared_bytes(problem, config) <= gpu.shared_bytes)
