"""What a consumer does with its sums: strip by strip, through the shared epilogue and out by TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from octile.kernels.hopper import fragments
from octile.kernels.hopper.fragments import ROWS, column_numbers, row_numbers
from octile.kernels.hopper.gemm.quant import Strip, leave_meeting, quantize_strips
from octile.kernels.hopper.gemm.shared import Config
from octile.kernels.hopper.gemm.tiled import Tiled, store_block
from octile.kernels.hopper.renames import barrier
from octile.kernels.parts.gemm.epilogue import Terms, activate, edge_values, linear_terms
from octile.kernels.parts.gemm.split import join_slices
from octile.kernels.parts.gemm.tiles import Unit
from octile.kernels.parts.rounding import converted


class Outputs(NamedTuple):
    out: Any
    terms: Any
    quant: Any  # empty if there is none
    split: Any


@gluon.jit
def load_edges(terms: Terms, unit: Unit, row: gl.tensor, config: Config) -> gl.tuple:
    """The scales and biases of each band and each strip, asked for before the main loop so that no latency shows."""
    rows = row + row_numbers(fragments.zero_result(config.strip_width))
    columns = unit.column + fragments.column_each(config.strip_width)
    of_bands: gl.tuple = ()
    for band in gl.static_range(config.bands):
        of_bands += (edge_values(terms.rows, unit.batch, rows + band * ROWS),)
    of_strips: gl.tuple = ()
    for strip in gl.static_range(config.block_n // config.strip_width):
        of_strips += (edge_values(terms.columns, unit.batch, columns + strip * config.strip_width),)
    return of_bands, of_strips


@gluon.jit
def finish(
    outputs: Outputs,
    staging: gl.tensor,
    sums: gl.tuple,
    edges: gl.tuple,
    unit: Unit,
    MEMBER: gl.constexpr,
    config: Config,
) -> None:
    strips: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        strips += fragments.strips_of(sums[i], config.strip_width)
    complete = True
    if outputs.split is not None:
        complete, strips = join_slices(outputs.split, unit, strips, _parking_offsets(strips), MEMBER, config.team)
    if complete:
        if len(outputs.quant) == 0:
            for i in gl.static_range(len(strips)):
                _store(outputs.out, staging, _result(outputs.terms, strips, edges, unit, i, MEMBER, config), i, config)
        else:  # a scale may need any of the results, so all come before the first store
            results: gl.tuple = ()
            for i in gl.static_range(len(strips)):
                results += (_result(outputs.terms, strips, edges, unit, i, MEMBER, config),)
            codes = quantize_strips(outputs.quant, results, unit, staging.dtype, MEMBER, config)
            for i in gl.static_range(len(strips)):
                _store(outputs.out, staging, codes[i], i, config)
            leave_meeting(outputs.quant, unit, MEMBER, config)


@gluon.jit
def _parking_offsets(strips: gl.tuple) -> gl.tuple:
    """Any order will do, so this one makes each of a warp's accesses contiguous."""
    columns = column_numbers(strips[0])
    within = columns // 8 * (ROWS * 8) + row_numbers(strips[0]) * 8 + columns % 8
    offsets: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        offsets += (within + i * within.numel,)
    return offsets


@gluon.jit
def _result(
    terms: Terms,
    strips: gl.tuple,
    edges: gl.tuple,
    unit: Unit,
    INDEX: gl.constexpr,
    MEMBER: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """The fields of a Strip."""
    of_bands, of_strips = edges
    BAND: gl.constexpr = INDEX // len(of_strips)
    STRIP: gl.constexpr = INDEX % len(of_strips)
    sums = strips[INDEX]
    top, left = unit.row + (MEMBER * config.bands + BAND) * ROWS, unit.column + STRIP * config.strip_width
    of_columns = [fragments.spread(values, sums) for values in of_strips[STRIP]]
    rows, columns = top + row_numbers(sums), left + column_numbers(sums)
    x = linear_terms(sums, terms, of_bands[BAND], of_columns, unit.batch, rows, columns)
    if config.swapped:
        x, top, left = x.permute(1, 0), left, top
        if config.gated:  # a gate and its partner lie in different threads
            x = gl.convert_layout(x, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
    return activate(x, terms), unit.batch, top, left // 2 if config.gated else left


@gluon.jit
def _store(out: Tiled, staging: gl.tensor, fields: gl.tuple, INDEX: gl.constexpr, config: Config) -> None:
    strip = Strip(*fields)
    x = converted(strip.content, staging.dtype)
    buffer = staging.index(INDEX % config.staging)
    if INDEX == 0 or config.staging <= INDEX:
        tma.store_wait(0 if INDEX == 0 else config.staging - 1)
        barrier()  # only the thread that started those stores has waited for them
    buffer.store(x.permute(1, 0) if out.column_major else x)
    fence_async_shared()
    barrier()
    store_block(out, strip.batch, strip.top, strip.left, buffer)
