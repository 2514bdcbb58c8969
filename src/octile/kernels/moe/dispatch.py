"""The launches that make up `grouped_gemm` and `moe` on a kernel back end.

grouped_gemm   list the tiles ─► GEMM ─► second pass, for some `quant`s
moe            quantize x, with `inputs` ─► for each chunk: sort ─► gate_up GEMM ─► down GEMM ─► combine

One token is not sorted.
"""

from types import ModuleType

import torch

from octile.kernels.common.second_pass import two_passes
from octile.kernels.common.sequences import spans_of
from octile.kernels.gemm.arguments import Factor, GemmArgs
from octile.kernels.gemm.problem import problem_of
from octile.kernels.moe import combine, grouped_triton, groups, sort
from octile.kernels.moe.arguments import GroupedArgs, MoeArgs
from octile.kernels.moe.assignments import Assignments, assignments_of
from octile.kernels.moe.grouped import Grouping
from octile.kernels.moe.scheduler import TileList
from octile.kernels.rows import dispatch as rows_dispatch
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import larger, smaller


def _planner(backend: str) -> ModuleType:
    if backend != "hopper":
        return grouped_triton

    from octile.kernels.moe.sm90 import plan  # only now, because the interpreter cannot import Gluon code

    return plan


def why_hopper_cannot_group(args: GemmArgs) -> str | None:
    return _planner("hopper").cannot_implement(args, gathers=False)


def why_hopper_cannot_moe(args: MoeArgs, gpu: Gpu) -> str | None:
    plan = _planner("hopper")
    for name, gemm in (("gate_up", args.gate_up), ("down", args.down)):
        if why := plan.cannot_implement(gemm, gathers=gemm is args.gate_up) or plan.why_not_fused(gemm, gpu):
            return f"in the GEMM whose b is {name}, {why}"
    return None


def grouped_launches(args: GroupedArgs, backend: str, gpu: Gpu) -> list[Launch]:
    gemm, planner, second = args.gemm, _planner(backend), []
    (count, rows, _, _), spans = gemm.sizes, spans_of(args.groups, gemm.out[None])
    if gemm.quant is not None and not gemm.quant.static and (why := planner.why_not_fused(gemm, gpu)):
        block = problem_of(gemm).first_pass_group
        out, quant, launch = two_passes(gemm.out, gemm.quant, block, why, gpu, written=(spans, count, True))
        gemm, second = gemm._replace(out=out, quant=quant), [launch]
    longest = rows if args.groups.max_length is None else smaller(rows, args.groups.max_length)
    launches, tiles = planner.prepare(gemm, Grouping("grouped", smaller(rows, count * longest), longest), gpu)
    return [groups.prepare(args, spans, tiles, gpu), *launches, *second]


def moe_launches(args: MoeArgs, backend: str, gpu: Gpu) -> list[Launch]:
    if backend == "hopper" and why_hopper_cannot_moe(args, gpu):  # the stream has too few SMs for a row's tiles
        backend = "portable"
    quantize = [] if args.quantize is None else [rows_dispatch.prepare(args.quantize, gpu)]
    return quantize + (_one_token if args.experts.shape[0] == 1 else _sorted_chunks)(args, backend, gpu)


def _sorted_chunks(args: MoeArgs, backend: str, gpu: Gpu) -> list[Launch]:
    """All chunks share the scratch memory. The GEMMs read their sizes from it, so their launches are shared too."""
    order = sort.Order(*(args.out.new_empty(args.down.out.shape[1], dtype=torch.int32) for _ in sort.Order._fields))
    counts, launches = sort.empty_counts(args), []
    gemms, lists = _gemms(args, backend, gpu, gather=order.tokens)
    for first, tokens in args.chunks():
        assignments = assignments_of(args, first, tokens)
        follows_quantize = args.quantize is not None and first == 0
        launches += sort.prepare(assignments, counts, order, lists, gpu, follows_quantize=follows_quantize)
        launches += [*gemms, combine.prepare(args, assignments, order.rows, gpu)]
    return launches


def _one_token(args: MoeArgs, backend: str, gpu: Gpu) -> list[Launch]:
    assignments = assignments_of(args, 0, 1)
    gate_up = args.gate_up._replace(a=_repeated(args.gate_up.a, assignments.top_k))
    gemms, _ = _gemms(args._replace(gate_up=gate_up), backend, gpu, one_token=assignments)
    return [*gemms, combine.prepare(args, assignments, None, gpu)]


def _repeated(factor: Factor, rows: int) -> Factor:
    """A view of a factor's only row as several."""

    def repeat(x: torch.Tensor) -> torch.Tensor:
        return x.expand(x.shape[0], rows, x.shape[2])

    scale = repeat(factor.scale) if isinstance(factor.scale, torch.Tensor) else factor.scale
    return factor._replace(data=repeat(factor.data), scale=scale)


def _gemms(
    args: MoeArgs, backend: str, gpu: Gpu, gather: torch.Tensor | None = None, one_token: Assignments | None = None
) -> tuple[list[Launch], tuple[TileList, ...]]:
    """The launches of both GEMMs, and the lists that the sort must fill for them."""
    rows, prepare = args.down.out.shape[1], _planner(backend).prepare
    sizes = rows * args.local_experts // larger(args.all_experts, 1), rows // args.experts.shape[1]
    gate_up = prepare(args.gate_up, Grouping("moe_gate_up", *sizes, gather, one_token), gpu)
    down = prepare(args.down, Grouping("moe_down", *sizes, None, one_token), gpu)
    return gate_up.launches + down.launches, tuple(each.tiles for each in (gate_up, down) if each.tiles is not None)
