"""What a consumer does with a finished tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.clipped import moved, place_of, store_from
from octile.kernels.hopper.fragments import ROWS, by_row, column_numbers, times_rows
from octile.kernels.hopper.renames import barrier
from octile.kernels.parts.attention.softmax import log_sum_exp, normalizer
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.quant import (
    Quantizer,
    dynamic_scale,
    encode,
    magnitudes,
    smoothing,
    static_scale,
    store_scale,
)
from octile.kernels.parts.strided import row_pointers


class Outputs(NamedTuple):
    out: Any
    quantizer: Any  # empty if there is none
    lse: Any


@gluon.jit
def finish(
    outputs: Outputs,
    staging: gl.tuple,
    tile: Tile,
    acc: gl.tuple,
    peak: gl.tensor,
    shares: gl.tensor,
    GROUP: gl.constexpr,
    config: Config,
) -> None:
    """Normalize the output and start its store, which drains under the next tile."""
    row = tile.row + GROUP * ROWS
    total = gl.convert_layout(gl.sum(shares, 1), peak.type.layout, assert_trivial=True)
    rows = row + gl.arange(0, ROWS, peak.type.layout)
    in_rows = (rows >= 0) & (rows < tile.row_end)
    results = [times_rows(chunk, normalizer(total)) for chunk in acc]
    if len(outputs.quantizer) > 0:
        results = _quantized(outputs.quantizer, results, tile, rows, in_rows, staging[0].dtype, config)

    buffers = [chunk.index(GROUP) for chunk in staging]
    tma.store_wait(0)
    barrier()  # only the thread that started the previous store has waited for it
    for i in gl.static_range(len(acc)):
        buffers[i].store(results[i].to(buffers[i].dtype))
    place = place_of(outputs.out, tile.batch, tile.head, tile.q_start, tile.row_end)
    store_from(buffers, outputs.out, moved(place, row))
    if outputs.lse is not None:
        pointers = row_pointers(outputs.lse, tile.batch, tile.head, tile.q_start + rows)
        gl.store(pointers, log_sum_exp(peak, total), in_rows)


@gluon.jit
def _quantized(
    quantizer: Quantizer,
    results: gl.tuple,
    tile: Tile,
    rows: gl.tensor,
    in_rows: gl.tensor,
    dtype: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """The codes of a head's chunks. A dynamic scale is the head's own."""
    z: gl.tuple = ()
    first, end = tile.head * config.v_dim, (tile.head + 1) * config.v_dim
    for i in gl.static_range(len(results)):
        z += (results[i] * smoothing(quantizer, first + column_numbers(results[i]), end),)
        first += results[i].shape[1]
    if quantizer.static:
        return [encode(quantizer, chunk, static_scale(quantizer), dtype) for chunk in z]
    else:
        largest = gl.zeros_like(rows)
        for i in gl.static_range(len(z)):
            largest = gl.maximum(largest, gl.convert_layout(gl.max(magnitudes(z[i]), 1), rows.type.layout))
        scale = dynamic_scale(quantizer, largest)
        store_scale(quantizer, tile.batch, tile.q_start + rows, tile.head, scale, in_rows)
        return [encode(quantizer, chunk, by_row(scale, chunk), dtype) for chunk in z]
