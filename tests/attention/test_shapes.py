"""Lengths, dtypes, head sizes, shared heads and scales."""

import pytest
import torch
from support.attention import attend, batched_qkv, check_attention, ragged, skip_if_unsupported
from support.machine import too_slow_to_interpret
from support.tolerance import assert_same_bits


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 300), (300, 1), (17, 15), (64, 64), (63, 65), (128, 128), (129, 127), (193, 257), (256, 384)],
)
def test_lengths(backend, queries, keys, causal):
    check_attention(*batched_qkv(queries, keys), backend, causal=causal)


@too_slow_to_interpret
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_long_sequences(backend, causal):
    check_attention(*batched_qkv(1100, 2100, heads=1), backend, causal=causal)


@pytest.mark.parametrize(
    ("dtype", "dim", "causal"),
    [
        (torch.float16, 32, False),
        (torch.float16, 128, False),
        (torch.bfloat16, 32, True),
        (torch.bfloat16, 64, False),
        (torch.bfloat16, 128, False),
        (torch.bfloat16, 128, True),
        (torch.float32, 32, False),
        (torch.float32, 128, True),
        (torch.float64, 64, True),
    ],
    ids=str,
)
def test_dtypes(backend, dtype, dim, causal):
    skip_if_unsupported(backend, dtype)
    check_attention(*batched_qkv(150, 270, batch=2, dim=dim, dtype=dtype), backend, causal=causal)


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float16, 32), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float32, 64)], ids=str
)
def test_packed_dtypes(backend, dtype, dim):
    skip_if_unsupported(backend, dtype)
    qkv, seqs = ragged([140, 3, 30], [140, 200, 9], dim=dim, dtype=dtype)
    check_attention(*qkv, backend, causal=True, **seqs)


@pytest.mark.parametrize("dim", [1, 8, 40, 68, 72, 80, 96, 160, 192, 256, 320, 512])
def test_head_sizes(backend, dim):
    skip_if_unsupported(backend, torch.float16, dim)
    check_attention(*batched_qkv(140, 270, dim=dim), backend, causal=True)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (96, 64), (32, 136), (24, 5), (512, 64), (8, 264)])
def test_v_has_its_own_size(backend, dim, v_dim):
    skip_if_unsupported(backend, torch.float16, dim, v_dim)
    check_attention(*batched_qkv(140, 270, dim=dim, v_dim=v_dim), backend)


def test_largest_head_in_fp32(general_backend):
    check_attention(*batched_qkv(40, 70, heads=1, dim=512, dtype=torch.float32), general_backend)


@pytest.mark.parametrize("queries", [1, 50])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (4, 2), (6, 2), (7, 1)])
def test_grouped_heads(backend, heads, kv_heads, queries):
    check_attention(*batched_qkv(queries, 70, batch=2, heads=heads, kv_heads=kv_heads), backend, causal=True)


@pytest.mark.parametrize(("batch", "kv_batch"), [(3, 1), (6, 2)])
def test_keys_shared_between_batch_entries(backend, batch, kv_batch):
    check_attention(*batched_qkv(20, 70, batch=batch, kv_batch=kv_batch, kv_heads=1), backend)


@pytest.mark.parametrize(("queries", "keys", "heads"), [(140, 70, 3), (4, 4, 4)])
def test_heads_before_rows(backend, queries, keys, heads):
    qkv = (x.transpose(1, 2).contiguous() for x in batched_qkv(queries, keys, batch=2, heads=heads))
    check_attention(*qkv, backend, layout="bhsd", causal=True)


@pytest.mark.parametrize("scale", [1, 0.01, 1e-30, 0.0, -0.3])
def test_scale(backend, scale):
    # With masked keys and empty rows, since −inf times a scale of 0 or less is no longer −inf.
    check_attention(*batched_qkv(170, 150), backend, scale=scale, window=(70, 0))


def test_default_scale_follows_the_size_of_q_not_v(backend):
    qkv = batched_qkv(9, 9, dim=96, v_dim=64)
    assert_same_bits(attend(*qkv, backend), attend(*qkv, backend, scale=96**-0.5))


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)], ids=str)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_empty_tensors(backend, shape, causal):
    batch, queries, keys = shape
    out, lse = attend(*batched_qkv(queries, keys, batch=batch), backend, causal=causal)
    assert (out.shape, lse.shape) == ((batch, queries, 2, 64), (batch, 2, queries))
    assert (out == 0).all()
    assert lse.isneginf().all()


def test_no_keys_still_writes_a_callers_out(backend):
    check_attention(*batched_qkv(5, 0, batch=2), backend)
