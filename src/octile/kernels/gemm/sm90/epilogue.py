"""The Hopper GEMM's epilogue: the accumulator goes strip by strip through the shared epilogue, and out by TMA.

When quantizing, a group's amax comes from the consumer's own registers, and a whole row's from `amax.py`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from octile.kernels.common.activations import activate
from octile.kernels.common.quant import Quantizer, dynamic_scale, encode, smoothing, static_scale, store_scale
from octile.kernels.common.rounding import converted
from octile.kernels.common.types import Int32, Maybe, Tensor
from octile.kernels.gemm.epilogue import EpilogueParams, edge_values, linear_combination
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.amax import AmaxReduction, reduce_amax
from octile.kernels.gemm.sm90.config import Config, Corner, Ragged, Tiled, store_block
from octile.kernels.gemm.split_k import SplitK, reduce_slices
from octile.kernels.sm90 import wgmma
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.tma import moved, place_of, store_from
from octile.kernels.sm90.wgmma import column_numbers, row_magnitudes, row_numbers


class Quantization(NamedTuple):
    quantizer: Maybe[Quantizer]
    size: tuple[Int32, Int32]  # the output's rows and columns
    reduction: Maybe[AmaxReduction]  # only if a scale spans the whole row


@gluon.jit
def scale_for(quant: Quantization, z: gl.tuple, member: gl.tensor, config: Config) -> gl.tensor:
    """The static scale, or else the dynamic one of each row of these strips."""
    if quant.quantizer.static:
        return static_scale(quant.quantizer)
    else:
        largest = row_magnitudes(z)
        if len(quant.reduction) > 0:
            largest = reduce_amax(quant.reduction, largest, member, config)
        return dynamic_scale(quant.quantizer, largest)


@gluon.jit
def store_scales(quant: Quantization, scale: gl.tensor, corner: Corner, ragged: Ragged, WIDTH: gl.constexpr) -> None:
    """Store the dynamic scales of the WIDTH columns from `corner`."""
    if len(quant.reduction) > 0:
        group, ours = 0, corner.left == 0
    else:
        group, ours = corner.left // WIDTH, corner.left < quant.size[1]
    rows = corner.top + gl.arange(0, scale.shape[0], scale.type.layout)
    batch, row_end = (0, ragged.row_end) if len(ragged) > 0 else (corner.batch, quant.size[0])
    store_scale(quant.quantizer, batch, rows, group, scale, (rows < row_end) & ours)


# --- The strips.


class Outputs(NamedTuple):
    out: Any  # a `Tiled`, or a `Clipped` if work tiles are `Ragged`
    epilogue: EpilogueParams
    quant: Maybe[Quantization]
    split: Maybe[SplitK]


class Edges(NamedTuple):
    """The scales and biases of a consumer's rows and columns."""

    rows: Tensor  # for each band, a pair of [band, 1] fp32
    columns: Tensor  # for each strip across a band, a pair of [1, strip_width] fp32


@gluon.jit
def load_edges(epilogue: EpilogueParams, corner: Corner, config: Config) -> Edges:
    """Load the scales and biases. This comes before the main loop, which hides its latency."""
    rows = corner.top + row_numbers(wgmma.zero_result(config.strip_width))
    columns = corner.left + wgmma.column_each(config.strip_width)
    of_columns: gl.tuple = ()
    for strip in gl.static_range(config.block_n // config.strip_width):
        of_columns += (edge_values(epilogue.columns, corner.batch, columns + strip * config.strip_width),)
    of_rows: gl.tuple = ()
    for band in gl.static_range(config.bands):
        of_rows += (edge_values(epilogue.rows, corner.batch, rows + band * config.band),)
    return Edges(of_rows, of_columns)


@gluon.jit
def run_epilogue(
    outputs: Outputs,
    staging: gl.tensor,
    acc: gl.tuple,
    edges: Edges,
    work: WorkTile,
    ragged: Ragged,
    corner: Corner,
    MEMBER: gl.constexpr,
    config: Config,
) -> None:
    """Finish a work tile.

    This consumer's part begins at `corner`, and MEMBER is its number among those that cooperate.
    """
    strips: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        strips += wgmma.strips_of(acc[i], config.strip_width)
        if (i + 1) % (len(acc) // config.bands) == 0:  # a band's last piece may have been narrowed
            strips = strips[: (i + 1) * config.bands // len(acc) * config.block_n // config.strip_width]
    complete = True
    if outputs.split is not None:
        complete, strips = _reduce_slices(outputs.split, work, ragged, strips, MEMBER, config)
    if complete:
        tma.store_wait(0)
        _write(outputs, staging, strips, edges, ragged, corner, work.tile * config.cooperating + MEMBER, config)


@gluon.jit
def _write(
    outputs: Outputs,
    staging: gl.tensor,
    strips: gl.tuple,
    edges: Edges,
    ragged: Ragged,
    corner: Corner,
    member: gl.tensor,
    config: Config,
) -> None:
    """Compute and store every strip.

    Strips that share a dynamic scale go through together, and others one at a time.
    """
    if config.columns_in_smem:
        edges = Edges(edges.rows, [[wgmma.in_shared_memory(values) for values in pair] for pair in edges.columns])
    scales: gl.tuple = ()
    for first in gl.static_range(0, len(strips), config.group_strips):
        results: gl.tuple = ()
        for i in gl.static_range(first, first + config.group_strips):
            results += (_result(outputs, strips[i], edges, corner, i, config),)
        if len(outputs.quant) > 0:
            scale = scale_for(outputs.quant, results, member, config)
            scales += (scale,)
            scale = scale if outputs.quant.quantizer.static else scale[:, None]
            results = [encode(outputs.quant.quantizer, z, scale, staging.dtype, True) for z in results]
        for i in gl.static_range(len(results)):
            _store(outputs.out, staging, results[i], ragged, corner, first + i, config)
    # Plain stores come last, because the fence before a TMA store waits for them.
    if len(outputs.quant) > 0 and not outputs.quant.quantizer.static:
        WIDTH: gl.constexpr = config.group_strips * results[0].shape[1]
        for i in gl.static_range(len(scales)):
            store_scales(outputs.quant, scales[i], _out_corner(corner, i * config.group_strips, config), ragged, WIDTH)


@gluon.jit
def _corner(corner: Corner, strip: gl.tensor, config: Config) -> Corner:
    ACROSS: gl.constexpr = config.block_n // config.strip_width
    return Corner(
        corner.batch, corner.top + strip // ACROSS * config.band, corner.left + strip % ACROSS * config.strip_width
    )


@gluon.jit
def _out_corner(corner: Corner, strip: gl.tensor, config: Config) -> Corner:
    batch, top, left = _corner(corner, strip, config)
    if config.swapped:
        top, left = left, top
    return Corner(batch, top, left // 2 if config.gate_run else left)


@gluon.jit
def _result(
    outputs: Outputs, acc: gl.tensor, edges: Edges, corner: Corner, strip: gl.constexpr, config: Config
) -> gl.tensor:
    """One strip after the linear combination, the activation and smoothing, in the output's orientation."""
    batch, top, left = _corner(corner, strip, config)
    of_rows = edges.rows[strip // len(edges.columns)]
    of_columns = [wgmma.spread(values, acc) for values in edges.columns[strip % len(edges.columns)]]
    rows, columns = top + row_numbers(acc), left + column_numbers(acc)
    x = linear_combination(acc, outputs.epilogue, of_rows, of_columns, batch, rows, columns)
    if config.swapped:
        x = x.permute(1, 0)
        if config.gate_run == 1:  # a gate and its up lie in different threads
            x = gl.convert_layout(x, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
    x = activate(x, outputs.epilogue.activation, outputs.epilogue.gating)
    if len(outputs.quant) > 0:
        columns = _out_corner(corner, strip, config).left + column_numbers(x)
        x *= smoothing(outputs.quant.quantizer, columns, outputs.quant.size[1])
        if not config.keeps_zero:  # a column past the end must not count towards a maximum
            x = gl.where(columns < outputs.quant.size[1], x, 0.0)
    return x


@gluon.jit
def _store(
    out: Tiled, staging: gl.tensor, x: gl.tensor, ragged: Ragged, corner: Corner, strip: gl.tensor, config: Config
) -> None:
    x = converted(x, staging.dtype)
    buffer = staging.index(strip % config.staging)
    tma.store_wait(config.staging - 1)
    barrier()  # only the thread that started those stores has waited for them
    buffer.store(x.permute(1, 0) if out.column_major else x)
    batch, top, left = _out_corner(corner, strip, config)
    if len(ragged) > 0:  # the rows after this group's are the next one's
        zero = 0 * batch
        store_from((buffer,), out, moved(place_of(out, zero, zero, zero, ragged.row_end), top), left)
    else:
        fence_async_shared()
        barrier()
        store_block(out, batch, top, left, buffer)


@gluon.jit
def _reduce_slices(
    split: SplitK, work: WorkTile, ragged: Ragged, strips: gl.tuple, MEMBER: gl.constexpr, config: Config
) -> gl.tuple:
    """Any order of the partials will do, so this one gives each thread runs of 16 bytes, and coalesces a warp's."""
    ROWS: gl.constexpr = strips[0].shape[0]
    WIDTH: gl.constexpr = strips[0].shape[1]
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    runs: gl.tuple = ()
    offsets: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        by_thread = strips[i].reshape([ROWS // 16, 2, 8, WIDTH // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5)
        runs += (gl.convert_layout(by_thread.reshape([ROWS * WIDTH]), layout, assert_trivial=True),)
        offsets += (gl.arange(0, ROWS * WIDTH, layout) + i * ROWS * WIDTH,)
    if len(ragged) > 0:
        split = SplitK(split.partials, split.finished, ragged.whole_tiles, ragged.slices, split.lead)
    member = gl.program_id(0) % config.cluster * config.cooperating + MEMBER
    complete, runs = reduce_slices(split, work, runs, offsets, member, config.cluster * config.cooperating)
    by_rows = [run.reshape([WIDTH // 8, ROWS // 16, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5) for run in runs]
    return complete, [wgmma.strips_of(strip.reshape([ROWS, WIDTH]), WIDTH)[0] for strip in by_rows]
