"""Streams, devices and CUDA graphs, mostly with split-K, whose scratch memory is what could be shared by mistake."""

import pytest
import torch
from support.gemm import assert_gemm
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES
from support.streams import capture, repeat_side_by_side, stall_current_stream

import octile

SPLIT = FIXED_FP16.but(split_k=4)
SIDE_BY_SIDE = [(300, 400, 4000), (500, 272, 3000)]  # each leaves room on the GPU for the other


def test_side_stream(gpu_backend):
    keywords = SPLIT.keywords(*RAGGED)
    late = keywords | {"a": torch.zeros_like(keywords["a"])}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        octile.gemm(**late, backend=gpu_backend)  # a stream's first allocation may synchronise and hide the fault
        stall_current_stream()
        late["a"].copy_(keywords["a"])  # a kernel on any other stream would run before this
        result = octile.gemm(**late, backend=gpu_backend)
    torch.cuda.synchronize()
    assert_gemm(result, **keywords)


def self_checking_call(backend, sizes):
    """A function that runs a split GEMM, and the count of values in which it has differed from a call on its own."""
    keywords = SPLIT.keywords(*sizes)
    alone = octile.gemm(**keywords, backend=backend)
    assert_gemm(alone, **keywords)
    mismatches = torch.zeros((), dtype=torch.int64, device="cuda")

    def call():
        result = octile.gemm(**keywords, backend=backend)
        mismatches.add_((result != alone).sum())
        result.fill_(torch.nan)

    return call, mismatches


def test_two_streams_at_once(gpu_backend):
    calls, mismatches = zip(*(self_checking_call(gpu_backend, sizes) for sizes in SIDE_BY_SIDE), strict=True)
    repeat_side_by_side(calls, 20)
    assert torch.stack(mismatches).tolist() == [0, 0]


def test_two_graphs_replay_often_beside_eager_calls(gpu_backend):
    calls, mismatches = zip(*(self_checking_call(gpu_backend, sizes) for sizes in SIDE_BY_SIDE), strict=True)
    graphs = [capture(call)[0] for call in calls]
    repeat_side_by_side([*(graph.replay for graph in graphs), calls[0]], 100)
    assert torch.stack(mismatches).tolist() == [0, 0]


def test_graph_outlives_a_larger_call(gpu_backend):
    """Scratch memory that grows for a later call must not be taken from under the graph."""
    call, mismatches = self_checking_call(gpu_backend, RAGGED)
    graph, _ = capture(call)
    octile.gemm(**SPLIT.keywords(2100, 2208, 512), backend=gpu_backend)
    torch.cuda.empty_cache()
    graph.replay()
    assert mismatches.item() == 0


def test_graph_reads_new_scalars(gpu_backend):
    keywords = RECIPES["fp16 device scalars"].keywords(*RAGGED)
    graph, result = capture(lambda: octile.gemm(**keywords, backend=gpu_backend))
    for alpha, beta in [(0.25, 0), (-0.125, 2)]:
        keywords["alpha"].fill_(alpha)
        keywords["beta"].fill_(beta)
        graph.replay()
        assert_gemm(result, **keywords)


def test_graph_reads_a_new_scale(gpu_backend):
    keywords = RECIPES["e4m3 e5m2 tensors"].keywords(*RAGGED)
    graph, result = capture(lambda: octile.gemm(**keywords, backend=gpu_backend))
    keywords["a"].scale.mul_(3)
    graph.replay()
    assert_gemm(result, **keywords)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(gpu_backend):
    keywords = SPLIT.keywords(*RAGGED)
    keywords |= {name: keywords[name].to("cuda:1") for name in "abc"}
    result = octile.gemm(**keywords, backend=gpu_backend)
    assert torch.cuda.current_device() == 0
    assert_gemm(result, **keywords)
