"""The host side of the row kernel: its tile choice, name and arguments."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from octile.kernels.common.activations import function_of, gating_of
from octile.kernels.common.pdl import FEW_CTAS
from octile.kernels.common.quant import quant_name, quantizer_of
from octile.kernels.common.strided import VECTOR_BYTES, Strided
from octile.kernels.rows.arguments import RowsArgs
from octile.kernels.rows.kernel import MOST_SECTIONS, Config, Grid, Operands, empty_workspace, rows_kernel
from octile.operands.scale_grid import count_blocks
from octile.runtime.arguments import Aligned, Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch, short_name
from octile.runtime.plans.slots import fixed, smaller

# --- The choice of tiles. It never sees the number of rows, so a row's result does not depend on that.

_PER_THREAD = 8  # elements of each piece: one 16-byte load of 16-bit values
_PIECES = 4  # that a thread should have in flight
_LEAST_COLUMNS = 64  # a cache line of 16-bit values
_LEAST_THREADS, _MOST_THREADS = 128, 512  # the most leaves each thread 128 registers
_MOST_HELD_BYTES = 256  # half of those registers
SECTION = 16384  # columns of a wider row that each of its CTAs holds
_SECTION_THREADS = 256  # so that an SM has two, and one loads while the other waits


class Shape(NamedTuple):
    """What a tiling depends on."""

    group: int  # columns in each
    groups: int  # in a row
    whole_rows: bool  # a norm needs them in one CTA
    held_itemsize: int  # 2 if 16-bit values go unchanged to be encoded, and otherwise 4


def _cut(size: int, parts: int, least: int, most: int) -> tuple[int, int]:
    """A power of two, and how many of it cover `size`: up to `parts`, or twice that if it saves padding."""
    coarse = next_power_of_2(cdiv(size, parts))
    blocks = (min(max(block, least), most) for block in (coarse, coarse // 2))
    block = min(blocks, key=lambda block: cdiv(size, block) * block)
    return block, cdiv(size, block)


def choose_tiles(shape: Shape, warp_size: int) -> Config:
    """Hold a tile in registers if it fits. A loop has only one piece in flight, so its pieces are larger."""
    config = _tiles(shape, _MOST_THREADS * _PER_THREAD, warp_size)
    if config.bands * config.chunks * _PER_THREAD * shape.held_itemsize <= _MOST_HELD_BYTES:
        return config
    return _tiles(shape, 2 * _MOST_THREADS * _PER_THREAD, warp_size)._replace(held=False)


def choose_sections(shape: Shape, warp_size: int) -> Config | None:
    """Tiles that each hold a section of a row, unless its groups are wider than that."""
    cut = shape.groups == 1
    if shape.group > SECTION and not cut:
        return None
    group = SECTION if cut else shape.group
    section = Shape(group, SECTION // next_power_of_2(group), True, shape.held_itemsize)
    return _tiles(section, _SECTION_THREADS * _PER_THREAD, warp_size)._replace(cut=cut)


def _tiles(shape: Shape, largest_piece: int, warp_size: int) -> Config:
    columns, chunks = _cut(shape.group, _PIECES, min(next_power_of_2(shape.group), _LEAST_COLUMNS), largest_piece)
    if shape.whole_rows:
        groups, bands = _cut(shape.groups, max(_PIECES // chunks, 1), 1, largest_piece // columns)
    else:  # other CTAs take the other bands
        groups, bands = _cut(shape.groups, _PIECES, 1, max(_LEAST_THREADS * _PER_THREAD // columns, 1))[0], 1
    threads = min(max(groups * columns // _PER_THREAD, _LEAST_THREADS), _MOST_THREADS)
    rows = max(threads * _PER_THREAD // (groups * columns), 1) * max(_PIECES // (bands * chunks), 1)
    return Config(rows, groups, columns, chunks, bands, held=True, warps=threads // warp_size)


# --- The kernel's name and arguments.

_STATIC_GROUP = 128  # under a static scale nothing ties a row together, so it is dealt out in runs of this many
_RESIDENT = 2  # CTAs on each SM, in a cooperative launch; a cap on their registers makes sure that they fit
_SM_REGISTERS = 1 << 16


def prepare(args: RowsArgs, gpu: Gpu) -> Launch:
    (batch, rows), width = args.out.shape[:2], fixed(args.out.shape[2])
    group = max(min(_group(args), width), 1)
    vector = _vector(args, group)
    shape = Shape(group, max(count_blocks(width, group), 1), args.norm is not None, _held_itemsize(args, vector))
    kernel = _choose(_features(args), shape, gpu)
    config = kernel.config
    if config.cut:
        group = SECTION

    row_blocks, sections = (
        count_blocks(rows, config.rows),
        max(count_blocks(width, group * config.groups * config.bands), 1),
    )
    programs = items = batch * row_blocks * sections
    workspace = None
    if kernel.cooperative:
        programs, workspace = (
            smaller(items, _RESIDENT * gpu.sms // sections * sections),
            empty_workspace(items, args.x),
        )
    sizes = Int64(rows), Aligned(width, vector), Aligned(group, vector)
    grid = Grid(*sizes, row_blocks, Const(1) if sections == 1 else sections, items)
    return Launch(kernel, programs, (_operands(args, vector, workspace), grid))


def _group(args: RowsArgs) -> int:
    if args.quant is not None and args.quant.static and args.norm is None:
        return _STATIC_GROUP
    return (args.quant and args.quant.group) or args.out.shape[2]


def _held_itemsize(args: RowsArgs, vector: int) -> int:
    """The bytes of register that each held value takes. 16-bit values stay packed until something is done to them."""
    untouched = args.norm is None and args.activation is None and (args.quant and args.quant.smooth) is None
    return args.x.itemsize if untouched and vector > 1 else torch.float32.itemsize


def _features(args: RowsArgs) -> tuple[str, ...]:
    steps = {"residual": args.residual is not None, "keep": args.keep is not None}
    if args.activation is not None:
        steps[args.activation.label] = True
    quant = () if args.quant is None else (quant_name(args.quant), short_name(args.out.dtype))
    return args.operation, "portable", short_name(args.x.dtype), *(name for name, on in steps.items() if on), *quant


@lru_cache(maxsize=4096)
def _choose(features: tuple[str, ...], shape: Shape, gpu: Gpu) -> Kernel:
    config = choose_tiles(shape, gpu.warp_size)
    can_cooperate = gpu.platform == "cuda" and gpu.sms >= MOST_SECTIONS.value
    sections = choose_sections(shape, gpu.warp_size) if can_cooperate and not config.held else None
    return _kernel_for(features, sections or config._replace(pdl=gpu.arch == 90), cooperative=sections is not None)


@cache
def _kernel_for(features: tuple[str, ...], config: Config, cooperative: bool) -> Kernel:
    tile = f"{config.rows}x{config.bands * config.groups * config.chunks * config.columns}"
    name = "_".join((*features, tile + "_sections" * cooperative + "_reread" * (not config.held)))
    registers = _SM_REGISTERS // _RESIDENT // (32 * config.warps) if cooperative else None
    return Kernel(
        name,
        rows_kernel,
        config,
        config.warps,
        registers=registers,
        pdl=config.pdl,
        pdl_up_to=FEW_CTAS,
        cooperative=cooperative,
    )


def _spread(args: RowsArgs) -> int:
    gate = args.activation and args.activation.gate
    return 2 if gate and gate.interleaved else 1


def _inputs(args: RowsArgs) -> tuple[torch.Tensor, torch.Tensor | None]:
    """x, or its gates and its ups if those are its two halves."""
    gate = args.activation and args.activation.gate
    if not gate or gate.interleaved:
        return args.x, None
    gates, ups = args.x.unflatten(2, (2, args.out.shape[2])).unbind(2)
    return gates, ups


def _vector(args: RowsArgs, group: int) -> int:
    """How many columns of the result a thread takes at a time: 16 bytes of the widest tensor, or else 1.

    No tensor is promised more alignment than that, or Triton would give each its own layout and convert between them.
    """
    others = [tensor for tensor in (args.residual, args.keep, args.out) if tensor is not None]
    vector = VECTOR_BYTES // max(args.x.itemsize * _spread(args), *(tensor.itemsize for tensor in others))
    if args.norm is not None:
        others += [tensor for tensor in (args.sum, args.norm.weight, args.norm.bias) if tensor is not None]
    fits = _holds_vectors(args.x, vector * _spread(args)) and all(_holds_vectors(each, vector) for each in others)
    return vector if fits and group % vector == 0 else 1


def _holds_vectors(tensor: torch.Tensor, vector: int) -> bool:
    *strides, last = tensor.stride()
    offsets = tensor.shape[-1]
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride if size > 1 else 0
    return last == 1 and offsets % vector == 0 and tensor.data_ptr() % (vector * tensor.itemsize) == 0


def _aligned(tensor: torch.Tensor, vector: int) -> Aligned:
    return Aligned(tensor, min(vector * tensor.itemsize, VECTOR_BYTES))


def _strided(tensor: torch.Tensor | None, vector: int) -> Strided | None:
    """A `[batch, rows, width]` tensor, or a `[width]` one that every row shares."""
    if tensor is None:
        return None
    *strides, last = tensor.stride()
    outer: list[Any] = [Aligned(Int64(stride), vector) for stride in strides] or [Const(0), Const(0)]
    return Strided(_aligned(tensor, vector), outer[0], Const(0), outer[1], Const(1) if last == 1 else Int64(last))


def _operands(args: RowsArgs, vector: int, workspace: torch.Tensor | None) -> Operands:
    weight, bias, eps, centered = args.norm or (None, None, None, False)
    inputs = (_strided(each, vector * _spread(args) if vector > 1 else 1) for each in _inputs(args))
    others = (_strided(each, vector) for each in (args.residual, args.sum, weight, bias, args.keep, args.out))
    quantizer = quantizer_of(args.quant, args.out.dtype)
    if quantizer is not None and quantizer.smoothed == Const(True) and _holds_vectors(quantizer.smooth, vector):
        quantizer = quantizer._replace(smooth=_aligned(quantizer.smooth, vector))
    options = gating_of(args.activation, run=1), Const(centered), function_of(args.activation), Const(_spread(args))
    return Operands._make((*inputs, *others, workspace, eps, quantizer, *options))
