"""Attention's two wgmmas, Q·K and P·V, chunk by chunk of the head. Both are only issued: the caller waits for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from octile.kernels.attention.fwd_sm90.config import Config, Pipelines
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.score_mods import ScoreMods, Variant, hook_query
from octile.kernels.sm90.pipeline import consumer_release, consumer_wait
from octile.kernels.sm90.renames import RELEASE, barrier
from octile.kernels.sm90.wgmma import (
    ROWS,
    column_numbers,
    hadamard_chunks,
    operand_layout,
    result_layout,
    row_numbers,
    times_rows,
    zero_acc,
)


@gluon.jit
def take_queries(
    pipelines: Pipelines, count: gl.tensor, mods: ScoreMods, tile: Tile, GROUP: gl.constexpr, config: Config
) -> gl.tuple:
    """Wait for a tile's Q, and return its chunks. The first `held_chunks` move to registers, to be read only once."""
    buffers = consumer_wait(pipelines.q[GROUP], count)
    if mods.variant.query is not None:
        _hook_in_place(buffers[0], mods.variant, tile, tile.row + GROUP * ROWS, config.dim)
    if len(mods.hadamard) > 0:
        _hadamard_in_place(buffers, mods.hadamard.dim)
    layout: gl.constexpr = operand_layout(config.block_n, buffers[0].dtype.primitive_bitwidth)
    q: gl.tuple = ()
    for i in gl.static_range(len(buffers)):
        q += (buffers[i].load(layout) if i < config.held_chunks else buffers[i],)
    if config.held_chunks > 0:
        fence_async_shared()  # a barrier alone lets TMA overwrite the buffer under loads that are still queued
    if config.held_chunks == len(buffers):
        consumer_release(pipelines.q[GROUP], count)
    return q


@gluon.jit
def _hook_in_place(buffer: gl.tensor, variant: Variant, tile: Tile, row: gl.tensor, DIM: gl.constexpr) -> None:
    q = buffer.load(result_layout(buffer.shape[1]))
    buffer.store(hook_query(q, variant, tile, row + row_numbers(q), column_numbers(q), DIM))
    fence_async_shared()
    barrier()


@gluon.jit
def _hadamard_in_place(buffers: gl.tuple, DIM: gl.constexpr) -> None:
    """Transform Q a few rows at a time, because the previous tile's `acc` still takes most of the registers."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    for row in gl.static_range(0, ROWS, 16):
        bands = [buffer.slice(row, 16) for buffer in buffers]
        q = hadamard_chunks([band.load(layout).to(gl.float32) for band in bands], DIM)
        for i in gl.static_range(len(bands)):
            bands[i].store(q[i].to(bands[i].dtype))
    fence_async_shared()
    barrier()


@gluon.jit
def issue_qk(q: gl.tuple, k: gl.tuple) -> gl.tensor:
    scores = zero_acc(k[0].shape[0], k[0].dtype)
    for i in gl.static_range(len(k)):
        scores = warpgroup_mma(q[i], k[i].permute((1, 0)), scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def zero_output(pipelines: Pipelines, config: Config) -> gl.tuple:
    return [zero_acc(v.shape[1 if config.column_major_v else 2], v.dtype) for v in pipelines.v.buffers]


@gluon.jit
def issue_pv(p: gl.tensor, v: gl.tuple, acc: gl.tuple, add: gl.tensor, config: Config) -> gl.tuple:
    issued: gl.tuple = ()
    for i in gl.static_range(len(v)):
        operand = as_operand(p, v[i].dtype, acc[i].shape[1])
        values = v[i].permute((1, 0)) if config.column_major_v else v[i]
        issued += (warpgroup_mma(operand, values, acc[i], use_acc=add, is_async=True),)
    return issued


@gluon.jit
def promote(acc: gl.tuple, acc_scale: gl.tensor, pv: gl.tuple) -> gl.tuple:
    """`acc · acc_scale + pv` in true fp32.

    Tensor cores keep only about 14 bits of an fp8 sum, so each block's is promoted.
    """
    added: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        added += (times_rows(acc[i], acc_scale) + pv[i],)
    return added


# --- P, rounded to V's dtype, is carried round the loop to the next step's P·V.
#
# Triton carries 8-bit values one to a register and packs them again each time, which spills. Triton 3.8 does the same
# to 16-bit ones, as does 3.6 if they are used after the loop, and 3.9 rounds them late. So P travels as whole registers
# that `pack_p` has packed.

_PAIR_BY_HAND = gl.constexpr(RELEASE >= (3, 7))


@gluon.constexpr_function
def _four_to_fp8(dtype: gl.dtype) -> str:
    convert = f"cvt.rn.satfinite.{'e5m2' if dtype.is_fp8e5() else 'e4m3'}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@gluon.jit
def pack_p(x: gl.tensor, dtype: gl.constexpr, OUTLIVES_LOOP: gl.constexpr = False) -> gl.tensor:
    """Round P to V's dtype, packed into 32-bit registers where Triton would not keep it so."""
    if dtype.is_fp8():
        # An operand's register holds four neighbours. These are two pairs 8 apart, and `transposed` orders V to match.
        even, odd = x.reshape([x.shape[0], x.shape[1] // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).split()
        first, third = even.split()
        second, fourth = odd.split()
        return gl.inline_asm_elementwise(
            _four_to_fp8(dtype), "=r,r,r,r,r", [first, second, third, fourth], gl.uint32, True, 1
        )
    elif _PAIR_BY_HAND or OUTLIVES_LOOP:
        low, high = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        PAIR: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
        return gl.inline_asm_elementwise(PAIR, "=r,r,r", [high, low], gl.uint32, True, 1)
    else:
        return x.to(dtype)


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, RESULT_WIDTH: gl.constexpr) -> gl.tensor:
    """View what `pack_p` made as wgmma's A operand. No value moves."""
    layout: gl.constexpr = operand_layout(RESULT_WIDTH, dtype.primitive_bitwidth)
    if dtype.is_fp8():
        pairs = gl.join(x, x)
        fours = gl.convert_layout(
            gl.join(pairs, pairs).reshape([x.shape[0], 16 * x.shape[1]]), layout, assert_trivial=True
        )
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fours], gl.int8, True, 4).to(
            dtype, bitcast=True
        )
    else:
        if x.dtype.is_uint32():
            x = gl.join(x, x >> 16).reshape([x.shape[0], 2 * x.shape[1]]).to(gl.uint16).to(dtype, bitcast=True)
        return gl.convert_layout(x, layout, assert_trivial=True)
