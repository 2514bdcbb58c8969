"""Joining attention results over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch

from octile.operands.calls import MergeCall
from octile.reference.quant import quantize_heads


def _weigh(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The softmax of the last axis, and its log-sum-exp in fp64. A row of −inf gives zeros and −inf."""
    peak = logits.amax(-1, keepdim=True)
    weights = (logits - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1), (peak.double() + total.double().log()).squeeze(-1)


def _combine(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    precise = torch.promote_types(outs[0].dtype, torch.float32)
    shares, lse = _weigh(torch.stack([lse.double() for lse in lses], -1))
    out = torch.zeros_like(outs[0], dtype=precise)
    for part, part_lse, share in zip(outs, lses, shares.to(precise).split(1, -1), strict=True):
        out += share * part.masked_fill(part_lse[..., None] == -math.inf, 0)  # an empty part may hold anything
    return out, lse


def merge(call: MergeCall) -> None:
    outs, lses = call.outs, call.lses
    if call.sinks is not None:  # a sink is one more part, with no value
        outs, lses = (*outs, outs[0].new_zeros(())), (*lses, call.sinks[:, None].expand_as(call.lse))
    out, lse = _combine(outs, lses)
    call.out.copy_(out if call.quant is None else quantize_heads(out, call.quant, call.out.dtype, slice(None)))
    call.lse.copy_(lse)
