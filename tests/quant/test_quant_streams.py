"""Streams and CUDA graphs. A fused GEMM's programs wait for each other, so it must end whatever else is running."""

from functools import partial

import pytest
import torch
from support.attention import back_to_back, ragged
from support.gemm_recipes import FIXED_FP16, RAGGED
from support.guards import POISON, bits
from support.quant import PER_ROW, STATIC, tensors_of
from support.quant_gemm import FEED_FORWARD, INT8_GELU, quantizing_keywords
from support.streams import capture, repeat_side_by_side
from support.tensors import randn
from support.tolerance import assert_same_bits

import octile

pytestmark = pytest.mark.timeout(120, method="thread")  # a signal cannot interrupt the wait for a deadlocked GPU


def self_checking(produce):
    """A function that calls `produce`, and the count of values in which it has differed from a call on its own."""
    alone = tensors_of(produce())
    mismatches = torch.zeros((), dtype=torch.int64, device="cuda")

    def call():
        for actual, expected in zip(tensors_of(produce()), alone, strict=True):
            mismatches.add_((bits(actual) != bits(expected)).sum())
            bits(actual).fill_(POISON)

    return call, mismatches


def gemm_per_row(backend, sizes):
    return partial(octile.gemm, **quantizing_keywords(INT8_GELU, PER_ROW, sizes), backend=backend)


def attention_per_token(backend, lengths):
    qkv, seqs = ragged(lengths, lengths, heads=8)
    return partial(octile.attention, *qkv, **seqs, quant=PER_ROW.quant(512), return_lse=True, backend=backend)


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "graphs"])
def test_rivals_for_the_gpu_all_end_with_the_same_bits(gpu_backend, replayed):
    rivals = [gemm_per_row(gpu_backend, sizes) for sizes in (FEED_FORWARD, FEED_FORWARD, (4100, 3104, 650))]
    rivals += [attention_per_token(gpu_backend, [900, 40, 1500, 300]) for _ in range(2)]
    calls, mismatches = zip(*map(self_checking, rivals), strict=True)
    functions = [*(capture(call)[0].replay for call in calls), calls[0]] if replayed else calls
    square = randn(2048, 2048)
    repeat_side_by_side([*functions, lambda: square @ square], 100 if replayed else 20)
    assert torch.stack(mismatches).tolist() == [0] * len(rivals)


def assert_replay_equals_eager(graph, result, produce):
    graph.replay()
    assert_same_bits(tensors_of(result), tensors_of(produce()))


def test_row_maxima_do_not_outlive_their_call(gpu_backend):
    """Each call's values are smaller than the last's, so a maximum left in scratch memory would win."""
    produce = gemm_per_row(gpu_backend, FEED_FORWARD)
    produce.keywords["bias"].zero_()
    graph, result = capture(produce)
    previous = produce().scale
    for _ in range(3):
        produce.keywords["a"].scale.mul_(0.5)
        gemm_per_row(gpu_backend, (4100, 3104, 650))()  # which lays scratch memory out in another way
        assert_replay_equals_eager(graph, result, produce)
        assert (result.scale < previous).all()
        previous = result.scale.clone()


def test_graph_reads_new_starts(gpu_backend):
    produce = attention_per_token(gpu_backend, [250, 250, 250, 250])
    graph, result = capture(produce)
    for lengths in ([1000, 0, 0, 0], [0, 3, 130, 1], [0, 0, 0, 0]):
        for name in ("q_seqs", "k_seqs"):
            produce.keywords[name].starts.copy_(back_to_back(lengths).starts)
        assert_replay_equals_eager(graph, result, produce)


def test_graph_reads_a_new_static_scale(gpu_backend):
    keywords = quantizing_keywords(FIXED_FP16, STATIC, RAGGED)
    produce = partial(octile.gemm, **keywords, backend=gpu_backend)
    graph, result = capture(produce)
    keywords["quant"].scale.mul_(3)
    assert_replay_equals_eager(graph, result, produce)
