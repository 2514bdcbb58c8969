"""The same sequence gives the same bits, whenever it runs and whatever runs beside it."""

import pytest
import torch
from support.attention import attend, back_to_back, batched_qkv, ragged
from support.tolerance import assert_same_bits

full_and_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def test_repeated_calls(backend):
    qkv, seqs = ragged([140, 9], [200, 70])
    assert_same_bits(attend(*qkv, backend, causal=True, **seqs), attend(*qkv, backend, causal=True, **seqs))


@full_and_causal
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 128)], ids=str)
def test_repeated_calls_on_a_full_gpu(gpu_backend, dtype, dim, causal):
    qkv = batched_qkv(1000, 1000, batch=8, heads=16, dim=dim, dtype=dtype)
    first = attend(*qkv, gpu_backend, causal=causal)
    for _ in range(30):
        assert_same_bits(attend(*qkv, gpu_backend, causal=causal), first)


@full_and_causal
def test_packed_sequence_does_not_depend_on_its_neighbours(backend, causal):
    (q, k, v), seqs = ragged([37, 140, 200], [11, 270, 90], heads=1)
    out, lse = attend(q, k, v, backend, causal=causal, **seqs)
    queries, keys = slice(37, 177), slice(11, 281)
    alone = {"q_seqs": back_to_back([140]), "k_seqs": back_to_back([270])}
    result = attend(q[queries], k[keys], v[keys], backend, causal=causal, **alone)
    assert_same_bits(result, (out[queries], lse[:, queries]))


@full_and_causal
@pytest.mark.parametrize("queries", [1, 300])
def test_batch_entry_does_not_depend_on_the_batch_size(gpu_backend, queries, causal):
    qkv = batched_qkv(queries, 700, batch=100, heads=4)
    options = {"causal": causal, "splits": 1}
    out, lse = attend(*qkv, gpu_backend, **options)
    assert_same_bits(attend(*(x[41:42] for x in qkv), gpu_backend, **options), (out[41:42], lse[41:42]))


def test_short_tiles_keep_their_queries(gpu_backend):
    """Tiles of one or two steps are where the next tile's Q can arrive while this one's is still being read."""
    qkv = batched_qkv(256, 256, batch=64, heads=16, dim=128, dtype=torch.bfloat16)
    first = attend(*qkv, gpu_backend, causal=True)
    for _ in range(10):
        assert_same_bits(attend(*qkv, gpu_backend, causal=True), first)
