"""The kernel before `grouped_gemm`'s own. Its first CTA lists the groups' tiles, and any others clear the gaps."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.pdl import FEW_CTAS, pdl_wait
from octile.kernels.common.sequences import Spans, in_sequence, span_of
from octile.kernels.common.strided import Matrix, elements, matrix
from octile.kernels.moe.arguments import GroupedArgs
from octile.kernels.moe.scheduler import TileList, list_tiles
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import decide

_FEWEST_GROUPS = 64  # smaller numbers share a kernel


class Config(NamedTuple):
    groups: int  # a power of two, and no fewer than there are
    pdl: bool
    rows: int = 32  # that a CTA clears
    columns: int = 256  # at a time


@triton.jit
def _fill(target: Matrix, rows: tl.tensor, chosen: tl.tensor, value: tl.tensor, config: Config) -> None:
    values = tl.zeros([config.rows, config.columns], tl.float32) + value
    for first in range(0, target.columns, config.columns):
        pointers, inside = elements(target, 0 * rows, rows, first + tl.arange(0, config.columns)[None, :])
        tl.store(pointers, values.to(target.pointer.dtype.element_ty), inside & chosen)


@triton.jit
def list_groups_kernel(
    spans: Spans, count: int, tiles: TileList, out: Matrix, scales: Matrix, zero_scale: float, config: Config
) -> None:
    if config.pdl:
        pdl_wait()
    if tl.program_id(0) == 0:
        groups = tl.arange(0, config.groups)
        starts, lengths = span_of(spans, tl.minimum(groups, count - 1), True)
        list_tiles(tiles, starts, tl.where(groups < count, lengths, 0))
    elif out is not None:
        rows = (tl.program_id(0) - 1) * config.rows + tl.arange(0, config.rows)[:, None]
        in_gap = (rows < out.rows) & ~in_sequence(spans, count, 0, rows, True)
        if tl.max(in_gap.to(tl.int32)) > 0:
            _fill(out, rows, in_gap, 0.0, config)
            if scales is not None:
                _fill(scales, rows, in_gap, zero_scale, config)


def padded_groups(count: int) -> int:
    """The length of a vector that has a number for each of so many groups or experts."""
    return decide(_padded, count)


def _padded(count: int) -> int:
    return max(triton.next_power_of_2(count), _FEWEST_GROUPS)


@cache
def _kernel_for(config: Config) -> Kernel:
    return Kernel("list_groups", list_groups_kernel, config, warps=4, pdl=config.pdl, pdl_up_to=FEW_CTAS, helper=True)


def prepare(args: GroupedArgs, spans: Spans, tiles: TileList, gpu: Gpu) -> Launch:
    count, out, quant = args.gemm.sizes[0], args.gemm.out, args.gemm.quant
    kernel = _kernel_for(Config(padded_groups(count), gpu.arch == 90))
    if not args.clears:
        return Launch(kernel, 1, (spans, count, tiles, None, None, None))
    scales: tuple[Matrix | None, float | None] = None, None
    if quant is not None and not quant.static:
        scales = matrix(quant.scale, None), torch.finfo(quant.scale.dtype).tiny
    programs = 1 + triton.cdiv(out.shape[1], kernel.config.rows)
    return Launch(kernel, programs, (spans, count, tiles, matrix(out, None), *scales))
