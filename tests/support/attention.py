"""Make attention's inputs, call it, and hold the result against the oracle.

Every new mix of dtype, head size and features is another compilation on a GPU, while lengths, head counts and window
bounds are free. So the defaults here (fp16, heads of 64, int32 indices, LSE on) are what a test uses unless it is about
one of them.
"""

import itertools

import pytest
import torch

import octile
from support.guards import Guarded, is_poison, poisoned_allocations
from support.machine import skip_if_inexact_here
from support.oracle import as_bhsd, naive_attention, per_row
from support.tensors import indices, randn
from support.tolerance import assert_lse_close, assert_rows_close, assert_same_bits

both_alignments = pytest.mark.parametrize("align", ["bottom_right", "top_left"])


def batched_qkv(queries, keys, *, batch=1, heads=2, kv_batch=None, kv_heads=None, dim=64, v_dim=None, dtype=torch.half):
    kv_rows = (kv_batch or batch, keys, kv_heads or heads)
    return (
        randn(batch, queries, heads, dim, dtype=dtype),
        randn(*kv_rows, dim, dtype=dtype),
        randn(*kv_rows, v_dim or dim, dtype=dtype),
    )


def packed_qkv(queries, keys, **sizes):
    return tuple(tensor[0] for tensor in batched_qkv(queries, keys, **sizes))


def sequences(starts=None, lengths=None, dtype=torch.int32):
    return octile.Sequences(*(None if values is None else indices(values, dtype) for values in (starts, lengths)))


def back_to_back(lengths, dtype=torch.int32):
    return sequences([0, *itertools.accumulate(lengths)], dtype=dtype)


def ragged(q_lengths, k_lengths, **sizes):
    """Packed Q, K and V with no gaps, and the options that describe their sequences."""
    qkv = packed_qkv(sum(q_lengths), sum(k_lengths), **sizes)
    return qkv, {"q_seqs": back_to_back(q_lengths), "k_seqs": back_to_back(k_lengths)}


def skip_if_unsupported(backend, dtype, *head_sizes):
    skip_if_inexact_here(dtype)
    if backend != "reference" and dtype == torch.float64:
        pytest.skip("only the reference takes fp64")
    odd_heads = any(size % 8 or size > 256 for size in head_sizes) and set(head_sizes) != {512}
    if backend == "hopper" and (dtype == torch.float32 or odd_heads):
        pytest.skip("the Hopper kernels take 16-bit heads whose size is 512, or a multiple of 8 up to 256")


def guarded_outputs(q, v, layout="bshd", dtype=None):
    lse_shape = as_bhsd(q, layout).shape[:-1]
    return (
        Guarded((*q.shape[:-1], v.shape[-1]), dtype or q.dtype),
        Guarded(lse_shape[1:] if q.ndim == 3 else lse_shape, torch.float32),
    )


def attend(q, k, v, backend, **options):
    """(out, lse), in tensors that Octile allocates."""
    with poisoned_allocations():
        return octile.attention(q, k, v, return_lse=True, backend=backend, **options)


def assert_matches(result, exact, plain, layout="bshd", softcap=None):
    out, lse = result
    assert_rows_close(out, exact.out, plain.out, exact.spread)
    assert_lse_close(lse, exact.lse, softcap if plain.out.itemsize == 2 else None)
    assert (out[per_row(exact.lse, layout).isneginf()] == 0).all(), "a row that sees no key must be exactly 0"


def assert_attention(result, q, k, v, **options):
    """`result` is the (out, lse) of these arguments."""
    exact, plain = (naive_attention(q, k, v, dtype, **options) for dtype in (torch.float64, q.dtype))
    assert_matches(result, exact, plain, options.get("layout", "bshd"), options.get("softcap"))


def check_attention(q, k, v, backend, *, outputs=None, against_reference=False, **options):
    """Run into guarded outputs. Rows in a sequence must be right, and everything else left alone.

    A dropout's record must start out poisoned.
    """
    layout = options.get("layout", "bshd")
    out, lse = outputs or guarded_outputs(q, v, layout)
    with octile.trace() as calls:
        octile.attention(q, k, v, out=out.tensor, lse_out=lse.tensor, backend=backend, **options)
    assert backend is None or all(call.backend == backend for call in calls)
    out.assert_guards_intact()
    lse.assert_guards_intact()

    exact, plain = (naive_attention(q, k, v, dtype, **options) for dtype in (torch.float64, q.dtype))
    padding, padding_rows = ~exact.in_sequence, per_row(~exact.in_sequence, layout)
    assert is_poison(out.tensor)[padding_rows].all(), "out was written outside the sequences"
    assert is_poison(lse.tensor)[padding].all(), "lse_out was written outside the sequences"
    result = out.tensor.masked_fill(padding_rows[..., None], 0), lse.tensor.masked_fill(padding, -torch.inf)
    assert_matches(result, exact, plain, layout, options.get("softcap"))
    if exact.record is not None:
        assert_same_bits(options["dropout"].record, exact.record)
    if against_reference:
        wide_out, wide_lse = (x.double() for x in attend(q, k, v, "reference", out_dtype=torch.float32, **options))
        assert_matches(result, exact._replace(out=wide_out, lse=wide_lse), plain, layout, options.get("softcap"))


def check_both_kinds_of_output(qkv, backend, **options):
    """Rows in no sequence are left alone in a caller's tensors, and are 0 and −inf in Octile's own."""
    check_attention(*qkv, backend, **options)
    assert_attention(attend(*qkv, backend, **options), *qkv, **options)


def one_hot_values(queries, keys, **sizes):
    """With Q = 0 and V one-hot, an output row shows the weight of each key."""
    q, k, v = batched_qkv(queries, keys, **{"heads": 1} | sizes)
    v[:] = torch.eye(keys, v.shape[-1])[:, None]
    return q.zero_(), k, v


def make_loud(q, k, logits):
    """Add `logits[key]` to the logits of some keys along k's third axis from the end, for one query in three."""
    q[..., 0], k[..., 0] = 0, 0
    q[..., ::3, :, 0] = 4
    for key, logit in logits.items():
        k[..., key, :, 0] = logit * q.shape[-1] ** 0.5 / 4
