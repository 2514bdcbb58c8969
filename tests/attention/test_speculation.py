"""Hopper's speculative steps trust an old `row_max`. Keys that pass it by far must not change a bit of the result."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, make_loud, ragged
from support.features import random_sinks, random_slopes
from support.machine import DEVICE, needs_hopper
from support.paged import filled, packed_queries
from support.paged_stores import Store
from support.tensors import indices, randn
from support.tolerance import assert_same_bits

import octile
from octile.ops.core import plan_cache

HALF, BF16 = torch.half, torch.bfloat16

# Each key's logit. Hopper goes from the last key to the first.
LOUD = {
    "none": {},
    "within fp16's headroom": {700: 9},
    "just past it": {700: 13.5},
    "past bf16's": {700: 21},
    "past fp32's range": {700: 200},
    "at the first key": {0: 40},
    "in the first block that speculates": {1450: 40},
    "many that fit one by one": dict.fromkeys(range(512, 640), 11),
    "ever louder": {key: (1600 - key) / 4 for key in range(50, 1600, 100)},
}


def assert_speculation_changes_nothing(monkeypatch, call):
    with octile.trace() as calls:
        result = call()
    assert any(getattr(each.config, "speculates", False) for each in calls)
    with monkeypatch.context() as patch:
        patch.setattr("octile.kernels.attention.fwd_sm90.plan._may_speculate", lambda *_: False)
        plan_cache.cache.clear()
        assert_same_bits(result, call())
    plan_cache.cache.clear()
    return result


@pytest.mark.parametrize("loud", ["past fp32's range", "ever louder"])
def test_loud_keys(backend, loud):
    q, k, v = batched_qkv(40, 1600, heads=1)
    make_loud(q, k, LOUD[loud])
    assert_attention(attend(q, k, v, backend, splits=1), q, k, v)


@pytest.mark.gpu
@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(("dtype", "dim"), [(HALF, 64), (BF16, 128), (HALF, 256)], ids=str)
    def test_each_kind_of_loud_key(self, monkeypatch, dtype, dim, causal):
        for logits in LOUD.values():
            q, k, v = batched_qkv(1600, 1600, dim=dim, dtype=dtype)
            make_loud(q, k, logits)
            call = lambda: attend(q, k, v, "hopper", causal=causal)  # noqa: B023, E731
            assert_attention(assert_speculation_changes_nothing(monkeypatch, call), q, k, v, causal=causal)

    @pytest.mark.parametrize(
        "options",
        [
            lambda: {"bias": randn(300, 1600)},
            lambda: {"bias": torch.arange(1600, device=DEVICE) < indices([*range(0, 1500, 5)])[:, None]},
            lambda: {"alibi": random_slopes(2)},
            lambda: {"softcap": 30.0},
            lambda: {"dropout": octile.Dropout(0.25, seed=3)},
            lambda: {"window": (1100, 40)},
            lambda: {"blocks": octile.Blocks(indices([[[[5, 12, 0, -1, 3, 7]] * 3]]))},
            lambda: {"compute": torch.float8_e4m3fn},
        ],
        ids=["bias", "late first keys", "alibi", "softcap", "dropout", "window", "blocks", "compute"],
    )
    def test_features(self, monkeypatch, options):
        (q, k, v), options = batched_qkv(300, 1600, dim=128), options()
        make_loud(q, k, {700: 40, 20: 60})
        result = assert_speculation_changes_nothing(monkeypatch, lambda: attend(q, k, v, "hopper", splits=1, **options))
        if not options.keys() & {"compute", "blocks"}:  # the oracle has neither
            assert_attention(result, q, k, v, **options)

    def test_sinks(self, monkeypatch):
        """Only the output is compared: each kernel's epilogue may round the LSE with sinks in its own way."""
        (q, k, v), sinks = batched_qkv(300, 1600, dim=128), random_sinks(2)
        make_loud(q, k, {700: 40, 20: 60})
        assert_speculation_changes_nothing(monkeypatch, lambda: attend(q, k, v, "hopper", splits=1, sinks=sinks)[0])
        assert_attention(attend(q, k, v, "hopper", splits=1, sinks=sinks), q, k, v, sinks=sinks)

    def test_tiles_that_fail_beside_tiles_that_do_not(self, monkeypatch):
        (q, k, v), seqs = ragged([700, 1, 130, 900], [700, 600, 0, 1000], heads=48, kv_heads=4)
        make_loud(q, k, {100: 40, 1310: 40})
        call = lambda: attend(q, k, v, "hopper", causal=True, splits=1, **seqs)  # noqa: E731
        assert_attention(assert_speculation_changes_nothing(monkeypatch, call), q, k, v, causal=True, **seqs)

    @pytest.mark.parametrize("page_size", [16, 5])
    def test_pages_and_splits(self, monkeypatch, page_size):
        store, lengths = Store(BF16, dims=(128, 128)), [9000, 1500, 400]
        k, v = store.random_kv(len(lengths), max(lengths), 2)
        q, seqs = packed_queries(store, [20, 300, 1], heads=8)
        make_loud(q, k, {key: 20 + key % 70 for key in range(10, 9000, 333)})
        cache = filled(store, lengths, page_size, kv=(k, v))
        assert_speculation_changes_nothing(monkeypatch, lambda: cache.attend(q, "hopper", q_seqs=seqs))
        cache.check(q, "hopper", q_seqs=seqs)

    def test_8_bit_pages(self, monkeypatch):
        """The turn's blocks pass through the dequantizer, and the chunk's are reused."""
        store = Store(torch.int8, scales="hs", dims=(128, 128))
        cache, (q, seqs) = filled(store, [3000, 2000]), packed_queries(store, [40, 900], heads=8)
        options = {"q_seqs": seqs, "scale": 2.0}
        assert_speculation_changes_nothing(monkeypatch, lambda: cache.attend(q, "hopper", **options))
        cache.check(q, "hopper", **options)
