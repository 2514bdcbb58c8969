"""Operands for attention's features, and the two ragged calls on which each feature is tried.

On a GPU a bias's dtype, its alignment, and whether it is broadcast over rows or columns each mean another compilation.
"""

import pytest
import torch

from support.attention import batched_qkv, packed_qkv, sequences
from support.guards import Guarded
from support.machine import DEVICE
from support.oracle import as_bhsd, each_sequence, visible_keys
from support.tensors import randn, with_aligned_rows


def random_bias(*shape, dtype=torch.float16):
    """Its rows are aligned. As a mask, it keeps two keys in three."""
    values = randn(*shape, dtype=torch.float32)
    bias = values > -0.43 if dtype == torch.bool else values.to(dtype)
    return with_aligned_rows(bias) if shape else bias


def random_tree(*shape):
    """Any mask will do, so a query may see later drafts, and not itself."""
    return torch.rand(shape, device=DEVICE) < 0.5


def random_slopes(*shape):
    return torch.rand(shape, device=DEVICE) / 8


def random_sinks(heads):
    """Some outweigh a few hundred keys, and some hardly show."""
    return 3 + 3 * randn(heads, dtype=torch.float32)


def guarded_record(*shape):
    return Guarded(shape, torch.uint8)


def padded_call(**sizes):
    """Q, K and V, options, and a full bias's shape. No start and no window's first key falls on a tile or a vector."""
    qkv = batched_qkv(150, 290, batch=4, **sizes)
    q_seqs, k_seqs = sequences([3, 130, 70, 9], [140, 9, 0, 30]), sequences([5, 19, 0, 201], [270, 213, 40, 11])
    return qkv, {"q_seqs": q_seqs, "k_seqs": k_seqs, "window": (77, 0)}, (4, qkv[0].shape[2], 150, 290)


def packed_call(**sizes):
    """The same, packed. Some rows are in no sequence, and some see no key."""
    qkv = packed_qkv(200, 450, **sizes)
    q_seqs, k_seqs = sequences([3, 143, 152, 152, 182, 187]), sequences([5, 195, 408, 430, 441, 441])
    return qkv, {"q_seqs": q_seqs, "k_seqs": k_seqs, "window": (77, 0)}, (qkv[0].shape[1], 200, 213)


each_ragged_call = pytest.mark.parametrize("ragged_call", [padded_call, packed_call], ids=["padded", "packed"])


def sequence_count(qkv, options):
    return len(qkv[0]) if qkv[0].ndim == 4 else len(options["q_seqs"].starts) - 1


def keys_in_reach(q, k, *, q_seqs, k_seqs, window):
    """Which rows of k lie inside a sequence that has queries, and not before the window of its first."""
    reached = torch.zeros_like(k[..., :1], dtype=torch.bool)
    for _, queries, keys, _ in each_sequence(as_bhsd(q), as_bhsd(k), q_seqs, k_seqs, packed=q.ndim == 3):
        if rows := as_bhsd(q)[queries].shape[2]:
            as_bhsd(reached)[keys][:, :, -rows - window[0] :] = True
    return reached


def scores_in_band(q, k, shape, *, q_seqs=None, k_seqs=None, **mask):
    """Which entries of a full bias lie inside a sequence, and inside its causal mask and window."""
    inside = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
    full = inside.view(-1, *shape[-3:])
    for *_, pairs in each_sequence(as_bhsd(q), as_bhsd(k), q_seqs, k_seqs, packed=q.ndim == 3):
        full[pairs] = visible_keys(*full[pairs].shape[2:], **mask, device=DEVICE)
    return inside
