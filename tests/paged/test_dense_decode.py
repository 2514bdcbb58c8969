"""`attention` with few queries over many dense keys, which the decode kernel serves."""

import pytest
import torch
from support.attention import attend, batched_qkv, check_attention, check_both_kinds_of_output, sequences
from support.eight_bit import MIXES
from support.machine import slow_case
from support.paged_features import each_feature_set
from support.quant import PER_ROW
from support.quant_attention import check_quantized_attention
from support.tensors import column_major
from support.tolerance import assert_same_bits

HEADS = {"heads": 4, "kv_heads": 2}


@pytest.mark.parametrize("queries", [1, slow_case(2), 7, slow_case(16)])
@pytest.mark.parametrize("keys", [65, slow_case(128), slow_case(1000)])
def test_few_queries(backend, queries, keys):
    check_attention(*batched_qkv(queries, keys, batch=2, **HEADS), backend, causal=True)


def test_bhsd_with_keys_shared_by_batch_entries(backend):
    qkv = batched_qkv(1, 150, batch=4, kv_batch=2, **HEADS)
    check_attention(*(x.transpose(1, 2).contiguous() for x in qkv), backend, layout="bhsd", causal=True)


def test_column_major_v(fastest_backend):
    q, k, v = batched_qkv(1, 150, **HEADS)
    check_attention(q, k, column_major(v), fastest_backend, causal=True)


@each_feature_set
def test_features_with_padding_on_both_sides(backend, features):
    seqs = {"q_seqs": sequences([0, 1, 2], [3, 2, 0]), "k_seqs": sequences([5, 131, 0], [190, 60, 9])}
    check_attention(*batched_qkv(3, 200, batch=3, **HEADS), backend, **seqs, **features(3, (3, 4, 3, 200)))


def test_garbage_outside_sequences_and_before_the_window(backend):
    q, k, v = batched_qkv(1, 300, batch=3, **HEADS)
    options = {"k_seqs": sequences([3, 100, 7], [280, 20, 0]), "window": (140, 0)}
    check_both_kinds_of_output((q, k, v), backend, **options)
    expected = attend(q, k, v, backend, **options)
    for x in (k, v):
        x[0, :142] = x[0, 283:] = x[1, :100] = x[1, 120:] = x[2] = torch.nan
    assert_same_bits(attend(q, k, v, backend, **options), expected)


@pytest.mark.parametrize(
    "name", ["int8 k and v", "e4m3 k and v", "e5m2 k and int8 v by channel", "int8 q and k", "e4m3 by token"]
)
def test_eight_bit_operands(fastest_backend, name):
    MIXES[name].check(MIXES[name].batched(2, 150, batch=2, **HEADS), fastest_backend, causal=True)


def test_quantized_result(fastest_backend):
    check_quantized_attention(*batched_qkv(1, 150, batch=2, **HEADS), fastest_backend, PER_ROW.quant(4 * 64), into=True)
