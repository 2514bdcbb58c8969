"""Attention over short sequences on Hopper. A CTA is one warpgroup, which issues its own TMA loads.

Tiles of a few steps give a warp-specialized pipeline no time to fill. So a CTA is kept small instead, and an SM hides
one's latency under the work of up to four others. Within a CTA only the loads overlap:

    TMA            Q K₀ V₀ │       K₁              │ V₁    K₂              │ V₂
    tensor cores           │ Q·K₀            P₀·V₀ │ Q·K₁            P₁·V₁ │
    CUDA cores             │       softmax₀        │       softmax₁        │
"""

from functools import cache
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.convert import dequantize
from octile.kernels.attention.fwd_sm90.config import STAGING_BYTES, Config, Pipelines, chunks, query_chunks
from octile.kernels.attention.fwd_sm90.epilogue import Outputs, epilogue, finalize_rows, load_out_scale
from octile.kernels.attention.fwd_sm90.mma import issue_pv, issue_qk, pack_p, take_queries
from octile.kernels.attention.fwd_sm90.plan import outputs_of
from octile.kernels.attention.fwd_sm90.scores import (
    Queries,
    Scores,
    await_bias,
    bias_buffer,
    init_softmax,
    online_softmax,
    prefetch_mods,
    scores_of,
)
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.scales import Scale, of_keys
from octile.kernels.attention.scheduler import (
    EncoderParams,
    SchedulerParams,
    Tile,
    count_segments,
    encoder_params,
    encoder_scheduler_params,
    encoder_work_tile,
    own_sequence,
    segment_of,
    tile_at,
)
from octile.kernels.attention.score_mods import ScoreMods, score_mods_of, tile_mods_of
from octile.kernels.attention.softmax import normalizer
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.rounding import ROUNDER, upcast
from octile.kernels.sm90.pipeline import Pipeline, consumer_wait, make_own_pipeline, own_stage
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.tma import (
    Clipped,
    allocate,
    allocate_matrices,
    clipped,
    clipped_panels,
    moved,
    place_of,
    start_load,
)
from octile.kernels.sm90.wgmma import ROWS, by_row, times_rows, times_rows_unless_ones, zero_result
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Sources(NamedTuple):
    q: Clipped
    k: Clipped
    v: Clipped


@gluon.jit
def encoder_kernel(
    sources: Sources,
    outputs: Outputs,
    params: SchedulerParams,
    mods: ScoreMods,
    encoder: EncoderParams,
    int8_unit: float,
    config: Config,
) -> None:
    """Attend over this CTA's part of one head of one sequence. With an `int8_unit`, the arithmetic is TensorRT's."""
    k = make_own_pipeline(allocate(sources.k, config.k_stages))
    v = make_own_pipeline(allocate(sources.v, config.v_stages))
    pipelines = Pipelines((), (), (make_own_pipeline(allocate(sources.q, 1)),), k, v, ())
    staging, buffer = allocate(outputs.out, 1), bias_buffer(mods.bias, config.block_n)
    wide = upcast_buffers(pipelines.v, mods.v_scale)
    number, head, part = encoder_work_tile(params, encoder)
    pdl_wait()
    sequence, out_scale = own_sequence(params, number), load_out_scale(outputs)

    tiles, k_steps, v_steps = 0, 0, 0
    for index in range(count_segments(params, encoder, sequence)):
        segment = segment_of(params, sequence, index)
        for row in range(part * ROWS, segment.q_length, encoder.parts * ROWS):
            tile = tile_at(params, segment, head, row, ROWS, config.block_n)
            place = place_of(sources.q, tile.batch, head, tile.q_start, tile.row_end)
            start_load(*own_stage(pipelines.q[0], tiles), sources.q, moved(place, row), True)
            _fill(pipelines.k, k_steps, sources.k, tile)
            _fill(pipelines.v, v_steps, sources.v, tile)
            row_max, row_sum = init_softmax(config.block_n)
            tile_mods = tile_mods_of(mods, tile, row + gl.arange(0, ROWS, row_max.type.layout))
            q = take_queries(pipelines, tiles, mods, tile, 0, config)
            queries = Queries(q, row, tile, tile_mods, params.window, buffer, ())
            acc, row_max, row_sum, k_steps, v_steps = _mainloop(
                pipelines, k_steps, v_steps, sources, wide, queries, row_max, row_sum, mods, int8_unit, config
            )
            epilogue(outputs, staging, mods, tile, acc, row_max, row_sum, out_scale, 0, config)
            tiles += 1
    tma.store_wait(0)


@gluon.jit
def _mainloop(
    pipelines: Pipelines,
    k_steps: gl.tensor,
    v_steps: gl.tensor,
    sources: Sources,
    wide: gl.tuple,
    queries: Queries,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    mods: ScoreMods,
    int8_unit: float,
    config: Config,
) -> gl.tuple:
    """One tile's online softmax. Returns `acc`, `row_max`, `row_sum` and the K and V pipelines' new counts."""
    tile, row = queries.tile, queries.row
    blocks = kv_blocks(tile)

    if int8_unit is not None:  # TensorRT rounds normalized probabilities, so a first pass finds `row_sum`
        for cursor in range(blocks.begin, blocks.end, config.block_n):
            scores = _scores(pipelines, k_steps, v_steps, sources, (), queries, mods, cursor, config)
            _, _, row_max, row_sum = online_softmax(scores, row_max, row_sum, queries, mods)
            k_steps += 1
        _fill(pipelines.k, k_steps, sources.k, tile)
        whole = finalize_rows(row_max, row_sum, mods, tile, row)[0] * int8_unit

    acc = [zero_result(slots.shape[2]) for slots in pipelines.v.buffers]
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        step = k_steps if int8_unit is None else v_steps
        scores = _scores(pipelines, k_steps, step, sources, wide, queries, mods, cursor, config)
        if int8_unit is None:
            p, acc_scale, row_max, row_sum = online_softmax(scores, row_max, row_sum, queries, mods)
            acc = [times_rows_unless_ones(chunk, acc_scale) for chunk in acc]
        else:
            p = online_softmax(scores, row_max, row_sum, queries, mods)[0]
            p = as_int8_codes(p, by_row(normalizer(whole), p))
        if mods.factors.max_offset is not None:
            p = p.to(pipelines.v.buffers[0].dtype).to(gl.float32)
        acc = _mma_pv(acc, p, pipelines.v, step, sources.v, wide, tile, cursor, config)
        k_steps, v_steps = k_steps + 1, step + 1
    if int8_unit is None:
        v_steps = k_steps
    else:
        acc = [times_rows(chunk, whole) for chunk in acc]  # `epilogue` will divide by `row_sum`
    return acc, row_max, row_sum, k_steps, v_steps


@gluon.jit
def _load_block(
    pipeline: Pipeline, count: gl.tensor, tensor: Clipped, tile: Tile, cursor: gl.tensor, AHEAD: gl.constexpr
) -> None:
    """Start the TMA load of the block that lies AHEAD blocks after `cursor`, if the tile has one."""
    key = key_at(kv_blocks(tile), cursor + AHEAD * tensor.chunks[0].block_shape[3])
    place = place_of(tensor, tile.kv_batch, tile.kv_head, tile.k_start, tile.key_end)
    start_load(*own_stage(pipeline, count + AHEAD), tensor, moved(place, key), key < tile.key_end)


@gluon.jit
def _fill(pipeline: Pipeline, count: gl.tensor, tensor: Clipped, tile: Tile) -> None:
    """Start to load a tile's first blocks, one into each stage."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    for ahead in gl.static_range(STAGES):
        _load_block(pipeline, count, tensor, tile, kv_blocks(tile).begin, ahead)


@gluon.jit
def _scores(
    pipelines: Pipelines,
    k_step: gl.tensor,
    v_step: gl.tensor,
    sources: Sources,
    wide: gl.tuple,
    queries: Queries,
    mods: ScoreMods,
    cursor: gl.tensor,
    config: Config,
) -> Scores:
    """Compute a block's scores, and refill the stages that were read. An 8-bit V is upcast into `wide` under Q·K."""
    key = key_at(kv_blocks(queries.tile), cursor)
    started = prefetch_mods(queries, mods, queries.tile, key, config.block_n)
    s = issue_qk(queries.q, consumer_wait(pipelines.k, k_step))
    if len(wide) > 0:
        upcast_into(wide, consumer_wait(pipelines.v, v_step), mods.v_scale, queries.tile, key)
    s = warpgroup_mma_wait(0, (s,))
    if len(wide) > 0:
        fence_async_shared()  # not before the wait, where it crashes ptxas
    await_bias(mods.bias)
    barrier()
    _load_block(pipelines.k, k_step, sources.k, queries.tile, cursor, config.k_stages)
    if len(wide) > 0:
        _load_block(pipelines.v, v_step, sources.v, queries.tile, cursor, config.v_stages)
    return scores_of(s, started, queries, mods, queries.tile, key)


@gluon.jit
def _mma_pv(
    acc: gl.tuple,
    p: gl.tensor,
    pipeline: Pipeline,
    step: gl.tensor,
    v: Clipped,
    wide: gl.tuple,
    tile: Tile,
    cursor: gl.tensor,
    config: Config,
) -> gl.tuple:
    values = wide if len(wide) > 0 else consumer_wait(pipeline, step)
    acc = issue_pv(pack_p(p, values[0].dtype), values, acc, True, config)
    acc = [warpgroup_mma_wait(0, (chunk,)) for chunk in acc]
    barrier()
    if len(wide) == 0:
        _load_block(pipeline, step, v, tile, cursor, config.v_stages)
    return acc


# --- An 8-bit V is upcast to fp16, which holds every code exactly and spares P the error of 8 bits.
#
# Where the caller asks for 8-bit probabilities they are rounded so, and still multiplied as fp16. TensorRT's integer
# sums come out the same, since fp32 holds them exactly.


@gluon.jit
def upcast_buffers(pipeline: Pipeline, scale: Scale) -> gl.tuple:
    """Shared memory for an upcast block of V, or `()` for a 16-bit V. Per-token scales need bf16's range."""
    if pipeline.buffers[0].dtype.primitive_bitwidth == 16:
        return ()
    else:
        dtype: gl.constexpr = gl.bfloat16 if len(scale) > 0 and scale.by_token else gl.float16
        return [allocate_matrices(dtype, 1, codes.shape[1], codes.shape[2]).index(0) for codes in pipeline.buffers]


@gluon.jit
def upcast_into(wide: gl.tuple, chunks: gl.tuple, scale: Scale, tile: Tile, key: gl.tensor) -> None:
    for i in gl.static_range(len(wide)):
        _upcast_chunk(wide[i], chunks[i], scale, tile, key)


@gluon.jit
def _upcast_chunk(wide: gl.tensor, codes: gl.tensor, scale: Scale, tile: Tile, key: gl.tensor) -> None:
    THREADS: gl.constexpr = codes.shape[1] // 16
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [32 // THREADS, THREADS], [4, 1], [1, 0])
    values = upcast(codes.load(layout), gl.float16, True)
    if len(scale) > 0 and scale.by_token:
        keys = gl.arange(0, codes.shape[0], gl.SliceLayout(1, layout))
        values = values.to(gl.float32) * of_keys(scale, tile, key, keys[:, None])
    wide.store(values.to(wide.dtype))


@gluon.jit
def as_int8_codes(p: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.fma(p, factors, ROUNDER) - ROUNDER, 127.0)


_ROOMY_CTAS = 4  # that an SM holds if each has two stages


def _configure(problem: Problem, crowded: bool) -> Config:
    """If CTAs are many they shrink until five fit on an SM, unless a feature needs the registers."""
    lean = not (problem.bytes_by_score or problem.dropout or problem.query_hook)
    wide = problem.dim > 64
    return Config(
        block_m=ROWS.value,
        block_n=ROWS.value,
        dim=problem.dim,
        v_dim=problem.v_dim,
        column_major_v=False,
        promoted=False,
        groups=1,
        q_stages=1,
        k_stages=1 if crowded or wide else 2,
        v_stages=1 if crowded or wide else 2,
        staging_bytes=STAGING_BYTES[0],
        held_chunks=0,
        pingpong=False,
        overlaps_exponentials=False,
        registers=255 if wide else 168 if not lean else 96 if crowded else 128,
        helper_registers=0,
        producer_warps=0,
    )


@cache
def choose(problem: Problem, form: str, crowded: bool) -> Kernel:
    config = _configure(problem, crowded)
    name = problem.kernel_name(f"encoder_hopper_{form}", config.block_m, config.block_n)
    return Kernel(name, encoder_kernel, config, warps=4, registers=config.registers, pdl=True)


def prepare(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> list[Launch]:
    launches = []
    if args.k.itemsize < args.q.itemsize:
        args, dequantizing = dequantize(args, "k", args.q.dtype, "q has 16 bits")
        launches.append(dequantizing)
    problem, (encoder, programs, form) = problem_of(args), encoder_params(args, fill_padding, gpu)
    kernel = choose(problem, form, programs > _ROOMY_CTAS * gpu.sms)
    outputs = outputs_of(args, problem, kernel.config)
    if args.panels is None:
        widths = query_chunks(problem), query_chunks(problem), chunks(problem.v_dim)
        sources = Sources(*map(clipped, (args.q, args.k, args.v), (ROWS.value,) * 3, widths))
    else:
        sources = Sources(*(clipped_panels(x, ROWS.value) for x in args.panels[:3]))
    units = (args.probs_scale, None) if args.int8_probs else (None, args.probs_scale)
    arguments = (
        sources,
        outputs,
        encoder_scheduler_params(args, gpu),
        score_mods_of(args, gpu, units[1]),
        encoder,
        units[0],
    )
    return [*launches, Launch(kernel, programs, arguments, keeps=args)]
