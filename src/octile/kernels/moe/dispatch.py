"""The launches that make up `grouped_gemm` and `moe` on a kernel back end.

grouped_gemm   list the tiles ─► GEMM ─► second pass, for some `quant`s
moe            quantize x, with `inputs` ─► for each chunk: sort ─► gate_up GEMM ─► down GEMM ─► combine

One token is not sorted.
"""

import torch

from octile.kernels.common.second_pass import two_passes
from octile.kernels.common.sequences import spans_of
from octile.kernels.gemm.arguments import Factor
from octile.kernels.gemm.gemm_triton import why_not_fused
from octile.kernels.gemm.problem import problem_of
from octile.kernels.moe import combine, grouped_triton, groups, sort
from octile.kernels.moe.arguments import GroupedArgs, MoeArgs
from octile.kernels.moe.assignments import Assignments, assignments_of
from octile.kernels.moe.scheduler import TileList
from octile.kernels.rows import dispatch as rows_dispatch
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import larger, smaller


def grouped_launches(args: GroupedArgs, gpu: Gpu) -> list[Launch]:
    gemm, second = args.gemm, []
    (count, rows, _, _), spans = gemm.sizes, spans_of(args.groups, gemm.out[None])
    if gemm.quant is not None and not gemm.quant.static and (why := why_not_fused(gemm, gpu)):
        block = problem_of(gemm).first_pass_group
        out, quant, launch = two_passes(gemm.out, gemm.quant, block, why, gpu, written=(spans, count, True))
        gemm, second = gemm._replace(out=out, quant=quant), [launch]
    expected_rows = rows if args.groups.max_length is None else smaller(rows, count * args.groups.max_length)
    launches, tiles = grouped_triton.prepare(gemm, expected_rows, gpu, "grouped")
    assert tiles is not None
    return [groups.prepare(args, spans, tiles), *launches, *second]


def moe_launches(args: MoeArgs, gpu: Gpu) -> list[Launch]:
    quantize = [] if args.quantize is None else [rows_dispatch.prepare(args.quantize, gpu)]
    return quantize + (_one_token if args.experts.shape[0] == 1 else _sorted_chunks)(args, gpu)


def _sorted_chunks(args: MoeArgs, gpu: Gpu) -> list[Launch]:
    """All chunks share the scratch memory. The GEMMs read their sizes from it, so their launches are shared too."""
    order = sort.Order(*(args.out.new_empty(args.down.out.shape[1], dtype=torch.int32) for _ in sort.Order._fields))
    counts, launches = sort.empty_counts(args), []
    gemms, lists = _gemms(args, gpu, gather=order.tokens)
    for chunk in args.chunks():
        assignments = assignments_of(args, *chunk)
        launches += sort.prepare(assignments, counts, order, lists, gpu)
        launches += [*gemms, combine.prepare(args, assignments, order.rows, gpu)]
    return launches


def _one_token(args: MoeArgs, gpu: Gpu) -> list[Launch]:
    assignments = assignments_of(args, 0, 1)
    gate_up = args.gate_up._replace(a=_repeated(args.gate_up.a, assignments.top_k))
    gemms, _ = _gemms(args._replace(gate_up=gate_up), gpu, one_token=assignments)
    return [*gemms, combine.prepare(args, assignments, None, gpu)]


def _repeated(factor: Factor, rows: int) -> Factor:
    """A view of a factor's only row as several."""

    def repeat(x: torch.Tensor) -> torch.Tensor:
        return x.expand(x.shape[0], rows, x.shape[2])

    scale = repeat(factor.scale) if isinstance(factor.scale, torch.Tensor) else factor.scale
    return factor._replace(data=repeat(factor.data), scale=scale)


def _gemms(
    args: MoeArgs, gpu: Gpu, gather: torch.Tensor | None = None, one_token: Assignments | None = None
) -> tuple[list[Launch], tuple[TileList, ...]]:
    """The launches of both GEMMs, and the lists that the sort must fill for them."""
    expected_rows = args.down.out.shape[1] * args.local_experts // larger(args.all_experts, 1)
    gate_up = grouped_triton.prepare(args.gate_up, expected_rows, gpu, "moe_gate_up", gather, one_token)
    down = grouped_triton.prepare(args.down, expected_rows, gpu, "moe_down", None, one_token, helper=True)
    return gate_up.launches + down.launches, tuple(each.tiles for each in (gate_up, down) if each.tiles is not None)
