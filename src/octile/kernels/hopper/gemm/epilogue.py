"""What a consumer does with its sums: strip by strip, through the shared epilogue and out by TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from octile.kernels.hopper.fragments import (
    ROWS,
    column_each,
    column_numbers,
    result_layout,
    row_numbers,
    spread,
    strips_of,
)
from octile.kernels.hopper.gemm.shared import Config
from octile.kernels.hopper.gemm.tiled import store_block
from octile.kernels.hopper.renames import barrier
from octile.kernels.parts.gemm.epilogue import Terms, activate, edge_values, linear_terms
from octile.kernels.parts.gemm.split import add_up, park
from octile.kernels.parts.gemm.tiles import Unit
from octile.kernels.parts.rounding import converted


class Outputs(NamedTuple):
    out: Any
    terms: Any
    split: Any


@gluon.jit
def load_edges(terms: Terms, unit: Unit, row: gl.tensor, config: Config) -> gl.tuple:
    """The scales and biases of each band and each strip, asked for before the main loop so that no latency shows."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, result_layout(config.strip_width)))[:, None]
    columns = unit.column + column_each(config.strip_width)
    of_bands: gl.tuple = ()
    for band in gl.static_range(config.bands):
        of_bands += (edge_values(terms.rows, unit.batch, row + band * ROWS + rows),)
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
    row: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    strips: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        strips += strips_of(sums[i], config.strip_width)
    if outputs.split is None:
        _write(outputs, staging, strips, edges, unit, row, config)
    else:
        SIZE: gl.constexpr = len(strips) * strips[0].numel
        place, offsets = unit.tile * config.team + GROUP % config.team, _parking_offsets(strips)
        if park(outputs.split, place, unit.slice, strips, offsets, SIZE):
            _write(outputs, staging, add_up(outputs.split, place, offsets, SIZE), edges, unit, row, config)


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
def _write(
    outputs: Outputs, staging: gl.tensor, strips: gl.tuple, edges: gl.tuple, unit: Unit, row: gl.tensor, config: Config
) -> None:
    of_bands, of_strips = edges
    for i in gl.static_range(len(strips)):
        top, left = row + i // len(of_strips) * ROWS, unit.column + i % len(of_strips) * config.strip_width
        rows, columns = top + row_numbers(strips[i]), left + column_numbers(strips[i])
        of_rows = of_bands[i // len(of_strips)]
        of_columns = [spread(values, strips[i]) for values in of_strips[i % len(of_strips)]]
        x = linear_terms(strips[i], outputs.terms, of_rows, of_columns, unit.batch, rows, columns)
        x = converted(_activate(x, outputs.terms, config), staging.dtype)

        buffer = staging.index(i % config.staging)
        if i == 0 or i >= config.staging:
            tma.store_wait(0 if i == 0 else config.staging - 1)
            barrier()  # only the thread that started those stores has waited for them
        buffer.store(x.permute(1, 0) if outputs.out.column_major else x)
        fence_async_shared()
        barrier()
        # SwiGLU has halved one axis.
        store_block(
            outputs.out, unit.batch, top // (ROWS // x.shape[0]), left // (config.strip_width // x.shape[1]), buffer
        )


@gluon.jit
def _activate(x: gl.tensor, terms: Terms, config: Config) -> gl.tensor:
    if config.swapped:
        x = x.permute(1, 0)
        if config.gated:  # a gate and its partner lie in different threads
            x = gl.convert_layout(x, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
        return activate(x, terms).permute(1, 0)
    else:
        return activate(x, terms)
