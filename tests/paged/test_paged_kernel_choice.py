"""Which kernel serves a call, and that no length or table width makes another."""

import pytest
import torch
from support.attention import attend, batched_qkv
from support.machine import needs_hopper, too_slow_to_interpret
from support.paged import filled, packed_queries
from support.paged_stores import FP16, Store

import octile


@pytest.fixture
def kernel_backend(backend):
    if backend == "reference":
        pytest.skip("the reference has no kernels to choose from")
    return backend


def traced(function, *arguments, **options):
    with octile.trace() as calls:
        function(*arguments, **options)
    (call,) = calls
    return call


def decodes(call):
    return call.name.startswith(f"decode_{call.backend}")


CHOICES = [(1, None, True), (4, None, True), (17, None, False), (1, 1, False), (17, 2, True)]


@pytest.mark.parametrize(("queries", "splits", "expected"), CHOICES)
def test_paged(kernel_backend, queries, splits, expected):
    call = traced(filled(FP16, [70]).attend, FP16.random_q(1, queries), kernel_backend, splits=splits)
    assert decodes(call) == expected


@pytest.mark.parametrize(
    ("keys", "queries", "splits", "expected"), [(64, 1, None, False), *((65, *x) for x in CHOICES)]
)
def test_dense(kernel_backend, keys, queries, splits, expected):
    qkv = batched_qkv(queries, keys, heads=4, kv_heads=2)
    assert decodes(traced(attend, *qkv, kernel_backend, causal=True, splits=splits)) == expected


@pytest.mark.parametrize(("heads", "queries", "on_hopper"), [(2, 16, True), (8, 2, True), (8, 8, False), (64, 1, True)])
def test_drafts_that_fill_a_tile_go_to_hoppers_prefill_kernel(kernel_backend, heads, queries, on_hopper):
    call = traced(filled(FP16, [70]).attend, FP16.random_q(1, queries, heads=heads), kernel_backend)
    assert decodes(call) == (on_hopper or kernel_backend != "hopper")


def test_a_packed_batch_of_short_sequences(kernel_backend):
    q, q_seqs = packed_queries(FP16, [1, 1], max_length=1)
    assert decodes(traced(filled(FP16, [70, 3]).attend, q, kernel_backend, q_seqs=q_seqs))


@too_slow_to_interpret
def test_lengths_and_table_widths_need_few_kernels(kernel_backend):
    paged, q = filled(FP16, [200], page_size=1), FP16.random_q(1, 1)
    narrowed = (paged._replace(table=paged.table[:, :n], lengths=paged.lengths.clamp(max=n)) for n in range(1, 201))
    assert len({traced(x.attend, q, kernel_backend).name for x in narrowed}) <= 2


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    "store", [Store(dims=(21, 260)), Store(torch.float32, ("phdsx", "phsd"), dims=(32, 32))], ids=["odd heads", "fp32"]
)
def test_what_hopper_refuses_goes_to_the_portable_kernel(store):
    paged, q = filled(store), store.random_q(4, 1)
    with pytest.raises(ValueError, match="hopper"):
        paged.attend(q, "hopper")
    assert traced(paged.attend, q, None).backend == "portable"
    assert traced(filled(FP16).attend, FP16.random_q(4, 1), None).backend == "hopper"
