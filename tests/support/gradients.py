"""Attention's gradients by autograd through its definition, and how close Octile's must be."""

import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import octile
from octile.ops.attention import backward
from support.blocks import scores_in_blocks
from support.guards import poisoned_allocations
from support.oracle import as_bhsd, each_sequence, hide_drafts, scores_and_band
from support.philox import dropout_bytes
from support.tolerance import ROUNDING

LEARNED = "bias", "sinks"


def differentiable_attention(
    q,
    k,
    v,
    *,
    layout="bshd",
    q_seqs=None,
    k_seqs=None,
    bias=None,
    sinks=None,
    dropout=None,
    tree=None,
    blocks=None,
    skip_short=0,
    **scoring,
):
    """(out, lse) in plain PyTorch, in q's dtype, with the softmax in at least fp32."""
    packed, out = q.ndim == 3, q.new_zeros((*q.shape[:-1], v.shape[-1]))
    q, k, v = (as_bhsd(x, layout) for x in (q, k, v))
    batch, heads = q.shape[:2]
    by_token = [x[0].transpose(0, 1) if packed else x.transpose(1, 2) for x in (q, k)]
    listed = blocks and scores_in_blocks(blocks, *by_token, q_seqs, k_seqs or (q_seqs if packed else None))
    k, v = (x.repeat_interleave(batch // len(x), 0).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))

    def in_full(x):
        return x.expand(*lse.shape, x.shape[-1] if packed and x.ndim and x.shape[-1] > 1 else k.shape[2])

    for b, queries, keys, pairs in each_sequence(q, k, q_seqs, k_seqs, packed):
        if q[queries].shape[2] <= skip_short:
            continue
        own_bias = None if bias is None else in_full(bias)[pairs]
        scores, _ = scores_and_band(q[queries], k[keys], b, own_bias, q.dtype, **scoring)
        if tree is not None:
            hide_drafts(scores, tree[None, queries[2]] if packed else tree.expand(batch, -1, -1)[b])
        if listed is not None:
            scores = scores.masked_fill(~in_full(listed)[pairs], -torch.inf)
        last = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
        logits = torch.cat((scores, last[:, None, None].expand(*scores.shape[:-1], 1)), -1)
        empty = logits.isneginf().all(-1, keepdim=True)
        logs = logits.masked_fill(empty, 0).log_softmax(-1)  # its derivative is right even where an LSE is huge
        top = logs.argmax(-1, keepdim=True)
        lse[queries] = (logits.gather(-1, top) - logs.gather(-1, top)).masked_fill(empty, -torch.inf)[..., 0]
        weights = logs.exp().masked_fill(empty, 0)[..., :-1]
        if dropout:
            drawn = dropout_bytes(int(dropout.seed), int(dropout.offset), b, *scores.shape[1:]).to(q.device)
            weights = weights * (drawn <= math.floor(255 * (1 - dropout.p))) / (1 - dropout.p)
        as_bhsd(out, layout)[queries] = weights.to(q.dtype) @ v[keys]
    return out, lse[0] if packed else lse


def gradients_of(function, tensors, upstream):
    """By name. `upstream` has a gradient, or None, for each of the function's results."""
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    pairs = [(x, given.to(x.dtype)) for x, given in zip(function(**leaves), upstream, strict=True) if given is not None]
    if not any(x.requires_grad for x, _ in pairs):
        return {name: torch.zeros_like(x) for name, x in leaves.items()}
    results, given = zip(*pairs, strict=True)
    return dict(
        zip(leaves, torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True), strict=True)
    )


def assert_gradients_close(actual, exact, plain, dtype):
    """The error is at most 3 times that of plain PyTorch in the same dtype, plus a rounding floor.

    That holds for each gradient's largest error and, with a higher floor, for each row's.
    """
    assert actual.keys() == exact.keys()
    for name, found in actual.items():
        assert (found.shape, found.dtype) == (plain[name].shape, plain[name].dtype), name
        if found.numel() == 0:
            continue
        errors, usual = (torch.atleast_1d(x.double() - exact[name]).abs().amax(-1) for x in (found, plain[name]))
        # dP − delta cancels, and delta comes from the rounded output. So any row may have a large one's rounding.
        rounding = max(ROUNDING[dtype], ROUNDING[found.dtype])
        floor = max(x.abs().max() for x in (exact[name], exact["v"]) if x.numel())
        if name in LEARNED:  # a sum of dS, whose terms are about as large as the other gradients'
            floor = floor + 4 * sum(x.norm() for x in exact.values()) / math.sqrt(found.numel())
        allowed = torch.minimum(3 * usual.max() + rounding * floor, 3 * usual + 3 * rounding * floor)
        wrong = ~(errors <= allowed)  # NaN is wrong too
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.numel()} rows of d{name} are wrong, from {wrong.nonzero()[0].tolist()}; "
            f"the first is off by {errors[wrong][0]:.3g}, over {allowed[wrong][0]:.3g}"
        )


def learned_among(options):
    return {name: options[name] for name in LEARNED if name in options and options[name].is_floating_point()}


def random_upstream(q, v, layout="bshd", through=("out",)):
    rows = as_bhsd(q, layout).shape[:-1]
    d_out = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    d_lse = torch.randn(rows[1:] if q.ndim == 3 else rows, device=q.device)
    return d_out if "out" in through else None, d_lse if "lse" in through else None


def octile_gradients(qkv, backend, upstream, **options):
    def attend(**tensors):
        return octile.attention(**options | tensors, return_lse=True, backend=backend)

    return gradients_of(attend, dict(zip("qkv", qkv, strict=True)) | learned_among(options), upstream)


def assert_attention_gradients(actual, qkv, upstream, **options):
    tensors = dict(zip("qkv", qkv, strict=True)) | learned_among(options)
    tensors = {name: x for name, x in tensors.items() if name in actual}

    def attend(**given):
        return differentiable_attention(**options | given)

    exact = gradients_of(attend, {name: x.double() for name, x in tensors.items()}, upstream)
    assert_gradients_close(actual, exact, gradients_of(attend, tensors, upstream), qkv[0].dtype)


@contextmanager
def only_poisoned_allocations():
    """PyTorch poisons only when it is asked for repeatable bits, which would keep the default kernels from running."""
    with poisoned_allocations(), mock.patch("torch.are_deterministic_algorithms_enabled", return_value=False):
        yield


def check_gradients(qkv, backend, *, through=("out",), deterministic=False, **options):
    upstream = random_upstream(qkv[0], qkv[2], options.get("layout", "bshd"), through)
    with only_poisoned_allocations():
        actual = octile_gradients(qkv, backend, upstream, deterministic=deterministic, **options)
    assert_attention_gradients(actual, qkv, upstream, **options)
    return actual


def backward_call(q, k, v, **options):
    """The backward operator, as autograd would call it, on random results. No forward pass runs."""
    d_out, d_lse = random_upstream(q, v, through=("out", "lse"))
    saved = {"output": torch.randn_like(d_out), "lse": d_lse.abs() + 5, "d_output": d_out}
    return partial(backward_operator, q=q, k=k, v=v, **saved, **options)


def backward_operator(**arguments):
    return backward.DENSE(arguments)
