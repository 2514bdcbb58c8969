"""On a GPU, a replayed call gives the bits of the long way: on new tensors, streams and threads, and in graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import common_calls
from support.attention import batched_qkv
from support.common_calls import COMMON_CALLS, tensors_in
from support.guards import poisoned_allocations
from support.machine import DEVICE, needs_hopper
from support.streams import stall_current_stream
from support.tensors import randn
from support.tolerance import assert_same_bits

import octile
from octile.ops import backends, replay

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.version.hip is not None, reason="AMD does not replay")]


def twins(make, seed):
    """The same call twice, on tensors of their own."""
    calls = []
    for _ in range(2):
        torch.manual_seed(seed)
        calls.append(make())
    return calls


def the_long_way(call):
    with octile.trace():
        return tensors_in((call(), call))


def recorded(make):
    """Returns the calls, so that no later tensor gets one of their addresses."""
    replay.forget()
    return [(call, call()) for call in (make(), make())]


def assert_replays(monkeypatch, make):
    _earlier = recorded(make)
    for seed in (1, 2):
        call, twin = twins(make, seed)
        expected = the_long_way(twin)
        with monkeypatch.context() as patch, poisoned_allocations():
            patch.setattr(backends, "record", lambda *call: pytest.fail("the call was planned again"))
            result = call()
        assert_same_bits(tensors_in((result, call)), expected)


@pytest.mark.parametrize("make", COMMON_CALLS)
def test_same_bits_as_the_long_way(monkeypatch, make):
    assert_replays(monkeypatch, make)


@needs_hopper
def test_plain_fp8_output(monkeypatch):
    assert_replays(monkeypatch, lambda: partial(octile.attention, *batched_qkv(40, 70), out_dtype=torch.float8_e4m3fn))


def test_every_address_gets_a_descriptor_that_works():
    """Only the first is encoded, and the others replace its address."""
    rows, b = randn(300, 64), randn(128, 64).T
    for start in range(0, 220, 11):
        a = rows[start : start + 80]
        torch.testing.assert_close(octile.gemm(a, b).float(), a.float() @ b.float(), atol=0.02, rtol=2e-3)


@pytest.mark.parametrize("make", [common_calls.attention, common_calls.gemm_in_slices])
def test_new_threads_on_their_own_streams(make):
    _earlier = recorded(make)
    calls = [make() for _ in range(4)]
    expected = list(map(the_long_way, calls))
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()

    def work(call, stream):
        first = call()  # the thread has no context yet
        with torch.cuda.stream(stream):
            stall_current_stream()
            return [first, *(call() for _ in range(20))]

    with ThreadPoolExecutor(len(calls)) as threads:
        results = list(threads.map(work, calls, streams))
    torch.cuda.synchronize()
    for call, repeats, wanted in zip(calls, results, expected, strict=True):
        for result in repeats:
            assert_same_bits(tensors_in((result, call)), wanted)


@pytest.mark.parametrize("make", [common_calls.attention, common_calls.gemm_in_slices])
def test_recorded_in_a_graph_and_replayed_in_and_out_of_it(make):
    replay.forget()
    call = make()
    the_long_way(call)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for _ in range(4)]
    for _ in range(2):
        call.args[0].normal_()
        graph.replay()
        for result in (*results, call()):
            assert_same_bits(tensors_in((result, call)), the_long_way(call))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current():
    call = common_calls.gemm_in_slices()
    with torch.cuda.device(DEVICE.index + 1):
        for _ in range(4):
            assert_same_bits(tensors_in((call(), call)), the_long_way(call))
