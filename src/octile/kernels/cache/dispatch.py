"""The cache kernels' names, tiles and arguments."""

from functools import cache
from typing import Any

import torch
import triton

from octile.kernels.cache.arguments import Entries, LatentWriteArgs, RotateArgs, Rotation, WriteArgs
from octile.kernels.cache.kernel import Config, HeadNorm, Indices, Move, Slots, Tables, cache_kernel
from octile.kernels.cache.latent import LatentConfig, NewRows, latent_write_kernel
from octile.kernels.common.arguments import Quantizing
from octile.kernels.common.quant import LARGEST_CODE, Quantizer, quantizer_of
from octile.kernels.common.strided import VECTOR_BYTES, Strided, is_aligned
from octile.operands.scale_grid import count_blocks
from octile.runtime.arguments import Aligned, Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch, short_name
from octile.runtime.plans.slots import fixed

_WARPS = 4
# A thread takes one vector from each half of a 16-bit head. Tiles this small spread a decode step over the whole GPU.
_VALUES_BY_THREAD = 16
_LATENT_RUN = 128  # the most values of a row that a CTA takes, unless a group has more


def prepare_write(args: WriteArgs, gpu: Gpu) -> Launch:
    k, v, rotation = args.k, args.v, args.rotation
    has_q = args.q is not None and args.q.numel() > 0
    dtypes = dict.fromkeys(short_name(x.dtype) for x in (k.x, k.pages, v.pages))
    features: tuple[str, ...] = "write", "portable", *dtypes, _scaling(k), _rotation_name(rotation), "q" * has_q
    features += ("hadamard",) * args.hadamard
    steps = rotation is not None, has_q, True, args.hadamard
    kernel = _choose(features, max(fixed(k.x.shape[2]), fixed(v.x.shape[2])), steps, gpu)
    vector = _vector(k.x, v.x, k.pages, args.q)
    moves: list[Any] = [(), _to_cache(k, vector, kernel), _to_cache(v, vector, kernel)]
    if has_q and args.q is not None and rotation is not None:
        moves[0] = _move(args.q, _heads(args.q, vector), rotation.width, vector, kernel)  # its other values stay put
    slots = Slots(_indices(args.slots), Int64(args.capacity), k.pages.shape[3])
    programs = sum(move.programs for move in moves if move)
    return Launch(kernel, programs, (*moves, slots, _tables(rotation, vector), args.slots.shape[0]))


def prepare_rotate(args: RotateArgs, gpu: Gpu) -> Launch:
    x, out, rotation, weight, eps = args
    features = "rotate", "portable", short_name(x.dtype), _rotation_name(rotation), "norm" * (weight is not None)
    kernel, vector = _choose(features, fixed(x.shape[2]), (True, True, False, False), gpu), _vector(x)
    move = _move(x, _heads(out, vector), x.shape[2], vector, kernel)
    if weight is not None:
        pointer, column = _promised(weight, vector)
        move = move._replace(norm=HeadNorm(Strided(pointer, Const(0), Const(0), Const(0), column), eps, move.dim))
    return Launch(kernel, move.programs, (move, (), (), (), _tables(rotation, vector), x.shape[0]))


def prepare_latent_write(args: LatentWriteArgs, gpu: Gpu) -> Launch:
    latent, rotation, tokens = args.cache, args.rotation, args.slots.shape[0]
    width, scales = fixed(latent.kv.shape[2]), latent.group_scales
    run = min(width, _LATENT_RUN) if scales is None else width // fixed(scales.shape[2])
    static = None if scales is not None else latent.scale
    entries = Entries(args.x, latent.kv[:, None, None], None if scales is None else scales.transpose(1, 2), static)
    if isinstance(static, torch.Tensor):
        entries = entries._replace(static_scale=static.as_strided((1, width), (0, 0)))
    has_q = args.q is not None and args.q.numel() > 0
    dtypes = dict.fromkeys(short_name(x.dtype) for x in (args.x, latent.kv))
    features = "write_latent", "portable", *dtypes, _scaling(entries), _rotation_name(rotation), "q" * has_q
    kernel = _choose_latent(features, fixed(latent.dim), width, run, (rotation is not None, has_q), gpu)
    vector = _vector(args.x, latent.kv, latent.rope, args.q)
    q: Move | tuple[()] = ()
    if has_q and args.q is not None and rotation is not None:
        turning = rotation.last_values(args.q)
        q = _move(turning, _heads(turning, vector), rotation.width, vector, kernel)
    rope: Strided | tuple[()] = ()
    if latent.rope is not None:
        pointer, page, offset, column = _promised(latent.rope, vector)
        rope = Strided(pointer, page, Const(0), offset, column)
    rows = NewRows(
        _to_cache(entries, vector, kernel),
        rope,
        () if rotation is None else _heads(rotation.last_values(args.x), vector),
    )
    slots = Slots(_indices(args.slots), Int64(args.capacity), latent.kv.shape[1])
    programs = count_blocks(tokens, kernel.config.rows) * kernel.config.runs + (q.programs if q else 0)
    return Launch(kernel, programs, (q, rows, slots, _tables(rotation, vector), tokens))


def _rows_each(dim: int, gpu: Gpu) -> int:
    return _WARPS * gpu.warp_size * _VALUES_BY_THREAD // max(triton.next_power_of_2(dim), _VALUES_BY_THREAD)


@cache
def _choose_latent(
    features: tuple[str, ...], dim: int, width: int, run: int, steps: tuple[bool, bool], gpu: Gpu
) -> Kernel:
    """`width` of a row's `dim` values are in `kv`, and the others in `rope`."""
    rows, kv_runs, pdl = _rows_each(run, gpu), count_blocks(width, run), gpu.arch == 90
    runs = kv_runs + count_blocks(dim - width, run)
    config = LatentConfig(rows, dim, run, triton.next_power_of_2(run), kv_runs, runs, *steps, pdl)
    return Kernel("_".join((*filter(None, features), f"{rows}x{dim}")), latent_write_kernel, config, _WARPS, pdl=pdl)


@cache
def _choose(features: tuple[str, ...], dim: int, steps: tuple[bool, bool, bool, bool], gpu: Gpu) -> Kernel:
    rows = _rows_each(dim, gpu)
    name, pdl = "_".join((*filter(None, features), f"{rows}x{dim}")), gpu.arch == 90
    return Kernel(name, cache_kernel, Config(rows, *steps, pdl), _WARPS, pdl=pdl)


def _rotation_name(rotation: Rotation | None) -> str:
    return "" if rotation is None else f"{'pairs' if rotation.interleaved else 'halves'}{rotation.width}"


def _vector(*tensors: torch.Tensor | None) -> int:
    """How many values a thread takes at a time. No tensor is promised more, so that all keep one layout."""
    return VECTOR_BYTES // max(tensor.itemsize for tensor in tensors if tensor is not None)


def _promised(tensor: torch.Tensor, vector: int) -> list[Any]:
    """A tensor's pointer and strides."""
    if not is_aligned(tensor):
        return [tensor, *map(Int64, tensor.stride())]
    vector = min(vector, VECTOR_BYTES // tensor.itemsize)
    outer = (Aligned(Int64(stride), vector) for stride in tensor.stride()[:-1])
    return [Aligned(tensor, vector * tensor.itemsize), *outer, Const(1)]


def _heads(x: torch.Tensor, vector: int) -> Strided:
    pointer, token, head, column = _promised(x, vector)
    return Strided(pointer, Const(0), head, token, column)


def _move(x: torch.Tensor, out: Strided, dim: int, vector: int, kernel: Kernel) -> Move:
    tokens, heads, _ = x.shape
    programs = count_blocks(tokens * heads, kernel.config.rows)
    return Move(_heads(x, vector), out, heads, programs, (), (), Const(dim), Const(""))


def _to_cache(entries: Entries, vector: int, kernel: Kernel) -> Move:
    pointer, page, head, panel, offset, column = _promised(entries.pages, vector)
    _, _, panels, _, width = entries.pages.shape
    out = Strided(pointer, page, head, offset, column, *((panel, Const(width)) if panels > 1 else ()))
    move = _move(entries.x, out, panels * width, vector, kernel)
    return move._replace(scaling=Const(_scaling(entries)), quantizer=_quantizer(entries) or ())


def _scaling(entries: Entries) -> str:
    if isinstance(entries.static_scale, torch.Tensor):
        return "channel" if entries.static_scale.stride(1) else "head"
    return "token" if entries.token_scale is not None else "" if entries.static_scale is None else "all"


def _quantizer(entries: Entries) -> Quantizer | None:
    """The quantizer for new K or V. Its rows are heads, and its columns offsets in a page or, if static, channels."""
    scale, codes = entries.static_scale, entries.pages.dtype
    if entries.token_scale is not None:
        return quantizer_of(Quantizing(entries.token_scale, False, None, None, False), codes)
    if scale is None:
        return None
    head, channel = map(Int64, scale.stride()) if isinstance(scale, torch.Tensor) else (Const(0), Const(0))
    off = Const(False)
    limits = Const(LARGEST_CODE[codes]), Const(0.0)
    return Quantizer(scale, Const(0), head, channel, Const(0), Const(0), off, Const(True), off, *limits)


def _indices(indices: torch.Tensor) -> Indices:
    return Indices(indices, Int64(indices.stride(0)))


def _tables(rotation: Rotation | None, vector: int) -> Tables | tuple[()]:
    if rotation is None:
        return ()
    cos, sin, positions, interleaved = rotation
    promised = (_promised(table, vector // 2 if interleaved else vector) for table in (cos, sin))
    tables = (Strided(pointer, Const(0), Const(0), row, column) for pointer, row, column in promised)
    indices = ((), Const(False)) if positions is None else (_indices(positions), Const(True))
    return Tables._make((*tables, Int64(cos.shape[0] - 1), *indices, Const(cos.shape[1]), Const(interleaved)))
