"""Heads of 512 with a separate V, as Gemma 4 has. On Hopper they run in the latent kernel."""

import pytest
import torch
from support.attention import batched_qkv, check_attention, ragged
from support.eight_bit import INT8
from support.features import random_sinks
from support.paged import CHUNK, LENGTHS, filled, mixed_batch
from support.paged_features import each_feature_set
from support.paged_stores import Store
from support.quant import PER_ROW, Form
from support.quant_oracle import E4M3, E5M2
from support.tensors import indices

import octile

pytestmark = pytest.mark.gpu  # the interpreter would take minutes

DIM = 512
FP16 = Store(dims=(DIM, DIM))
STORES = {
    "fp16": FP16,
    "bf16 phsd": FP16._replace(dtype=torch.bfloat16, layouts=("phsd", "phsd")),
    "int8 by token": FP16._replace(dtype=INT8, scales="phs"),
    "e4m3 by token": FP16._replace(dtype=E4M3, scales="sh", q_dtype=torch.bfloat16),
    "e4m3 by head": FP16._replace(dtype=E4M3, scales="head"),
    "int8 by tensor": FP16._replace(dtype=INT8, scales="tensor", q_dtype=torch.bfloat16),
    "e5m2 by tensor": FP16._replace(dtype=E5M2, scales="tensor"),
}


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (16, 2), (6, 2), (72, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (5, 333), (70, 900), (140, 270), (270, 140), (3, 0)])
def test_dense(gpu_backend, heads, kv_heads, queries, keys):
    qkv = batched_qkv(queries, keys, batch=2, heads=heads, kv_heads=kv_heads, dim=DIM)
    check_attention(*qkv, gpu_backend, causal=True)


def test_more_tiles_than_programs(gpu_backend):
    check_attention(*batched_qkv(900, 900, heads=16, kv_heads=4, dim=DIM), gpu_backend, causal=True)


@pytest.mark.parametrize("queries", [2, 90])
def test_shared_keys_and_padding(gpu_backend, queries):
    qkv = batched_qkv(queries, 200, batch=4, kv_batch=2, heads=4, kv_heads=2, dim=DIM, dtype=torch.bfloat16)
    k_seqs = octile.Sequences(indices([0, 7, 100, 3]), indices([200, 150, 0, 1]))
    check_attention(*qkv, gpu_backend, k_seqs=k_seqs, window=(70, 9), sinks=random_sinks(4))


def test_packed(gpu_backend):
    qkv, seqs = ragged([140, 3, 0, 30], [140, 200, 5, 9], heads=8, kv_heads=2, dim=DIM)
    check_attention(*qkv, gpu_backend, causal=True, **seqs)


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
@pytest.mark.parametrize(("queries", "splits"), [(1, None), (CHUNK, None), (CHUNK, 1)])
def test_stores(gpu_backend, store, queries, splits):
    filled(store, [*LENGTHS, 400], page_size=5).check(store.random_q(5, queries), gpu_backend, splits=splits)


@pytest.mark.parametrize("dtypes", [(INT8, E4M3), (E4M3, E5M2)], ids=str)
def test_k_and_v_in_different_codes(gpu_backend, dtypes):
    def in_the_same_pages(dtype):
        torch.manual_seed(0)
        return filled(FP16._replace(dtype=dtype, scales="phs"), LENGTHS)

    keys, values = map(in_the_same_pages, dtypes)
    cache = keys.store.wrap(keys.cache.k, values.cache.v, keys.cache.k_scale, values.cache.v_scale)
    keys._replace(cache=cache, v=values.v).check(FP16.random_q(len(LENGTHS), 2), gpu_backend)


@pytest.mark.parametrize("max_length", [None, 20])
def test_a_mixed_batch(gpu_backend, max_length):
    """Under the hint, which is too low, all of it goes to the decode kernel."""
    paged, q, q_seqs = mixed_batch(FP16, gaps=[2, 0, 1, 0, 3, 0], heads=6, max_length=max_length)
    paged.check(q, gpu_backend, q_seqs=q_seqs, into=True)


@each_feature_set
@pytest.mark.parametrize("splits", [None, 1], ids=["decode", "prefill"])
def test_features(gpu_backend, features, splits):
    options = features(2, (2, 4, 3, 128))
    if hooks := options.get("variant"):
        options["variant"] = octile.Variant(score=hooks.score, mask=hooks.mask, tensors=hooks.tensors)
    filled(FP16, [100, 7]).check(FP16.random_q(2, 3), gpu_backend, splits=splits, **options)


@pytest.mark.parametrize("form", [PER_ROW, Form(group=DIM)], ids=["row", "head"])
def test_quant(gpu_backend, form):
    filled(FP16, [100, 7]).check(FP16.random_q(2, CHUNK), gpu_backend, quant=form.quant(4 * DIM))
