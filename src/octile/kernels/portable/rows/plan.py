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
from octile.operands.rows_call import RowsCall
from octile.operands.scale_grid import count_blocks
from octile.runtime.arguments import Aligned, Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan, short_name

_STATIC_GROUP = 128  # under a static scale nothing ties a row together, so it is dealt out in runs of this many
_RESIDENT = 2  # programs on each processor, when they meet; a cap on their registers makes sure that they fit
_PROCESSOR_REGISTERS = 1 << 16


def prepare(call: RowsCall, gpu: Gpu) -> Launch:
    batch, rows, width = call.out.shape
    group = max(min(_group(call), width), 1)
    vector = _vector(call, group)
    shape = Shape(group, max(count_blocks(width, group), 1), call.norm is not None, _held_itemsize(call, vector))
    plan = _choose(_features(call), shape, gpu)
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
            min(items, _RESIDENT * gpu.processors // sections * sections),
            empty_board(items, call.x.device),
        )
    sizes = Int64(rows), Aligned(width, vector), Aligned(group, vector)
    grid = Grid(*sizes, row_blocks, Const(1) if sections == 1 else sections, items)
    return Launch(plan, programs, (_operands(call, vector, board), grid))


def _group(call: RowsCall) -> int:
    if call.quant is not None and call.quant.static and call.norm is None:
        return _STATIC_GROUP
    return (call.quant and call.quant.group) or call.out.shape[2]


def _held_itemsize(call: RowsCall, vector: int) -> int:
    """Values that were loaded together share registers until something is done to them."""
    untouched = call.norm is None and call.activation is None and (call.quant and call.quant.smooth) is None
    return call.x.itemsize if untouched and vector > 1 else torch.float32.itemsize


def _features(call: RowsCall) -> tuple[str, ...]:
    steps = {"residual": call.residual is not None, "keep": call.keep is not None}
    if call.activation is not None:
        steps[call.activation.name] = True
    quant = () if call.quant is None else (quant_name(call.quant), short_name(call.out.dtype))
    return call.operation, "portable", short_name(call.x.dtype), *(name for name, on in steps.items() if on), *quant


@lru_cache(maxsize=4096)
def _choose(features: tuple[str, ...], shape: Shape, gpu: Gpu) -> Plan:
    config = choose_tiles(shape, gpu.warp_size)
    can_meet = gpu.platform == "cuda" and gpu.processors >= MOST_SECTIONS.value
    sections = choose_sections(shape, gpu.warp_size) if can_meet and not config.held else None
    return _plan(features, sections or config._replace(starts_early=gpu.arch == 90), meets=sections is not None)


@cache
def _plan(features: tuple[str, ...], config: Config, meets: bool) -> Plan:
    tile = f"{config.rows}x{config.bands * config.groups * config.chunks * config.columns}"
    name = "_".join((*features, tile + "_sections" * meets + "_reread" * (not config.held)))
    registers = _PROCESSOR_REGISTERS // _RESIDENT // (32 * config.warps) if meets else None
    return Plan(
        name,
        rows_kernel,
        config,
        config.warps,
        registers=registers,
        starts_early=config.starts_early,
        early_up_to=FEW_PROGRAMS,
        cooperative=meets,
    )


def _spread(call: RowsCall) -> int:
    return 2 if call.activation is not None and call.activation.name == "swiglu" else 1


def _vector(call: RowsCall, group: int) -> int:
    """How many columns of the result a thread takes at a time: 16 bytes of the widest tensor, or else 1.

    No tensor is promised more alignment than that, or Triton would give each its own layout and convert between them.
    """
    others = [tensor for tensor in (call.residual, call.keep, call.out) if tensor is not None]
    vector = VECTOR_BYTES // max(call.x.itemsize * _spread(call), *(tensor.itemsize for tensor in others))
    if call.norm is not None:
        others += [tensor for tensor in (call.sum, call.norm.weight, call.norm.bias) if tensor is not None]
    fits = _holds_vectors(call.x, vector * _spread(call)) and all(_holds_vectors(each, vector) for each in others)
    return vector if fits and group % vector == 0 else 1


def _holds_vectors(tensor: torch.Tensor, vector: int) -> bool:
    *strides, last = tensor.stride()
    offsets = tensor.data_ptr() // tensor.itemsize | tensor.shape[-1]
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride if size > 1 else 0
    return last == 1 and offsets % vector == 0


def _aligned(tensor: torch.Tensor, vector: int) -> Aligned:
    return Aligned(tensor, min(vector * tensor.itemsize, VECTOR_BYTES))


def _strided(tensor: torch.Tensor | None, vector: int) -> Strided | None:
    """A `[batch, rows, width]` tensor, or a `[width]` one that every row shares."""
    if tensor is None:
        return None
    *strides, last = tensor.stride()
    outer: list[Any] = [Aligned(Int64(stride), vector) for stride in strides] or [Const(0), Const(0)]
    return Strided(_aligned(tensor, vector), outer[0], Const(0), outer[1], Const(1) if last == 1 else Int64(last))


def _operands(call: RowsCall, vector: int, board: torch.Tensor | None) -> Operands:
    weight, bias, eps, centered = call.norm or (None, None, None, False)
    x = _strided(call.x, vector * _spread(call))
    others = (_strided(each, vector) for each in (call.residual, call.sum, weight, bias, call.keep, call.out))
    quantizer = quantizer_of(call.quant, call.out.dtype)
    if quantizer is not None and quantizer.smoothed.value and _holds_vectors(quantizer.smooth, vector):
        quantizer = quantizer._replace(smooth=_aligned(quantizer.smooth, vector))
    activation = call.activation and Const(call.activation.kernel or activations.BY_NAME[call.activation.name])
    return Operands._make((x, *others, board, eps, quantizer, Const(centered), activation, Const(_spread(call))))
