"""Attention's gradients, feature by feature, against autograd through the definition in fp64."""

import pytest
import torch
from support.attention import (
    back_to_back,
    batched_qkv,
    both_alignments,
    packed_qkv,
    sequences,
    skip_if_unsupported,
)
from support.blocks import random_blocks, skip_if_hopper_declines
from support.features import (
    each_ragged_call,
    keys_in_reach,
    packed_call,
    padded_call,
    random_bias,
    random_sinks,
    random_slopes,
    random_tree,
    sequence_count,
)
from support.gradients import (
    assert_attention_gradients,
    check_gradients,
    differentiable_attention,
    gradients_of,
    octile_gradients,
    only_poisoned_allocations,
    random_upstream,
)
from support.guards import poisoned_allocations
from support.hooks import random_variant
from support.machine import DEVICE, slow_case, thorough_case, thorough_to_interpret
from support.oracle import naive_attention, per_row
from support.tensors import column_major, indices, misaligned, randn, stored_as
from support.tolerance import assert_same_bits

import octile

BOTH = "out", "lse"


def test_the_two_oracles_agree():
    qkv = batched_qkv(9, 20, batch=2, kv_heads=1, dtype=torch.float64)
    options = {"bias": random_bias(9, 20), "sinks": random_sinks(2), "dropout": octile.Dropout(0.3, seed=1)}
    options |= {"q_seqs": sequences([1, 0], [7, 9]), "k_seqs": sequences([0, 3], [4, 15]), "causal": True}
    torch.testing.assert_close(differentiable_attention(*qkv, **options), naive_attention(*qkv, **options)[:2])


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [
        (torch.float16, 64, 64),
        (torch.float16, 128, 128),
        (torch.bfloat16, 128, 128),
        (torch.float16, 192, 128),
        (torch.float32, 30, 7),
        thorough_case(torch.float16, 40, 72),
        thorough_case(torch.bfloat16, 64, 64),
        thorough_case(torch.float16, 256, 256),
        thorough_case(torch.float16, 512, 512),
        thorough_case(torch.float32, 256, 256),
    ],
    ids=str,
)
def test_dtypes_and_head_sizes(backend, dtype, dim, v_dim):
    skip_if_unsupported(backend, dtype, dim, v_dim)
    check_gradients(batched_qkv(70, 90, kv_heads=1, dim=dim, v_dim=v_dim, dtype=dtype), backend, causal=True)


@both_alignments
@pytest.mark.parametrize("window", [None, (None, 0), (37, 0), (20, 45), (0, None)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(150, 70), (70, 290), slow_case(1100, 1100), thorough_case(1, 200)])
def test_windows(backend, queries, keys, window, align):
    check_gradients(batched_qkv(queries, keys, heads=1), backend, window=window, align=align, through=BOTH)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("kv_batch", [4, 2])
def test_shared_heads_and_batch_entries(backend, layout, kv_batch):
    qkv = batched_qkv(20, 40, batch=4, kv_batch=kv_batch, heads=6, kv_heads=2)
    qkv = [x if layout == "bshd" else x.transpose(1, 2) for x in qkv]
    check_gradients(qkv, backend, layout=layout, k_seqs=sequences([0, 3, 9, 1], [40, 20, 31, 0]), scale=-0.2)


@pytest.mark.parametrize("keys", [40, thorough_case(400), thorough_case(800), slow_case(30_000)])
def test_a_group_is_summed_whole_or_in_parts(backend, keys):
    """The more keys, the fewer parts."""
    check_gradients(batched_qkv(20, keys, heads=8, kv_heads=2, dim=32), backend)


def test_through_the_lse_alone(backend):
    found = check_gradients(batched_qkv(20, 40), backend, through=("lse",))
    assert not found["v"].any()


def test_any_strides(general_backend):
    q, k, v = batched_qkv(20, 40, batch=2)
    qkv = misaligned(q, 1), stored_as(k, (3, 1, 0, 2)), column_major(v)
    upstream = randn(1).expand(q.shape), randn(20, 2, 2, dtype=torch.float32).permute(1, 2, 0)
    assert_attention_gradients(octile_gradients(qkv, general_backend, upstream), qkv, upstream)


def test_output_of_another_dtype(backend):
    qkv = batched_qkv(20, 40)
    upstream = random_upstream(qkv[0], qkv[2])
    assert_attention_gradients(octile_gradients(qkv, backend, upstream, out_dtype=torch.float32), qkv, upstream)


FEATURES = {
    "plain": lambda count, shape: {},
    "softcap": lambda count, shape: {"softcap": 2.0},
    "alibi": lambda count, shape: {"alibi": random_slopes(count, 2)},
    "sinks": lambda count, shape: {"sinks": random_sinks(2)},
    "dropout": lambda count, shape: {"dropout": octile.Dropout(0.3, seed=5, offset=indices([9]))},
    "mask": lambda count, shape: {"bias": random_bias(*shape, dtype=torch.bool)},
    "mask hook": lambda count, shape: {"variant": random_variant(count, ("mask",))},
    "bias": lambda count, shape: {"bias": random_bias(*shape)},
    "skip_short": lambda count, shape: {"skip_short": 9},
}


@pytest.mark.parametrize(
    "ragged_call", [pytest.param(padded_call, marks=thorough_to_interpret), packed_call], ids=["padded", "packed"]
)
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_on_ragged_sequences(backend, ragged_call, feature):
    qkv, options, shape = ragged_call(kv_heads=1)
    check_gradients(qkv, backend, through=BOTH, **options, **FEATURES[feature](sequence_count(qkv, options), shape))


@pytest.mark.parametrize("dtype", [torch.float16, thorough_case(torch.float32)], ids=str)
def test_all_features_together(backend, dtype):
    skip_if_unsupported(backend, dtype)
    options = {}
    for name in ("softcap", "alibi", "sinks", "dropout", "mask hook", "bias"):
        options |= FEATURES[name](2, (2, 1, 70, 160))
    check_gradients(batched_qkv(70, 160, batch=2, dtype=dtype), backend, through=BOTH, causal=True, **options)


@pytest.mark.parametrize("dim", [thorough_case(128), thorough_case(256)])
@pytest.mark.parametrize("feature", ["dropout", "mask", "bias"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_features_of_wider_heads(backend, dim, feature, deterministic):
    """Hopper divides these among its warps in other ways. The bias is aligned, so TMA loads it."""
    options = FEATURES[feature](1, (150, 304)) | {"deterministic": deterministic}
    check_gradients(batched_qkv(150, 304, dim=dim), backend, causal=True, **options)


@pytest.mark.parametrize("dim", [64, thorough_case(128), thorough_case(256)])
@pytest.mark.parametrize("queries", [20, 150])
def test_keys_before_the_window_may_hold_nan(backend, dim, queries):
    """With few queries, one tile holds both the window's beginning and the sequence's end."""
    q, k, v = qkv = batched_qkv(queries, 250, heads=1, dim=dim)
    upstream, unseen = random_upstream(q, v), torch.arange(250, device=DEVICE)[:, None, None] < 250 - queries - 9
    actual = octile_gradients(
        (q, *(x.masked_fill(unseen, torch.nan) for x in (k, v))), backend, upstream, window=(9, 0)
    )
    assert_attention_gradients(actual, qkv, upstream, window=(9, 0))


def test_tree(backend):
    check_gradients(batched_qkv(20, 140, batch=2), backend, tree=random_tree(2, 20, 20))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 20, 90), (20, 90), (3, 1, 1, 90), (2, 1, 90), (3, 2, 20, 1), (20, 1), ()], ids=str
)
def test_a_broadcast_bias_sums_its_gradient(backend, shape, deterministic):
    spans = {"q_seqs": sequences([0, 3, 1]), "k_seqs": sequences([0, 7, 70])}
    options = {"bias": random_bias(*shape, dtype=torch.float32), "deterministic": deterministic}
    check_gradients(batched_qkv(20, 90, batch=3), backend, through=BOTH, **spans, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(100, 80), (2, 1, 80), (100, 1)], ids=str)
def test_a_packed_bias(backend, shape, deterministic):
    options = {"bias": random_bias(*shape), "deterministic": deterministic}
    check_gradients(packed_qkv(100, 100), backend, through=BOTH, q_seqs=back_to_back([70, 0, 30]), **options)


@pytest.mark.parametrize("sinks", [False, True])
def test_a_whole_row_of_the_lowest_float(backend, sinks):
    """Its LSE cannot hold the sum of its weights, which are all equal."""
    bias, lowest = random_bias(20, 40, dtype=torch.float32), torch.finfo(torch.float32).min
    bias[:5], bias[5:, :9], bias[7] = lowest, lowest, -torch.inf
    options = {"sinks": torch.tensor([lowest, 0.0], device=DEVICE)} if sinks else {}
    check_gradients(batched_qkv(20, 40), backend, bias=bias, **options)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("lists", ["causal", "shared", "packed"])
def test_blocks(backend, size, lists):
    if lists == "packed":
        qkv, blocks = packed_qkv(200, 450, kv_heads=1), random_blocks((3, 1, 4), 200 // size + 1, size)
        options = {"q_seqs": sequences([3, 143, 143, 182]), "k_seqs": sequences([5, 195, 208, 408])}
    elif lists == "causal":
        qkv, blocks = batched_qkv(2 * size + 9, 3 * size + 30, kv_heads=1), random_blocks((1, 2, 3), 4, size)
        options = {"window": (size + 20, 0)}
    else:
        qkv = batched_qkv(size + 9, 2 * size, batch=2, heads=1)
        blocks = random_blocks((1, 1, 2), 2, size, counted=False, dtype=torch.int64)
        options = {"bias": random_bias(size + 9, 2 * size)}
    skip_if_hopper_declines(backend, blocks)
    check_gradients(qkv, backend, blocks=blocks, **options)


@each_ragged_call
def test_garbage_outside_a_sequence_reaches_no_gradient(backend, ragged_call):
    (q, k, v), options, shape = ragged_call()
    options |= {"bias": random_bias(*shape), "softcap": 5.0, "deterministic": True}
    d_out, d_lse = upstream = random_upstream(q, v, through=BOTH)
    expected = octile_gradients((q, k, v), backend, upstream, **options)

    spans = {name: options[name] for name in ("q_seqs", "k_seqs", "window")}
    attended, reached = naive_attention(q, k, v, **spans), keys_in_reach(q, k, **spans)
    inside = per_row(attended.in_sequence)[..., None]
    garbage = q.where(inside, torch.nan), k.where(reached, torch.nan), v.where(reached, torch.nan)
    upstream = d_out.where(inside, torch.nan), d_lse.where(attended.lse.isfinite(), torch.nan)
    with poisoned_allocations():
        actual = octile_gradients(garbage, backend, upstream, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not actual["q"][~per_row(attended.lse.isfinite())].any()
    assert not actual["k"].masked_select(~reached).any()


def test_keys_that_nothing_reads_may_hold_nan(backend):
    """Block 1 is unlisted, and under "top_left" no query reaches the last keys of block 2."""
    q, k, v = batched_qkv(300, 384, heads=1)
    blocks = octile.Blocks(indices([[[[0, -1], [0, -1], [2, 0]]]]))
    options, upstream = {"blocks": blocks, "causal": True, "align": "top_left"}, random_upstream(q, v)
    expected = octile_gradients((q, k, v), backend, upstream, **options)
    for x in (k, v):
        x[:, 128:256], x[:, 300:] = torch.nan, torch.nan
    torch.testing.assert_close(octile_gradients((q, k, v), backend, upstream, **options), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_tensors(backend, batch, queries, keys):
    qkv = [randn(batch, rows, 2, 64) for rows in (queries, keys, keys)]
    tensors = dict(zip("qkv", qkv, strict=True)) | {"bias": random_bias(queries, keys), "sinks": random_sinks(2)}
    upstream = random_upstream(qkv[0], qkv[2], through=BOTH)
    with poisoned_allocations():
        found = gradients_of(lambda **x: octile.attention(**x, return_lse=True, backend=backend), tensors, upstream)
    torch.testing.assert_close(found.pop("sinks"), upstream[1].sum((0, 2)))  # each row's LSE is its sink
    assert all(x.shape == tensors[name].shape and not x.any() for name, x in found.items())


@pytest.mark.parametrize("layout", ["t3hd", "batched", "th3d", "interleaved", "one sequence"])
def test_packed_attention(backend, layout):
    qkv = batched_qkv(50, 50, batch=2) if layout == "batched" else packed_qkv(100, 100)
    seqs = None if layout in ("batched", "one sequence") else sequences([2, 72, 72, 95])
    options = {"causal": True, "sinks": random_sinks(2), "bias": random_bias(50 if layout == "batched" else 104)}

    def attend(q, k, v, **learned):
        fused, named = (
            torch.stack((q, k, v), -2 if layout == "th3d" else -3),
            {"batched": "t3hd", "one sequence": "t3hd"},
        )
        if layout == "interleaved":
            fused = fused.unflatten(-1, (2, 32)).movedim(0, -2).contiguous()
        more = {"layout": named.get(layout, layout), "return_lse": True, "backend": backend}
        out, lse = octile.packed_attention(fused, seqs, **options | learned, **more)
        return out.movedim(-2, 0).flatten(-2) if layout == "interleaved" else out, lse

    upstream = random_upstream(qkv[0], qkv[2], through=BOTH)
    tensors = dict(zip("qkv", qkv, strict=True)) | {name: options[name] for name in ("bias", "sinks")}
    with only_poisoned_allocations():
        actual = gradients_of(attend, tensors, upstream)
    spans = {"q_seqs": back_to_back([100]) if layout == "one sequence" else seqs}
    assert_attention_gradients(actual, qkv, upstream, **spans, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length", "window"), [(16, 300, None), (1, 3000, (None, 0)), (1, 3000, (700, 99))])
def test_deterministic_gradients_repeat(gpu_backend, batch, length, window):
    qkv = batched_qkv(length, length, batch=batch, heads=8, kv_heads=2)
    options = {"bias": random_bias(length, length).float(), "window": window}
    upstream = random_upstream(qkv[0], qkv[2])
    first, *others = (octile_gradients(qkv, gpu_backend, upstream, deterministic=True, **options) for _ in range(10))
    for other in others:
        assert_same_bits(tuple(other.values()), tuple(first.values()))
