"""Attention's gradients, one block of scores at a time, so that memory is linear in the sequence's length.

p  = softmax(s)                dV = dropped(p)ᵀ · dO
dP = dropped(dO · Vᵀ)          delta = Σ dO · O − dLSE, for each row
dS = p · (dP − delta)          dQ = dS · K and dK = dSᵀ · Q, under the derivative of the scale and the soft cap
"""

import math

import torch

from octile.kernels.attention.arguments import BackwardArgs
from octile.ops.attention.reference import (
    attend,
    check_references,
    exp_below,
    grouped_product,
    key_blocks,
    query_blocks,
)
from octile.ops.attention.reference_block import Block, drop, load_queries, logits, logits_derivative


def gradients(args: BackwardArgs) -> None:
    """Fill dQ, dK and dV, and add to the bias's and the sinks' gradients."""
    check_references(args.forward)
    wide = torch.promote_types(args.dq.dtype, torch.float32)
    sums = args._replace(dk=torch.zeros_like(args.dk, dtype=wide), dv=torch.zeros_like(args.dv, dtype=wide))
    args.dq.zero_()
    with torch.autocast(args.dq.device.type, enabled=False):
        for whole in query_blocks(args.forward):
            args.dq[whole.batch, :, whole.rows] = _from_queries(sums, whole)
    args.dk.copy_(sums.dk)
    args.dv.copy_(sums.dv)


def _from_queries(args: BackwardArgs, whole: Block) -> torch.Tensor:
    """Add one run of queries' terms to the other gradients, and return its dQ."""
    forward, q, rows = args.forward, load_queries(whole), (whole.batch, slice(None), whole.rows)
    out, row_max, row_sum = attend(whole)  # again, because the saved output and LSE have been rounded
    empty, kept = row_max == -math.inf, 1 if forward.dropout is None else 1 - forward.dropout.p
    row_sum, d_out = row_sum.masked_fill(empty, 1), args.d_out[rows].to(q.dtype).masked_fill(empty, 0)
    delta = (d_out * out).sum(-1, keepdim=True)
    if args.d_lse is not None:
        delta -= args.d_lse[rows][..., None].masked_fill(empty, 0)
    if args.d_sinks is not None and forward.scores.sinks is not None:
        share = exp_below(forward.scores.sinks[:, None, None].to(q.dtype), row_max) / row_sum
        args.d_sinks[rows] = -(share * delta).squeeze(-1)

    dq = torch.zeros_like(q)
    for block in key_blocks(whole):
        k, v = block.real_values("k"), block.real_values("v")
        products = grouped_product(q, k.mT)
        scores = logits(block, products)
        p, hidden = exp_below(scores, row_max) / row_sum, scores == -math.inf
        d_scores = (p * (drop(block, grouped_product(d_out, v.mT)) / kept - delta)).masked_fill(hidden, 0)
        d_products = (d_scores * logits_derivative(forward, products)).masked_fill(hidden, 0)
        dq += grouped_product(d_products, k).masked_fill(hidden.all(-1, keepdim=True), 0)  # whatever unseen keys hold
        block.key_rows(args.dk).add_(_summed_over_groups(d_products, q, len(k)))
        block.key_rows(args.dv).add_(_summed_over_groups(drop(block, p) / kept, d_out, len(k)))
        if args.d_bias is not None:
            distinct = tuple(slice(1 if size == 1 else None) for size in args.d_bias.shape[1:])
            part = block.part_of(args.d_bias_by_score)[distinct]
            part.add_(d_scores.sum_to_size(part.shape))
    return dq


def _summed_over_groups(scores: torch.Tensor, rows: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """`[heads, queries, keys]ᵀ @ [heads, queries, dim]`, summed over the heads that share a KV head."""
    return scores.reshape(kv_heads, -1, scores.shape[2]).mT @ rows.reshape(kv_heads, -1, rows.shape[2])
