"""Joins attention results over disjoint sets of keys, reading each part once and in place."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.softmax import finite_peak, normalizer
from octile.kernels.parts.strided import VECTOR_BYTES, Strided, block_pointers, is_aligned, row_pointers, strided
from octile.operands.calls import MergeCall
from octile.runtime.arguments import Aligned
from octile.runtime.plan import Launch, Plan, short_name

_PARTS_PER_LAUNCH = 16  # the count of parts is compiled in, so more are merged in rounds
_BLOCK_ELEMENTS = 2048


class Config(NamedTuple):
    rows: int
    columns: int


@triton.jit
def merge_kernel(
    outs: tl.tuple, lses: tl.tuple, out: Strided, lse: Strided, heads: int, length: int, dim: int, config: Config
) -> None:
    blocks = tl.cdiv(length, config.rows)
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, rows = block // blocks, block % blocks * config.rows + tl.arange(0, config.rows)
    in_rows = rows < length

    logits: tl.tuple = ()
    peak = tl.full([config.rows], -float("inf"), tl.float32)
    for part in tl.static_range(len(lses)):
        logits += (tl.load(row_pointers(lses[part], batch, head, rows), in_rows, -float("inf")),)
        peak = tl.maximum(peak, logits[part])
    peak = finite_peak(peak)
    total = tl.zeros([config.rows], tl.float32)
    for part in tl.static_range(len(lses)):
        total += tl.exp(logits[part] - peak)
    tl.store(row_pointers(lse, batch, head, rows), peak + tl.log(total), in_rows)

    for first in range(0, dim, config.columns):
        columns = first + tl.arange(0, config.columns)
        inside = in_rows[:, None] & (columns < dim)[None, :]
        acc = tl.zeros([config.rows, config.columns], tl.float32)
        for part in tl.static_range(len(outs)):
            used = inside & (logits[part] != -float("inf"))[:, None]  # an empty part may hold anything
            values = tl.load(block_pointers(outs[part], batch, head, rows, columns), used, 0.0)
            acc += tl.exp(logits[part] - peak)[:, None] * values.to(tl.float32)
        tl.store(block_pointers(out, batch, head, rows, columns), acc * normalizer(total)[:, None], inside)


@cache
def _choose(dtype: torch.dtype, parts: int, columns: int) -> Plan:
    config = Config(_BLOCK_ELEMENTS // columns, columns)
    return Plan(f"merge_{short_name(dtype)}_{parts}parts_{config.rows}x{columns}", merge_kernel, config, warps=4)


def prepare(call: MergeCall) -> list[Launch]:
    outs, lses, launches = call.outs, call.lses, []
    while len(outs) > _PARTS_PER_LAUNCH:
        out, lse = torch.empty_like(call.out, dtype=torch.float32), torch.empty_like(call.lse)
        launches.append(_prepare_round(MergeCall(outs[:_PARTS_PER_LAUNCH], lses[:_PARTS_PER_LAUNCH], out, lse)))
        outs, lses = (out, *outs[_PARTS_PER_LAUNCH:]), (lse, *lses[_PARTS_PER_LAUNCH:])
    return [*launches, _prepare_round(call._replace(outs=outs, lses=lses))]


def _prepare_round(call: MergeCall) -> Launch:
    batches, heads, length, dim = call.out.shape
    plan = _choose(call.outs[-1].dtype, len(call.outs), min(max(triton.next_power_of_2(dim), 32), 128))
    vector = VECTOR_BYTES // 2
    aligned = dim % vector == 0 and all(map(is_aligned, (*call.outs, call.out)))
    parts = tuple(strided(part, aligned) for part in call.outs), tuple(map(strided, call.lses))
    sizes = heads, length, Aligned(dim, vector) if aligned else dim
    programs = batches * heads * triton.cdiv(length, plan.config.rows)
    return Launch(plan, programs, (*parts, strided(call.out, aligned), strided(call.lse), *sizes))
