"""What a consumer does with its sums: strip by strip, through the shared epilogue and out by TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from octile.kernels.hopper import fragments
from octile.kernels.hopper.fragments import column_numbers, row_numbers
from octile.kernels.hopper.gemm.quant import scale_for, store_scales
from octile.kernels.hopper.gemm.shared import Config, Corner
from octile.kernels.hopper.gemm.tiled import Tiled, store_block
from octile.kernels.hopper.renames import barrier
from octile.kernels.parts.gemm.epilogue import Terms, activate, edge_values, linear_terms
from octile.kernels.parts.gemm.split import join_slices
from octile.kernels.parts.gemm.tiles import Unit
from octile.kernels.parts.quant import encode, smoothing
from octile.kernels.parts.rounding import converted


class Outputs(NamedTuple):
    out: Any
    terms: Any
    quant: Any  # empty if there is none
    split: Any


class Edges(NamedTuple):
    """Pairs of scales and biases."""

    rows: Any  # for each band
    columns: Any  # for each strip across a band


@gluon.jit
def load_edges(terms: Terms, share: Corner, config: Config) -> Edges:
    """Asked for before the main loop, they show no latency."""
    rows = share.top + row_numbers(fragments.zero_result(config.strip_width))
    columns = share.left + fragments.column_each(config.strip_width)
    of_columns: gl.tuple = ()
    for strip in gl.static_range(config.block_n // config.strip_width):
        of_columns += (edge_values(terms.columns, share.batch, columns + strip * config.strip_width),)
    of_rows: gl.tuple = ()
    for band in gl.static_range(config.bands):
        of_rows += (edge_values(terms.rows, share.batch, rows + band * config.band),)
    return Edges(of_rows, of_columns)


@gluon.jit
def finish(
    outputs: Outputs,
    staging: gl.tensor,
    sums: gl.tuple,
    edges: Edges,
    unit: Unit,
    share: Corner,
    MEMBER: gl.constexpr,
    config: Config,
) -> None:
    """`share` is where this consumer's part of the tile begins, and MEMBER its number in the team."""
    strips: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        strips += fragments.strips_of(sums[i], config.strip_width)
    complete = True
    if outputs.split is not None:
        complete, strips = join_slices(outputs.split, unit, strips, _parking_offsets(strips), MEMBER, config.team)
    if complete:
        tma.store_wait(0)
        _write(outputs, staging, strips, edges, share, unit.tile * config.team + MEMBER, config)


@gluon.jit
def _write(
    outputs: Outputs,
    staging: gl.tensor,
    strips: gl.tuple,
    edges: Edges,
    share: Corner,
    member: gl.tensor,
    config: Config,
) -> None:
    """Strips that share a dynamic scale go through together, and others one at a time."""
    if config.shelves_columns:
        edges = Edges(edges.rows, [[fragments.shelved(values) for values in pair] for pair in edges.columns])
    scales: gl.tuple = ()
    for first in gl.static_range(0, len(strips), config.group_strips):
        results: gl.tuple = ()
        for i in gl.static_range(first, first + config.group_strips):
            results += (_result(outputs, strips[i], edges, share, i, config),)
        if len(outputs.quant) > 0:
            scale = scale_for(outputs.quant, results, member, config)
            scales += (scale,)
            scale = scale if outputs.quant.quantizer.static else scale[:, None]
            results = [encode(outputs.quant.quantizer, z, scale, staging.dtype, True) for z in results]
        for i in gl.static_range(len(results)):
            _store(outputs.out, staging, results[i], share, first + i, config)
    # Plain stores come last, because the fence before a TMA store waits for them.
    if len(outputs.quant) > 0 and not outputs.quant.quantizer.static:
        WIDTH: gl.constexpr = config.group_strips * results[0].shape[1]
        for i in gl.static_range(len(scales)):
            store_scales(outputs.quant, scales[i], _out_corner(share, i * config.group_strips, config), WIDTH)


@gluon.jit
def _corner(share: Corner, strip: gl.tensor, config: Config) -> Corner:
    ACROSS: gl.constexpr = config.block_n // config.strip_width
    return Corner(
        share.batch, share.top + strip // ACROSS * config.band, share.left + strip % ACROSS * config.strip_width
    )


@gluon.jit
def _out_corner(share: Corner, strip: gl.tensor, config: Config) -> Corner:
    batch, top, left = _corner(share, strip, config)
    if config.swapped:
        top, left = left, top
    return Corner(batch, top, left // 2 if config.gated else left)


@gluon.jit
def _result(
    outputs: Outputs, sums: gl.tensor, edges: Edges, share: Corner, strip: gl.constexpr, config: Config
) -> gl.tensor:
    """A strip activated, smoothed and the right way up."""
    batch, top, left = _corner(share, strip, config)
    of_rows = edges.rows[strip // len(edges.columns)]
    of_columns = [fragments.spread(values, sums) for values in edges.columns[strip % len(edges.columns)]]
    rows, columns = top + row_numbers(sums), left + column_numbers(sums)
    x = linear_terms(sums, outputs.terms, of_rows, of_columns, batch, rows, columns)
    if config.swapped:
        x = x.permute(1, 0)
        if config.gated:  # a gate and its partner lie in different threads
            x = gl.convert_layout(x, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
    x = activate(x, outputs.terms)
    if len(outputs.quant) > 0:
        columns = _out_corner(share, strip, config).left + column_numbers(x)
        x *= smoothing(outputs.quant.quantizer, columns, outputs.quant.size[1])
        if not config.keeps_zero:  # a column past the end must not count towards a maximum
            x = gl.where(columns < outputs.quant.size[1], x, 0.0)
    return x


@gluon.jit
def _store(out: Tiled, staging: gl.tensor, x: gl.tensor, share: Corner, strip: gl.tensor, config: Config) -> None:
    x = converted(x, staging.dtype)
    buffer = staging.index(strip % config.staging)
    tma.store_wait(config.staging - 1)
    barrier()  # only the thread that started those stores has waited for them
    buffer.store(x.permute(1, 0) if out.column_major else x)
    fence_async_shared()
    barrier()
    batch, top, left = _out_corner(share, strip, config)
    store_block(out, batch, top, left, buffer)


@gluon.jit
def _parking_offsets(strips: gl.tuple) -> gl.tuple:
    """Any order will do, so this one makes each of a warp's accesses contiguous."""
    columns = column_numbers(strips[0])
    within = columns // 8 * (strips[0].shape[0] * 8) + row_numbers(strips[0]) * 8 + columns % 8
    offsets: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        offsets += (within + i * within.numel,)
    return offsets
