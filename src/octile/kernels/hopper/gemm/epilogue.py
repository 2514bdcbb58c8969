"""What a consumer does with its sums: strip by strip, through the shared epilogue and out by TMA.

Code that runs once a tile and does not fit the instruction cache is several times slower than its length suggests. So
a heavy epilogue is a real loop. Registers cannot be indexed, so each round branches to fetch its strips.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from octile.kernels.hopper import fragments
from octile.kernels.hopper.fragments import ROWS, column_numbers, row_numbers
from octile.kernels.hopper.gemm.quant import group_scale, largest_in, row_scale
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


@gluon.jit
def load_edges(terms: Terms, share: Corner, config: Config) -> gl.tuple:
    """Each strip's scales and biases, by row and by column. Asked for before the main loop, they show no latency."""
    rows = share.top + row_numbers(fragments.zero_result(config.strip_width))
    columns = share.left + fragments.column_each(config.strip_width)
    of_columns: gl.tuple = ()
    for strip in gl.static_range(config.block_n // config.strip_width):
        of_columns += (edge_values(terms.columns, share.batch, columns + strip * config.strip_width),)
    edges: gl.tuple = ()
    for band in gl.static_range(config.bands):
        of_rows = edge_values(terms.rows, share.batch, rows + band * ROWS)
        for strip in gl.static_range(len(of_columns)):
            edges += ((of_rows, of_columns[strip]),)
    return edges


@gluon.jit
def finish(
    outputs: Outputs,
    staging: gl.tensor,
    sums: gl.tuple,
    edges: gl.tuple,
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
        if len(outputs.quant) > 0 and len(outputs.quant.meeting) > 0:
            _write_whole_rows(outputs, staging, strips, edges, share, unit.tile * config.team + MEMBER, config)
        else:
            _write(outputs, staging, strips, edges, share, config)


@gluon.jit
def _write(
    outputs: Outputs, staging: gl.tensor, strips: gl.tuple, edges: gl.tuple, share: Corner, config: Config
) -> None:
    ROUND: gl.constexpr = config.round_strips
    SPAN: gl.constexpr = config.group_strips
    for first in range(0, len(strips), ROUND):
        sums, of_sums = _round_from(strips, edges, first, ROUND)
        for group in gl.static_range(0, ROUND, SPAN):
            results = _results(outputs, sums[group:], of_sums[group:], share, first + group, SPAN, config)
            if len(outputs.quant) > 0:
                scale = group_scale(outputs.quant, results, _out_corner(share, first + group, config))
                results = [encode(outputs.quant.quantizer, z, scale, staging.dtype, True) for z in results]
            for i in gl.static_range(SPAN):
                _store(outputs.out, staging, results[i], share, first + group + i, config)


@gluon.jit
def _write_whole_rows(
    outputs: Outputs,
    staging: gl.tensor,
    strips: gl.tuple,
    edges: gl.tuple,
    share: Corner,
    member: gl.tensor,
    config: Config,
) -> None:
    """The results wait in registers for the rows' scales. All strips lie in one band."""
    ROUND: gl.constexpr = config.round_strips
    if len(strips) == ROUND:
        results = _results(outputs, strips, edges, share, 0, ROUND, config)
        largest = largest_in(outputs.quant, results, _out_corner(share, 0, config))
    else:
        largest = gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, strips[0].type.layout))
        for first in range(0, len(strips), ROUND):
            sums, of_sums = _round_from(strips, edges, first, ROUND)
            done = _results(outputs, sums, of_sums, share, first, ROUND, config)
            largest = gl.maximum(largest, largest_in(outputs.quant, done, _out_corner(share, first, config)))
            strips = _with_round(strips, first, done)
        results = [strip.to(gl.float32, bitcast=True) for strip in strips]

    scale = row_scale(outputs.quant, largest, share, member, config)
    for i in gl.static_range(len(results)):
        codes = encode(outputs.quant.quantizer, results[i], scale, staging.dtype, True)
        _store(outputs.out, staging, codes, share, i, config)


@gluon.jit
def _round_from(strips: gl.tuple, edges: gl.tuple, first: gl.tensor, ROUND: gl.constexpr) -> gl.tuple:
    """ROUND strips from number `first`, and their edges. Pinning keeps each branch from becoming a select per value."""
    if len(strips) == ROUND:
        return strips, edges
    else:
        if first == 0:
            sums, of_sums = [fragments.pinned(strip.to(gl.float32)) for strip in strips[:ROUND]], edges[:ROUND]
        elif len(strips) == 2 * ROUND:
            sums, of_sums = [fragments.pinned(strip.to(gl.float32)) for strip in strips[ROUND:]], edges[ROUND:]
        else:
            sums, of_sums = _round_from(strips[ROUND:], edges[ROUND:], first - ROUND, ROUND)
        return sums, of_sums


@gluon.jit
def _with_round(strips: gl.tuple, first: gl.tensor, results: gl.tuple) -> gl.tuple:
    """Put a round's results in the registers that its sums came from."""
    kept: gl.tuple = ()
    for start in gl.static_range(0, len(strips), len(results)):
        these = strips[start : start + len(results)]
        if first == start:
            these = [fragments.pinned(z).to(strips[0].dtype, bitcast=True) for z in results]
        kept += these
    return kept


@gluon.jit
def _corner(share: Corner, strip: gl.tensor, config: Config) -> Corner:
    ACROSS: gl.constexpr = config.block_n // config.strip_width
    return Corner(share.batch, share.top + strip // ACROSS * ROWS, share.left + strip % ACROSS * config.strip_width)


@gluon.jit
def _out_corner(share: Corner, strip: gl.tensor, config: Config) -> Corner:
    batch, top, left = _corner(share, strip, config)
    if config.swapped:
        top, left = left, top
    return Corner(batch, top, left // 2 if config.gated else left)


@gluon.jit
def _results(
    outputs: Outputs,
    strips: gl.tuple,
    edges: gl.tuple,
    share: Corner,
    first: gl.tensor,
    COUNT: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """The first COUNT strips, whose numbers run from `first`: activated, smoothed and the right way up."""
    results: gl.tuple = ()
    for i in gl.static_range(COUNT):
        batch, top, left = _corner(share, first + i, config)
        rows, columns = top + row_numbers(strips[i]), left + column_numbers(strips[i])
        of_columns = [fragments.spread(values, strips[i]) for values in edges[i][1]]
        x = linear_terms(strips[i], outputs.terms, edges[i][0], of_columns, batch, rows, columns)
        if config.swapped:
            x = x.permute(1, 0)
            if config.gated:  # a gate and its partner lie in different threads
                x = gl.convert_layout(x, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
        x = activate(x, outputs.terms)
        if len(outputs.quant) > 0:
            out_columns = _out_corner(share, first + i, config).left + column_numbers(x)
            x *= smoothing(outputs.quant.quantizer, out_columns, outputs.quant.size[1])
        results += (x,)
    return results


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
    within = columns // 8 * (ROWS * 8) + row_numbers(strips[0]) * 8 + columns % 8
    offsets: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        offsets += (within + i * within.numel,)
    return offsets
