"""The encoder kernel's P·V. An 8-bit V is widened to fp16, which holds every code exactly and spares P 8 bits' error.

Where the caller asks for 8-bit probabilities they are rounded so, and still multiplied as fp16. TensorRT's integer sums
come out the same, since fp32 holds them exactly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.boxes import allocate_matrices
from octile.kernels.hopper.ring import Ring
from octile.kernels.parts.attention.scales import Scale, of_keys
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.rounding import ROUNDER, widened


@gluon.jit
def wide_buffers(ring: Ring, scale: Scale) -> gl.tuple:
    """Empty for a 16-bit V. fp16 has no range for codes times their token's scale."""
    if ring.buffers[0].dtype.primitive_bitwidth == 16:
        return ()
    else:
        dtype: gl.constexpr = gl.bfloat16 if len(scale) > 0 and scale.by_token else gl.float16
        return [allocate_matrices(dtype, 1, codes.shape[1], codes.shape[2]).index(0) for codes in ring.buffers]


@gluon.jit
def widen_into(wide: gl.tuple, chunks: gl.tuple, scale: Scale, tile: Tile, key: gl.tensor) -> None:
    for i in gl.static_range(len(wide)):
        _widen_chunk(wide[i], chunks[i], scale, tile, key)


@gluon.jit
def _widen_chunk(wide: gl.tensor, codes: gl.tensor, scale: Scale, tile: Tile, key: gl.tensor) -> None:
    THREADS: gl.constexpr = codes.shape[1] // 16
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [32 // THREADS, THREADS], [4, 1], [1, 0])
    values = widened(codes.load(layout), gl.float16, True)
    if len(scale) > 0 and scale.by_token:
        keys = gl.arange(0, codes.shape[0], gl.SliceLayout(1, layout))
        values = values.to(gl.float32) * of_keys(scale, tile, key, keys[:, None])
    wide.store(values.to(wide.dtype))


@gluon.jit
def as_int8_codes(weights: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.fma(weights, factors, ROUNDER) - ROUNDER, 127.0)
