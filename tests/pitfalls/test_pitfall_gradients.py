"""The inputs that break attention kernels, through the backward pass. Its own tests have garbage and empty tensors."""

from functools import partial

import pytest
import torch
from compile.offline import SM_90, launches_of
from pitfalls.test_pitfall_memory import layouts_in_turn
from support.attention import batched_qkv, one_hot_values, ragged
from support.gradients import (
    assert_attention_gradients,
    backward_call,
    check_gradients,
    gradients_of,
    octile_gradients,
    random_upstream,
)
from support.machine import DEVICE, thorough_to_interpret
from support.streams import capture, repeat_side_by_side, stall_current_stream
from support.tensors import indices, randn, spread_over
from support.tolerance import assert_near, assert_same_bits
from support.tracing import compiled, describe

from octile import Blocks, Dropout, attention
from octile.runtime.arguments import flatten

each_form = pytest.mark.parametrize(
    "form", ["causal", *(pytest.param(name, marks=thorough_to_interpret) for name in ("tree", "blocks", "512"))]
)


def causal_call(form, queries, keys, **sizes):
    """Q, K and V of up to 128 tokens, and options that make a call on them causal."""
    qkv = batched_qkv(queries, keys, **{"heads": 1, "dim": 512 if form == "512" else 64} | sizes)
    if form == "tree":
        return qkv, {"tree": torch.ones(queries, queries, dtype=torch.bool, device=DEVICE).tril()}
    return qkv, {"causal": True} | ({"blocks": Blocks(indices([[[[-1, 0]]]]))} if form == "blocks" else {})


@each_form
def test_causal_rows_before_the_only_key(backend, form):
    qkv, options = causal_call(form, 34, 1)
    gradients = check_gradients(qkv, backend, **options, through=("out", "lse"))
    assert (gradients["q"][:, :33] == 0).all()


def test_rows_that_a_mask_leaves_empty(backend):
    mask = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).tril(-3)
    assert (check_gradients(batched_qkv(8, 8, heads=1), backend, bias=mask)["q"][:, :3] == 0).all()


def test_keys_that_the_lowest_float_hides(fastest_backend):
    bias = torch.zeros(2, 136, device=DEVICE)
    bias[:, :128] = torch.finfo(bias.dtype).min
    gradients = check_gradients(batched_qkv(2, 136, heads=1), fastest_backend, bias=bias)
    assert not any(gradients[name][:, :128].any() for name in "kv")


def test_each_call_without_a_seed_follows_its_own_pattern(fastest_backend):
    """The output holds the weights that were kept, and their sums are the gradient of V."""
    q, k, v = one_hot_values(8, 8)
    outs = [attention(q, k, v.requires_grad_(), dropout=Dropout(0.5), backend=fastest_backend) for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        assert_near(torch.autograd.grad(out.sum(), v)[0][0, :, 0, 0], out.detach()[0, :, 0, :8].sum(0))


def test_very_low_scores_share_the_gradient_evenly(backend):
    q, k, v = batched_qkv(8, 8, heads=1)
    upstream = torch.ones_like(q), None
    gradients = octile_gradients((q.fill_(64), k.fill_(-64), v), backend, upstream)  # every score is −32,768
    torch.testing.assert_close(gradients["v"], torch.ones_like(v), atol=0.01, rtol=0)
    assert all(x.isfinite().all() for x in gradients.values())


@each_form
def test_window_edge(backend, form):
    (q, k, v), options = causal_call(form, 6, 6)
    d_out = torch.zeros_like(q)
    d_out[:, -1] = 1
    gradients = octile_gradients((q.zero_(), k, v), backend, (d_out, None), **options, window=(3, 0))
    assert_near(gradients["v"][0, :, 0, 0], [0, 0, 0.25, 0.25, 0.25, 0.25])


def test_sequences_with_queries_and_no_keys(backend):
    qkv, seqs = ragged([1, 2, 1, 2], [0, 2, 0, 2], heads=1)
    check_gradients(qkv, backend, **seqs, causal=True)


@pytest.mark.parametrize("dim", [40, 72, 80, 96, 160])
def test_odd_head_sizes(fastest_backend, dim):
    check_gradients(batched_qkv(7, 7, dim=dim), fastest_backend, causal=True)


def test_each_layout_in_turn():
    for q, k, v, d_out in layouts_in_turn(*randn(4, 1, 8, 2, 64)):
        actual = octile_gradients((q, k, v), None, (d_out, None), causal=True)
        assert_attention_gradients(actual, (q, k, v), (d_out, None), causal=True)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
@pytest.mark.parametrize("name", ["q", "k", "v", "output", "d_output", "bias"])
def test_offsets_past_32_bits(gpu_backend, huge_buffer, name, axis):
    options = {"bias": randn(3, 3, 136, 136), "deterministic": True, "backend": gpu_backend}
    call = backward_call(*batched_qkv(136, 136, batch=3, heads=3), **options)
    assert_same_bits(call(**{name: spread_over(huge_buffer, call.keywords[name], axis)}), call())


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (2, 33_000)])
@pytest.mark.parametrize("form", ["causal", "tree", "blocks"])
def test_more_sequences_or_heads_than_a_grids_side(gpu_backend, batch, heads, form):
    """Each query has one key, whose value therefore gets the output's gradient."""
    qkv, options = causal_call(form, 1, 1, batch=batch, heads=heads)
    upstream = random_upstream(qkv[0], qkv[2])
    assert_near(octile_gradients(qkv, gpu_backend, upstream, **options)["v"], upstream[0])


def repeatable_call(backend):
    qkv = batched_qkv(700, 700, batch=2, heads=4, kv_heads=2)
    return backward_call(*qkv, causal=True, deterministic=True, backend=backend)


def test_two_graphs_replay_at_once_on_two_streams(gpu_backend):
    calls = [repeatable_call(gpu_backend) for _ in range(2)]
    graphs, results = zip(*map(capture, calls), strict=True)
    repeat_side_by_side([graph.replay for graph in graphs], 200)
    assert_same_bits(results, tuple(call() for call in calls))


def test_it_runs_on_the_current_stream(gpu_backend):
    """The output's gradient is written late, on a side stream. On any other, the call would read zeros."""
    call = repeatable_call(gpu_backend)
    expected, late = call(), torch.zeros_like(call.keywords["d_output"])
    with torch.cuda.stream(torch.cuda.Stream()):
        call()  # a stream's first allocation may synchronise, which would hide the fault
        torch.cuda.synchronize()
        stall_current_stream()
        assert_same_bits(call(d_output=late.copy_(call.keywords["d_output"])), expected)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiled_on_transposed_views():
    def attend(q, k, v):
        return (attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, deterministic=True),)

    tensors, upstream = dict(zip("qkv", randn(3, 2, 3, 20, 64), strict=True)), (randn(2, 20, 3, 64),)
    found, expected = (gradients_of(each, tensors, upstream).values() for each in (compiled(attend), attend))
    assert describe(found) == describe(expected)
    assert_same_bits(tuple(found), tuple(expected))


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
def test_lengths_from_1_to_200_need_a_handful_of_kernels(kernels):
    calls = (backward_call(*batched_qkv(length, length, kv_heads=1), backend=kernels) for length in range(1, 201))
    launches = (launch for each in map(partial(launches_of, gpu=SM_90), calls) for launch in each)
    assert len({(x.kernel, flatten(x.arguments, [])) for x in launches}) <= 6
