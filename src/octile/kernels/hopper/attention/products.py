"""Attention's two matrix products, chunk by chunk of the head. Both are only issued: the caller waits for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from octile.kernels.hopper.attention.shared import Channels, Config
from octile.kernels.hopper.attention.weights import as_operand
from octile.kernels.hopper.fragments import (
    ROWS,
    column_numbers,
    operand_layout,
    result_layout,
    row_numbers,
    times_rows,
    zero_sums,
)
from octile.kernels.hopper.renames import barrier
from octile.kernels.hopper.ring import acquire, release
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.attention.variant import Variant, hook_query


@gluon.jit
def take_queries(
    channels: Channels, count: gl.tensor, variant: Variant, tile: Tile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """A tile's Q. The first chunks move to registers, which spares shared memory a read of them at every step."""
    buffers = acquire(channels.q[GROUP], count)
    if variant.query is not None:
        _hook_in_place(buffers[0], variant, tile, tile.row + GROUP * ROWS, config.dim)
    layout: gl.constexpr = operand_layout(config.block_n, buffers[0].dtype.primitive_bitwidth)
    q: gl.tuple = ()
    for i in gl.static_range(len(buffers)):
        q += (buffers[i].load(layout) if i < config.held_chunks else buffers[i],)
    if config.held_chunks > 0:
        fence_async_shared()  # a barrier alone lets TMA overwrite the buffer under loads that are still queued
    if config.held_chunks == len(buffers):
        release(channels.q[GROUP], count)
    return q


@gluon.jit
def _hook_in_place(buffer: gl.tensor, variant: Variant, tile: Tile, row: gl.tensor, DIM: gl.constexpr) -> None:
    q = buffer.load(result_layout(buffer.shape[1]))
    buffer.store(hook_query(q, variant, tile, row + row_numbers(q), column_numbers(q), DIM))
    fence_async_shared()
    barrier()


@gluon.jit
def issue_scores(q: gl.tuple, k: gl.tuple) -> gl.tensor:
    scores = zero_sums(k[0].shape[0], k[0].dtype)
    for i in gl.static_range(len(k)):
        scores = warpgroup_mma(q[i], k[i].permute((1, 0)), scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def zero_output(channels: Channels, config: Config) -> gl.tuple:
    return [zero_sums(v.shape[1 if config.column_major_v else 2], v.dtype) for v in channels.v.buffers]


@gluon.jit
def issue_output(weights: gl.tensor, v: gl.tuple, acc: gl.tuple, add: gl.tensor, config: Config) -> gl.tuple:
    issued: gl.tuple = ()
    for i in gl.static_range(len(v)):
        p = as_operand(weights, v[i].dtype, acc[i].shape[1])
        values = v[i].permute((1, 0)) if config.column_major_v else v[i]
        issued += (warpgroup_mma(p, values, acc[i], use_acc=add, is_async=True),)
    return issued


@gluon.jit
def promote(acc: gl.tuple, shrink: gl.tensor, sums: gl.tuple) -> gl.tuple:
    """Tensor cores keep about 14 bits of an fp8 sum, so each block's is added to the output in true fp32."""
    added: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        added += (times_rows(acc[i], shrink) + sums[i],)
    return added
