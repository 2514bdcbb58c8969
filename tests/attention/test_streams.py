"""Streams, threads, devices and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.attention import assert_attention, attend, back_to_back, batched_qkv, ragged, sequences
from support.streams import capture, stall_current_stream
from support.tolerance import assert_same_bits

import octile


def poison(result):
    for tensor in result:
        tensor.fill_(torch.nan)


def test_side_stream(gpu_backend):
    q, k, v = batched_qkv(200, 200)
    expected = attend(q, k, v, gpu_backend)
    late_q = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        attend(late_q, k, v, gpu_backend)  # a stream's first allocation may synchronise, which would hide the fault
        stall_current_stream()
        late_q.copy_(q)  # a kernel on any other stream would run before this
        result = attend(late_q, k, v, gpu_backend)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


def test_two_streams_at_once(gpu_backend):
    problems = [batched_qkv(600, 600, batch=4, heads=8), batched_qkv(300, 900, batch=9, heads=4)]
    expected = [attend(*qkv, gpu_backend, causal=True) for qkv in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    results = []
    for stream, qkv in zip(streams, problems, strict=True):
        with torch.cuda.stream(stream):
            stall_current_stream()  # so that both queues are full when they start
            results.append([attend(*qkv, gpu_backend, causal=True) for _ in range(20)])
    torch.cuda.synchronize()
    for repeats, eager in zip(results, expected, strict=True):
        for result in repeats:
            assert_same_bits(result, eager)


def test_first_cuda_call_of_a_thread(gpu_backend):
    qkv = batched_qkv(200, 200)
    expected = attend(*qkv, gpu_backend)
    out, lse = (torch.full_like(tensor, torch.nan) for tensor in expected)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(octile.attention, *qkv, out=out, lse_out=lse, backend=gpu_backend).result()
    assert_same_bits((out, lse), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(gpu_backend):
    qkv = [x.to("cuda:1") for x in batched_qkv(200, 200)]
    result = attend(*qkv, gpu_backend)
    assert torch.cuda.current_device() == 0
    assert_attention(result, *qkv)


def test_graph_reads_new_values_and_starts(gpu_backend):
    qkv, seqs = ragged([1, 1, 1, 997], [1, 1, 1, 1497], heads=4)
    graph, result = capture(lambda: octile.attention(*qkv, causal=True, return_lse=True, backend=gpu_backend, **seqs))
    for q_lengths, k_lengths in [
        ([250, 250, 250, 250], [300, 400, 500, 300]),
        ([1000, 0, 0, 0], [1500, 0, 0, 0]),
        ([0, 3, 130, 1], [9, 0, 700, 1]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([129, 257, 1, 513], [129, 257, 1, 513]),
    ]:
        seqs["q_seqs"].starts.copy_(back_to_back(q_lengths).starts)
        seqs["k_seqs"].starts.copy_(back_to_back(k_lengths).starts)
        for tensor in qkv:
            tensor.normal_()
        poison(result)
        graph.replay()
        assert_attention(result, *qkv, causal=True, **seqs)


def test_graph_captured_at_one_key_replays_at_100k(gpu_backend):
    qkv, k_seqs = batched_qkv(1, 100_000, batch=2), sequences(lengths=[1, 1])
    graph, result = capture(lambda: octile.attention(*qkv, k_seqs=k_seqs, return_lse=True, backend=gpu_backend))
    k_seqs.lengths[0] = 100_000
    graph.replay()
    assert_attention(result, *qkv, k_seqs=k_seqs)


def test_two_graphs_replay_side_by_side(gpu_backend):
    def captured(lengths):
        qkv, seqs = ragged(lengths, lengths, heads=8)
        eager = attend(*qkv, gpu_backend, causal=True, **seqs)
        mismatches = torch.zeros((), dtype=torch.int64, device="cuda")

        def call_and_compare():
            out, lse = octile.attention(*qkv, causal=True, return_lse=True, backend=gpu_backend, **seqs)
            mismatches.add_((out != eager[0]).sum() + (lse != eager[1]).sum())
            poison((out, lse))

        graph, _ = capture(call_and_compare)
        return graph, mismatches, call_and_compare  # the closure keeps the graph's inputs alive

    graphs = [captured([900, 40, 1500, 300]), captured([200] * 20)]
    torch.cuda.synchronize()
    for graph, _, _ in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_current_stream()
            for _ in range(50):
                graph.replay()
    torch.cuda.synchronize()
    assert [mismatches.item() for _, mismatches, _ in graphs] == [0, 0]


def test_merge_in_a_graph(gpu_backend):
    outs, lses = zip(*(attend(*batched_qkv(70, 40), gpu_backend) for _ in range(2)), strict=True)
    graph, result = capture(lambda: octile.merge_attention(outs, lses, backend=gpu_backend))
    lses[0].add_(1)
    poison(result)
    graph.replay()
    assert_same_bits(result, octile.merge_attention(outs, lses, backend=gpu_backend))
