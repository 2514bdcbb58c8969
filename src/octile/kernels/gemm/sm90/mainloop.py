"""The three main loops. Each consumes one work tile's stages, and returns a consumer's fragments of the accumulator.

mainloop            tensor cores   acc += A₀·B₀ │ acc += A₁·B₁ │ acc += A₂·B₂
                    releases                    │ stage 0      │ stage 1

register_mainloop   tensor cores              │ acc += A₀·B₀ │ acc += A₁·B₁ │     a step is several such parts
                    CUDA cores     convert A₀ │ convert A₁   │ convert A₂   │
                    shared memory  load A₁    │ load A₂      │ load A₃      │

promoted_mainloop   tensor cores   A₀·B₀ │ (the other consumer's)  │ A₁·B₁ │
                    CUDA cores           │ acc += scales₀ · A₀·B₀  │       │ acc += scales₁ · A₁·B₁
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.gemm.sm90.config import Config, Operands, Tiled, rows_of
from octile.kernels.gemm.sm90.step_scales import column_scales, load_step_scales
from octile.kernels.gemm.sm90.weights import convert_part, load_part
from octile.kernels.sm90.marks import begin_cluster, begin_narrow, end_cluster, end_narrow
from octile.kernels.sm90.pipeline import (
    Pipeline,
    also_release,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    pingpong_wait,
)
from octile.kernels.sm90.renames import barrier
from octile.kernels.sm90.wgmma import pinned, strips_of, zero_acc, zero_result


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
        _release(pipeline, count, config)
        count += 1
    return _drain(pipeline, count, acc, GROUP, config)


@gluon.jit
def register_mainloop(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """Convert 8-bit or 4-bit weights in registers, each part under the previous one's wgmmas.

    The first step is peeled, because ptxas wants the same wgmmas in flight on both ways into the loop.
    """
    acc = _register_step(pipeline, count, operands, _zero_fragments(operands, config), GROUP, config, False)
    for _ in range(work.step + 1, work.step_end):
        count += 1
        acc = _register_step(pipeline, count, operands, acc, GROUP, config, True)
    return _in_units(_drain(pipeline, count, acc, GROUP, config), operands)


@gluon.jit
def _register_step(
    pipeline: Pipeline,
    count: gl.tensor,
    operands: Operands,
    acc: gl.tuple,
    GROUP: gl.constexpr,
    config: Config,
    ADD: gl.constexpr,
) -> gl.tuple:
    """A part is one band by `part_k`. Two are in registers at once: one in flight, and one being converted."""
    PARTS: gl.constexpr = config.block_k // config.part_k * config.bands
    stage = consumer_wait(pipeline, count)
    (right,) = _right_operand(stage, operands, 0)
    upcoming = _load_nth(stage, operands, 0, GROUP, config)
    for n in gl.static_range(PARTS):
        loaded = upcoming
        if n + 1 < PARTS:
            upcoming = _load_nth(stage, operands, n + 1, GROUP, config)
        left = convert_part(loaded, operands.weights, stage[1].dtype, config)
        part = right.slice(n // config.bands * config.part_k, config.part_k, 1)
        issued = _issue((left,), (part,), operands.right[0], acc[0], ADD or n >= config.bands)
        acc = acc[1:] + (issued,)  # the next band's comes first
        warpgroup_mma_wait(1, (issued,))
        if ADD and n == 0:
            _release(pipeline, count - 1, config)
    return acc


@gluon.jit
def _load_nth(stage: gl.tuple, operands: Operands, N: gl.constexpr, GROUP: gl.constexpr, config: Config) -> gl.tuple:
    TOP: gl.constexpr = (GROUP % config.cooperating * config.bands + N % config.bands) * config.band
    return load_part(stage, operands, TOP, N // config.bands * config.part_k, config.part_k, config)


@gluon.jit
def promoted_mainloop(
    pipeline: Pipeline, count: gl.tensor, operands: Operands, work: WorkTile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """Start each wgmma from zero, then scale its product and add it in fp32 while the other consumer's wgmma runs.

    All else that a step needs is done under its own wgmmas, so that only the additions stand between them. The
    accumulator is held in strips, which leaves out the columns that a narrowed wgmma lacks.
    """
    PIECES: gl.constexpr = len(operands.right)
    FRAGMENTS: gl.constexpr = config.bands * PIECES
    STRIPS: gl.constexpr = operands.right[0].used_rows // config.strip_width  # of a fragment
    zeros = _zero_fragments(operands, config)
    product, acc = zeros[0], (zero_result(config.strip_width),) * (FRAGMENTS * STRIPS)
    scales = load_step_scales(operands.scales, work, work.step, product, PIECES, GROUP, config)
    upcoming = consumer_wait(pipeline, count)
    for step in range(work.step, work.step_end):
        stage, more = upcoming, step + 1 < work.step_end
        of_rows, of_pieces = scales
        added: gl.tuple = ()
        for i in gl.static_range(FRAGMENTS):
            if i % PIECES == 0:
                left = _left_operand(stage, operands, i // PIECES, GROUP, config)
            if config.takes_turns:
                pingpong_wait(GROUP)
            # A false that ptxas cannot see through makes it reuse the last product's registers. Otherwise it spills.
            pending = _issue(left, _right_operand(stage, operands, i % PIECES), operands.right[0], product, step < 0)
            if config.takes_turns:
                pingpong_arrive(GROUP, 2)
            if i == 0:
                _release(pipeline, count - 1, config, step > work.step)
                barrier()  # Triton wants one after an arrival, and would put it in front of the next wgmma
                if more:
                    scales = load_step_scales(operands.scales, work, step + 1, zeros[0], PIECES, GROUP, config)
            factor = of_rows[i // PIECES] * column_scales(of_pieces[i % PIECES], operands.scales, work, product, config)
            if i == FRAGMENTS - 1:
                upcoming = consumer_wait(pipeline, count + 1, more)
            product = warpgroup_mma_wait(0, (pending,))
            terms = strips_of(product.to(gl.float32) * factor, config.strip_width)
            for j in gl.static_range(STRIPS):
                added += (pinned(acc[i * STRIPS + j] + terms[j]),)
        acc = added
        count += 1
    _release(pipeline, count - 1, config)
    _hand_over(GROUP, config)
    return _in_units(acc, operands)


# --- What the loops share.


@gluon.jit
def _zero_fragments(operands: Operands, config: Config) -> gl.tuple:
    return [zero_acc(piece.rows, piece.descriptor.dtype) for piece in operands.right] * (config.bands)


@gluon.jit
def _left_operand(
    stage: gl.tuple, operands: Operands, BAND: gl.constexpr, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """One band of wgmma's A operand, for a whole step."""
    TOP: gl.constexpr = (GROUP % config.cooperating * config.bands + BAND) * config.band
    if len(operands.weights) > 0:
        loaded = load_part(stage, operands, TOP, 0, config.block_k, config)
        return (convert_part(loaded, operands.weights, stage[1].dtype, config),)
    else:
        return rows_of(operands.left, stage[0], TOP, config.band)


@gluon.jit
def _right_operand(stage: gl.tuple, operands: Operands, PIECE: gl.constexpr) -> gl.tuple:
    return rows_of(operands.right[PIECE], stage[1 + PIECE], 0, operands.right[PIECE].rows)


@gluon.jit
def _issue(left: gl.tuple, right: gl.tuple, piece: Tiled, fragment: gl.tensor, add: gl.tensor) -> gl.tensor:
    if piece.used_rows < piece.rows:
        begin_narrow(piece.used_rows)
    for i in gl.static_range(len(right)):
        fragment = warpgroup_mma(left[i], right[i].permute((1, 0)), fragment, use_acc=i > 0 or add, is_async=True)
    if piece.used_rows < piece.rows:
        end_narrow()
    return fragment


@gluon.jit
def _issue_step(
    stage: gl.tuple, operands: Operands, acc: gl.tuple, GROUP: gl.constexpr, config: Config, ADD: gl.constexpr
) -> gl.tuple:
    PIECES: gl.constexpr = len(operands.right)
    issued: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        left = _left_operand(stage, operands, i // PIECES, GROUP, config)
        issued += (_issue(left, _right_operand(stage, operands, i % PIECES), operands.right[i % PIECES], acc[i], ADD),)
    return issued


@gluon.jit
def _release(pipeline: Pipeline, count: gl.tensor, config: Config, pred: gl.tensor = True) -> None:
    consumer_release(pipeline, count, pred)
    if config.cluster > 1:  # the other CTA's producer fills this stage too
        begin_cluster()
        also_release(pipeline, count, pred)
        end_cluster()


@gluon.jit
def _hand_over(GROUP: gl.constexpr, config: Config) -> None:
    """Under ping-pong, start the other consumer's main loop, which then overlaps this one's epilogue."""
    if config.consumers > config.cooperating:
        pingpong_arrive(GROUP, 2)


@gluon.jit
def _drain(pipeline: Pipeline, count: gl.tensor, acc: gl.tuple, GROUP: gl.constexpr, config: Config) -> gl.tuple:
    """Wait for a tile's last wgmmas, and release their stage."""
    _hand_over(GROUP, config)
    acc = [warpgroup_mma_wait(0, (fragment,)) for fragment in acc]
    _release(pipeline, count, config)
    return acc


@gluon.jit
def _in_units(acc: gl.tuple, operands: Operands) -> gl.tuple:
    """Make up the power of two that converted weights may lack."""
    UNIT: gl.constexpr = operands.weights.unit if len(operands.weights) > 0 else 1
    return acc if UNIT == 1 else [fragment * UNIT for fragment in acc]
