"""Attention written straight from its definition, with whole score matrices. It shares no code with Octile."""

from typing import NamedTuple

import torch


class Attended(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    spread: torch.Tensor  # like out; see assert_rows_close
    in_sequence: torch.Tensor  # like lse


def as_bhsd(tensor, layout="bshd"):
    """A view with axes [batch, heads, rows, dim]. A packed tensor is a batch of one."""
    if tensor.ndim == 3:
        return tensor.transpose(0, 1)[None]
    return tensor.transpose(1, 2) if layout == "bshd" else tensor


def per_row(lse, layout="bshd"):
    """A view of something shaped like LSE with its axes in the order of the output's rows."""
    return lse.transpose(-1, -2) if lse.ndim == 2 or layout == "bshd" else lse


def visible_keys(queries, keys, causal=False, window=None, align="bottom_right", device=None):
    left, right = window or (None, None)
    if causal:
        right = 0
    diagonal = torch.arange(queries, device=device)[:, None] + (keys - queries if align == "bottom_right" else 0)
    ahead = torch.arange(keys, device=device) - diagonal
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
    return [(entry, slice(None), slice(start, end)) for entry, start, end in zip(entries, starts, ends, strict=True)]


def naive_attention(q, k, v, dtype=torch.float64, *, layout="bshd", q_seqs=None, k_seqs=None, scale=None, **mask):
    packed = q.ndim == 3
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    spread = torch.zeros_like(out)
    q, k, v = (as_bhsd(tensor, layout).to(dtype) for tensor in (q, k, v))
    batch, heads = q.shape[:2]
    k, v = (x.repeat_interleave(batch // len(x), 0).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    lse = q.new_full(q.shape[:-1], -torch.inf)
    in_sequence = torch.zeros_like(lse, dtype=torch.bool)

    if packed:
        pairs = zip(sequence_rows(q_seqs, q, None), sequence_rows(k_seqs or q_seqs, k, None), strict=True)
    elif q_seqs or k_seqs:
        pairs = zip(sequence_rows(q_seqs, q, batch), sequence_rows(k_seqs, k, batch), strict=True)
    else:
        pairs = [(..., ...)]
    for queries, keys in pairs:
        scores = q[queries] @ k[keys].mT * scale
        visible = visible_keys(*scores.shape[-2:], **mask, device=q.device)
        scores.masked_fill_(~visible, -torch.inf)
        probabilities = scores.softmax(-1).masked_fill_(~visible, 0)
        as_bhsd(out, layout)[queries] = probabilities @ v[keys]
        as_bhsd(spread, layout)[queries] = (probabilities.square() @ v[keys].square()).sqrt()
        lse[queries] = scores.logsumexp(-1)
        in_sequence[queries] = True
    return Attended(out, lse[0], spread, in_sequence[0]) if packed else Attended(out, lse, spread, in_sequence)


def naive_merge(outs, lses, dtype=torch.float64, *, layout="bshd"):
    lses = torch.stack(list(lses)).double()
    lse = lses.logsumexp(0)
    weights = (lses - lse).exp().nan_to_num(0).to(dtype)
    terms = torch.stack([per_row(w, layout)[..., None] * out.to(dtype) for w, out in zip(weights, outs, strict=True)])
    return Attended(terms.sum(0), lse, terms.square().sum(0).sqrt(), torch.ones_like(lse, dtype=torch.bool))
