"""The Hopper attention kernels' epilogue: normalize `acc`, quantize if asked, and store it with TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from octile.kernels.attention.fwd_sm90.config import Config, first_token, packed_rows
from octile.kernels.attention.scales import Scale, of_channels
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.score_mods import ScoreMods, finalize, output_divisor
from octile.kernels.attention.softmax import normalizer
from octile.kernels.attention.split_kv import ROW_MAX, ROW_SUM, Partials, store_in_l2
from octile.kernels.attention.work_list import records_at
from octile.kernels.common.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.common.strided import Strided, row_pointers
from octile.kernels.common.types import Maybe
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.tma import Clipped, Place, moved, place_of, store_from
from octile.kernels.sm90.wgmma import (
    ROWS,
    by_row,
    column_numbers,
    hadamard_chunks,
    row_magnitudes,
    row_numbers,
    strips_of,
    times_rows,
)


class Outputs(NamedTuple):
    out: Clipped  # [batch, heads, rows, v_dim]
    quantizer: Maybe[Quantizer]
    partials: Maybe[Partials]  # with split-KV: [slots, 128, width + 4] fp32
    lse: Maybe[Strided]  # [batch, heads, rows] fp32


@gluon.jit
def _row_sums(thread_row_sums: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(thread_row_sums, 1), like.type.layout, assert_trivial=True)


@gluon.jit
def finalize_rows(
    row_max: gl.tensor, thread_row_sums: gl.tensor, mods: ScoreMods, tile: Tile, row: gl.tensor
) -> gl.tuple:
    """Add up the threads' partial sums, and return each row's final `row_sum` and its LSE."""
    rows = row + gl.arange(0, ROWS, row_max.type.layout)
    return finalize(row_max, _row_sums(thread_row_sums, row_max), mods, tile, rows)


@gluon.jit
def store_split(
    outputs: Outputs,
    slot: gl.tensor,
    tile: Tile,
    acc: gl.tuple,
    row_max: gl.tensor,
    thread_row_sums: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """Leave a split's softmax as it stands, for the combine kernel."""
    offsets = gl.arange(0, ROWS, row_max.type.layout)
    real = packed_rows(tile, outputs.out, GROUP, offsets)[1] < tile.row_end
    records = records_at(outputs.partials, slot, GROUP * ROWS + offsets)
    store_in_l2(records + outputs.partials.width + ROW_MAX, row_max, real)
    store_in_l2(records + outputs.partials.width + ROW_SUM, _row_sums(thread_row_sums, row_max), real)
    for i in gl.static_range(len(acc)):  # only the last chunk may be narrower
        firsts = records_at(outputs.partials, slot, GROUP * ROWS + row_numbers(acc[i])) + i * acc[0].shape[1]
        store_in_l2(firsts + column_numbers(acc[i]), acc[i], by_row(real, acc[i]))


@gluon.jit
def epilogue(
    outputs: Outputs,
    staging: gl.tuple,
    mods: ScoreMods,
    tile: Tile,
    acc: gl.tuple,
    row_max: gl.tensor,
    thread_row_sums: gl.tensor,
    out_scale: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    """Normalize the output and start its store, which drains under the next tile."""
    row = first_token(tile, outputs.out, GROUP)
    by_rows, rows = packed_rows(tile, outputs.out, GROUP, gl.arange(0, ROWS, row_max.type.layout))
    in_rows = (rows >= 0) & (rows < tile.row_end)
    row_sum, lse = finalize(row_max, _row_sums(thread_row_sums, row_max), mods, by_rows, rows)
    row_sum, acc = output_divisor(row_sum, mods, tile), _times_channels(acc, mods.v_scale, tile, config.v_dim)
    if len(mods.hadamard) > 0:
        acc = hadamard_chunks(acc, mods.hadamard.v_dim)
    if len(outputs.quantizer) == 0:
        results = [times_rows(chunk, normalizer(row_sum)) for chunk in acc]
    else:
        results, scale = _quantized(outputs.quantizer, acc, row_sum, out_scale, by_rows.head, staging[0].dtype, config)

    place = place_of(outputs.out, tile.batch, tile.head, tile.q_start, tile.row_end)
    _store(results, [chunk.index(GROUP) for chunk in staging], outputs.out, moved(place, row))
    # Plain stores come last, because the fence before a TMA store waits for them.
    if len(outputs.quantizer) > 0 and not outputs.quantizer.static:
        store_scale(outputs.quantizer, tile.batch, tile.q_start + rows, by_rows.head, scale, in_rows)
    if outputs.lse is not None:
        pointers = row_pointers(outputs.lse, tile.batch, by_rows.head, tile.q_start + rows)
        gl.store(pointers, lse, in_rows)


@gluon.jit
def _times_channels(acc: gl.tuple, scale: Scale, tile: Tile, DIM: gl.constexpr) -> gl.tuple:
    scaled: gl.tuple = ()
    for i in gl.static_range(len(acc)):  # only the last chunk may be narrower
        scaled += (acc[i] * of_channels(scale, tile, i * acc[0].shape[1] + column_numbers(acc[i]), DIM),)
    return scaled


@gluon.jit
def _store(results: gl.tuple, buffers: gl.tuple, out: Clipped, place: Place) -> None:
    """Stage the results in shared memory and start their TMA stores.

    A head wider than the buffers takes several rounds.
    """
    WIDTH: gl.constexpr = buffers[0].shape[1]
    strips: gl.tuple = ()
    for i in gl.static_range(len(results)):
        strips += strips_of(results[i], min(results[i].shape[1], WIDTH))
    for first in gl.static_range(0, len(strips), len(buffers)):
        tma.store_wait(0)
        barrier()  # only the thread that started the previous store has waited for it
        for i in gl.static_range(len(buffers)):
            buffers[i].store(strips[first + i].to(buffers[i].dtype))
        store_from(buffers, out, place, first * WIDTH)


@gluon.jit
def load_out_scale(outputs: Outputs) -> gl.tensor:
    """Load the output's static scale, if it has one, early enough that `epilogue` does not wait for it."""
    if len(outputs.quantizer) > 0 and outputs.quantizer.static:
        return static_scale(outputs.quantizer)
    else:
        return 1.0


@gluon.jit
def _each_row(values: gl.tensor, x: gl.tensor) -> gl.tensor:
    return by_row(values, x) if len(values.shape) else values


@gluon.jit
def _quantized(
    quantizer: Quantizer,
    acc: gl.tuple,
    row_sum: gl.tensor,
    out_scale: gl.tensor,
    head: gl.tensor,
    dtype: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Return the codes of a head's chunks, and their scale. The division by `row_sum` is folded into that scale."""
    z: gl.tuple = ()
    first, end = head * config.v_dim, (head + 1) * config.v_dim
    for i in gl.static_range(len(acc)):
        z += (acc[i] * smoothing(quantizer, _each_row(first, acc[i]) + column_numbers(acc[i]), _each_row(end, acc[i])),)
        first += acc[i].shape[1]
    scale, row_sum = out_scale, gl.where(row_sum == 0, 1.0, row_sum)
    if not quantizer.static:
        largest = gl.zeros_like(row_sum).to(gl.int32)
        for i in gl.static_range(len(z)):
            largest = gl.maximum(largest, gl.convert_layout(row_magnitudes((z[i],)), row_sum.type.layout))
        scale = dynamic_scale(quantizer, magnitudes(largest.to(gl.float32, bitcast=True) * normalizer(row_sum)))
    return [encode(quantizer, chunk, by_row(scale * row_sum, chunk), dtype, True) for chunk in z], scale
