"""What a consumer does with a finished tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from octile.kernels.hopper.clipped import moved, place_of, store_from
from octile.kernels.hopper.fragments import ROWS, times_rows
from octile.kernels.hopper.renames import barrier
from octile.kernels.parts.attention.softmax import log_sum_exp, normalizer
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.strided import row_pointers


class Outputs(NamedTuple):
    out: Any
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
) -> None:
    """Normalize the output and start its store, which drains under the next tile."""
    row = tile.row + GROUP * ROWS
    total = gl.convert_layout(gl.sum(shares, 1), peak.type.layout, assert_trivial=True)
    buffers = [chunk.index(GROUP) for chunk in staging]
    tma.store_wait(0)
    barrier()  # only the thread that started the previous store has waited for it
    for i in gl.static_range(len(acc)):
        buffers[i].store(times_rows(acc[i], normalizer(total)).to(buffers[i].dtype))
    place = place_of(outputs.out, tile.batch, tile.head, tile.q_start, tile.row_end)
    store_from(buffers, outputs.out, moved(place, row))
    if outputs.lse is not None:
        rows = row + gl.arange(0, ROWS, peak.type.layout)
        pointers = row_pointers(outputs.lse, tile.batch, tile.head, tile.q_start + rows)
        gl.store(pointers, log_sum_exp(peak, total), (rows >= 0) & (rows < tile.row_end))
