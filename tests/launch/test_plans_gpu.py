"""On a GPU, a call from a plan gives the bits of one without: on new tensors, streams and threads, and in graphs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import common_calls
from support.attention import batched_qkv
from support.common_calls import COMMON_CALLS, tensors_in
from support.guards import poisoned_allocations
from support.machine import DEVICE, needs_hopper
from support.streams import capture, stall_current_stream
from support.tensors import randn
from support.tolerance import assert_same_bits

import octile
from octile.ops.core import backends, plan_cache
from octile.runtime.arguments import Counters
from octile.runtime.kernel import Kernel, Launch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.version.hip is not None, reason="AMD has no plans")]


def twins(make, seed):
    """The same call twice, on tensors of their own."""
    calls = []
    for _ in range(2):
        torch.manual_seed(seed)
        calls.append(make())
    return calls


def without_a_plan(call):
    with octile.trace():
        return tensors_in((call(), call))


def planned(make):
    """Returns the calls, so that no later tensor gets one of their addresses."""
    plan_cache.cache.clear()
    return [(call, call()) for call in (make(),)]


def assert_runs_from_a_plan(monkeypatch, make):
    _earlier = planned(make)
    for seed in (1, 2):
        call, twin = twins(make, seed)
        expected = without_a_plan(twin)
        with monkeypatch.context() as patch, poisoned_allocations():
            patch.setattr(backends, "record", lambda *call: pytest.fail("the call was planned again"))
            result = call()
        assert_same_bits(tensors_in((result, call)), expected)


@pytest.mark.parametrize("make", COMMON_CALLS)
def test_same_bits_as_without_a_plan(monkeypatch, make):
    assert_runs_from_a_plan(monkeypatch, make)


@needs_hopper
def test_plain_fp8_output(monkeypatch):
    assert_runs_from_a_plan(
        monkeypatch, lambda: partial(octile.attention, *batched_qkv(40, 70), out_dtype=torch.float8_e4m3fn)
    )


def test_every_address_gets_a_descriptor_that_works():
    rows, b = randn(300, 64), randn(128, 64).T
    for start in range(0, 220, 11):
        a = rows[start : start + 80]
        torch.testing.assert_close(octile.gemm(a, b).float(), a.float() @ b.float(), atol=0.02, rtol=2e-3)


@pytest.mark.parametrize("make", [common_calls.attention, common_calls.gemm_in_slices])
def test_new_threads_on_their_own_streams(make):
    _earlier = planned(make)
    calls = [make() for _ in range(4)]
    expected = list(map(without_a_plan, calls))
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
def test_planned_in_a_graph_and_replayed_in_and_out_of_it(make):
    plan_cache.cache.clear()
    call = make()
    without_a_plan(call)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for _ in range(4)]
    for _ in range(2):
        call.args[0].normal_()
        graph.replay()
        for result in (*results, call()):
            assert_same_bits(tensors_in((result, call)), without_a_plan(call))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current():
    call = common_calls.gemm_in_slices()
    with torch.cuda.device(DEVICE.index + 1):
        for _ in range(4):
            assert_same_bits(tensors_in((call(), call)), without_a_plan(call))


def green_context(sms):
    from torch.cuda import green_contexts

    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    return green_contexts.GreenContext.create(num_sms=sms, device_id=DEVICE.index)


@contextlib.contextmanager
def made_current(context):
    context.set_context()
    try:
        yield
    finally:
        context.pop_context()


@needs_hopper
@pytest.mark.parametrize("enter", [made_current, lambda context: torch.cuda.stream(context.Stream())])
@pytest.mark.parametrize("sms", [8, 32])
def test_cooperative_kernels_in_a_green_context(enter, sms):
    a, b, x, gain = randn(4096, 2048), randn(1024, 2048).T, randn(90, 70_000), randn(70_000)

    def calls():
        return octile.gemm(a, b, quant=common_calls.PER_ROW).dequantize(), octile.layer_norm(x, gain)

    product, normed = calls()
    torch.cuda.synchronize()
    context = green_context(sms)
    with enter(context):
        results = [calls() for _ in range(2)]
        torch.cuda.current_stream().synchronize()
    for in_green, normed_in_green in results:
        assert ((in_green - product).abs() <= 1.01 * product.abs().amax(1, keepdim=True) / 127).all()
        torch.testing.assert_close(normed_in_green, normed, atol=4e-3, rtol=2e-3)


def test_graphs_that_are_dropped_give_their_counters_back():
    from octile.runtime.launch import counters

    call = common_calls.gemm_in_slices()
    expected, before = call(), sum(map(len, counters._loans.values()))
    for _ in range(50):
        graph, result = capture(call)
        graph.replay()
        assert_same_bits(result, expected)
    assert sum(map(len, counters._loans.values())) - before <= 10


@pytest.mark.parametrize("cluster", [1, pytest.param(2, marks=needs_hopper)])
def test_a_kernel_with_two_counters_and_a_cluster(cluster):
    from launch.probe import Config, probe_kernel

    from octile.runtime.launch import registry

    out = torch.zeros(6 * cluster, 3, dtype=torch.int64, device=DEVICE)
    kernel = Kernel("probe", probe_kernel, Config(clustered=cluster > 1), warps=4, cluster=cluster)
    registry.run([Launch(kernel, 6, (out, Counters(3), Counters(2)))], DEVICE, torch.cuda.current_stream().cuda_stream)
    assert out.tolist() == [[12, 0, cluster]] * 6 * cluster
