"""Attention, one block of scores at a time, so that memory is linear in the sequence's length."""

import math
from collections.abc import Iterator

import torch

from octile.operands.calls import AttentionCall
from octile.operands.sequences import spans
from octile.reference.attention_block import Block, drop, load_queries, logits
from octile.reference.quant import fill_zero_scales, quantize_heads

_BLOCK = 512


def check_twins(call: AttentionCall) -> None:
    for name, hook in (("query", call.hooks.query), ("score", call.hooks.score), ("mask", call.hooks.mask)):
        if hook is not None and hook.twin is None:
            raise ValueError(
                f"variant.{name} is a bare @triton.jit function, but the reference needs its PyTorch twin; "
                "pass the pair (jit_function, torch_function)"
            )


def attention(call: AttentionCall) -> None:
    """Write the rows of `call.out` and `call.lse` that belong to a sequence."""
    for block in _query_blocks(call):
        with torch.autocast(call.q.device.type, enabled=False):
            out, lse = _attend(block)
        if call.quant is not None:
            out = quantize_heads(out, call.quant, call.out.dtype, block.batch, block.rows)
        call.out[block.batch, :, block.rows] = out
        if call.lse is not None:
            call.lse[block.batch, :, block.rows] = lse


def fill_padding(call: AttentionCall) -> None:
    """Give every row the result of one that belongs to no sequence. `attention` then overwrites the others."""
    call.out.zero_()
    fill_zero_scales(call.quant)
    if call.lse is not None:
        call.lse.fill_(-math.inf)


def _query_blocks(call: AttentionCall) -> Iterator[Block]:
    """Each run of queries, with all the keys in its band."""
    q_spans = spans(call.q_seqs, call.sequences, call.q.shape[2], call.packed)
    k_spans = spans(call.k_seqs, call.sequences, call.k.shape[2], call.packed)
    for sequence, ((q_start, q_length, _), (k_start, k_length, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if q_length <= call.skip_short:
            continue
        shift = k_length - q_length if call.bottom_right else 0
        for queries in _runs(range(q_length)):
            begin = 0 if call.left is None else max(queries.start + shift - call.left, 0)
            end = k_length if call.right is None else min(queries.stop + shift + call.right, k_length)
            yield Block(call, sequence, q_start, k_start, shift, queries, range(begin, max(begin, end)))


def _runs(positions: range) -> Iterator[range]:
    return (positions[first : first + _BLOCK] for first in range(0, len(positions), _BLOCK))


def _attend(whole: Block) -> tuple[torch.Tensor, torch.Tensor]:
    """An online softmax. Merging blocks by their LSEs would not do: beside a huge bias, an LSE loses the sum."""
    call, q = whole.call, load_queries(whole)
    out = q.new_zeros(*q.shape[:2], call.v.shape[3])
    peak, total = q.new_full((*q.shape[:2], 1), -math.inf), q.new_ones(*q.shape[:2], 1)
    if call.sinks is not None:
        peak[:] = call.sinks[:, None, None]
    for keys in _runs(whole.keys):
        block = whole._replace(keys=keys)
        scores = logits(block, _grouped_product(q, block.key_rows(call.k).mT))
        block_peak = scores.amax(-1, keepdim=True)
        old_peak, peak = peak, peak.maximum(block_peak)
        base = peak.masked_fill(peak == -math.inf, 0)
        weights, decay = (scores - base).exp(), (old_peak - base).exp()
        values = _grouped_product(drop(block, weights), block.key_rows(call.v))
        out = out * decay + values.masked_fill(block_peak == -math.inf, 0)  # whatever the unseen values hold
        total = total * decay + weights.sum(-1, keepdim=True)
    return out / total.masked_fill(total == 0, 1), (peak.double() + total.double().log()).squeeze(-1)


def _grouped_product(by_head: torch.Tensor, by_kv_head: torch.Tensor) -> torch.Tensor:
    """`[heads, rows, n] @ [kv_heads, n, m]`, where consecutive heads share a matrix."""
    grouped = by_head.reshape(len(by_kv_head), -1, by_head.shape[2])
    return (grouped @ by_kv_head.to(by_head.dtype)).view(*by_head.shape[:2], -1)
