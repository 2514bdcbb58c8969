"""Hopper's prefill kernel with packed GQA and split-KV, whose tiles come from a list that is made on the device."""

import random

import pytest
import torch
from support.attention import assert_attention, attend, back_to_back, batched_qkv, ragged
from support.eight_bit_oracle import assert_expected
from support.features import random_tree
from support.machine import needs_hopper
from support.paged import filled, packed_queries
from support.paged_features import each_feature_set
from support.paged_stores import E4M3_BY_TOKEN, FP16, INT8_HADAMARD
from support.quant import PER_ROW, STATIC, Form
from support.streams import capture
from support.tensors import indices
from support.tolerance import assert_same_bits

import octile

pytestmark = [pytest.mark.gpu, needs_hopper]

# Few tiles and long keys, so that the first and the last sequence are split.
KEYS, QUERIES = [3_000, 70, 9, 0, 130, 1_500], [1, 70, 0, 2, 33, 40]
each_width = pytest.mark.parametrize("store", [FP16, E4M3_BY_TOKEN], ids=["fp16", "e4m3"])


def check_mixed(store, keys=KEYS, queries=QUERIES, heads=4, kv_heads=2, page_size=16, **options):
    q, q_seqs = packed_queries(store, queries, [3] * len(queries), heads=heads)
    filled(store, keys, page_size, kv_heads=kv_heads).check(q, "hopper", q_seqs=q_seqs, **options)


@each_width
def test_one_kernel_takes_any_gqa_group(store):
    for group in (*range(1, 18), 24):
        check_mixed(store, heads=2 * group)


@each_width
@pytest.mark.parametrize("page_size", [1, 24, 48, 64, 256])
def test_any_page_size(store, page_size):
    check_mixed(store, page_size=page_size, into=True)


@pytest.mark.parametrize("dims", [(32, 32), (72, 40), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
def test_head_sizes(dims):
    check_mixed(FP16._replace(dims=dims), heads=6)


@each_width
@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("left", [3, 16, 70, 777])
def test_keys_before_a_window_may_hold_anything(store, page_size, left):
    firsts = [max(0, keys - queries - left) for keys, queries in zip(KEYS, QUERIES, strict=True)]
    q, q_seqs = packed_queries(store, QUERIES)
    filled(store, KEYS, page_size, first_keys=firsts).check(q, "hopper", q_seqs=q_seqs, window=(left, 0))


@each_width
@pytest.mark.parametrize("page_size", [16, 64])
def test_a_narrow_window_gives_each_sm_many_short_tiles(store, page_size):
    check_mixed(store, [2_100, 70, 1_300], [2_100, 1, 900], heads=32, page_size=page_size, window=(127, 0))


@each_feature_set
def test_features_under_a_window(features):
    options = features(2, (2, 4, 150, 700)) | {"window": (300, 0)}
    filled(FP16, [700, 400]).check(FP16.random_q(2, 150), "hopper", **options)


def test_one_token_of_a_large_group():
    store = FP16._replace(dims=(128, 128))
    with octile.trace() as calls:
        check_mixed(store, queries=[1] * len(KEYS), heads=24)
    assert any("splitkv" in call.name for call in calls)


@each_width
@each_feature_set
def test_features_through_the_combine_kernel(store, features):
    filled(store, [2_000, 1_100]).check(store.random_q(2, 40), "hopper", **features(2, (2, 4, 40, 2_000)))


@pytest.mark.parametrize("form", [STATIC, Form(group=64), PER_ROW], ids=["static", "by head", "by token"])
def test_quantized_results(form):
    check_mixed(FP16, heads=6, quant=form.quant(6 * 64))


def test_a_tree_over_a_transformed_cache():
    check_mixed(INT8_HADAMARD, heads=6, tree=random_tree(sum(QUERIES) + 18, 70), causal=False)


@each_width
@pytest.mark.parametrize("seed", range(8))
def test_random_batches(store, seed):
    rng = random.Random(seed)
    count = round(300 ** (seed / 7))
    queries = [rng.choice((0, 1, 1, 5, round(400 ** rng.random()))) for _ in range(count)] + [17]
    keys = [rng.choice((0, new, new + round((20_000 / count) ** rng.random()))) for new in queries]
    check_mixed(store, keys, queries)


def test_more_sequences_than_a_list_takes(monkeypatch):
    monkeypatch.setattr("octile.kernels.attention.work_list.MOST_SEQUENCES", 3)
    with octile.trace() as calls:
        check_mixed(E4M3_BY_TOKEN)
    assert not any("splitkv" in call.name for call in calls)


@each_width
def test_a_graph_splits_by_the_lengths_of_each_replay(store):
    paged, (q, q_seqs) = filled(store, [20_000, 2_000, 900]), packed_queries(store, [1, 1, 898])
    graph, result = capture(lambda: paged.run(q, q_seqs=q_seqs, return_lse=True, backend="hopper"))
    steps = [([20, 1, 1], [20_000, 9, 900]), ([0, 900, 0], [0, 2_000, 0]), ([0] * 3, [0] * 3), ([60] * 3, [60] * 3)]
    for queries, keys in steps:
        q_seqs.starts.copy_(back_to_back(queries).starts)
        paged.lengths.copy_(indices(keys))
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_expected(result, paged.expected(q, "hopper", q.dtype, q_seqs=q_seqs))


@each_width
def test_results_repeat(store):
    paged, (q, q_seqs) = filled(store, KEYS), packed_queries(store, QUERIES)
    assert_same_bits(*(paged.attend(q, "hopper", q_seqs=q_seqs) for _ in range(2)))


@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window": (700, 5)}], ids=str)
def test_dense_attention_with_few_queries(options):
    qkv = batched_qkv(40, 5_000, batch=2, heads=6, kv_heads=2)
    with octile.trace() as calls:
        result = attend(*qkv, "hopper", **options)
    assert "splitkv" in calls[0].name
    assert_attention(result, *qkv, **options)


def test_packed_dense_attention_with_few_queries():
    qkv, seqs = ragged(QUERIES, [3 * keys for keys in KEYS], heads=6, kv_heads=2)
    with octile.trace() as calls:
        result = attend(*qkv, "hopper", causal=True, **seqs)
    assert "splitkv" in calls[0].name
    assert_attention(result, *qkv, causal=True, **seqs)
