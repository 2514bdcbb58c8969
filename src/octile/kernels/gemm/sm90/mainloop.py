"""The two main loops. Each consumes one work tile's stages, and returns a consumer's fragments of the accumulator.

mainloop            tensor cores   acc += A₀·B₀ │ acc += A₁·B₁ │ acc += A₂·B₂
                    releases                    │ stage 0      │ stage 1

promoted_mainloop   tensor cores   A₀·B₀ │ (the other consumer's)  │ A₁·B₁ │
                    CUDA cores           │ acc += scales₀ · A₀·B₀  │       │ acc += scales₁ · A₁·B₁
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from octile.kernels.gemm.epilogue import RowValues, StepScales, values_at
from octile.kernels.gemm.pairing import Pairing, source_of
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.config import Config, Operands, rows_of
from octile.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait, pingpong_arrive
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.wgmma import column_each, column_numbers, operand_layout, pinned, row_numbers, spread, zero_acc


@gluon.jit
def mainloop(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """Accumulate in the tensor cores. Each step's wgmmas are issued before the previous step's have finished."""
    acc = _issue_step(consumer_wait(pipeline, count), operands, _zero_fragments(operands, config), GROUP, config, False)
    WGMMAS: gl.constexpr = len(acc) * operands.left.descriptor.block_shape[0]  # in a step
    for _ in range(work.step + 1, work.step_end):
        acc = _issue_step(consumer_wait(pipeline, count + 1), operands, acc, GROUP, config, True)
        warpgroup_mma_wait(WGMMAS, (acc[0],))
        consumer_release(pipeline, count)
        count += 1
    _hand_over(GROUP, config)
    acc = [warpgroup_mma_wait(0, (fragment,)) for fragment in acc]
    consumer_release(pipeline, count)
    return acc


@gluon.jit
def promoted_mainloop(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """Start each wgmma from zero, then scale its product and add it in fp32 while the other consumer's wgmma runs.

    All else that a step needs is done under its own wgmmas, so that only the additions stand between them.
    """
    PIECES: gl.constexpr = len(operands.right)
    zeros = _zero_fragments(operands, config)
    product, acc = zeros[0], [fragment.to(gl.float32) for fragment in zeros]
    scales = _step_scales(operands.scales, work, work.step, product, PIECES, GROUP, config)
    upcoming = consumer_wait(pipeline, count)
    for step in range(work.step, work.step_end):
        stage, more = upcoming, step + 1 < work.step_end
        of_rows, of_columns = scales
        added: gl.tuple = ()
        for i in gl.static_range(len(acc)):
            if i % PIECES == 0:
                left = _left_operand(stage, operands, i // PIECES, GROUP, config)
            # A false that ptxas cannot see through makes it reuse the last product's registers. Otherwise it spills.
            pending = _issue(left, stage, operands, i % PIECES, product, step < 0)
            if i == 0:
                consumer_release(pipeline, count - 1, step > work.step)
                barrier()  # Triton wants one after an arrival, and would put it in front of the next wgmma
                if more:
                    scales = _step_scales(operands.scales, work, step + 1, zeros[0], PIECES, GROUP, config)
            factor = of_rows[i // PIECES] * spread(of_columns[i % PIECES], product)
            if i == len(acc) - 1:
                upcoming = consumer_wait(pipeline, count + 1, more)
            product = warpgroup_mma_wait(0, (pending,))
            added += (pinned(acc[i] + product.to(gl.float32) * factor),)
        acc = added
        count += 1
    consumer_release(pipeline, count - 1)
    _hand_over(GROUP, config)
    return acc


@gluon.jit
def _hand_over(GROUP: gl.constexpr, config: Config) -> None:
    """Under ping-pong, start the other consumer's main loop, which then overlaps this one's epilogue."""
    if config.consumers > config.cooperating:
        pingpong_arrive(GROUP, 2)


@gluon.jit
def _zero_fragments(operands: Operands, config: Config) -> gl.tuple:
    return [zero_acc(piece.rows, piece.descriptor.dtype) for piece in operands.right] * (config.bands)


@gluon.jit
def _left_operand(
    stage: gl.tuple, operands: Operands, BAND: gl.constexpr, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """One band of wgmma's A operand.

    8-bit weights for 16-bit activations are upcast in registers, which only A may be in.
    """
    views = rows_of(
        operands.left, stage[0], (GROUP % config.cooperating * config.bands + BAND) * config.band, config.band
    )
    if stage[0].dtype.primitive_bitwidth < stage[1].dtype.primitive_bitwidth:
        views = [view.load(operand_layout(config.piece_width)).to(stage[1].dtype) for view in views]
    return views


@gluon.jit
def _issue(
    left: gl.tuple, stage: gl.tuple, operands: Operands, PIECE: gl.constexpr, fragment: gl.tensor, add: gl.tensor
) -> gl.tensor:
    right = rows_of(operands.right[PIECE], stage[1 + PIECE], 0, operands.right[PIECE].rows)
    for i in gl.static_range(len(right)):
        fragment = warpgroup_mma(left[i], right[i].permute((1, 0)), fragment, use_acc=i > 0 or add, is_async=True)
    return fragment


@gluon.jit
def _issue_step(
    stage: gl.tuple, operands: Operands, acc: gl.tuple, GROUP: gl.constexpr, config: Config, ADD: gl.constexpr
) -> gl.tuple:
    PIECES: gl.constexpr = len(operands.right)
    issued: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        left = _left_operand(stage, operands, i // PIECES, GROUP, config)
        issued += (_issue(left, stage, operands, i % PIECES, acc[i], ADD),)
    return issued


@gluon.jit
def _step_scales(
    scales: StepScales,
    work: WorkTile,
    step: gl.tensor,
    fragment: gl.tensor,
    PIECES: gl.constexpr,
    GROUP: gl.constexpr,
    config: Config,
) -> gl.tuple:
    """Load a step's scales for each band of rows, and for each piece.

    A piece inside one block needs only a scalar. From halves it needs two: its gates', and its ups'.
    """
    IN_HALVES: gl.constexpr = len(scales.right_pairing) > 0 and scales.right_pairing.step == 1
    k = step * config.block_k
    of_rows: gl.tuple = ()
    for band in gl.static_range(config.bands):
        rows = work.row + (GROUP % config.cooperating * config.bands + band) * config.band + row_numbers(fragment)
        of_rows += (_scales_at(scales.left, scales.left_pairing, work, rows, k),)
    of_columns: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        columns = work.column + piece * config.piece_width
        if config.scale_per_column:
            columns += column_each(config.piece_width)
        scale = _scales_at(scales.right, scales.right_pairing, work, columns, k)
        if IN_HALVES and len(scales.right) > 0 and not config.scale_per_column:
            of_ups = _scales_at(scales.right, scales.right_pairing, work, columns + config.gate_run, k)
            scale = gl.where(column_numbers(fragment) & config.gate_run == 0, scale, of_ups)
        of_columns += (scale,)
    return of_rows, of_columns


@gluon.jit
def _scales_at(scales: RowValues, pairing: Pairing, work: WorkTile, rows: gl.tensor, k: gl.tensor) -> gl.tensor:
    return values_at(scales, work.batch, source_of(pairing, rows), k, 1.0).to(gl.float32)
