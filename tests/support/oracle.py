"""Attention written straight from its definition, with whole score matrices. It shares no code with Octile."""

import math
from typing import NamedTuple

import torch

from support.philox import dropout_bytes


class Attended(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    spread: torch.Tensor  # like out; see assert_rows_close
    in_sequence: torch.Tensor  # like lse
    record: torch.Tensor | None = None  # what a poisoned `Dropout.record` must hold afterwards


def as_bhsd(tensor, layout="bshd"):
    """A view with axes [batch, heads, rows, dim]. A packed tensor is a batch of one."""
    if tensor.ndim == 3:
        return tensor.transpose(0, 1)[None]
    return tensor.transpose(1, 2) if layout == "bshd" else tensor


def per_row(lse, layout="bshd"):
    """A view of something shaped like LSE with its axes in the order of the output's rows."""
    return lse.transpose(-1, -2) if lse.ndim == 2 or layout == "bshd" else lse


def past_the_diagonal(queries, keys, align, device):
    diagonal = torch.arange(queries, device=device)[:, None] + (keys - queries if align == "bottom_right" else 0)
    return torch.arange(keys, device=device) - diagonal


def visible_keys(queries, keys, causal=False, window=None, align="bottom_right", device=None):
    left, right = window or (None, None)
    if causal:
        right = 0
    ahead = past_the_diagonal(queries, keys, align, device)
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if left is not None and left >= 0:
        visible &= -ahead <= left
    if right is not None and right >= 0:
        visible &= ahead <= right
    return visible


def sequence_rows(seqs, tensor, batch):
    """For each sequence, its index into a tensor that as_bhsd returned. `batch` is None if packed."""
    starts = None if seqs is None or seqs.starts is None else seqs.starts.tolist()
    lengths = None if seqs is None or seqs.lengths is None else seqs.lengths.tolist()
    if batch is None:
        entries, starts, ends = [0] * (len(starts) - 1), starts[:-1], starts[1:]
    else:
        entries, starts, ends = range(batch), starts or [0] * batch, [tensor.shape[2]] * batch
    if lengths is not None:
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    spans = zip(entries, starts, ends, strict=True)
    return [(slice(entry, entry + 1), slice(None), slice(start, end)) for entry, start, end in spans]


def each_sequence(q, k, q_seqs, k_seqs, packed):
    """The sequence's number, and its indices into q, k and a full bias. An unpadded batch comes all at once."""
    if not (packed or q_seqs or k_seqs):
        yield list(range(len(q))), ..., ..., ...
        return
    batch, k_seqs = (None, k_seqs or q_seqs) if packed else (len(q), k_seqs)
    for b, (queries, keys) in enumerate(
        zip(sequence_rows(q_seqs, q, batch), sequence_rows(k_seqs, k, batch), strict=True)
    ):
        columns = slice(0, keys[2].stop - keys[2].start) if packed else keys[2]
        yield [b], queries, keys, (*queries, columns)


def hooked(variant, name, *arguments):
    """What a hook's PyTorch twin returns, or None if there is no such hook."""
    hook = variant and getattr(variant, name)
    return hook and hook[1](*arguments, *variant.tensors)


def scores_and_band(q, k, b, bias, rounded_to, *, scale=None, softcap=None, alibi=None, variant=None, **mask):
    """One sequence's scores, which are −inf where hidden, and the keys that its causal mask and window leave."""
    wide = torch.promote_types(q.dtype, torch.float32)
    queries, keys = q.shape[2], k.shape[2]
    h, i, j = (torch.arange(size, device=q.device) for size in (q.shape[1], queries, keys))
    b, h, i, j = (
        torch.tensor(b, dtype=h.dtype, device=q.device).view(-1, 1, 1, 1),
        h[:, None, None],
        i[:, None],
        j[None],
    )

    if (new_q := hooked(variant, "query", q.to(torch.promote_types(rounded_to, torch.float32)), b, h, i)) is not None:
        q = new_q.to(rounded_to).to(q.dtype)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).to(wide)
    if bias is not None and bias.dtype != torch.bool:
        scores += bias.to(wide)
    if alibi is not None:
        distance = past_the_diagonal(queries, keys, mask.get("align", "bottom_right"), q.device).abs()
        scores -= (alibi[h] if alibi.ndim == 1 else alibi[b, h]).to(wide) * distance
    if (new_scores := hooked(variant, "score", scores, b, h, i, j)) is not None:
        scores = new_scores.to(wide).expand_as(scores).clone()

    band = visible_keys(queries, keys, **mask, device=q.device)
    for kept in (band, bias, hooked(variant, "mask", b, h, i, j)):
        if kept is not None and kept.dtype == torch.bool:
            scores.masked_fill_(~kept, -torch.inf)
    return scores, band


def hide_drafts(scores, trees):
    """`trees` has one for each batch entry of the scores. With fewer keys than queries, the first drafts are gone."""
    queries, keys = scores.shape[2:]
    present = min(queries, keys)
    scores[..., keys - present :].masked_fill_(~trees[:, None, :queries, queries - present : queries], -torch.inf)


def softmax_beside(scores, sinks):
    """Probabilities and LSE. A sink is one more key, which has no value."""
    logits = scores
    if sinks is not None:
        logits = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)), -1)
    return logits.softmax(-1)[..., : scores.shape[-1]].masked_fill_(scores.isneginf(), 0), logits.logsumexp(-1)


def weighted_sum(probabilities, v):
    """The output and its spread."""
    return probabilities @ v, (probabilities.square() @ v.square()).sqrt()


def naive_attention(
    q,
    k,
    v,
    dtype=torch.float64,
    *,
    layout="bshd",
    q_seqs=None,
    k_seqs=None,
    bias=None,
    sinks=None,
    dropout=None,
    tree=None,
    skip_short=0,
    splits=None,
    weigh=weighted_sum,
    **scoring,
):
    """A dropout without a seed takes its bytes from its record. `splits` changes only a kernel's rounding."""
    packed, q_dtype = q.ndim == 3, q.dtype
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    spread = torch.zeros_like(out)
    q, k, v = (as_bhsd(tensor, layout).to(dtype) for tensor in (q, k, v))
    batch, heads = q.shape[:2]
    k, v = (x.repeat_interleave(batch // len(x), 0).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    lse = q.new_full(q.shape[:-1], -torch.inf)
    in_sequence = torch.zeros_like(lse, dtype=torch.bool)
    recorded = dropout and dropout.record
    record = None if recorded is None else torch.full_like(recorded, 255)

    def in_full(tensor):
        return tensor.expand(*lse.shape, tensor.shape[-1] if packed and tensor.shape[-1] > 1 else k.shape[2])

    for b, queries, keys, pairs in each_sequence(q, k, q_seqs, k_seqs, packed):
        if q[queries].shape[2] <= skip_short:
            continue
        own_bias = None if bias is None else in_full(bias)[pairs]
        scores, band = scores_and_band(q[queries], k[keys], b, own_bias, q_dtype, **scoring)
        if tree is not None:
            hide_drafts(scores, tree[None, queries[2]] if packed else tree.expand(batch, -1, -1)[b])
        probabilities, lse[queries] = softmax_beside(scores, sinks)
        if dropout:
            if dropout.seed is None:
                drawn = in_full(recorded)[pairs]
            else:
                drawn = dropout_bytes(int(dropout.seed), int(dropout.offset), b, *scores.shape[1:]).to(q.device)
            probabilities *= (drawn <= math.floor(255 * (1 - dropout.p))).to(scores.dtype) / (1 - dropout.p)
            if record is not None:
                (record[None] if packed else record)[pairs] = drawn.masked_fill(~band, 255)
        as_bhsd(out, layout)[queries], as_bhsd(spread, layout)[queries] = weigh(probabilities.to(dtype), v[keys])
        in_sequence[queries] = True
    return Attended(out, lse[0] if packed else lse, spread, in_sequence[0] if packed else in_sequence, record)


def naive_merge(outs, lses, dtype=torch.float64, *, layout="bshd", sinks=None):
    lses = torch.stack(list(lses)).double()
    lse = lses.logsumexp(0)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None].double())
    weights = (lses - lse).exp().nan_to_num(0).to(dtype)
    terms = torch.stack([per_row(w, layout)[..., None] * out.to(dtype) for w, out in zip(weights, outs, strict=True)])
    return Attended(terms.sum(0), lse, terms.square().sum(0).sqrt(), torch.ones_like(lse, dtype=torch.bool))
