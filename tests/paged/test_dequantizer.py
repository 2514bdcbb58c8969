"""8-bit pages in Hopper's prefill kernel: dequantized as they are read or, if many tiles read them, once before."""

import pytest
import torch
from support.eight_bit import INT8, rescaled
from support.guards import bits
from support.machine import DEVICE, needs_hopper
from support.paged import filled, packed_queries
from support.paged_stores import Store
from support.quant_oracle import E4M3, E5M2
from support.tensors import indices
from support.tolerance import assert_same_bits

import octile

pytestmark = [pytest.mark.gpu, needs_hopper]

BF16, ROWS = torch.bfloat16, ("phsd", "pshd")
INT8_STORE = Store(INT8, ROWS, "hs", (128, 128), BF16)
BY_TOKEN = [
    INT8_STORE,
    Store(INT8, ROWS, "psh", (64, 64)),
    Store(E4M3, ROWS, "phs", (64, 64), BF16),
    Store(E4M3, ROWS, "sh", (128, 128)),
    Store(E5M2, ROWS, "hs", (64, 64)),
]
STORES = [
    *BY_TOKEN,
    Store(INT8, ROWS, "head", (96, 64), BF16),
    Store(INT8, ROWS, "tensor", (32, 32)),
    Store(E4M3, ROWS, "tensor", (128, 128), BF16),
    Store(INT8, ROWS, "hs", (256, 256), BF16),
    Store(INT8, ROWS, "hs", (192, 128), BF16),
    Store(E4M3, ROWS, "hs", (48, 80), BF16),
]
# Under 8 query heads for each KV head, the blocks of the second sequence and of the last are reused.
KEYS, QUERIES = [1_200, 1_000, 0, 45, 700], [1, 400, 3, 20, 700]


def name(store):
    return f"{store.dtype} by {store.scales} {store.dims} {store.q_dtype}".replace("torch.", "")


def mixed(store, page_size=16, **options):
    return filled(store, KEYS, page_size, **options), *packed_queries(store, QUERIES, heads=16)


@pytest.mark.parametrize("store", STORES, ids=name)
@pytest.mark.parametrize("page_size", [16, 128])
def test_chunks_among_decodes(store, page_size):
    paged, q, q_seqs = mixed(store, page_size)
    paged.check(q, "hopper", q_seqs=q_seqs)


@pytest.mark.parametrize("store", BY_TOKEN[:3], ids=name)
def test_reused_blocks_begin_with_the_window(store):
    firsts = [max(0, keys - queries - 333) for keys, queries in zip(KEYS, QUERIES, strict=True)]
    paged, q, q_seqs = mixed(store, first_keys=firsts)
    paged.check(q, "hopper", q_seqs=q_seqs, window=(333, 0))


@pytest.mark.parametrize("store", BY_TOKEN, ids=name)
@pytest.mark.parametrize("blocks", [0, 3, 11])
def test_a_result_does_not_depend_on_how_many_blocks_are_reused(store, blocks, monkeypatch):
    paged, q, q_seqs = mixed(store)
    with_room = paged.attend(q, "hopper", q_seqs=q_seqs, splits=1)
    room = blocks * 128 * 2 * sum(store.dims) * 2
    monkeypatch.setattr("octile.kernels.attention.fwd_sm90.dequantizer._REUSED_BYTES", room)
    with octile.trace():  # which plans the call again
        assert_same_bits(paged.attend(q, "hopper", q_seqs=q_seqs, splits=1), with_room)


@pytest.mark.parametrize("store", BY_TOKEN, ids=name)
def test_every_code_is_exact(store):
    """Each sequence has one key, so its result is its value. NaN and infinity are codes too."""
    k, v = store.random_kv(256, 2)
    bits(v.data).copy_((torch.arange(256, device=DEVICE) - 128).view(-1, 1, 1, 1))
    v.scale.fill_(-0.25)
    out, _ = filled(store, [1] * 256, kv=(k, v)).attend(store.random_q(256, 17), "hopper", causal=False)
    expected = (v.data[:, :1, :1].float() * -0.25).expand(out.shape)
    torch.testing.assert_close(out.float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("store", [INT8_STORE, BY_TOKEN[2]], ids=name)
@pytest.mark.parametrize("factor", [2.0**60, -1.0, 2.0**-60])
def test_bf16_takes_scales_of_any_size_and_sign(store, factor):
    k, v = store.random_kv(1, 300)
    paged = filled(store, [300], kv=(rescaled(k, 1 / factor), rescaled(v, factor)))
    paged.check(store.random_q(1, 40) * factor, "hopper")


def test_scales_in_16_bits():
    paged, q, q_seqs = mixed(INT8_STORE)
    narrow = [scale.bfloat16() for scale in (paged.cache.k_scale, paged.cache.v_scale)]
    results = (
        paged._replace(cache=INT8_STORE.wrap(paged.cache.k, paged.cache.v, *scales)).attend(q, "hopper", q_seqs=q_seqs)
        for scales in (narrow, [scale.float() for scale in narrow])
    )
    assert_same_bits(*results)


def test_a_page_outside_the_cache_reads_as_zeros(_unchecked):  # noqa: PT019
    paged, q, q_seqs = mixed(INT8_STORE)
    zeros = paged.table[0, 0].item()
    for tensor in (paged.cache.k, paged.cache.v):
        tensor[zeros] = 0
    paged.table[:, :2] = zeros
    expected = paged.attend(q, "hopper", q_seqs=q_seqs)
    paged.table[:, :2] = indices([-2, 2**31 - 1])
    assert_same_bits(paged.attend(q, "hopper", q_seqs=q_seqs), expected)
