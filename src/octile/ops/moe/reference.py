"""Routing, grouped GEMM and the expert layer in plain PyTorch. Each group is one call of GEMM's reference."""

import torch
from torch.nn import functional

from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.moe.arguments import GroupedArgs, MoeArgs, RouteArgs
from octile.operands.sequences import spans
from octile.ops.core.reference import fill_zero_scales, quantize
from octile.ops.gemm import reference as gemm_reference
from octile.ops.gemm.factors import viewed
from octile.ops.rows import reference as rows_reference

_SCORINGS = {
    "softmax": lambda logits: logits.softmax(-1),
    # PyTorch's vector and scalar loops round differently in fp32, which would break ties between equal logits.
    "sigmoid": lambda logits: logits.double().sigmoid().float(),
    "sqrt_softplus": lambda logits: functional.softplus(logits.double()).sqrt().float(),
}


def route(args: RouteArgs) -> None:
    """Write `args.experts` and `args.weights`."""
    scores = _SCORINGS[args.scoring](args.logits.float())
    runs = (scores if args.bias is None else scores + args.bias.float()).unflatten(1, (args.groups, -1))
    kept = _best(runs.gather(2, _best(runs, 2)).sum(2), args.kept).sort().values
    candidates = (kept[..., None] * runs.shape[2] + torch.arange(runs.shape[2], device=kept.device)).flatten(1)
    experts = candidates.gather(1, _best(runs.flatten(1).gather(1, candidates), args.experts.shape[1]))
    weights = scores.gather(1, experts)
    if args.renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total != 0, 1)
    args.experts.copy_(experts)
    args.weights.copy_(weights * args.scale)


def _best(x: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `topk`, a stable sort gives ties to the lower index."""
    return x.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def clear(gemm: GemmArgs) -> None:
    """Give every row of the output the value of a row that is in no group."""
    gemm.out.fill_(0)
    fill_zero_scales(gemm.quant)


def grouped_gemm(args: GroupedArgs) -> None:
    """Write `args.gemm.out`."""
    if args.clears:
        clear(args.gemm)
    count, rows, _, _ = args.gemm.sizes
    numbers = torch.arange(rows, device=args.gemm.out.device)
    for group, (start, length, _) in enumerate(spans(args.groups, count, rows, packed=True)):
        start = max(start, 0)  # on a GPU nothing may have checked them
        _multiply(args.gemm, group, numbers[start : start + max(length, 0)], start)


def _multiply(gemm: GemmArgs, group: int, a_rows: torch.Tensor, start: int) -> None:
    """Multiply some rows of a by one group's weights, into the output's rows from `start` on."""
    rows, quant = slice(start, start + len(a_rows)), gemm.quant
    if gemm.out[:, rows].numel() == 0:
        return
    a, b = (viewed(factor, lambda x: x[group : group + 1]) for factor in (gemm.a, gemm.b))
    scale = a.scale[:, a_rows // a.block_rows] if isinstance(a.scale, torch.Tensor) else a.scale
    a = a._replace(data=a.data[:, a_rows], scale=scale, block_rows=1)
    if quant is not None and not quant.static:
        quant = quant._replace(scale=quant.scale[:, rows])
    bias = None if gemm.bias is None else gemm.bias[group]
    gemm_reference.gemm(gemm._replace(a=a, b=b, bias=bias, out=gemm.out[:, rows], quant=quant))


def moe(args: MoeArgs) -> None:
    """Write `args.out`."""
    if args.quantize is not None:
        rows_reference.rows(args.quantize)
    for first, count in args.chunks():
        tokens = slice(first, first + count)
        experts = _local_experts(args, args.experts[tokens].long())
        total = _weighted_sum(args.down.out[0], _run_experts(args, experts, first), args.weights[tokens])
        args.out[0, tokens] = total if args.quant is None else quantize(total, args.quant, args.out.dtype, 0, tokens)


def _local_experts(args: MoeArgs, experts: torch.Tensor) -> torch.Tensor:
    """Indices in the weights, with −1 for an assignment that adds nothing."""
    if args.expert_map is not None:
        is_mapped = (experts >= 0) & (experts < args.all_experts)
        experts = functional.pad(args.expert_map.long(), (0, 1), value=-1)[experts.where(is_mapped, -1)]
    return experts.where((experts >= 0) & (experts < args.local_experts), -1)


def _run_experts(args: MoeArgs, experts: torch.Tensor, first_token: int) -> torch.Tensor:
    """Fill `args.down.out`, and return each assignment's row of it, or −1."""
    rows, start = torch.full_like(experts, -1), 0
    for expert in experts[experts >= 0].unique().tolist():
        tokens, choices = (experts == expert).nonzero().unbind(1)
        rows[tokens, choices] = own_rows = start + torch.arange(len(tokens), device=rows.device)
        _multiply(args.gate_up, expert, first_token + tokens, start)
        _multiply(args.down, expert, own_rows, start)
        start += len(tokens)
    return rows


def _weighted_sum(results: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    total = results.new_zeros(len(rows), results.shape[1], dtype=torch.promote_types(results.dtype, torch.float32))
    for row, weight in zip(rows.unbind(1), weights.to(total.dtype).unbind(1), strict=True):
        total += (weight[:, None] * results[row]).where(row[:, None] >= 0, 0)
    return total
