"""The variants in examples/, each against a dense bias that is built another way."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv
from support.tensors import indices, randn

pytest.importorskip("triton")

from variants import document_mask, prefix_lm_mask, t5_bias


def test_document_mask(backend, device):
    documents = [[3, 130, 17], [149, 1]]
    ids = indices([[number for number, length in enumerate(row) for _ in range(length)] for row in documents])
    mask = torch.stack([torch.block_diag(*(torch.ones(length, length) for length in row)) for row in documents])
    qkv = batched_qkv(150, 150, batch=2)
    result = attend(*qkv, backend, variant=document_mask(ids), causal=True)
    assert_attention(result, *qkv, bias=mask[:, None].to(device, torch.bool), causal=True)


def test_prefix_lm_mask(backend, device):
    prefixes = [0, 70, 150]
    mask = torch.ones(3, 1, 150, 150, device=device).tril().bool()
    for entry, prefix in zip(mask, prefixes, strict=True):
        entry[..., :prefix] = True
    qkv = batched_qkv(150, 150, batch=3, heads=1)
    assert_attention(attend(*qkv, backend, variant=prefix_lm_mask(indices(prefixes))), *qkv, bias=mask)


@pytest.mark.parametrize("bidirectional", [True, False], ids=["encoder", "decoder"])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (16, 40)])
def test_t5_bias_has_transformers_buckets(backend, device, buckets, max_distance, bidirectional):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    positions, table = torch.arange(150), randn(buckets, 2, dtype=torch.float32)
    bucket = t5.T5Attention._relative_position_bucket(
        positions - positions[:, None], bidirectional, buckets, max_distance
    )
    qkv = batched_qkv(150, 150)
    result = attend(*qkv, backend, variant=t5_bias(table, bidirectional=bidirectional, max_distance=max_distance))
    assert_attention(result, *qkv, bias=table[bucket.to(device)].permute(2, 0, 1))
