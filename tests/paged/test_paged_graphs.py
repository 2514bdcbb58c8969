"""CUDA graphs and streams: lengths, tables and slots are read on the device, at every replay."""

import torch
from support.attention import back_to_back
from support.eight_bit_oracle import assert_expected
from support.paged import filled, packed_queries
from support.paged_stores import FP16, both_widths
from support.streams import capture, repeat_side_by_side, stall_current_stream
from support.tensors import indices
from support.tolerance import assert_near, assert_same_bits


def assert_replays_rightly(graph, result, paged, q, backend, **options):
    for tensor in result:
        tensor.fill_(torch.nan)
    graph.replay()
    assert_expected(result, paged.expected(q, backend, q.dtype, **options))


@both_widths
def test_captured_at_one_key_and_replayed_at_100k(gpu_backend, store):
    paged, q = filled(store, [100_000, 300, 5_000]), store.random_q(3, 1)
    paged.lengths.fill_(1)
    graph, result = capture(lambda: paged.run(q, return_lse=True, backend=gpu_backend))
    for lengths in ([100_000, 300, 5_000], [0, 0, 0], [17, 0, 4_999]):
        paged.lengths.copy_(indices(lengths))
        assert_replays_rightly(graph, result, paged, q, gpu_backend)


def test_a_mixed_batch_changes_its_mix(gpu_backend):
    paged, (q, q_seqs) = filled(FP16, [900, 400, 300]), packed_queries(FP16, [1, 1, 298])
    graph, result = capture(lambda: paged.run(q, q_seqs=q_seqs, return_lse=True, backend=gpu_backend))
    for lengths in ([200, 99, 1], [1, 16, 2], [0, 0, 0], [17, 0, 283]):
        q_seqs.starts.copy_(back_to_back(lengths).starts)
        assert_replays_rightly(graph, result, paged, q, gpu_backend, q_seqs=q_seqs)


def test_a_step_writes_and_reads_new_pages(gpu_backend):
    """The sequence's one key is the one just written, so the result is its value."""
    paged, q, v, slots = filled(FP16, [1]), FP16.random_q(1, 1, heads=2), FP16.random_q(1, heads=2), indices([-1])

    def step():
        paged.cache.write(v, v, slots)
        return paged.run(q, return_lse=True, backend=gpu_backend)

    graph, (out, _) = capture(step)
    for page in range(3):
        paged.table[0, 0], slots[0] = page, 16 * page
        v.normal_()
        graph.replay()
        assert_near(out[0], v)


@both_widths
def test_two_graphs_replay_side_by_side(gpu_backend, store):
    def captured(lengths):
        paged, q = filled(store, lengths), store.random_q(len(lengths), 1)
        eager = paged.attend(q, gpu_backend)
        mismatches = torch.zeros((), dtype=torch.int64, device="cuda")

        def call_and_compare():
            for actual, expected in zip(paged.run(q, return_lse=True, backend=gpu_backend), eager, strict=True):
                mismatches.add_((actual != expected).sum())
                actual.fill_(torch.nan)

        graph, _ = capture(call_and_compare)
        return graph, mismatches, call_and_compare  # the closure keeps the graph's inputs alive

    graphs = [captured([9_000, 40, 1_500]), captured([2_000] * 9)]
    repeat_side_by_side([graph.replay for graph, _, _ in graphs], 50)
    assert [mismatches.item() for _, mismatches, _ in graphs] == [0, 0]


def test_side_stream(gpu_backend):
    paged, q = filled(FP16, [3_000]), FP16.random_q(1, 1)
    expected, late_q = paged.attend(q, gpu_backend), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        paged.attend(late_q, gpu_backend)  # a stream's first allocation may synchronise, which would hide the fault
        stall_current_stream()
        late_q.copy_(q)
        result = paged.attend(late_q, gpu_backend)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)
