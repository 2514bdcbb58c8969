"""`indices`: each query sees the keys that it names, and no other row is read."""

import pytest
import torch
from support.features import random_sinks
from support.guards import bits
from support.latent import FORMATS, SMALL, SMALL_INT8, as_mask, filled_latent, parts_by_slot, random_lists
from support.machine import DEVICE, thorough_case
from support.paged import packed_queries
from support.quant import PER_ROW
from support.tensors import indices, stored_as
from support.tolerance import assert_same_bits

import octile

decode_and_prefill = pytest.mark.parametrize("splits", [None, 1], ids=["decode", "prefill"])


def only_named(form, lengths, named, page_size=16):
    """A cache in which every row that no query names is NaN."""
    return filled_latent(form, lengths, page_size, kept=as_mask(named, max(lengths)).any(1))


@pytest.mark.parametrize("name", ["fp16", "656 bytes", thorough_case("bf16 512"), "int8 with rope in the value"])
@decode_and_prefill
def test_formats(backend, name, splits):
    form, named = FORMATS[name], random_lists((2, 1), 90, 37)
    only_named(form, [90, 20], named).check(
        form.random_q(2, 1, heads=8), backend, indices=named, splits=splits, into=True
    )


@pytest.mark.parametrize(("heads", "queries"), [(3, 18), (40, 2), (128, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_heads_and_queries(backend, heads, queries, causal):
    named = random_lists((2, queries), 40, 12)
    paged = only_named(SMALL_INT8, [40, 9], named, page_size=5)
    paged.check(SMALL.random_q(2, queries, heads=heads), backend, indices=named, causal=causal, into=True)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (9, 0)},
        {"window": (4, 2), "causal": False, "align": "top_left"},
        {"softcap": 2.0, "scale": -0.3},
        {"quant": PER_ROW.quant(4 * SMALL.v_dim)},
    ],
    ids=["window", "top_left", "softcap", "quant"],
)
@decode_and_prefill
def test_options_still_apply(backend, options, splits):
    named = random_lists((2, 3), 40, 30)
    paged = filled_latent(SMALL, [40, 2])
    paged.check(SMALL.random_q(2, 3), backend, indices=named, sinks=random_sinks(4), splits=splits, **options)


@pytest.mark.parametrize("into", [False, True])
@decode_and_prefill
def test_a_mixed_batch_with_gaps(backend, into, splits):
    q, q_seqs = packed_queries(SMALL, [1, 18, 0, 3], [2, 0, 1, 3])
    named = stored_as(random_lists((len(q),), 50, 20, torch.int64), (1, 0))
    filled_latent(SMALL, [50, 33, 9, 0]).check(q, backend, q_seqs=q_seqs, indices=named, into=into, splits=splits)


def test_left_padded_queries(backend):
    q_seqs, named = octile.Sequences(indices([2, 0]), indices([2, 1])), random_lists((2, 4), 30, 16)
    filled_latent(SMALL, [30, 12]).check(SMALL.random_q(2, 4), backend, q_seqs=q_seqs, indices=named)


@decode_and_prefill
@pytest.mark.parametrize("entries", [[], [-1, -1, 9, 2**31 - 1, -(2**31), 2**32 + 1, -(2**32)]], ids=["empty", "bad"])
def test_a_list_that_names_no_key_gives_zeros(backend, splits, entries):
    named = indices([[entries]], torch.int64)
    out, lse = filled_latent(SMALL, [9]).attend(SMALL.random_q(1, 1), backend, indices=named, splits=splits)
    assert (out == 0).all()
    assert lse.isneginf().all()


@decode_and_prefill
def test_a_row_that_another_query_names_does_not_reach_this_one(backend, splits):
    paged, q, named = filled_latent(SMALL, [16]), SMALL.random_q(1, 2), indices([[[3, 0, 15], [7, 3, 1]]])
    clean = paged.run(q, indices=named, splits=splits, backend=backend)
    for hidden in (7, 15):  # the first query names 15, but it lies past its diagonal
        bits(parts_by_slot(paged.cache)[0])[paged.table[0, 0], hidden] = -1
    assert_same_bits(paged.run(q, indices=named, splits=splits, backend=backend)[:, 0], clean[:, 0])


@pytest.mark.usefixtures("_checked")
def test_only_the_named_rows_pages_need_ids(backend):
    paged, q, named = filled_latent(SMALL, [64]), SMALL.random_q(1, 1), indices([[[50, 2, 63]]])
    paged.table[0, 1:3] = indices([-1, 2**30])
    paged.check(q, backend, indices=named)
    with pytest.raises(ValueError, match=r"page_table\[0, 2\] is 1073741824"):
        paged.run(q, indices=named - 10, backend=backend)


@pytest.mark.usefixtures("_checked")
def test_a_key_that_is_named_twice_raises(backend):
    with pytest.raises(ValueError, match="indices names key 4 twice for query 1 of sequence 0"):
        filled_latent(SMALL, [9]).run(SMALL.random_q(1, 2), indices=indices([[[1, 2, 3], [4, 0, 4]]]), backend=backend)


def test_naming_every_key_is_dense_attention(backend):
    paged, q = filled_latent(SMALL, [40, 40]), SMALL.random_q(2, 1)
    every = torch.arange(40, device=DEVICE).expand(2, 1, 40)
    assert_same_bits(paged.attend(q, backend, indices=every, splits=1), paged.attend(q, backend, splits=1))
