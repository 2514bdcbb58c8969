"""A stable counting sort of a chunk's assignments by expert, which also lists the tiles of both GEMMs.

Each CTA places a span of the assignments, and needs to know how many each expert has before that span and in all. With
few assignments every CTA counts them all itself, so the sort is one launch. With many, a kernel before it counts each
span once. Each list of tiles has a CTA of its own. No place depends on the order in which CTAs run.

The sort needs nothing from the kernel that quantizes x, and so runs beside it. That one lets the sort start only after
all earlier kernels have ended. The sort waits for it last, so that the GEMM need only wait for the sort.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from octile.kernels.common.types import Pointer
from octile.kernels.moe.arguments import MoeArgs
from octile.kernels.moe.assignments import Assignments, local_experts
from octile.kernels.moe.groups import padded_groups
from octile.kernels.moe.scheduler import TileList, list_tiles
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_ONE_LAUNCH = 1024  # assignments, at most
_MOST_SPANS = 64  # so the table of counts does not grow with the tokens
_PLACED = tl.constexpr(128)  # assignments at a time, each of which is compared with all the others
_COUNTED = tl.constexpr(512)
_COUNTS_AT_ONCE = tl.constexpr(4096)


class Config(NamedTuple):
    bins: int  # a power of two, and no fewer than the local experts
    pdl: bool
    beside_previous: bool


class Order(NamedTuple):
    tokens: Pointer  # [assignments] int32: the token of each sorted row
    rows: Pointer  # [assignments] int32: the sorted row of each assignment, or −1 if it adds nothing


@triton.jit
def _histogram(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)


@triton.jit
def _count(assignments: Assignments, begin: tl.tensor, end: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([BINS], tl.int32)
    for first in range(begin, end, _COUNTED):
        counts += _histogram(local_experts(assignments, first + tl.arange(0, _COUNTED), end), BINS)
    return counts


@triton.jit
def _own_span(assignments: Assignments, span: tl.tensor) -> tl.tuple:
    begin = tl.minimum(tl.program_id(0) * span, assignments.total)
    return begin, tl.minimum(begin + span, assignments.total)


@triton.jit
def count_kernel(assignments: Assignments, span: int, counts: tl.tensor, config: Config) -> None:
    if config.pdl:
        pdl_wait()
    begin, end = _own_span(assignments, span)
    own = counts + tl.program_id(0) * config.bins + tl.arange(0, config.bins)
    tl.store(own, _count(assignments, begin, end, config.bins))


@triton.jit
def _add_up(counts: tl.tensor, all_spans: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's assignments in the spans before this CTA's, and in all spans."""
    STEP: tl.constexpr = _COUNTS_AT_ONCE // BINS
    before, lengths = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, all_spans, STEP):
        spans = first + tl.arange(0, STEP)[:, None]
        block = tl.load(counts + spans * BINS + tl.arange(0, BINS)[None, :], spans < all_spans, 0)
        before += tl.sum(tl.where(spans < tl.program_id(0), block, 0), 0)
        lengths += tl.sum(block, 0)
    return before, lengths


@triton.jit
def sort_kernel(
    assignments: Assignments, span: int, counts: tl.tensor, order: Order, lists: tl.tuple, config: Config
) -> None:
    if config.beside_previous:
        pdl_launch_dependents()
    elif config.pdl:
        pdl_wait()
    begin, end = _own_span(assignments, span)
    spans = tl.num_programs(0) - len(lists)
    if counts is None:
        before = _count(assignments, 0, begin, config.bins)
        lengths = before + _count(assignments, begin, assignments.total, config.bins)
    else:
        before, lengths = _add_up(counts, spans, config.bins)
    starts = tl.cumsum(lengths, 0) - lengths
    for i in tl.static_range(len(lists)):
        if tl.program_id(0) == spans + i:
            list_tiles(lists[i], starts, lengths)

    next_rows, lanes = starts + before, tl.arange(0, _PLACED)
    for first in range(begin, end, _PLACED):
        numbers = first + lanes
        experts = local_experts(assignments, numbers, end)
        is_ahead = (experts[None, :] == experts[:, None]) & (lanes[:, None] < lanes[None, :])  # down a thread's column
        rows = tl.gather(next_rows, tl.maximum(experts, 0), 0) + tl.sum(is_ahead.to(tl.int32), 0)
        tl.store(order.tokens + rows, assignments.first_token + numbers // assignments.top_k, experts >= 0)
        tl.store(order.rows + numbers, tl.where(experts >= 0, rows, -1), numbers < end)
        next_rows += _histogram(experts, config.bins)
    if config.beside_previous:
        pdl_wait(LAUNCH_DEPENDENTS=False)


@cache
def _kernels_for(config: Config) -> tuple[Kernel, ...]:
    functions = {"moe_count": count_kernel, "moe_sort": sort_kernel}
    return tuple(Kernel(name, each, config, warps=4, pdl=config.pdl, helper=True) for name, each in functions.items())


def empty_counts(args: MoeArgs) -> torch.Tensor | None:
    """The table of each span's counts, which all chunks use in turn. None if the sort is one launch."""
    if args.down.out.shape[1] <= _ONE_LAUNCH:
        return None
    return args.out.new_empty(_MOST_SPANS, padded_groups(args.local_experts), dtype=torch.int32)


def prepare(
    assignments: Assignments,
    counts: torch.Tensor | None,
    order: Order,
    lists: tuple[TileList, ...],
    gpu: Gpu,
    *,
    follows_quantize: bool,
) -> list[Launch]:
    """The launches that fill `order` and `lists`."""
    span = triton.cdiv(assignments.total, _MOST_SPANS * _PLACED.value) * _PLACED.value
    programs = triton.cdiv(assignments.total, span)
    bins, pdl = padded_groups(assignments.local_experts), gpu.arch == 90
    count, sort = _kernels_for(Config(bins, pdl, pdl and follows_quantize and counts is None))
    counting = [] if counts is None else [Launch(count, programs, (assignments, span, counts))]
    return [*counting, Launch(sort, programs + len(lists), (assignments, span, counts, order, lists))]
