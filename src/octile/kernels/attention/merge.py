"""`merge_attention`: combines results over disjoint sets of keys by their LSEs, reading each part once and in place."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import MergeArgs
from octile.kernels.attention.epilogue import store_head
from octile.kernels.attention.score_mods import ByHead, by_head, load_by_head
from octile.kernels.attention.softmax import add_sink, finite_max, normalizer
from octile.kernels.common.quant import Quantizer, quant_name, quantizer_of
from octile.kernels.common.strided import (
    VECTOR_BYTES,
    Strided,
    block_pointers,
    is_aligned,
    row_pointers,
    rows_of_program,
    strided,
)
from octile.runtime.arguments import Aligned
from octile.runtime.kernel import Kernel, Launch, short_name
from octile.runtime.plans.slots import fixed

_PARTS_PER_LAUNCH = 16  # the count of parts is compiled in, so more are merged in rounds
_BLOCK_ELEMENTS = 2048


class Config(NamedTuple):
    rows: int
    columns: int


@triton.jit
def merge_kernel(
    outs: tl.tuple,
    lses: tl.tuple,
    sinks: ByHead,
    out: Strided,
    quantizer: Quantizer,
    lse: Strided,
    heads: int,
    length: int,
    dim: int,
    config: Config,
) -> None:
    batch, head, rows = rows_of_program(heads, length, config.rows)
    in_rows = rows < length

    logits: tl.tuple = ()
    row_max = tl.full([config.rows], -float("inf"), tl.float32)
    for part in tl.static_range(len(lses)):
        logit = tl.load(row_pointers(lses[part], batch, head, rows), in_rows, -float("inf"))
        logits += (tl.where(logit == float("inf"), -float("inf"), logit),)  # flash-attn 2 marks an empty row so
        row_max = tl.maximum(row_max, logits[part])
    offset = finite_max(row_max)
    row_sum = tl.zeros([config.rows], tl.float32)
    for part in tl.static_range(len(lses)):
        row_sum += tl.exp(logits[part] - offset)
    if len(sinks) > 0:
        row_sum, logs = add_sink(row_max, row_sum, load_by_head(sinks, batch, head))
    else:
        logs = row_max + tl.log(row_sum)
    tl.store(row_pointers(lse, batch, head, rows), logs, in_rows)

    columns = tl.arange(0, config.columns)
    acc = tl.zeros([config.rows, config.columns], tl.float32)
    for part in tl.static_range(len(outs)):
        used = in_rows & (logits[part] != -float("inf"))  # an empty part may hold anything
        values = tl.load(block_pointers(outs[part], batch, head, rows, columns), used[:, None] & (columns < dim), 0.0)
        acc += tl.exp(logits[part] - offset)[:, None] * values.to(tl.float32)
    store_head(out, quantizer, acc * normalizer(row_sum)[:, None], batch, head, rows, in_rows, dim, False)


@cache
def _choose(dtype: torch.dtype, parts: int, columns: int, quant: str) -> Kernel:
    config = Config(max(_BLOCK_ELEMENTS // columns, 1), columns)
    name = f"merge_{short_name(dtype)}_{parts}parts_{config.rows}x{columns}_{quant}".rstrip("_")
    return Kernel(name, merge_kernel, config, warps=4)


def prepare(args: MergeArgs) -> list[Launch]:
    outs, lses, launches = args.outs, args.lses, []
    while len(outs) > _PARTS_PER_LAUNCH:
        out, lse = args.out.new_empty(args.out.shape, dtype=torch.float32), args.lse.new_empty(args.lse.shape)
        launches.append(_prepare_round(MergeArgs(outs[:_PARTS_PER_LAUNCH], lses[:_PARTS_PER_LAUNCH], out, lse)))
        outs, lses = (out, *outs[_PARTS_PER_LAUNCH:]), (lse, *lses[_PARTS_PER_LAUNCH:])
    return [*launches, _prepare_round(args._replace(outs=outs, lses=lses))]


def _prepare_round(args: MergeArgs) -> Launch:
    (batches, heads, length), dim = args.out.shape[:3], fixed(args.out.shape[3])
    kernel = _choose(args.outs[-1].dtype, len(args.outs), max(triton.next_power_of_2(dim), 32), quant_name(args.quant))
    vector = VECTOR_BYTES // 2
    aligned = dim % vector == 0 and all(map(is_aligned, (*args.outs, args.out)))
    parts = tuple(strided(part, aligned) for part in args.outs), tuple(map(strided, args.lses))
    sizes = heads, length, Aligned(dim, vector) if aligned else dim
    programs = batches * heads * triton.cdiv(length, kernel.config.rows)
    results = strided(args.out, aligned), quantizer_of(args.quant, args.out.dtype) or (), strided(args.lse)
    return Launch(kernel, programs, (*parts, by_head(args.sinks), *results, *sizes))
