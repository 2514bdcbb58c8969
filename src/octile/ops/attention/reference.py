"""Attention, one block of scores at a time, so that memory is linear in the sequence's length."""

import math
from collections.abc import Iterator

import torch

from octile.kernels.attention.arguments import AttentionArgs, Panels
from octile.operands.sequences import spans
from octile.ops.attention.reference_block import (
    Block,
    as_computed,
    drop,
    key_mean,
    load_keys,
    load_queries,
    logits,
    probability_codes,
    transformed,
)
from octile.ops.attention.sparsity import listed_blocks, named_keys
from octile.ops.core.reference import fill_zero_scales, hadamard, quantize_heads

_BLOCK = 512


def check_references(args: AttentionArgs) -> None:
    for name, hook in (("query", args.hooks.query), ("score", args.hooks.score), ("mask", args.hooks.mask)):
        if hook is not None and hook.twin is None:
            raise ValueError(
                f"variant.{name} is a bare @triton.jit function, but the reference needs it in PyTorch too; "
                "pass the pair (jit_function, torch_function)"
            )


def attention(args: AttentionArgs, fill_padding: bool = False) -> None:
    """Write the rows of `args.out` and `args.lse` that belong to a sequence, and with `fill_padding` the others."""
    check_references(args)
    if args.panels is not None:
        _attention_on_copies(args, args.panels, fill_padding)
        return
    if fill_padding:
        _fill_padding(args)
    for block in query_blocks(args):
        with torch.autocast(args.q.device.type, enabled=False):
            out, row_max, row_sum = attend(block)
        if args.quant is not None:
            out = quantize_heads(out, args.quant, args.out.dtype, block.batch, block.rows)
        args.out[block.batch, :, block.rows] = out
        if args.lse is not None:
            args.lse[block.batch, :, block.rows] = (row_max.double() + row_sum.double().log()).squeeze(-1)


def _attention_on_copies(args: AttentionArgs, panels: Panels, fill_padding: bool) -> None:
    q, k, v, out = (tensor.transpose(1, 2).flatten(2)[None].clone() for tensor in panels)
    attention(args._replace(q=q, k=k, v=v, out=out, panels=None), fill_padding)
    panels.out.copy_(out[0].unflatten(2, (-1, panels.out.shape[3])).transpose(1, 2))


def _fill_padding(args: AttentionArgs) -> None:
    """Give every row the result of one that belongs to no sequence. `attention` then overwrites the others."""
    args.out.zero_()
    fill_zero_scales(args.quant)
    if args.lse is not None:
        args.lse.fill_(-math.inf)


def query_blocks(args: AttentionArgs) -> Iterator[Block]:
    """Each run of queries, with all the keys in its band."""
    q_spans = spans(args.q_seqs, args.sequences, args.q.shape[2], args.packed)
    k_spans = spans(args.k_seqs, args.sequences, args.k.shape[2], args.packed_keys)
    for sequence, ((q_start, q_length, _), (k_start, k_length, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if q_length <= args.skip_short:
            continue
        if args.pages is not None:  # on a GPU nothing has checked it
            k_length = min(max(k_length, 0), args.k.shape[2])
        shift = k_length - q_length if args.bottom_right else 0
        for queries in _runs(range(q_length), _queries_at_once(args)):
            if args.indices is not None:
                named = named_keys(args, sequence, q_start, queries, k_length, shift)
                named = named[named >= 0]
                yield Block(args, sequence, q_start, k_start, k_length, shift, queries, range(len(named)), named)
                continue
            begin = 0 if args.left is None else max(queries.start + shift - args.left, 0)
            end = k_length if args.right is None else min(queries.stop + shift + args.right, k_length)
            yield Block(args, sequence, q_start, k_start, k_length, shift, queries, range(begin, max(begin, end)))


def _queries_at_once(args: AttentionArgs) -> int:
    """Those of a run share their list of keys, or of blocks."""
    return 1 if args.indices is not None else _BLOCK if args.blocks is None else args.blocks.size


def _runs(positions: range, length: int) -> Iterator[range]:
    return (positions[first : first + length] for first in range(0, len(positions), length))


def key_blocks(whole: Block) -> Iterator[Block]:
    """With `blocks`, each is listed whole or not at all. So what an unlisted one holds never meets a probability."""
    args, keys = whole.args, whole.keys
    if args.blocks is None:
        yield from (whole._replace(keys=run) for run in _runs(keys, _BLOCK))
        return
    size = args.blocks.size
    lists = listed_blocks(args.blocks, whole.sequence, whole.queries.start // size)
    for first in range(keys.start // size * size, keys.stop if keys else 0, size):
        listed = (lists == first // size).any(2, keepdim=True)
        if listed.any() or args.dropout is not None:  # a record covers the unlisted blocks too
            yield whole._replace(keys=range(max(first, keys.start), min(first + size, keys.stop)), listed=listed)


def attend(whole: Block) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An online softmax. Returns the output, `row_max` and `row_sum`.

    Merging blocks by their LSEs would not do: beside a huge bias, an LSE loses the sum.
    """
    args, q = whole.args, load_queries(whole)
    out = q.new_zeros(*q.shape[:2], args.v.shape[3])
    row_max, row_sum = q.new_full((*q.shape[:2], 1), -math.inf), q.new_ones(*q.shape[:2], 1)
    key_max = row_max.clone()  # fp8 weights are relative to it, so that no sink makes them underflow
    if args.scores.sinks is not None:
        row_max[:] = args.scores.sinks[:, None, None]
    for block, scores in _logits_by_block(whole, q):
        block_max = scores.amax(-1, keepdim=True)
        old_max, row_max, key_max = row_max, row_max.maximum(block_max), key_max.maximum(block_max)
        weights, acc_scale = exp_below(scores, row_max), exp_below(old_max, row_max)
        row_sum = row_sum * acc_scale + weights.sum(-1, keepdim=True)
        if args.int8_probs:
            continue
        if args.probs_scale is not None:
            unit = args.probs_scale * exp_below(key_max, row_max)
            weights = probability_codes(args, exp_below(scores, key_max)) * unit
        values = grouped_product(drop(block, weights), block.real_values("v"))
        out = out * acc_scale + values.masked_fill(block_max == -math.inf, 0)  # whatever the unseen values hold
    divisor = row_sum.masked_fill(row_sum == 0, 1)
    out = _integer_product(whole, q, row_max, divisor) if args.int8_probs else out / divisor
    out = out * (args.scales.v_factor / (1 if args.dropout is None else 1 - args.dropout.p))
    out = hadamard(out) if args.hadamard_cache else out
    return out, row_max, row_sum


def _logits_by_block(whole: Block, q: torch.Tensor) -> Iterator[tuple[Block, torch.Tensor]]:
    mean, rounded_q = key_mean(whole), as_computed(whole.args, transformed(whole.args, q))
    for block in key_blocks(whole):
        products = grouped_product(rounded_q, load_keys(block, mean).mT)
        yield block, logits(block, products if mean is None else products + grouped_product(q, mean.mT))


def _integer_product(whole: Block, q: torch.Tensor, row_max: torch.Tensor, row_sum: torch.Tensor) -> torch.Tensor:
    """TensorRT's p·v. It rounds normalised probabilities, so it takes a second pass over the keys."""
    args = whole.args
    assert args.probs_scale is not None
    sums = q.new_zeros(*q.shape[:2], args.v.shape[3], dtype=torch.float64)  # whole numbers, which fp64 holds exactly
    for block, scores in _logits_by_block(whole, q):
        codes = probability_codes(args, exp_below(scores, row_max) / row_sum)
        sums += grouped_product(drop(block, codes).double(), block.read("v", torch.float64))
    out = sums.to(q.dtype) * args.probs_scale
    if args.scales.v is not None and whole.keys:
        scale = whole.key_rows(args.scales.v)[:, :1].to(q.dtype).repeat_interleave(len(q) // args.v.shape[1], 0)
        out = (out * scale).masked_fill(row_max == -math.inf, 0)
    return out.masked_fill(row_sum.isnan(), math.nan)  # which no code can hold


def exp_below(logit: torch.Tensor, row_max: torch.Tensor) -> torch.Tensor:
    """Until a row has seen a key its maximum is −inf, and −inf − −inf is NaN."""
    return (logit - row_max.masked_fill(row_max == -math.inf, 0)).exp()


def grouped_product(by_head: torch.Tensor, by_kv_head: torch.Tensor) -> torch.Tensor:
    """`[heads, rows, n] @ [kv_heads, n, m]`, where consecutive heads share a matrix."""
    grouped = by_head.reshape(len(by_kv_head), -1, by_head.shape[2])
    return (grouped @ by_kv_head.to(by_head.dtype)).view(*by_head.shape[:2], -1)
