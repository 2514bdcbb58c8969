"""Latent attention (MLA) for Hopper: 64 rows of heads and tokens against 64 keys, whose buffer holds the values too.

64 × 512 sums in fp32 fill the registers of two warpgroups, so each has half of the output's columns. The leader
computes the scores, and hands P and each row's rescaling to the follower through shared memory.

    producer   rows₁                           │ rows₂                           │
    leader     Q·K₀ │ softmax₀ │ P₀·V₀, left   │ Q·K₁ │ softmax₁ │ P₁·V₁, left   │
    follower                      │ P₀·V₀, right  │                 │ P₁·V₁, right  │

Q and two blocks of keys fill shared memory. If a softmax ran under the previous P·V, both blocks would be in use, and
none on its way.

Heads of 512 with a separate V run here too. One stage then holds K and the other V, and each is refilled while the
other is read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from octile.kernels.attention.bias import load_bias
from octile.kernels.attention.dropout import apply_dropout
from octile.kernels.attention.epilogue import Results
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.latent_kv import Operands
from octile.kernels.attention.latent_sm90.config import Config, Pipelines, Walk, has_tile, next_tile, opaque_zero
from octile.kernels.attention.latent_sm90.epilogue import (
    Outputs,
    is_split,
    rows_of,
    store_lse,
    store_output,
    store_partials,
)
from octile.kernels.attention.latent_sm90.producer import ARRIVALS, produce
from octile.kernels.attention.mask import Block, mask_out
from octile.kernels.attention.scheduler import SchedulerParams
from octile.kernels.attention.score_mods import (
    ScoreMods,
    apply_score_mods,
    finalize,
    output_divisor,
    tile_mods_of,
    to_exponents,
)
from octile.kernels.attention.softmax import LAZY_RESCALE, normalizer
from octile.kernels.attention.split_kv import GqaTiling, Partials, Progress, SplitKV, find_range, store_softmax
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.sm90.pipeline import (
    Pipeline,
    also_release,
    consumer_release,
    consumer_wait,
    make_barriers,
    make_pipeline,
    producer_acquire,
    producer_commit,
    retire,
)
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.tma import allocate_matrices
from octile.kernels.sm90.wgmma import (
    column_numbers,
    operand_layout,
    thread_sums,
    times_rows,
    times_rows_unless_ones,
    zero_result,
)

_CUT = gl.constexpr(4)  # steps that it takes to store and combine the partials of a worker's split tiles

_VECTORS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def latent_decode_kernel(
    tensors: gl.tuple,  # `Operands` and `Results`
    params: SchedulerParams,
    split_kv: SplitKV,
    partials: Partials,
    mods: ScoreMods,
    config: Config,
) -> None:
    pipelines = _make_pipelines(*tensors, config)
    pdl_wait(LAUNCH_DEPENDENTS=False)
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    work_range, progress = find_range(params, split_kv, lanes, config.block_n, _CUT)
    barrier()  # Triton 3.6 hands the roles their arguments in the memory of that last reduction, and does not wait
    walk = Walk(params.heads_per_kv, work_range)
    _run_roles(pipelines, tensors[0], Outputs(tensors[1], partials), params, split_kv, walk, progress, mods, config)


@gluon.jit
def latent_prefill_kernel(
    operands: Operands,
    results: Results,
    params: SchedulerParams,
    tiling: GqaTiling,
    heads_per_kv: gl.tensor,
    mods: ScoreMods,
    config: Config,
) -> None:
    """`params` numbers runs of tokens, as if each KV head had one query head."""
    pipelines = _make_pipelines(operands, results, config)
    pdl_wait()
    walk = Walk(heads_per_kv, ())
    _run_roles(pipelines, operands, Outputs(results, ()), params, tiling, walk, gl.program_id(0), mods, config)


@gluon.jit
def _allocate_pieces(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, config: Config) -> gl.tuple:
    pieces: gl.tuple = [allocate_matrices(dtype, SLOTS, ROWS, config.padded_v_dim // 2) for _ in (0, 1)]
    if config.dim > config.padded_v_dim:
        pieces += (allocate_matrices(dtype, SLOTS, ROWS, config.dim - config.padded_v_dim),)
    return pieces


@gluon.jit
def _gathered(buffers: gl.tuple, CONSUMERS: gl.constexpr) -> Pipeline:
    STAGES: gl.constexpr = buffers[0].shape[0]
    return Pipeline(buffers, make_barriers(STAGES, ARRIVALS), make_barriers(STAGES, CONSUMERS))


@gluon.jit
def _make_pipelines(operands: Operands, results: Results, config: Config) -> Pipelines:
    FINDS_AMAX: gl.constexpr = len(results.quantizer) > 0 and not results.quantizer.static
    dtype: gl.constexpr = operands.q.pointer.dtype.element_ty
    if config.separate_v:
        k = _gathered(_allocate_pieces(dtype, 1, config.block_n, config), 1)
        v = _gathered(_allocate_pieces(dtype, 1, config.block_n, config), 2)
    else:
        rows = _allocate_pieces(dtype, 2, config.block_n, config)
        if operands.cache.selects:
            rows += (gl.allocate_shared_memory(gl.int32, [2, config.block_n], _VECTORS),)
        k = _gathered(rows, 2)
        v = k
    p = allocate_matrices(dtype, 1, config.block_m, config.block_n)
    return Pipelines(
        _gathered(_allocate_pieces(dtype, 1, config.block_m, config), 1),
        k,
        v,
        make_pipeline((p, gl.allocate_shared_memory(gl.float32, [1, config.block_m], _VECTORS)), 1),
        gl.allocate_shared_memory(gl.int32, [4, config.block_m], _VECTORS) if FINDS_AMAX else (),
    )


@gluon.jit
def _run_roles(
    pipelines: Pipelines,
    operands: Operands,
    outputs: Outputs,
    params: SchedulerParams,
    tiling: GqaTiling | SplitKV,
    walk: Walk,
    progress: Progress,
    mods: ScoreMods,
    config: Config,
) -> None:
    """The producer comes first, because it goes on in the warps that ran `find_range`.

    Under Triton 3.8, ptxas takes those to have diverged, and would keep no wgmma's descriptor in a uniform register.
    """
    gl.warp_specialize(
        [
            (produce, (pipelines, operands, params, tiling, walk, progress, config)),
            (_lead, (pipelines, outputs, params, tiling, walk, progress, mods, config)),
            (_follow, (pipelines, outputs, params, tiling, walk, progress, config)),
        ],
        [4, 4],
        [config.leader_registers, config.follower_registers],
    )


@gluon.jit
def _scores(q: gl.tuple, k: gl.tuple, config: Config) -> gl.tensor:
    s, only = zero_result(config.block_n), opaque_zero()
    for i in gl.static_range(len(q)):
        s = warpgroup_mma(q[i].index(only), k[i].permute((1, 0)), s, use_acc=i > 0, is_async=True)
    return warpgroup_mma_wait(0, (s,))


@gluon.jit
def _hand_over(pipeline: Pipeline, count: gl.tensor, p: gl.tensor, factors: gl.tensor) -> None:
    """`p` is None for a tile's last factors, which normalize it."""
    buffers, _ = producer_acquire(pipeline, count)
    buffers[1].store(factors)
    if p is not None:
        buffers[0].store(p)
        fence_async_shared()
    producer_commit(pipeline, count)


@gluon.jit
def _lead(
    pipelines: Pipelines,
    outputs: Outputs,
    params: SchedulerParams,
    tiling: GqaTiling | SplitKV,
    walk: Walk,
    progress: Progress,
    mods: ScoreMods,
    config: Config,
) -> None:
    HALF: gl.constexpr = config.padded_v_dim // 2
    no_scores, q = zero_result(config.block_n), pipelines.q.buffers
    tiles, count, handed = 0, 0, 0
    while has_tile(params, tiling, walk, progress, config):
        split, progress = next_tile(params, tiling, walk, progress, config)
        if split.tile.row_end > 0:
            tile, tokens, real = rows_of(no_scores, tiling, walk, split.tile)
            tile_mods, row, blocks = tile_mods_of(mods, tile, tokens), tile.row & -16, kv_blocks(tile)
            acc, sums = zero_result(HALF), thread_sums(no_scores)
            row_max = gl.zeros_like(tokens).to(gl.float32) - float("inf")
            consumer_wait(pipelines.q, tiles)
            for cursor in range(blocks.begin, blocks.end, config.block_n):
                block = Block(row, key_at(blocks, cursor), (tokens - row)[:, None], column_numbers(no_scores))
                bias = load_bias(mods.bias, tile, block)
                k = consumer_wait(pipelines.k, count)
                s = _scores(q, k, config)
                if config.separate_v:
                    consumer_release(pipelines.k, count)
                s, block_max = apply_score_mods(s, 1.0, bias, mods, params.window, tile, tile_mods, block)
                if len(k) > len(q):
                    s = mask_out(s, k[-1].load(gl.SliceLayout(0, s.type.layout))[None, :] != 0)
                    block_max = gl.max(s, 1)
                exponents, acc_scale, row_max = to_exponents(s, block_max, row_max, 1.0, mods, tile_mods, LAZY_RESCALE)
                p = gl.exp2(exponents)
                rounded = apply_dropout(p, mods.dropout, tile_mods.stream, block).to(q[0].dtype)
                v = consumer_wait(pipelines.v, count) if config.separate_v else k
                operand = gl.convert_layout(rounded, operand_layout(HALF), assert_trivial=True)
                pending = warpgroup_mma(operand, v[0], times_rows_unless_ones(acc, acc_scale), is_async=True)
                _hand_over(pipelines.p, handed, rounded, acc_scale)
                also_release(pipelines.q, tiles, cursor + config.block_n >= blocks.end)
                sums = times_rows(sums, acc_scale) + thread_sums(p)
                acc = warpgroup_mma_wait(0, (pending,))
                consumer_release(pipelines.v, count)
                count, handed = count + 1, handed + 1
            consumer_release(pipelines.q, tiles, blocks.begin >= blocks.end)

            row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)
            if config.decodes:  # which also tells the combine kernel whether the tile is split
                store_softmax(outputs.partials, params, walk.work_range, split, tile, tokens, real, row_max, row_sum)
            if config.decodes and is_split(split, walk):
                store_partials(outputs.partials, acc, params, tiling, walk, split.tile, 0)
            else:
                row_sum, lse = finalize(row_max, row_sum, mods, tile, tokens)
                factors = normalizer(output_divisor(row_sum, mods, tile))
                _hand_over(pipelines.p, handed, None, factors)
                handed += 1
                out = times_rows(acc, factors)
                store_output(outputs.results, out, pipelines.maxima, tiles, tiling, walk, split.tile, 0)
                store_lse(outputs.results, lse, tile, tokens, real)
            tiles += 1
    retire()


@gluon.jit
def _follow(
    pipelines: Pipelines,
    outputs: Outputs,
    params: SchedulerParams,
    tiling: GqaTiling | SplitKV,
    walk: Walk,
    progress: Progress,
    config: Config,
) -> None:
    tiles, count, taken = 0, 0, 0
    while has_tile(params, tiling, walk, progress, config):
        split, progress = next_tile(params, tiling, walk, progress, config)
        if split.tile.row_end > 0:
            acc, blocks = zero_result(config.padded_v_dim // 2), kv_blocks(split.tile)
            for _ in range(blocks.begin, blocks.end, config.block_n):
                v = consumer_wait(pipelines.v, count)
                p, factors = consumer_wait(pipelines.p, taken)
                acc = times_rows_unless_ones(acc, factors.load(gl.SliceLayout(1, acc.type.layout)))
                acc = warpgroup_mma_wait(0, (warpgroup_mma(p, v[1], acc, is_async=True),))
                consumer_release(pipelines.v, count)
                also_release(pipelines.p, taken, True)
                count, taken = count + 1, taken + 1

            if config.decodes and is_split(split, walk):
                store_partials(outputs.partials, acc, params, tiling, walk, split.tile, 1)
            else:
                out = times_rows(acc, consumer_wait(pipelines.p, taken)[1].load(gl.SliceLayout(1, acc.type.layout)))
                consumer_release(pipelines.p, taken)
                taken += 1
                store_output(outputs.results, out, pipelines.maxima, tiles, tiling, walk, split.tile, 1)
            tiles += 1
    retire()
