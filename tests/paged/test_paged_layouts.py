"""Every layout, dtype, kind of scale and page size gives attention on the values that the cache holds."""

import pytest
import torch
from support.eight_bit import INT8
from support.machine import slow_case
from support.paged import CHUNK, LENGTHS, filled
from support.paged_stores import E4M3_BY_TOKEN, FP16, INT8_BY_TOKEN, STORES, Store, both_widths, each_store
from support.tensors import misaligned, stored_as

decode_and_chunk = pytest.mark.parametrize(
    ("queries", "lengths"), [(1, LENGTHS), (CHUNK, [150])], ids=["decode", "chunk"]
)


@each_store
@decode_and_chunk
def test_stores(backend, store, queries, lengths):
    store.skip_if_unsupported(backend)
    filled(store, lengths).check(store.random_q(len(lengths), queries), backend)


@pytest.mark.parametrize("name", ["fp16", slow_case("fp16 phdsx phds"), "int8 by token", slow_case("e4m3 by token")])
@pytest.mark.parametrize("page_size", [1, 3, slow_case(48), 256])
@pytest.mark.parametrize("queries", [1, slow_case(CHUNK)])
def test_page_sizes(backend, name, page_size, queries):
    store = STORES[name]
    store.skip_if_unsupported(backend)
    filled(store, [300, page_size], page_size).check(store.random_q(2, queries), backend)


@pytest.mark.parametrize(
    "store",
    [
        *(Store(dims=dims) for dims in [(40, 72), (72, 40), (80, 80), (160, 160), (21, 260)]),
        *(slow_case(Store(dims=dims)) for dims in [(192, 128), (256, 256)]),
        Store(INT8, ("phdsx", "phds"), "hs", (80, 96)),
    ],
    ids=lambda store: f"{store.dtype} {store.dims}",
)
def test_head_sizes(backend, store):
    store.skip_if_unsupported(backend)
    filled(store, [150, 3]).check(store.random_q(2, 1), backend, into=True, splits=2)


@pytest.mark.parametrize("name", ["bf16 phsd", "e4m3 by token"])
@decode_and_chunk
def test_k_and_v_side_by_side_as_in_vllm(backend, name, queries, lengths):
    store = STORES[name]
    paged = filled(store, lengths)
    cache = paged.cache
    k, v = torch.cat((cache.k.view(torch.uint8), cache.v.view(torch.uint8)), -1).view(cache.k.dtype).chunk(2, -1)
    paged._replace(cache=store.wrap(k, v, cache.k_scale, cache.v_scale)).check(
        store.random_q(len(lengths), queries), backend
    )


def test_flat_slots_as_in_sglang(backend):
    paged = filled(FP16, page_size=1)
    k, v = paged.cache.k[:, 0], paged.cache.v[:, 0]
    paged._replace(cache=FP16.wrap(k[:, None], v[:, None])).check(FP16.random_q(4, 1), backend)


def test_misaligned_tensors(general_backend):
    paged = filled(FP16)
    cache = FP16.wrap(misaligned(paged.cache.k, 2), misaligned(paged.cache.v, 3))
    paged._replace(cache=cache).check(misaligned(FP16.random_q(4, 1), 1), general_backend)


@both_widths
def test_strided_queries_tables_and_lengths(backend, store):
    paged = filled(store)
    q = store.random_q(4, 2, heads=8)[:, :, 2:6]
    lengths = paged.lengths.repeat_interleave(3)[::3]
    paged._replace(table=stored_as(paged.table, (1, 0)), lengths=lengths).check(q, backend)


def test_queries_in_bhsd(backend):
    paged, q = filled(FP16), FP16.random_q(4, 3)
    out, lse = paged.attend(q, backend)
    other_out, other_lse = paged.attend(q.transpose(1, 2).contiguous(), backend, layout="bhsd")
    assert torch.equal(other_out.transpose(1, 2), out)
    assert torch.equal(other_lse, lse)


@decode_and_chunk
def test_int64_tables_and_lengths(fastest_backend, queries, lengths):
    filled(FP16, lengths, index_dtype=torch.int64).check(FP16.random_q(len(lengths), queries), fastest_backend)


@pytest.mark.parametrize("store", [INT8_BY_TOKEN, E4M3_BY_TOKEN], ids=["int8", "e4m3"])
def test_sequences_may_share_pages(backend, store):
    paged = filled(store, [150])
    k, v = (type(x)(x.data.expand(3, -1, -1, -1), x.scale.expand(3, -1, -1, -1)) for x in (paged.k, paged.v))
    shared = paged._replace(table=paged.table.expand(3, -1), lengths=paged.lengths.new_tensor([150, 31, 64]), k=k, v=v)
    shared.check(store.random_q(3, 1), backend)
