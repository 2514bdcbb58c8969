"""Hopper's decode kernel. A CTA has one warp for each 16 rows of a packed-GQA tile, and streams one KV head's splits.

With so few rows, the time all goes in reading K and V. So there are no roles: many small CTAs, which never wait for
each other, each keep a block in flight with `cp.async` while they compute the one before.

    page table   pages₂                │ pages₃                │
    cp.async     K₁ V₁                 │ K₂ V₂                 │
    compute      Q·K₀  softmax₀  P₀·V₀ │ Q·K₁  softmax₁  P₁·V₁ │
"""

from functools import cache

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.decode_sm90.mma import (
    by_column,
    first_rows,
    for_codes,
    hadamard_rows,
    in_fp16_range,
    mma_pv,
    mma_qk,
    operand_layout,
    parts_of,
    result_layout,
    zero_output,
    zero_scores,
)
from octile.kernels.attention.decode_sm90.pipeline import (
    PADDING_BYTES,
    PLAIN,
    Config,
    Operands,
    Stages,
    advance_pipeline,
    allocate_stages,
    start_pipeline,
    token_scales,
)
from octile.kernels.attention.dropout import apply_dropout
from octile.kernels.attention.fwd_sm90.producer import gathered
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.mask import Block
from octile.kernels.attention.paged_kv import table_of
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.scales import of_channels
from octile.kernels.attention.scheduler import SchedulerParams, Tile
from octile.kernels.attention.score_mods import (
    ScoreMods,
    apply_score_mods,
    hook_query,
    score_mods_of,
    tile_mods_of,
    to_exponents,
)
from octile.kernels.attention.split_kv import (
    Partials,
    Split,
    SplitKV,
    WorkRange,
    decode_launch,
    find_range,
    has_more,
    next_split,
    pack_gqa,
    store_in_l2,
    store_softmax,
    tile_rows,
)
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import block_pointers, is_aligned, strided
from octile.kernels.sm90.wgmma import column_numbers, row_numbers
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_SEQUENCES_EACH = gl.constexpr(4)  # whose lengths a thread reads at once


@gluon.jit
def decode_kernel(
    operands: Operands, params: SchedulerParams, split_kv: SplitKV, partials: Partials, mods: ScoreMods, config: Config
) -> None:
    stages = allocate_stages(operands, mods, config)
    smem_padding = gl.allocate_shared_memory(gl.int8, [config.smem_padding, PADDING_BYTES], PLAIN)
    pdl_wait(LAUNCH_DEPENDENTS=False)
    layout: gl.constexpr = gl.BlockedLayout([_SEQUENCES_EACH], [32], [gl.num_warps()], [0])
    lanes = gl.arange(0, _SEQUENCES_EACH * 32 * gl.num_warps(), layout)
    work_range, progress = find_range(params, split_kv, lanes, config.block_n)
    while has_more(params, work_range, progress):
        split, progress = next_split(params, split_kv, work_range, progress, config.block_n)
        if split.tile.row_end > 0:
            _attend(stages, operands, params, split_kv, partials, mods, work_range, split, config)
    async_copy.wait_group(0)
    smem_padding._keep_alive()


@gluon.jit
def _load_queries(
    operands: Operands,
    k: gl.tensor,
    params: SchedulerParams,
    split_kv: SplitKV,
    mods: ScoreMods,
    tile: Tile,
    config: Config,
) -> gl.tuple:
    """Load Q as `mma.sync` operands. Also returns each row's factor for `s`, which is 1 unless K has 8 bits."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    layout: gl.constexpr = operand_layout(0, gl.num_warps(), 2 * parts_of(k.dtype, k.layout))
    tile, tokens, real = pack_gqa(params.heads_per_kv, split_kv, tile, gl.arange(0, ROWS, gl.SliceLayout(1, layout)))
    dims = gl.arange(0, config.padded_dim, gl.SliceLayout(0, layout))
    pointers = block_pointers(operands.q, tile.batch, tile.head, tile.q_start + tokens, dims)
    q = gl.load(pointers, real[:, None] & (dims < config.dim)[None, :], 0.0)
    q = hook_query(q, mods.variant, tile, tokens[:, None], dims[None, :], config.dim)
    if len(mods.hadamard) > 0:
        q = hadamard_rows(q, config.block_m, mods.hadamard.dim)
    if k.dtype.primitive_bitwidth == 8:
        return for_codes(q.to(gl.float32) * of_channels(mods.k_scale, tile, dims[None, :], config.dim))
    else:
        return (q.to(k.dtype),), gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, result_layout(gl.num_warps())))


@gluon.jit
def _attend(
    stages: Stages,
    operands: Operands,
    params: SchedulerParams,
    split_kv: SplitKV,
    partials: Partials,
    mods: ScoreMods,
    work_range: WorkRange,
    split: Split,
    config: Config,
) -> None:
    """The main loop over one split's keys. It ends by storing the split's partials."""
    no_scores = first_rows(zero_scores(config.block_n), config.block_m)
    layout: gl.constexpr = no_scores.type.layout
    PARTS: gl.constexpr = parts_of(stages.v.dtype, stages.v.layout)
    pages = start_pipeline(stages, operands, mods, split.tile)
    q, q_unit = _load_queries(operands, stages.k, params, split_kv, mods, split.tile, config)
    tile, tokens, real = pack_gqa(
        params.heads_per_kv, split_kv, split.tile, gl.arange(0, config.block_m, gl.SliceLayout(1, layout))
    )
    tile_mods, row = tile_mods_of(mods, tile, tokens), tile.row & -16

    acc = [zero_output(config.padded_v_dim // PARTS, config.block_m) for _ in (0,) * PARTS]
    row_sum = gl.zeros_like(tokens).to(gl.float32)
    row_max, unit, stage = row_sum - float("inf"), row_sum + 1, 0
    reach = row_sum
    blocks = kv_blocks(tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key = key_at(blocks, cursor)
        block = Block(row, key, (tokens - row)[:, None], column_numbers(no_scores))
        bias = load_bias(mods.bias, tile, block)
        pages = advance_pipeline(stages, stage, operands, mods, tile, cursor, pages)
        s = first_rows(mma_qk(q, stages.k.index(stage)) * q_unit[:, None], config.block_m)
        key_scales = token_scales(stages.k_scales, stage, mods.k_scale, layout)
        s, block_max = apply_score_mods(s, key_scales, bias, mods, params.window, tile, tile_mods, block)
        exponents, acc_scale, row_max = to_exponents(s, block_max, row_max, key_scales, mods, tile_mods)
        p = gl.exp2(exponents)
        row_sum = row_sum * acc_scale + gl.sum(p, 1)
        p = apply_dropout(p, mods.dropout, tile_mods.stream, block)
        if len(mods.v_scale) > 0 and mods.v_scale.by_token:
            p *= token_scales(stages.v_scales, stage, mods.v_scale, layout)
            inverse, acc_scale, reach, unit = in_fp16_range(gl.max(gl.abs(p), 1), acc_scale, reach, unit)
            p *= inverse[:, None]
        acc = mma_pv(acc, acc_scale, p, stages.v.index(stage))
        stage = gl.where(stage == config.stages - 1, 0, stage + 1)

    records = store_softmax(partials, params, work_range, split, tile, tokens, real, row_max, row_sum)
    first_acc, units, stored = by_column(records), by_column(unit), by_column(real)
    for part in gl.static_range(PARTS):
        store_in_l2(first_acc + PARTS * row_numbers(acc[part]) + part, acc[part] * units, stored)


# --- Tile choices and the launch.

_FEWEST_ROWS, _WARP_ROWS = 8, 16
_WARPS_EACH = 8  # that an SM holds, with all the registers that a thread may have
_STEP_BYTES = 8 << 10  # for each warp
_STAGES = 2
_SMALL_BYTES = 3 << 10  # at most, for each CTA: the driver's, the scales' and Triton's


@cache
def choose(problem: Problem, rows: int, gpu: Gpu) -> tuple[Kernel, int]:
    """Return the kernel, and how many of its CTAs an SM is to hold.

    Shared-memory padding leaves an SM no room for one more. Under PDL, CTAs would otherwise crowd onto the SMs that
    come free first, and an uneven spread costs 5%.
    """
    padded, padded_v = (max(triton.next_power_of_2(dim), 32) for dim in (problem.dim, problem.v_dim))
    key_bytes = padded * problem.dtypes[1].itemsize + padded_v * problem.dtypes[2].itemsize
    warps, most_keys = triton.cdiv(rows, _WARP_ROWS), 64 if max(padded, padded_v) <= 128 else 32
    keys = min(max(warps * _STEP_BYTES // triton.next_power_of_2(key_bytes), 16), most_keys)
    buffers = _STAGES * keys * key_bytes
    resident = min(_WARPS_EACH // warps, gpu.shared_bytes // (buffers + _SMALL_BYTES))
    smem_padding = max((gpu.shared_bytes // (resident + 1) - buffers) // PADDING_BYTES.value, 1)
    config = Config(rows, keys, _STAGES, problem.dim, padded, padded_v, smem_padding)
    name = problem.kernel_name("decode_hopper", rows, keys)
    return Kernel(name, decode_kernel, config, warps, pdl=True), resident


def prepare(args: AttentionArgs, gpu: Gpu) -> Launch:
    kernel, resident = choose(problem_of(args), tile_rows(args, _FEWEST_ROWS, _WARP_ROWS * _WARPS_EACH), gpu)
    k, v = gathered(args, runs=True)
    operands = Operands(strided(args.q, is_aligned(args.q)), k, v, table_of(args))
    return decode_launch(args, kernel, gpu.sms * resident, operands, score_mods_of(args, gpu, None), gpu)
