"""The launches that make up `grouped_gemm` and `moe` on a kernel back end.

grouped_gemm   list the tiles ─► GEMM ─► second pass, for some `quant`s
moe            quantize x, with `inputs` ─► for each chunk: sort ─► gate_up GEMM ─► down GEMM ─► combine
"""

import torch

from octile.kernels.common.second_pass import two_passes
from octile.kernels.common.sequences import spans_of
from octile.kernels.gemm.gemm_triton import why_not_fused
from octile.kernels.gemm.problem import problem_of
from octile.kernels.moe import combine, grouped_triton, groups, sort
from octile.kernels.moe.arguments import GroupedArgs, MoeArgs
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
    tiles, launches = grouped_triton.prepare(gemm, expected_rows, gpu, "grouped")
    return [groups.prepare(args, spans, tiles), *launches, *second]


def moe_launches(args: MoeArgs, gpu: Gpu) -> list[Launch]:
    """All chunks share the scratch memory. The GEMMs read their sizes from it, so their launches are shared too."""
    rows = args.down.out.shape[1]
    order = sort.Order(*(args.out.new_empty(rows, dtype=torch.int32) for _ in sort.Order._fields))
    counts = sort.empty_counts(args)
    expected_rows = rows * args.local_experts // larger(args.all_experts, 1)
    gate_up_tiles, gate_up = grouped_triton.prepare(args.gate_up, expected_rows, gpu, "moe_gate_up", order.tokens)
    down_tiles, down = grouped_triton.prepare(args.down, expected_rows, gpu, "moe_down", helper=True)
    launches = [] if args.quantize is None else [rows_dispatch.prepare(args.quantize, gpu)]
    for chunk in args.chunks():
        launches += sort.prepare(args, chunk, counts, order, (gate_up_tiles, down_tiles), gpu)
        launches += [*gate_up, *down, combine.prepare(args, chunk, order.rows, gpu)]
    return launches
