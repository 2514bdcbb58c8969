"""The dequantizer: the role that turns 8-bit pages into the 16-bit blocks that the consumers multiply.

    produce_pages ──codes and scales──► dequantizer ──K, V──► consumers
                   reused blocks, by TMA ──┘

Two warps work on K and two on V, so that each waits at half as many barriers. A thread has 256 values at every step,
and its instructions slow the consumers. So a block that many tiles read is dequantized once, by `reused_blocks_kernel`
before attention, and then only copied. Both ways give the same bits.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.fwd_sm90.config import Config, Pipelines, reused_in, tile_in
from octile.kernels.attention.fwd_sm90.page_producer import Codes, PagedBoxes
from octile.kernels.attention.fwd_sm90.producer import gathered, nearly_done
from octile.kernels.attention.kv_blocks import key_at, kv_blocks, last_cursor
from octile.kernels.attention.mask import origin
from octile.kernels.attention.paged_kv import PageTable, pages_of, rows_in
from octile.kernels.attention.problem import longest_query
from octile.kernels.attention.scales import Scale
from octile.kernels.attention.scheduler import SchedulerParams, Tile
from octile.kernels.attention.work_list import (
    END_REUSED,
    FEWEST_READERS,
    TILE_ROWS,
    WorkList,
    find_column,
    locate_reused,
)
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import VECTOR_BYTES, Strided, block_pointers, row_pointers, strided
from octile.kernels.sm90.dequantize import dequantized
from octile.kernels.sm90.gather import Rows, row_each
from octile.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait, producer_acquire, producer_commit
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.tma import load_into, moved, place_of, start_load, strips_in
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import larger, smaller


@gluon.jit
def dequantize(pipelines: Pipelines, source: PagedBoxes, VALUES: gl.constexpr, config: Config) -> None:
    SIDE: gl.constexpr = 1 if VALUES else 0
    pipeline = pipelines.v if VALUES else pipelines.k
    tiles, steps, count, more = 0, 0, 0, True
    if VALUES:  # the first step has no previous one
        load_into(pipeline, steps, source.reused[SIDE], place_of(source.reused[SIDE], steps, steps, steps, steps))
        steps += 1
    while more:
        cells = consumer_wait(pipelines.tiles, tiles)
        tile, (start, reused_end) = tile_in(cells), reused_in(cells)
        more, blocks = tile.row_end > 0, kv_blocks(tile)
        last, asking = last_cursor(blocks, config.block_n), nearly_done(blocks, config.block_n)
        first = gl.where(more, blocks.begin, last + 1) if VALUES else blocks.begin  # nobody reads the empty tile's V
        for cursor in range(last, first - 1, -config.block_n):
            key = key_at(blocks, cursor)
            if not VALUES:
                mbarrier.arrive(pipelines.tile_wanted, pred=cursor == asking)
            if key < reused_end:
                place = place_of(source.reused[SIDE], 0 * start, tile.kv_head, start, tile.key_end)
                stage = producer_acquire(pipeline, steps)
                barrier()  # or the other warp could fall behind by a whole phase
                start_load(*stage, source.reused[SIDE], moved(place, key), True)
            else:
                _fill(pipeline, steps, pipelines.codes[SIDE], count, not VALUES, config)
                count += 1
            steps += 1
        tiles += 1


@gluon.constexpr_function
def _layout(width: int, warps: int) -> gl.BlockedLayout:
    """Eight threads in turn take eight rows, which the swizzle puts in different banks. A thread meets few scales."""
    across = min(width // VECTOR_BYTES, 2)
    return gl.BlockedLayout([1, VECTOR_BYTES], [32 // across, across], [warps, 1], [0, 1])


@gluon.jit
def _fill(
    pipeline: Pipeline, step: gl.tensor, codes: Codes, count: gl.tensor, PRECISE: gl.constexpr, config: Config
) -> None:
    """Dequantize the next block into a stage. Unrolled, the roles' loops would overflow the instruction cache."""
    PARTS: gl.constexpr = config.block_n // config.part_keys
    BANDS: gl.constexpr = config.part_keys // config.band_keys
    buffers, _ = producer_acquire(pipeline, step)
    for part in range(PARTS):
        number = count * PARTS + part
        chunks = consumer_wait(codes.parts, number)
        for band in range(BANDS):
            scales = [each.index((number & 2 * PARTS - 1) * BANDS + band) for each in codes.scales]
            sources = [strips_in(chunk, config.band_keys).index(band) for chunk in chunks]
            _fill_band(buffers, part * BANDS + band, sources, scales, PRECISE)
        consumer_release(codes.parts, number)  # any sooner, and TMA could overwrite codes under queued loads
    fence_async_shared()
    producer_commit(pipeline, step)


@gluon.jit
def _fill_band(buffers: gl.tuple, band: gl.tensor, codes: gl.tuple, scales: gl.tuple, PRECISE: gl.constexpr) -> None:
    KEYS: gl.constexpr = codes[0].shape[0]
    layout: gl.constexpr = _layout(codes[-1].shape[1], gl.num_warps())
    factors = [each.load(gl.SliceLayout(1, layout))[:, None] for each in scales]
    for i in gl.static_range(len(buffers)):
        strips = strips_in(buffers[i], KEYS)
        for strip in gl.static_range(codes[i].shape[1] // strips.shape[2]):
            loaded = codes[i].slice(strip * strips.shape[2], strips.shape[2], 1).load(layout)
            target = strips.index(strip * (buffers[i].shape[0] // KEYS) + band)
            target.store(dequantized(loaded, factors, target.dtype, PRECISE))


# --- Reused blocks. The work list says which they are.

_REUSED_BYTES = 256 << 20  # at most, of K and V together
_PROGRAMS_EACH = 3  # on an SM


class ReusedConfig(NamedTuple):
    k_width: int
    v_width: int


@gluon.constexpr_function
def _along_rows(width: int, warps: int) -> gl.BlockedLayout:
    across = width // VECTOR_BYTES
    return gl.BlockedLayout([1, VECTOR_BYTES], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _reuse(
    rows: Rows, scale: Scale, out: Strided, tile: Tile, found: gl.tuple, WIDTH: gl.constexpr, PRECISE: gl.constexpr
) -> gl.tuple:
    """Return where a block's values go, the values, and the mask for their store."""
    pages, numbers, present, targets = found
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, pages.type.layout.parent))
    in_head = (columns < rows.dim)[None, :]
    pointers = gl.multiple_of(block_pointers(rows.tensor, pages, tile.kv_head, numbers, columns), [16, 16])
    codes = gl.load(pointers, present[:, None] & in_head, 0.0)
    scales: gl.tuple = ()
    if len(scale) > 0:
        factors = gl.load(row_pointers(scale.tensor, pages, tile.kv_head, numbers), present, 0.0)
        scales += (factors.to(gl.float32)[:, None],)
    values = dequantized(codes, scales, out.pointer.dtype.element_ty, PRECISE)
    return gl.multiple_of(block_pointers(out, 0, tile.kv_head, targets, columns), [16, 16]), values, in_head


@gluon.jit
def reused_blocks_kernel(
    cache: gl.tuple,
    scales: gl.tuple,
    outs: gl.tuple,
    table: PageTable,
    params: SchedulerParams,
    work: WorkList,
    config: ReusedConfig,
) -> None:
    """The first three arguments are pairs, for K and V. CTAs take one KV head's block at a time."""
    pdl_wait()
    layout: gl.constexpr = _along_rows(min(config.k_width, config.v_width), gl.num_warps())
    unit, kv_heads, lanes = gl.program_id(0), params.heads // params.heads_per_kv, row_each(32)
    column = find_column(params, work, END_REUSED, unit // kv_heads, 0 * unit, lanes)
    while column < params.sequences:
        tile, start = locate_reused(params, work, unit // kv_heads, unit % kv_heads, column)
        keys = tile.key + gl.arange(0, work.block_n, gl.SliceLayout(1, layout))
        pages = pages_of(table, tile, keys)
        numbers, present = rows_in(table, tile, keys, pages)
        found = pages, numbers, present & (keys >= origin(params.window, tile.shift)), start + keys
        k = _reuse(cache[0], scales[0], outs[0], tile, found, config.k_width, True)
        v = _reuse(cache[1], scales[1], outs[1], tile, found, config.v_width, False)
        gl.store(*k)
        gl.store(*v)
        unit += gl.num_programs(0)
        column = find_column(params, work, END_REUSED, unit // kv_heads, column, lanes)


@cache
def _choose(dim: int, v_dim: int) -> Kernel:
    config = ReusedConfig(triton.next_power_of_2(dim), triton.next_power_of_2(v_dim))
    return Kernel("attention_reused_blocks", reused_blocks_kernel, config, warps=8, registers=80, pdl=True, helper=True)


def reused_memory(
    args: AttentionArgs, params: SchedulerParams, block_n: int, gpu: Gpu
) -> tuple[int, list[torch.Tensor]]:
    """Return how many blocks there is room for, and their `[1, KV heads, keys, dim]` K and V.

    There is none unless some sequence can have enough tiles, and the call is long enough to repay one more launch.
    """
    rows = longest_query(args) * params.heads_per_kv
    wanted = rows >= FEWEST_READERS.value * TILE_ROWS.value and params.items >= gpu.sms
    (_, heads, keys, dim), v_dim = args.k.shape, args.v.shape[3]
    most = _REUSED_BYTES // (heads * block_n * (dim + v_dim) * 2)
    blocks = smaller(most, args.sequences * triton.cdiv(keys, block_n)) if wanted else 0
    return blocks, [args.q.new_empty(1, heads, larger(blocks * block_n, 1), width) for width in (dim, v_dim)]


def prepare_reused(
    args: AttentionArgs, source: PagedBoxes, outs: list[torch.Tensor], params: SchedulerParams, work: WorkList, gpu: Gpu
) -> Launch:
    assert work.reused_blocks is not None
    programs = smaller(work.reused_blocks * args.k.shape[1], _PROGRAMS_EACH * gpu.sms)
    pairs = tuple(gathered(args)), (source.k_scale, source.v_scale), tuple(strided(out, True) for out in outs)
    return Launch(_choose(args.k.shape[3], args.v.shape[3]), programs, (*pairs, source.table, params, work))
