"""Attention, one block of scores at a time, so that memory is linear in the sequence's length."""

import math

import torch

from octile.operands.calls import AttentionCall
from octile.operands.sequences import spans
from octile.reference.merge import combine, weigh
from octile.reference.quant import fill_zero_scales, quantize_heads

_BLOCK = 512


def attention(call: AttentionCall) -> None:
    """Write the rows of `call.out` and `call.lse` that belong to a sequence."""
    q_spans = spans(call.q_seqs, call.sequences, call.q.shape[2], call.packed)
    k_spans = spans(call.k_seqs, call.sequences, call.k.shape[2], call.packed)
    for sequence, ((q_start, q_length, _), (k_start, k_length, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        batch = 0 if call.packed else sequence
        kv_batch = batch // (call.q.shape[0] // call.k.shape[0])
        k, v = (x[kv_batch, :, k_start : k_start + k_length] for x in (call.k, call.v))
        shift = k_length - q_length if call.bottom_right else 0
        for first in range(0, q_length, _BLOCK):
            rows = slice(q_start + first, q_start + min(first + _BLOCK, q_length))
            with torch.autocast(call.q.device.type, enabled=False):
                out, lse = _attend_block(call, call.q[batch, :, rows], k, v, first + shift)
            if call.quant is not None:
                out = quantize_heads(out, call.quant, call.out.dtype, batch, rows)
            call.out[batch, :, rows] = out
            if call.lse is not None:
                call.lse[batch, :, rows] = lse


def _attend_block(
    call: AttentionCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, diagonal: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend `[heads, rows, dim]` queries, the first of which is level with key `diagonal`, over one sequence."""
    precise = torch.promote_types(q.dtype, torch.float32)
    (heads, rows, _), (kv_heads, keys, v_dim) = q.shape, v.shape
    left = math.inf if call.left is None else call.left
    right = math.inf if call.right is None else call.right
    begin, end = int(max(diagonal - left, 0)), int(min(diagonal + rows + right, keys))

    q = q.to(precise).reshape(kv_heads, heads // kv_heads * rows, -1)
    positions = (diagonal + torch.arange(rows, device=q.device)).repeat(heads // kv_heads)
    out = q.new_zeros(*q.shape[:2], v_dim)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float64)  # in fp32, a large LSE would blur the weights
    for first in range(begin, end, _BLOCK):
        block = slice(first, min(first + _BLOCK, end))
        scores = call.scale * (q @ k[:, block].to(precise).mT)
        ahead = torch.arange(block.start, block.stop, device=q.device) - positions[:, None]
        if call.left is not None:
            scores.masked_fill_(ahead < -call.left, -math.inf)
        if call.right is not None:
            scores.masked_fill_(ahead > call.right, -math.inf)
        probabilities, block_lse = weigh(scores)
        out, lse = combine([out, probabilities @ v[:, block].to(precise)], [lse, block_lse])
    return out.view(heads, rows, v_dim), lse.view(heads, rows)


def fill_padding(call: AttentionCall) -> None:
    """Give every row the result of one that belongs to no sequence. `attention` then overwrites the others."""
    call.out.zero_()
    fill_zero_scales(call.quant)
    if call.lse is not None:
        call.lse.fill_(-math.inf)
