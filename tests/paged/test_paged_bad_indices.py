"""Wrong page ids, lengths, slots and positions raise where checked, and elsewhere never lead outside the tensors."""

import pytest
import torch
from support.attention import guarded_outputs
from support.guards import amid_poison, bits, is_poison
from support.paged import CHUNK, filled
from support.paged_stores import FP16, both_widths
from support.rotary import random_rotary
from support.tensors import indices
from support.tolerance import assert_same_bits

import octile

INT32_MAX = 2**31 - 1
PAGES = 6  # four for the two sequences, and two spare
BAD_IDS = [-1, PAGES, 2**30, INT32_MAX, -INT32_MAX - 1]
BAD_LENGTHS = [-1, 49, INT32_MAX, -INT32_MAX - 1]  # the table spans 48
BAD_SLOTS = [-2, 16 * PAGES, INT32_MAX, -INT32_MAX - 1]
BAD_POSITIONS = [-1, 4, INT32_MAX]


checked, unchecked = pytest.mark.usefixtures("_checked"), pytest.mark.usefixtures("_unchecked")
decode_and_chunk = pytest.mark.parametrize("queries", [1, CHUNK])


def two_sequences(store=FP16, **options):
    return filled(store, [32, 32], **options)


@checked
@pytest.mark.parametrize(
    ("name", "value"), [*(("page_table", x) for x in BAD_IDS), *(("lengths", x) for x in BAD_LENGTHS)]
)
def test_checked_ids_and_lengths_raise_before_anything_is_written(backend, name, value):
    paged, q = two_sequences(), FP16.random_q(2, 1)
    (paged.lengths if name == "lengths" else paged.table[1])[1] = value
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, paged.v))
    with pytest.raises(ValueError, match=rf"{name}\[1.*{value}"):
        paged.run(q, out=out, lse_out=lse, backend=backend)
    assert is_poison(out).all()
    assert is_poison(lse).all()


@checked
@decode_and_chunk
def test_entries_past_the_end_or_before_the_window_may_hold_anything(backend, queries):
    paged = filled(FP16, [150 + queries + 10])
    paged.table[0, :9] = indices([-1, 2**30, INT32_MAX] * 3)
    paged.check(FP16.random_q(1, queries), backend, window=(16, 0))


@checked
@pytest.mark.parametrize(
    ("name", "value"), [*(("slots", x) for x in BAD_SLOTS), *(("positions", x) for x in BAD_POSITIONS)]
)
def test_checked_slots_and_positions_raise_before_anything_is_written(general_backend, name, value):
    cache, k, q = FP16.poisoned(PAGES, 16, 2)[0], FP16.random_q(2, heads=2), FP16.random_q(2)
    given = {"slots": indices([0, 1]), "positions": indices([0, 1])} | {name: indices([0, value])}
    before = q.clone()
    with pytest.raises(ValueError, match=rf"{name}.*{value}"):
        cache.write(k, k, given["slots"], rotary=random_rotary(4, 64, given["positions"]), q=q, backend=general_backend)
    assert is_poison(cache.k).all()
    assert_same_bits(q, before)


@unchecked
@both_widths
@decode_and_chunk
def test_an_unchecked_bad_page_reads_as_zeros(gpu_backend, store, queries):
    k, v = store.random_kv(2, 32)
    for x in (k, v):
        bits(x.data)[1, :16] = 0
    paged = two_sequences(store, kv=(k, v))
    for value in BAD_IDS:
        paged.table[1, 0] = value
        paged.check(store.random_q(2, queries), gpu_backend, into=True)


@unchecked
@decode_and_chunk
def test_an_unchecked_id_is_not_cut_to_32_bits(gpu_backend, queries):
    k, v = FP16.random_kv(2, 32)
    paged = two_sequences(kv=(k, v), index_dtype=torch.int64)
    paged.table[1, 0] += 2**32
    k[1, :16] = v[1, :16] = 0
    paged.check(FP16.random_q(2, queries), gpu_backend)


@unchecked
@both_widths
@decode_and_chunk
def test_unchecked_lengths_stay_inside_the_table(gpu_backend, store, queries):
    """What lies beside the table names a page of NaN."""
    paged, q = two_sequences(store), store.random_q(2, queries)
    spare = paged.table[1, 2].item()
    table = torch.nn.functional.pad(paged.table[:, :2], (64, 64), value=spare)[:, 64:66]
    for value in BAD_LENGTHS:
        paged.lengths[1] = value
        out, lse = guarded_outputs(q, paged.v)
        paged._replace(table=table).run(q, out=out.tensor, lse_out=lse.tensor, backend=gpu_backend)
        out.assert_guards_intact()
        lse.assert_guards_intact()
        assert out.tensor.isfinite().all()


@pytest.mark.gpu
@unchecked
@both_widths
def test_unchecked_bad_slots_are_skipped(store):
    cache, parts = store.poisoned(PAGES, 16, 2)
    for slots in (indices(BAD_SLOTS), indices([2**32 + 1, -(2**32), 2**63 - 1, -(2**63)], torch.int64)):
        k = store.random_q(len(slots), heads=2)
        cache.write(k, k, slots)
    for part in parts:
        part.assert_guards_intact()
        assert is_poison(part.tensor).all()


@pytest.mark.gpu
@unchecked
def test_unchecked_positions_stay_inside_the_tables():
    x = amid_poison(FP16.random_q(len(BAD_POSITIONS)))
    assert octile.rotate(x, random_rotary(4, 64, indices(BAD_POSITIONS))).isfinite().all()
