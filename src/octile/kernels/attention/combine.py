"""The combine kernels: they merge the splits of a tile's keys in a fixed order, and run the epilogue.

After either decode kernel, a CTA works on one token. Its rows are several heads or, if tokens are few, several rows
share the splits of one head. After the Hopper prefill kernel, CTAs take chunks of the rows that were split.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.epilogue import Results, results_of, store_results
from octile.kernels.attention.problem import most_queries
from octile.kernels.attention.scheduler import SchedulerParams, Tile, sequence_of, tile_at
from octile.kernels.attention.score_mods import ScoreMods, finalize, for_combine
from octile.kernels.attention.softmax import rescale_factor
from octile.kernels.attention.split_kv import (
    FIRST_WORKER,
    LAST_WORKER,
    RECORD_FIELDS,
    Decoding,
    Partials,
    load_records,
    record_of,
    worker_stride,
    workers_at,
)
from octile.kernels.attention.work_list import (
    END_CHUNK,
    TILE_ROWS,
    WorkList,
    chunk_rows,
    find_column,
    locate_chunk,
    records_at,
)
from octile.kernels.common.pdl import pdl_wait
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import larger, smaller

_BLOCK_ELEMENTS = 1024
_MANY_SPLITS = 16  # for each tile
_PROGRAMS_EACH = 4  # on an SM; more would slow each other
_DEEP_PROGRAMS_EACH = 2  # that fit on an SM if they read many splits at once; a second wave would take 3 µs


class Config(NamedTuple):
    rows: int
    depth: int  # records that each row reads at once
    sharings: int  # rows share a head if `head_bits` is less than this
    v_dim: int
    ptx: bool
    pdl: bool


@triton.jit
def _add_splits(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, records: tl.tuple, mods: ScoreMods) -> tl.tuple:
    """A step of online softmax in which each record's `row_max` stands for a score, and its `acc` for a value."""
    new_max = row_max
    for i in tl.static_range(len(records)):
        new_max = tl.maximum(new_max, records[i][1])
    acc_scale = rescale_factor(row_max, new_max, mods.scaling.last)
    acc, row_sum = acc * acc_scale[:, None], row_sum * acc_scale
    for i in tl.static_range(len(records)):
        split_scale = rescale_factor(records[i][1], new_max, mods.scaling.last)
        acc, row_sum = acc + split_scale[:, None] * records[i][0], row_sum + split_scale * records[i][2]
    return acc, new_max, row_sum


@triton.jit
def _pooled(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, mods: ScoreMods, HEADS: tl.constexpr) -> tl.tuple:
    """Reduce across the rows that share a head, and give each of them the result."""
    ROWS_PER_HEAD: tl.constexpr = acc.shape[0] // HEADS
    maxima, accs = row_max.reshape(ROWS_PER_HEAD, HEADS), acc.reshape(ROWS_PER_HEAD, HEADS, acc.shape[1])
    highest = tl.max(maxima, 0, keep_dims=True) + tl.zeros_like(maxima)
    acc_scales = rescale_factor(maxima, highest, mods.scaling.last)
    accs = tl.sum(acc_scales[:, :, None] * accs, 0, keep_dims=True) + tl.zeros_like(accs)
    sums = tl.sum(acc_scales * row_sum.reshape(ROWS_PER_HEAD, HEADS), 0, keep_dims=True) + tl.zeros_like(maxima)
    return accs.reshape(acc.shape), highest.reshape(row_max.shape), sums.reshape(row_max.shape)


@triton.jit
def _whole(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    mods: ScoreMods,
    head_bits: tl.tensor,
    SHARINGS: tl.constexpr,
) -> tl.tuple:
    """Call `_pooled` for a number of heads known at run time. The branches nest, because a chain crashes Triton 3.8."""
    if SHARINGS > 0:
        if head_bits == SHARINGS - 1:
            acc, row_max, row_sum = _pooled(acc, row_max, row_sum, mods, 2 ** (SHARINGS - 1))
        else:
            acc, row_max, row_sum = _whole(acc, row_max, row_sum, mods, head_bits, SHARINGS - 1)
    return acc, row_max, row_sum


@triton.jit
def _combine_splits(
    partials: Partials,
    params: SchedulerParams,
    mods: ScoreMods,
    tile: Tile,
    first: tl.tensor,
    last: tl.tensor,
    head_bits: tl.tensor,
    config: Config,
) -> tl.tuple:
    """`first` and `last` are the workers that hold the tile."""
    ahead, rows_per_head = tl.arange(0, config.rows) >> head_bits, tl.cast(config.rows, tl.int32) >> head_bits
    acc = tl.zeros([config.rows, partials.width], tl.float32)
    row_max, row_sum = tl.full([config.rows], -float("inf"), tl.float32), tl.zeros([config.rows], tl.float32)
    for worker in range(first, last + 1, rows_per_head * config.depth):
        pointers = record_of(partials, params, tile, tile.row, tile.head, worker + ahead)
        records: tl.tuple = ()
        for i in tl.static_range(config.depth):
            records += (load_records(partials, pointers, ahead <= last - worker - i * rows_per_head),)
            pointers += rows_per_head * worker_stride(partials, params)
        acc, row_max, row_sum = _add_splits(acc, row_max, row_sum, records, mods)
    return _whole(acc, row_max, row_sum, mods, head_bits, config.sharings)


@triton.jit
def combine_kernel(
    results: Results,
    params: SchedulerParams,
    partials: Partials,
    mods: ScoreMods,
    parts: int,
    head_bits: int,
    config: Config,
) -> None:
    """`parts` CTAs divide a sequence's tokens among them, each with `2**head_bits` heads.

    Only the first of a head's rows stores it. The others add in another order, so they may differ in the last bit.
    """
    groups = (params.heads - 1 >> head_bits) + 1
    item, first = tl.program_id(0) // groups, tl.program_id(0) % groups << head_bits
    offsets = tl.arange(0, config.rows)
    heads = tl.minimum(first + (offsets & (1 << head_bits) - 1), params.heads - 1)
    stores = (offsets >> head_bits == 0) & (first + offsets < params.heads)
    sequence = sequence_of(params, item // parts)  # the decode kernel has already waited for whatever wrote this
    if config.pdl:
        pdl_wait()
    for token in range(item % parts, sequence.q_length, parts):
        tile, rows = tile_at(params, sequence, heads, token, 1, 1), token + 0 * heads
        workers = workers_at(partials, params, tile, token, 0)
        first_worker, last_worker = tl.load(workers + FIRST_WORKER), tl.load(workers + LAST_WORKER)
        if not partials.only_of_splits or first_worker < last_worker:
            acc, row_max, row_sum = _combine_splits(
                partials, params, mods, tile, first_worker, last_worker, head_bits, config
            )
            row_sum, lse = finalize(row_max, row_sum, mods, tile, rows)
            stored = tl.where(stores, rows, tile.row_end)
            store_results(results, acc, row_sum, lse, mods, tile, stored, config.v_dim, config.ptx)


@cache
def _choose(v_dim: int, width: int, many: bool, gpu: Gpu) -> Kernel:
    """Choose for latency. Many splits are read in one round of loads; with few, all CTAs are resident at once."""
    depth, warps = (17, 4) if many else (3, 2)  # 8 rows of 17 take a piece from each of an H100's SMs
    rows = min(_BLOCK_ELEMENTS // width, 16)
    config = Config(rows, depth, 1 if many else rows.bit_length() - 1, v_dim, gpu.platform == "cuda", gpu.arch == 90)
    return Kernel("decode_join", combine_kernel, config, warps=warps, pdl=config.pdl, helper=True)


def prepare(args: AttentionArgs, decode: Launch, gpu: Gpu) -> Launch:
    params, split_kv, partials, mods = Decoding(*decode.arguments[1:])
    mods = for_combine(mods)
    parts = most_queries(args)
    many = split_kv.count >= _MANY_SPLITS * args.sequences * triton.cdiv(parts, 1 << split_kv.token_bits)
    items = args.sequences * parts
    many = many and items * params.heads <= _DEEP_PROGRAMS_EACH * gpu.sms
    kernel = _choose(args.v.shape[3], decode.kernel.config.padded_v_dim, many, gpu)
    # One sequence may hold most of the splits, so spread the heads over as many CTAs as come free of charge.
    head_bits = 0 if many else (larger(items * params.heads - 1, 0) // (_PROGRAMS_EACH * gpu.sms)).bit_length()
    head_bits = smaller(head_bits, kernel.config.sharings)
    programs = items * triton.cdiv(params.heads, 1 << head_bits)
    return Launch(kernel, programs, (results_of(args), params, partials, mods, parts, head_bits))


# --- After the Hopper prefill kernel.

_CHUNK_PROGRAMS_EACH = 8  # on an SM
_CHUNK_DEPTH = 8
_SEQUENCES_AT_ONCE = tl.constexpr(128)


class ChunkConfig(NamedTuple):
    depth: int  # splits that each row reads at once
    v_dim: int
    ptx: bool
    pdl: bool


@triton.jit
def combine_chunks_kernel(
    results: Results, params: SchedulerParams, work: WorkList, partials: Partials, mods: ScoreMods, config: ChunkConfig
) -> None:
    chunk, lanes = tl.program_id(0), tl.arange(0, _SEQUENCES_AT_ONCE)
    column = find_column(params, work, END_CHUNK, chunk, 0 * chunk, lanes)  # the prefill kernel has waited for the list
    if config.pdl and (chunk == 0) & (column == params.sequences):
        pdl_wait()  # one CTA must, even with no work, or the next kernel could overtake the prefill kernel
    while column < params.sequences:
        tile, tokens, slots, in_slot, tiles, splits = locate_chunk(params, work, chunk, column)
        pointers = records_at(partials, slots, in_slot)
        acc = tl.zeros([work.chunk_rows, partials.width], tl.float32)
        row_max, row_sum = (
            tl.full([work.chunk_rows], -float("inf"), tl.float32),
            tl.zeros([work.chunk_rows], tl.float32),
        )
        if config.pdl:
            pdl_wait()
        for split in range(0, splits, config.depth):
            records: tl.tuple = ()
            for i in tl.static_range(config.depth):
                records += (load_records(partials, pointers, (tokens < tile.row_end) & (split + i < splits)),)
                pointers += tiles * (TILE_ROWS * (partials.width + RECORD_FIELDS))
            acc, row_max, row_sum = _add_splits(acc, row_max, row_sum, records, mods)
        acc = tl.where(tl.arange(0, partials.width)[None, :] < config.v_dim, acc, 0.0)  # the rest was never written
        row_sum, lse = finalize(row_max, row_sum, mods, tile, tokens)
        store_results(results, acc, row_sum, lse, mods, tile, tokens, config.v_dim, config.ptx)
        chunk += tl.num_programs(0)
        column = find_column(params, work, END_CHUNK, chunk, column, lanes)


@cache
def _choose_for_chunks(v_dim: int, gpu: Gpu) -> Kernel:
    config = ChunkConfig(_CHUNK_DEPTH, v_dim, gpu.platform == "cuda", gpu.arch == 90)
    return Kernel("attention_combine", combine_chunks_kernel, config, warps=2, pdl=config.pdl, helper=True)


def prepare_chunks(
    args: AttentionArgs, params: SchedulerParams, work: WorkList, partials: Partials, mods: ScoreMods, gpu: Gpu
) -> Launch:
    batches, heads, rows, _ = args.q.shape
    chunks = batches * rows * heads // chunk_rows(args) + args.sequences
    programs = smaller(chunks, _CHUNK_PROGRAMS_EACH * gpu.sms) if work.slots else 0
    arguments = results_of(args), params, work, partials, for_combine(mods)
    return Launch(_choose_for_chunks(args.v.shape[3], gpu), programs, arguments)
