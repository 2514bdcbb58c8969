"""Decode over 8-bit codes. On Hopper, up to 16 rows of tokens and heads have a kernel of their own."""

import pytest
import torch
from support.eight_bit import INT8
from support.features import random_tree
from support.latent import FORMATS, NOT_ON_HOPPER, VLLM, Format, filled_latent, random_lists
from support.paged import packed_queries
from support.paged_features import each_feature_set
from support.quant_oracle import E5M2
from support.tensors import spread_over
from support.tolerance import assert_same_bits

import octile

pytestmark = pytest.mark.gpu  # the interpreter would take minutes

CODES = {name: form for name, form in FORMATS.items() if form.scales and form not in NOT_ON_HOPPER} | {
    "int8 by row": Format(INT8, scales=1, q_dtype=torch.bfloat16),
    "e5m2 in groups of 256": Format(E5M2, dim=512, scales=2),
}
ONE_STRIP = Format(INT8, 192, 128, rope=64, scales=1)
LENGTHS = [700, 0, 65, 1, 3000]


@pytest.mark.parametrize("form", CODES.values(), ids=CODES)
@pytest.mark.parametrize("heads", [16, 40])
def test_formats(gpu_backend, form, heads):
    filled_latent(form, LENGTHS, page_size=5).check(form.random_q(5, 1, heads=heads), gpu_backend, into=True)


@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (3, 5), (8, 2), (16, 2), (24, 1)])
@pytest.mark.parametrize("named", [False, True])
def test_rows(gpu_backend, heads, queries, named):
    options = {"indices": random_lists((5, queries), 700, 150)} if named else {}
    filled_latent(VLLM, LENGTHS).check(VLLM.random_q(5, queries, heads=heads), gpu_backend, **options)


def test_many_splits_in_each_cta(gpu_backend):
    lengths = [number * 37 % 200 for number in range(1500)]
    filled_latent(ONE_STRIP, lengths).check(ONE_STRIP.random_q(1500, 1), gpu_backend)


def test_pages_past_a_32_bit_offset(gpu_backend, huge_buffer):
    form = Format(INT8, 128, 128, scales="number")
    paged = filled_latent(form, [70])
    far = octile.LatentCache(spread_over(huge_buffer.view(INT8), paged.cache.kv, 0), v_dim=128, scale=paged.cache.scale)
    paged._replace(cache=far).check(form.random_q(1, 1), gpu_backend)


def test_a_mixed_batch_with_gaps(gpu_backend):
    q, q_seqs = packed_queries(ONE_STRIP, [1, 20, 0, 16, 2], [2, 0, 1, 0, 3], heads=3)
    filled_latent(ONE_STRIP, [170, 33, 9, 16, 0]).check(q, gpu_backend, q_seqs=q_seqs, into=True)


def test_a_tree_of_drafts(gpu_backend):
    paged = filled_latent(ONE_STRIP, [17, 130])
    paged.check(ONE_STRIP.random_q(2, 5, heads=3), gpu_backend, causal=False, tree=random_tree(2, 5, 5))


@each_feature_set
def test_features(gpu_backend, features):
    options = features(2, (2, 2, 3, 256))
    if hooks := options.get("variant"):
        options["variant"] = octile.Variant(score=hooks.score, mask=hooks.mask, tensors=hooks.tensors)
    filled_latent(ONE_STRIP, [200, 7]).check(ONE_STRIP.random_q(2, 3, heads=2), gpu_backend, **options)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_a_bf16_query_and_rows_may_lie_outside_the_range_of_fp16(gpu_backend, factor):
    paged, q = filled_latent(VLLM, LENGTHS), VLLM.random_q(5, 1, heads=16)
    usual = paged.run(q, backend=gpu_backend)
    paged.cache.scale.mul_(factor)
    paged.cache.rope.mul_(factor)
    assert_same_bits(paged.run(q / factor, backend=gpu_backend) / factor, usual)


def test_results_repeat_when_rows_of_the_combine_kernel_share_a_head(gpu_backend):
    paged, q = filled_latent(VLLM, LENGTHS), VLLM.random_q(5, 1, heads=16)
    first = paged.run(q, out_dtype=torch.float32, backend=gpu_backend)
    for _ in range(50):
        assert_same_bits(paged.run(q, out_dtype=torch.float32, backend=gpu_backend), first)
