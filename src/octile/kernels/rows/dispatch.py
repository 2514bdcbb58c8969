"""The row kernel's name and arguments."""

from functools import cache, lru_cache
from typing import Any

import torch

from octile.kernels.parts import activations
from octile.kernels.parts.overlap import FEW_PROGRAMS
from octile.kernels.parts.quant import quant_name, quantizer_of
from octile.kernels.parts.strided import VECTOR_BYTES, Strided
from octile.kernels.portable.rows.kernel import Operands, rows_kernel
from octile.kernels.portable.rows.meeting import MOST_SECTIONS, empty_board
from octile.kernels.portable.rows.tiles import Config, Grid
from octile.kernels.portable.rows.tiling import SECTION, Shape, choose_sections, choose_tiles
from octile.kernels.rows.arguments import RowsArgs
from octile.operands.scale_grid import count_blocks
from octile.runtime.arguments import Aligned, Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch, short_name
from octile.runtime.plans.slots import fixed, smaller

_STATIC_GROUP = 128  # under a static scale nothing ties a row together, so it is dealt out in runs of this many
_RESIDENT = 2  # programs on each processor, when they meet; a cap on their registers makes sure that they fit
_PROCESSOR_REGISTERS = 1 << 16


def prepare(args: RowsArgs, gpu: Gpu) -> Launch:
    (batch, rows), width = args.out.shape[:2], fixed(args.out.shape[2])
    group = max(min(_group(args), width), 1)
    vector = _vector(args, group)
    shape = Shape(group, max(count_blocks(width, group), 1), args.norm is not None, _held_itemsize(args, vector))
    plan = _choose(_features(args), shape, gpu)
    config = plan.config
    if config.cut:
        group = SECTION

    row_blocks, sections = (
        count_blocks(rows, config.rows),
        max(count_blocks(width, group * config.groups * config.bands), 1),
    )
    programs = items = batch * row_blocks * sections
    board = None
    if plan.cooperative:
        programs, board = (
            smaller(items, _RESIDENT * gpu.sms // sections * sections),
            empty_board(items, args.x),
        )
    sizes = Int64(rows), Aligned(width, vector), Aligned(group, vector)
    grid = Grid(*sizes, row_blocks, Const(1) if sections == 1 else sections, items)
    return Launch(plan, programs, (_operands(args, vector, board), grid))


def _group(args: RowsArgs) -> int:
    if args.quant is not None and args.quant.static and args.norm is None:
        return _STATIC_GROUP
    return (args.quant and args.quant.group) or args.out.shape[2]


def _held_itemsize(args: RowsArgs, vector: int) -> int:
    """Values that were loaded together share registers until something is done to them."""
    untouched = args.norm is None and args.activation is None and (args.quant and args.quant.smooth) is None
    return args.x.itemsize if untouched and vector > 1 else torch.float32.itemsize


def _features(args: RowsArgs) -> tuple[str, ...]:
    steps = {"residual": args.residual is not None, "keep": args.keep is not None}
    if args.activation is not None:
        steps[args.activation.name] = True
    quant = () if args.quant is None else (quant_name(args.quant), short_name(args.out.dtype))
    return args.operation, "portable", short_name(args.x.dtype), *(name for name, on in steps.items() if on), *quant


@lru_cache(maxsize=4096)
def _choose(features: tuple[str, ...], shape: Shape, gpu: Gpu) -> Kernel:
    config = choose_tiles(shape, gpu.warp_size)
    can_meet = gpu.platform == "cuda" and gpu.sms >= MOST_SECTIONS.value
    sections = choose_sections(shape, gpu.warp_size) if can_meet and not config.held else None
    return _plan(features, sections or config._replace(pdl=gpu.arch == 90), meets=sections is not None)


@cache
def _plan(features: tuple[str, ...], config: Config, meets: bool) -> Kernel:
    tile = f"{config.rows}x{config.bands * config.groups * config.chunks * config.columns}"
    name = "_".join((*features, tile + "_sections" * meets + "_reread" * (not config.held)))
    registers = _PROCESSOR_REGISTERS // _RESIDENT // (32 * config.warps) if meets else None
    return Kernel(
        name,
        rows_kernel,
        config,
        config.warps,
        registers=registers,
        pdl=config.pdl,
        pdl_up_to=FEW_PROGRAMS,
        cooperative=meets,
    )


def _spread(args: RowsArgs) -> int:
    return 2 if args.activation is not None and args.activation.name == "swiglu" else 1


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


def _operands(args: RowsArgs, vector: int, board: torch.Tensor | None) -> Operands:
    weight, bias, eps, centered = args.norm or (None, None, None, False)
    x = _strided(args.x, vector * _spread(args))
    others = (_strided(each, vector) for each in (args.residual, args.sum, weight, bias, args.keep, args.out))
    quantizer = quantizer_of(args.quant, args.out.dtype)
    if quantizer is not None and quantizer.smoothed.value and _holds_vectors(quantizer.smooth, vector):
        quantizer = quantizer._replace(smooth=_aligned(quantizer.smooth, vector))
    activation = args.activation and Const(args.activation.kernel or activations.BY_NAME[args.activation.name])
    return Operands._make((x, *others, board, eps, quantizer, Const(centered), activation, Const(_spread(args))))
