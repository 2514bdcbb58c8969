"""`paged_attention` over a `LatentCache`."""

import pytest
import torch
from support.features import random_sinks, random_tree
from support.latent import (
    NOT_ON_HOPPER,
    SMALL,
    SMALL_INT8,
    Format,
    both_widths,
    each_format,
    filled_latent,
    parts_by_slot,
)
from support.machine import DEVICE, thorough_case
from support.paged import packed_queries
from support.paged_features import each_feature_set
from support.quant import PER_ROW, Form
from support.tensors import indices, misaligned, spread_over, stored_as
from support.tolerance import assert_near, assert_same_bits

import octile

LENGTHS = [17, 0, 70, 1]
decode_and_prefill = pytest.mark.parametrize("splits", [None, 1], ids=["decode", "prefill"])


@each_format
@decode_and_prefill
def test_formats(backend, form, splits):
    if backend == "hopper" and form in NOT_ON_HOPPER:
        pytest.skip("the compile tests check that Hopper declines it")
    filled_latent(form, [37, 5]).check(form.random_q(2, 1, heads=8), backend, splits=splits, into=True)


@pytest.mark.parametrize("heads", [1, 12, thorough_case(16), 40, thorough_case(128)])
@decode_and_prefill
def test_heads(backend, heads, splits):
    filled_latent(SMALL, [33, 2]).check(SMALL.random_q(2, 2, heads=heads), backend, splits=splits, into=True)


@pytest.mark.thorough
@pytest.mark.parametrize("dim", [576, 512])
def test_128_heads_of_full_size(backend, dim):
    form = Format(dim=dim)
    filled_latent(form, [300, 70]).check(form.random_q(2, 2, heads=128), backend, scale=192**-0.5)


@pytest.mark.parametrize("page_size", [1, 5, 64])
@pytest.mark.parametrize("index_dtype", [torch.int32, thorough_case(torch.int64)])
def test_page_sizes(backend, page_size, index_dtype):
    filled_latent(SMALL_INT8, LENGTHS, page_size, index_dtype=index_dtype).check(SMALL.random_q(4, 1), backend)


@pytest.mark.parametrize("queries", [4, thorough_case(16), 21])
@pytest.mark.parametrize("splits", [None, thorough_case(1)])
def test_drafts_and_chunks(backend, queries, splits):
    """Two of the sequences have fewer keys than queries."""
    filled_latent(SMALL, LENGTHS).check(SMALL.random_q(4, queries), backend, splits=splits)


@decode_and_prefill
def test_a_tree_of_drafts(backend, splits):
    paged = filled_latent(SMALL, [17, 70])
    paged.check(SMALL.random_q(2, 5), backend, causal=False, tree=random_tree(2, 5, 5), splits=splits)


@both_widths
@pytest.mark.parametrize("into", [False, True])
def test_a_mixed_batch_with_gaps(backend, form, into):
    q, q_seqs = packed_queries(form, [1, 20, 0, 16, 2], [2, 0, 1, 0, 3], heads=3)
    paged = filled_latent(form, [70, 33, 9, 16, 0])
    paged.check(q, backend, q_seqs=q_seqs, sinks=random_sinks(3), into=into)


@decode_and_prefill
def test_rows_before_the_window_are_not_read(backend, splits):
    kept = torch.arange(90, device=DEVICE) >= indices([90 - 3 - 20, 0])[:, None]
    paged = filled_latent(SMALL_INT8, [90, 11], kept=kept)
    paged.table[0, :4] = -1
    paged.check(SMALL.random_q(2, 3), backend, window=(20, 0), splits=splits)


@each_feature_set
@decode_and_prefill
def test_features(backend, features, splits):
    options = features(2, (2, 2, 3, 64))
    if "variant" in options:
        hooks = options["variant"]
        options["variant"] = octile.Variant(score=hooks.score, mask=hooks.mask, tensors=hooks.tensors)
    filled_latent(SMALL, [60, 7]).check(SMALL.random_q(2, 3, heads=2), backend, splits=splits, **options)


@pytest.mark.parametrize(
    "form", [PER_ROW, Form(group=SMALL.v_dim), Form(static="float")], ids=["row", "head", "static"]
)
@decode_and_prefill
def test_quant(backend, form, splits):
    filled_latent(SMALL, LENGTHS).check(
        SMALL.random_q(4, 1, heads=3), backend, quant=form.quant(3 * SMALL.v_dim), splits=splits
    )


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, octile.Quant(torch.int8, group=SMALL.v_dim)], ids=["floats", "codes"])
def test_more_tiles_than_programs(backend, quant):
    filled_latent(SMALL, [200, 150]).check(SMALL.random_q(2, 150, heads=128), backend, quant=quant)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, octile.Quant(torch.int8, group=SMALL.v_dim)], ids=["floats", "codes"])
def test_whole_tiles_between_split_ones(backend, quant):
    lengths = [number * 37 % 200 for number in range(400)]
    filled_latent(SMALL, lengths).check(SMALL.random_q(400, 1, heads=70), backend, quant=quant, sinks=random_sinks(70))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[700] * 55, [700] * 120, [0] + [700] * 54, [700] * 54 + [70]])
@pytest.mark.parametrize("queries", [1, 2])
def test_alike_sequences_whose_tiles_nearly_fill_the_programs(backend, lengths, queries):
    filled_latent(SMALL, lengths).check(SMALL.random_q(len(lengths), queries, heads=128), backend, into=True)


def test_bhsd_and_top_left(backend):
    paged, q = filled_latent(SMALL, [40, 9]), SMALL.random_q(2, 3)
    out, lse = paged.attend(q.transpose(1, 2), backend, layout="bhsd", align="top_left")
    assert_same_bits((out.transpose(1, 2), lse), paged.attend(q, backend, align="top_left"))
    paged.check(q, backend, align="top_left")


def with_parts(cache, change):
    kv, scale, rope = map(change, parts_by_slot(cache))
    return octile.LatentCache(kv, v_dim=cache.v_dim, scale=scale, rope=rope)


@pytest.mark.parametrize("change", [lambda x: misaligned(x, 1), lambda x: stored_as(x, (1, 2, 0))], ids=["odd", "psd"])
def test_any_strides(general_backend, change):
    paged = filled_latent(SMALL_INT8, [37, 5])
    paged._replace(cache=with_parts(paged.cache, change)).check(misaligned(SMALL.random_q(2, 1), 3), general_backend)


def test_pages_past_a_32_bit_offset(backend, huge_buffer):
    paged = filled_latent(SMALL, [70])
    far = octile.LatentCache(spread_over(huge_buffer, paged.cache.kv, 0), v_dim=SMALL.v_dim)
    paged._replace(cache=far).check(SMALL.random_q(1, 1), backend)


def test_the_value_is_the_first_part_of_the_key(general_backend):
    """The two keys differ only in the tail, by ln 3 in their logits."""
    rows = torch.tensor([[[4.0, 0.0, 0.0], [0.0, 8.0, 1.0]]], device=DEVICE)
    q = torch.tensor([[[[0.0, 0.0, 3.0]]]], device=DEVICE).clamp(min=1).log()
    cache = octile.LatentCache(rows, v_dim=2)
    assert_near(
        octile.paged_attention(q, cache, indices([[0]]), indices([2]), scale=1.0, backend=general_backend), [1, 6]
    )


def test_unsplit_results_do_not_depend_on_the_batch(backend):
    paged, q = filled_latent(SMALL, [70, 33]), SMALL.random_q(2, 2)
    alone = paged._replace(table=paged.table[1:], lengths=paged.lengths[1:]).run(q[1:], splits=1, backend=backend)
    assert_same_bits(alone, paged.run(q, splits=1, backend=backend)[1:])


def test_no_sequences(backend):
    paged = filled_latent(SMALL, [5])
    out = paged._replace(table=paged.table[:0], lengths=paged.lengths[:0]).run(SMALL.random_q(0, 1), backend=backend)
    assert out.shape == (0, 1, 4, SMALL.v_dim)
