"""A caller's own query, score and mask functions."""

import pytest
import torch
from support.attention import (
    assert_attention,
    attend,
    batched_qkv,
    check_attention,
    check_both_kinds_of_output,
    one_hot_values,
)
from support.features import each_ragged_call, packed_call, random_bias, sequence_count
from support.hooks import HOOKS, random_variant, tl, triton
from support.machine import needs_hopper
from support.refusals import assert_refused
from support.tensors import randn, with_row_pitch
from support.tolerance import assert_near, assert_same_bits

import octile


@triton.jit
def floored(s, b, h, i, j):
    return tl.maximum(s, -1.0)


@triton.jit
def halved(s, b, h, i, j):
    return s * 0.5


@triton.jit
def listed_keys(b, h, i, j, listed, width):
    return tl.load(listed + b * width + j) != 0


@triton.jit
def spoilt_by_strays(s, b, h, i, j, queries, keys):
    """Kernels discard the scores of rows and keys past the end, so this carries a stray index over to the others."""
    last_i, last_j = tl.load(queries + b) - 1, tl.load(keys + b) - 1
    stray = tl.where((i < 0) | (i > last_i) | (j < 0) | (j > last_j), 100.0, s * 0.0)
    return s + tl.max(stray, 1)[:, None] + tl.max(stray, 0)[None, :]


@triton.jit
def even_columns(q, b, h, i):
    return tl.where(tl.arange(0, q.shape[1])[None, :] % 2 == 0, q, 0.0)


FLOORED = floored, lambda s, *_: s.clamp(min=-1)
HALVED = halved, lambda s, *_: s * 0.5
EVEN_COLUMNS = even_columns, lambda q, *_: q * (torch.arange(q.shape[-1], device=q.device) % 2 == 0)


@pytest.mark.parametrize("name", HOOKS)
def test_each_hook_alone(backend, name):
    qkv = batched_qkv(140, 150, batch=2, kv_batch=1, kv_heads=1)
    check_attention(*qkv, backend, variant=random_variant(2, [name]))


@each_ragged_call
def test_all_hooks_count_from_each_sequences_start(backend, ragged_call):
    qkv, options, _ = ragged_call()
    check_both_kinds_of_output(qkv, backend, variant=random_variant(sequence_count(qkv, options)), **options)


def test_indices_stay_inside_the_sequence(backend):
    qkv, options, _ = packed_call(heads=1)
    lengths = options["q_seqs"].starts.diff(), options["k_seqs"].starts.diff()

    def twin(s, b, h, i, j, queries, keys):
        assert {index.dtype for index in (b, h, i, j)} == {torch.int64}
        assert ((i >= 0) & (i < queries[b]) & (j >= 0) & (j < keys[b])).all()
        return s

    check_attention(*qkv, backend, variant=octile.Variant(score=(spoilt_by_strays, twin), tensors=lengths), **options)


def test_query_is_padded_with_zeros_and_left_unchanged(backend):
    q, k, v = (with_row_pitch(x, 64) for x in batched_qkv(70, 40, dim=40))
    before = q.clone()
    check_attention(q, k, v, backend, variant=random_variant(1, ["query"]))
    assert_same_bits(q, before)


def test_new_tensors_and_ints_reach_the_same_hooks(backend):
    qkv = batched_qkv(20, 70)
    for period in (1, 16, 7, 2**40):  # the first hides every key
        check_attention(*qkv, backend, variant=random_variant(1, ["mask"], period))


def test_strided_tensors_and_a_mask_of_keys_alone(backend):
    listed = (randn(150, 3) > 0).T
    variant = octile.Variant(mask=(listed_keys, lambda b, h, i, j, listed, width: listed[b, j]), tensors=(listed, 150))
    qkv = batched_qkv(20, 150, batch=3)
    assert_attention(attend(*qkv, backend, variant=variant), *qkv, bias=listed[:, None, None])


def test_each_function_gets_its_own_kernel(backend):
    qkv = batched_qkv(20, 70)
    for score in (FLOORED, HALVED, FLOORED):
        check_attention(*qkv, backend, variant=octile.Variant(score=score))


def test_score_hook_sees_bias_and_alibi(backend, device):
    bias = random_bias(2, 3)
    bias[:] = torch.tensor([-torch.inf, 2, 0.25])
    options = {"bias": bias, "alibi": torch.full((1,), 0.5, device=device), "variant": octile.Variant(score=FLOORED)}
    out, _ = attend(*one_hot_values(2, 3), backend, **options)
    assert_near(out[0, :, 0, :3], torch.tensor([[-1, 2, 0.25 - 0.5], [-1, 2 - 0.5, 0.25]]).softmax(1))


def test_score_hook_cannot_bring_a_hidden_key_back(backend):
    mask = random_bias(2, 3, dtype=torch.bool).fill_(True)
    mask[:, 0] = False
    out, _ = attend(*one_hot_values(2, 3), backend, bias=mask, causal=True, variant=octile.Variant(score=FLOORED))
    assert_near(out[0, :, 0, :3], [[0, 1, 0], [0, 1 / 2, 1 / 2]])


def test_variant_without_hooks_changes_nothing(backend):
    qkv = batched_qkv(20, 70)
    assert_same_bits(attend(*qkv, backend, variant=octile.Variant()), attend(*qkv, backend))


def test_only_the_reference_needs_a_twin(backend):
    q, k, v = batched_qkv(20, 70)
    call = {"q": q, "k": k, "v": v, "variant": octile.Variant(score=halved), "backend": backend}
    if backend == "reference":
        assert_refused(octile.attention, call, "score")
    else:
        assert_attention(octile.attention(**call, return_lse=True), q, k, v, scale=0.5 / 8)


def test_hook_that_creates_a_tensor(general_backend):
    check_attention(*batched_qkv(20, 70), general_backend, variant=octile.Variant(query=EVEN_COLUMNS))


@pytest.mark.gpu
@needs_hopper
def test_hook_that_creates_a_tensor_goes_to_portable():
    qkv, variant = batched_qkv(20, 70), octile.Variant(query=EVEN_COLUMNS)
    with pytest.raises(ValueError, match=r"hopper.*arange"):
        attend(*qkv, "hopper", variant=variant)
    with octile.trace() as calls:
        result = attend(*qkv, None, variant=variant)
    assert [call.backend for call in calls] == ["portable"]
    assert_attention(result, *qkv, variant=variant)


def test_tensors_on_another_device_are_refused():
    q, k, v = batched_qkv(20, 70)
    variant = octile.Variant(mask=HOOKS["mask"], tensors=(randn(1).to("meta"), 7))
    assert_refused(octile.attention, {"q": q, "k": k, "v": v, "variant": variant}, "tensors", "meta")
