"""`hadamard=True`, on a cache and beside `compute`: callers see only a smaller error."""

import pytest
import torch
from paged.test_cache_write import TOKENS, check_write
from support.attention import attend, batched_qkv, sequences
from support.eight_bit import INT8, check_eight_bit, quantized_like
from support.eight_bit_oracle import assert_expected, relative_error
from support.machine import DEVICE
from support.oracle import naive_attention
from support.paged import CHUNK, filled, mixed_batch
from support.paged_features import each_feature_set
from support.paged_stores import INT8_HADAMARD, Store
from support.quant import PER_ROW, STATIC
from support.rotary import random_rotary
from support.streams import capture
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import compiled

import octile

FLOATS = Store(hadamard=True)
decode_and_prefill = pytest.mark.parametrize("queries", [1, CHUNK])


def with_outliers(x):
    """One channel is far larger than the others, as in real keys."""
    x[..., 5] *= 20
    return x


@pytest.mark.parametrize("store", [INT8_HADAMARD, FLOATS._replace(dims=(96, 40))], ids=["int8", "fp16"])
@pytest.mark.parametrize(("width", "interleaved"), [(96, False), (24, False), (40, True)])
def test_write_transforms_after_rotary(general_backend, store, width, interleaved):
    check_write(store, general_backend, rotary=random_rotary(TOKENS, width, None, interleaved))


def test_write_only_rotates_q(general_backend):
    q, rotary = randn(TOKENS, 4, 128), random_rotary(TOKENS, 128)
    rotated = octile.rotate(q, rotary, backend=general_backend)
    check_write(INT8_HADAMARD, general_backend, rotary=rotary, q=q)
    assert_same_bits(q, rotated)


@decode_and_prefill
@pytest.mark.parametrize("dims", [(64, 64), (96, 192), (256, 256), (72, 160), (21, 6)], ids=str)
def test_head_sizes(backend, dims, queries):
    store = INT8_HADAMARD._replace(dims=dims)
    store.skip_if_unsupported(backend)
    filled(store).check(store.random_q(4, queries, heads=2), backend)


@pytest.mark.parametrize("queries", [1, 4, 16, CHUNK])
@pytest.mark.parametrize("store", [FLOATS, INT8_HADAMARD._replace(scales="channel")], ids=["fp16", "by channel"])
def test_other_caches(backend, store, queries):
    filled(store).check(store.random_q(4, queries, heads=8), backend, into=True)


@each_feature_set
def test_features_in_a_mixed_batch(fastest_backend, features):
    paged, q, q_seqs = mixed_batch(INT8_HADAMARD, heads=2)
    paged.check(q, fastest_backend, q_seqs=q_seqs, **features(6, (2, len(q), 150)))


@decode_and_prefill
@pytest.mark.parametrize("form", [PER_ROW, STATIC], ids=["per row", "static"])
def test_the_output_is_restored_before_quant(backend, form, queries):
    filled(INT8_HADAMARD).check(INT8_HADAMARD.random_q(4, queries, heads=2), backend, quant=form.quant(2 * 128))


def write_and_attend(cache, q, k, v, backend=None):
    """One sequence, in the cache's first pages of 16."""
    slots = torch.arange(k.shape[1], device=DEVICE)
    cache.write(k[0], v[0], slots, backend=backend)
    return octile.paged_attention(q, cache, slots[None, ::16] // 16, slots[-1:] + 1, backend=backend)


def empty_cache(**options):
    return octile.PagedCache.empty(10, 16, 2, 64, dtype=INT8, device=DEVICE, **options)


def test_a_cache_with_outliers_errs_less(backend):
    q, k, v = batched_qkv(8, 150)
    qkv = q / 4, with_outliers(k), with_outliers(v)
    exact = naive_attention(*qkv).out
    plain, spread = (
        relative_error(write_and_attend(empty_cache(hadamard=on), *qkv, backend), exact) for on in (False, True)
    )
    assert spread < 0.6 * plain


@pytest.mark.parametrize("dim", [64, 96])
def test_compute_with_outliers_errs_less(backend, dim):
    q, k, v = batched_qkv(20, 150, dim=dim)
    qkv = q / 4, with_outliers(k), v
    exact = naive_attention(*qkv).out
    plain, spread = (relative_error(attend(*qkv, backend, compute=INT8, hadamard=on)[0], exact) for on in (False, True))
    assert spread < 0.5 * plain


def test_compute_keeps_the_lse_and_takes_shared_keys(backend):
    q, k, v = batched_qkv(20, 150, batch=2)
    check_eight_bit(q, k + 8 * randn(2, 64), v, backend, compute=INT8, hadamard=True, causal=True)
    check_eight_bit(q, k[:1], v[:1], backend, compute=INT8, hadamard=True, k_seqs=sequences(None, [150, 9]))


def test_refusals():
    (q, k, v), where = batched_qkv(1, 9), (indices([[0]]), indices([9]))
    with pytest.raises(ValueError, match=r"hadamard=True.*compute is None"):
        octile.attention(q, k, v, hadamard=True)
    with pytest.raises(ValueError, match="hadamard=True is not for paged_attention"):
        octile.paged_attention(q, empty_cache(), *where, hadamard=True)
    with pytest.raises(TypeError, match=r"cache\.hadamard"):
        octile.paged_attention(quantized_like(q, INT8, "tensor"), empty_cache(hadamard=True), *where)
    with pytest.raises(TypeError, match="hadamard"):
        empty_cache(hadamard="yes")


def test_a_moved_cache_keeps_it():
    assert empty_cache(hadamard=True).to("meta").hadamard


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compile_tells_the_two_kinds_of_cache_apart():
    fast, qkv = compiled(write_and_attend), batched_qkv(3, 40)
    for on in (True, False):
        caches = [empty_cache(hadamard=on, scale_layout="psh") for _ in range(2)]
        assert_same_bits((fast(caches[0], *qkv), caches[0].k), (write_and_attend(caches[1], *qkv), caches[1].k))


def test_a_graph_replays_with_new_lengths(gpu_backend):
    paged, q = filled(INT8_HADAMARD, [5_000, 300]), INT8_HADAMARD.random_q(2, 1)
    graph, result = capture(lambda: paged.run(q, return_lse=True, backend=gpu_backend))
    paged.lengths.sub_(123)
    graph.replay()
    assert_expected(result, paged.expected(q, gpu_backend, q.dtype))
