"""How each of the latent kernel's two consumers stores its half of a tile: as partials, or as results."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.epilogue import Results
from octile.kernels.attention.latent_sm90.config import Walk
from octile.kernels.attention.scheduler import SchedulerParams, Tile
from octile.kernels.attention.softmax import as_column
from octile.kernels.attention.split_kv import GqaTiling, Partials, Split, SplitKV, pack_gqa, record_of, store_in_l2
from octile.kernels.common.quant import dynamic_scale, encode, smoothing, static_scale, store_scale
from octile.kernels.common.strided import block_pointers, row_pointers
from octile.kernels.common.types import Maybe
from octile.kernels.sm90.pipeline import pingpong_wait
from octile.kernels.sm90.wgmma import ROWS, column_numbers, row_magnitudes


class Outputs(NamedTuple):
    results: Results
    partials: Maybe[Partials]  # if the kernel decodes


@gluon.jit
def is_split(split: Split, walk: Walk) -> gl.tensor:
    """Whether another worker has some of the tile's keys."""
    return ~split.is_first | (split.last_worker != walk.work_range.worker)


@gluon.constexpr_function
def _in_runs(width: int, run: int) -> gl.DistributedLinearLayout:
    """A fragment whose threads have `run` neighbouring columns, and not 2: the four of a row have traded pairs."""
    lanes = {4: (8, 4), 8: (8, 16)}[run]
    registers = [[0, 1 << bit] for bit in range(width.bit_length() - 1) if 1 << bit not in lanes]
    rows = [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [*registers, [8, 0]], [*([0, column] for column in lanes), *rows], [[16, 0], [32, 0]], [], [ROWS.value, width]
    )


@gluon.jit
def _in_vectors(x: gl.tensor) -> gl.tensor:
    """Regroup a fragment for wide stores. Triton would make both trades at once in shared memory, which is full."""
    x = gl.convert_layout(x, _in_runs(x.shape[1], 4))
    return x if x.dtype.primitive_bitwidth == 32 else gl.convert_layout(x, _in_runs(x.shape[1], 8))


@gluon.jit
def rows_of(x: gl.tensor, tiling: GqaTiling | SplitKV, walk: Walk, tile: Tile) -> gl.tuple:
    """`pack_gqa` for the rows of a fragment."""
    return pack_gqa(walk.heads_per_kv, tiling, tile, gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout)))


@gluon.jit
def store_partials(
    partials: Partials,
    acc: gl.tensor,
    params: SchedulerParams,
    split_kv: SplitKV,
    walk: Walk,
    whole: Tile,
    SIDE: gl.constexpr,
) -> None:
    acc = _in_vectors(acc)
    tile, tokens, real = rows_of(acc, split_kv, walk, whole)
    records = record_of(partials, params, tile, tokens, tile.head, walk.work_range.worker)
    store_in_l2(records[:, None] + SIDE * acc.shape[1] + column_numbers(acc), acc, real[:, None])


@gluon.jit
def _of_both_halves(largest: gl.tensor, maxima: gl.tensor, tiles: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    """Tiles take turns at two pairs of buffers, so one meeting is enough."""
    maxima.index(tiles % 2 * 2 + SIDE).store(largest)
    pingpong_wait(0)  # both consumers wait at this barrier
    return gl.maximum(largest, maxima.index(tiles % 2 * 2 + 1 - SIDE).load(largest.type.layout))


@gluon.jit
def store_output(
    results: Results,
    x: gl.tensor,
    maxima: gl.tensor,
    tiles: gl.tensor,
    tiling: GqaTiling | SplitKV,
    walk: Walk,
    whole: Tile,
    SIDE: gl.constexpr,
) -> None:
    """Store half of the normalized output. `tiles` counts the CTA's earlier ones."""
    HALF: gl.constexpr = x.shape[1]
    if len(results.quantizer) > 0:
        tile, tokens, real = rows_of(x, tiling, walk, whole)
        first = as_column(tile.head) * 2 * HALF
        x *= smoothing(results.quantizer, first + SIDE * HALF + column_numbers(x), first + 2 * HALF)
        if results.quantizer.static:
            scale = static_scale(results.quantizer)
        else:
            scale = dynamic_scale(results.quantizer, _of_both_halves(row_magnitudes((x,)), maxima, tiles, SIDE))
            if SIDE == 0:
                store_scale(results.quantizer, tile.batch, tile.q_start + tokens, tile.head, scale, real)
        x = encode(results.quantizer, x, as_column(scale), results.out.pointer.dtype.element_ty, True)
    x = _in_vectors(x.to(results.out.pointer.dtype.element_ty))
    tile, tokens, real = rows_of(x, tiling, walk, whole)
    columns = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(0, x.type.layout))
    gl.store(block_pointers(results.out, tile.batch, tile.head, tile.q_start + tokens, columns), x, real[:, None])


@gluon.jit
def store_lse(results: Results, lse: gl.tensor, tile: Tile, tokens: gl.tensor, real: gl.tensor) -> None:
    if len(results.lse) > 0:
        gl.store(row_pointers(results.lse, tile.batch, tile.head, tile.q_start + tokens), lse, real)
