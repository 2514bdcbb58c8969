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
    octile_gradients,
    random_upstream,
)
from support.streams import capture, repeat_side_by_side, stall_current_stream
from support.tensors import randn, spread_over
from support.tolerance import assert_near, assert_same_bits

from octile.runtime.arguments import flatten


def test_causal_rows_before_the_only_key(backend):
    gradients = check_gradients(batched_qkv(34, 1, heads=1), backend, causal=True, through=("out", "lse"))
    assert (gradients["q"][:, :33] == 0).all()


def test_very_low_scores_share_the_gradient_evenly(backend):
    q, k, v = batched_qkv(8, 8, heads=1)
    upstream = torch.ones_like(q), None
    gradients = octile_gradients((q.fill_(64), k.fill_(-64), v), backend, upstream)  # every score is −32,768
    torch.testing.assert_close(gradients["v"], torch.ones_like(v), atol=0.01, rtol=0)
    assert all(x.isfinite().all() for x in gradients.values())


def test_window_edge(backend):
    q, k, v = one_hot_values(6, 6)
    d_out = torch.zeros_like(q)
    d_out[:, -1] = 1
    gradients = octile_gradients((q, k, v), backend, (d_out, None), window=(3, 0))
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
def test_more_sequences_or_heads_than_a_grids_side(gpu_backend, batch, heads):
    """Each query has one key, whose value therefore gets the output's gradient."""
    qkv = batched_qkv(1, 1, batch=batch, heads=heads)
    upstream = random_upstream(qkv[0], qkv[2])
    assert_near(octile_gradients(qkv, gpu_backend, upstream)["v"], upstream[0])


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


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
def test_lengths_from_1_to_200_need_a_handful_of_kernels(kernels):
    calls = (backward_call(*batched_qkv(length, length, kv_heads=1), backend=kernels) for length in range(1, 201))
    launches = (launch for each in map(partial(launches_of, gpu=SM_90), calls) for launch in each)
    assert len({(x.kernel, flatten(x.arguments, [])) for x in launches}) <= 6
