"""A call that runs from a plan gives the driver what its checks and its planner would, at any sizes."""

import contextlib
import gc
import itertools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import common_calls
from support.attention import back_to_back, batched_qkv, packed_qkv
from support.common_calls import COMMON_CALLS, tensors_in
from support.machine import DEVICE
from support.operators import OperatorSpy
from support.plans import assert_as_without_a_plan
from support.tensors import misaligned, randn
from support.tracing import compiled
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode

import octile
from octile.operands import checks
from octile.ops.core import plan_cache
from octile.runtime.arguments import Counters
from octile.runtime.kernel import Kernel, Launch

registry = pytest.importorskip("octile.runtime.launch.registry")


def warm_up(make):
    """Returns the calls and their results, so that no later tensor gets one of their addresses."""
    return [(call, call()) for call in (make(),)]


@pytest.mark.parametrize("make", COMMON_CALLS)
def test_second_call_runs_from_the_plan_on_its_own_tensors(fake, make):
    _earlier = warm_up(make)
    call = make()
    result = assert_as_without_a_plan(fake, call)
    assert (fake.plans, fake.operators) == (0, 0)
    if "out" in call.keywords:
        assert result is call.keywords["out"]


@pytest.mark.parametrize("make", COMMON_CALLS)
def test_no_tensor_is_kept(fake, make):
    gc.disable()  # memory must come back at once, as it does from any other operation
    try:
        tensors = [weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(warm_up(make))]
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [common_calls.moe, partial(common_calls.moe, inputs=common_calls.PER_ROW)])
def test_a_few_plans_serve_experts_for_any_number_of_tokens(fake, make):
    for tokens in (*range(1, 12), *range(1100, 1110), *range(33000, 33004)):  # the last take two chunks
        assert_as_without_a_plan(fake, make(tokens))
    assert plan_cache.cache.plans <= 6


def test_static_float_scale_is_a_new_tensor_each_time(fake):
    call = common_calls.quantize_by_a_float()
    for _ in range(4):
        scale = call().scale
        assert scale.item() == pytest.approx(0.02)
        scale.zero_()


def test_tensors_that_overlapped_may_come_apart(fake):
    def arrangements():
        x, rows = randn(1, 40, 2, 64), randn(1, 60, 2, 64)
        strides = x.stride()
        first, second, third = (rows.as_strided(x.shape, strides, start * strides[1]) for start in (0, 8, 16))
        return (x, x, x), (x, x.clone(), x), (first, second, third), (third, first, second), (first, x, second)

    for _ in range(3):
        for qkv in arrangements():
            assert_as_without_a_plan(fake, partial(octile.attention, *qkv))
    assert fake.plans == 0


def test_views_that_slide_share_a_plan(fake):
    rows = randn(1, 100, 2, 64)
    for start in range(30):
        assert_as_without_a_plan(fake, partial(octile.attention, rows[:, :40], *[rows[:, start : start + 40]] * 2))
    assert plan_cache.cache.plans == 1


def test_out_that_overlaps_an_input_is_still_refused(fake):
    a, b, out = randn(3, 64, 64)
    for _ in range(3):
        octile.gemm(a, b, out=out)
    for _ in range(3):
        with pytest.raises(ValueError, match="out overlaps a"):
            octile.gemm(a, b, out=a)


def test_c_may_be_out_in_one_call_and_not_in_the_next(fake):
    a, b, c, other = randn(200, 64), randn(64, 128), randn(200, 128), randn(200, 128)
    for _ in range(3):
        for out in (c, other, c.view(200, 128)):
            assert assert_as_without_a_plan(fake, partial(octile.gemm, a, b, c, out=out)) is out


def test_each_detail_of_a_signature_counts(fake):
    a, b = randn(2, 64, 64)
    for _ in range(3):
        for x in (a, a.T, a[:48], misaligned(a, 1), misaligned(a, 8)):
            assert_as_without_a_plan(fake, partial(octile.gemm, x, b))
        for alpha in (0.0, -0.0, 2, 3.0):
            assert_as_without_a_plan(fake, partial(octile.gemm, a, b, alpha=alpha))
        octile.gemm(a, b, split_k=1)
    for equal in (True, 1.0):
        with pytest.raises(TypeError, match="split_k"):
            octile.gemm(a, b, split_k=equal)
    assert fake.watch(partial(octile.gemm, torch._neg_view(a), b))[1][0].addresses[0] != a.data_ptr()


def test_a_write_advances_the_version_of_out_alone(fake):
    a, b, out = (randn(64, 64) for _ in range(3))
    for calls in range(1, 5):
        octile.gemm(a, b, out=out)
        assert (a._version, b._version, out._version) == (0, 0, calls)
    with torch.inference_mode():
        assert octile.gemm(a, b, out=torch.empty_like(out)).is_inference()


def test_cache_write_advances_the_versions_of_the_cache(fake):
    call = common_calls.cache_write()
    cache = call.args[0]
    for _ in range(4):
        before = [tensor._version for tensor in tensors_in(cache)]
        call()
        assert [tensor._version - 1 for tensor in tensors_in(cache)] == before
    assert call.args[3]._version == 0


def test_a_plan_makes_the_copies_that_its_planner_did(fake):
    """The fake kernel writes nothing, so the copy back shows as what the temporary held."""
    for _ in range(3):
        keep = torch.ones(3, 2, 4, 64).half().transpose(0, 1)
        fake.watch(partial(octile.rms_norm, randn(2, 3, 4, 64), randn(64), keep=keep))
        assert keep._version > 1
        assert keep.eq(1).all()
    assert fake.plans == 0


def test_a_plan_holds_no_tensor_from_elsewhere(fake):
    weight = randn(64)
    function = plan_cache.planned(lambda x: octile.rms_norm(x, weight))
    for _ in range(3):
        weight = randn(64)
        assert fake.watch(partial(function, randn(4, 64)))[1][0].addresses[1] == weight.data_ptr()


def test_a_seed_is_drawn_for_every_call_and_the_operator_has_a_plan(fake):
    call = partial(octile.attention, *batched_qkv(40, 70), dropout=octile.Dropout(0.1))
    for _ in range(3):
        state = torch.get_rng_state()
        fake.watch(call)
        assert not torch.equal(state, torch.get_rng_state())
    assert (fake.plans, fake.operators) == (0, 1)


def test_values_are_checked_as_soon_as_that_is_asked_for(fake, monkeypatch):
    call = partial(octile.attention, *packed_qkv(40, 40), q_seqs=back_to_back([30, 11]))
    for _ in range(3):
        call()
    monkeypatch.setattr(checks, "checks_values", lambda device: True)
    with pytest.raises(ValueError, match="starts"):
        call()


def test_call_that_needs_gradients_reaches_autograd(fake):
    a, b = randn(64, 64), torch.nn.Parameter(randn(64, 64))
    for _ in range(3):
        with torch.no_grad():
            result, _ = fake.watch(partial(octile.gemm, a, b))
        assert not result.requires_grad
        with pytest.raises(RuntimeError, match="forward-only"):
            fake.watch(partial(octile.gemm, a, b))[0].sum().backward()
    assert (fake.plans, fake.operators) == (0, 0)


def test_a_default_device_keeps_the_plan_and_its_own_effect(fake):
    call = common_calls.gemm()
    call()
    with torch.device("meta"):
        assert assert_as_without_a_plan(fake, call).is_cpu
        assert (fake.plans, fake.operators) == (0, 0)
        assert torch.empty(1).is_meta
        with BaseTorchFunctionMode():
            fake.watch(call)
        assert fake.operators


@pytest.mark.parametrize("watcher", [OperatorSpy, BaseTorchFunctionMode, octile.trace])
def test_whoever_watches_sees_the_operator(fake, watcher):
    call = common_calls.gemm()
    warm_up(lambda: call)
    for _ in range(3):
        with watcher():
            assert_as_without_a_plan(fake, call)
        assert fake.operators


def test_fake_tensors_and_subclasses_are_left_to_the_operator(fake):
    class Marked(torch.Tensor):
        pass

    a, b = randn(2, 64, 64)
    warm_up(lambda: partial(octile.gemm, a, b))
    assert type(octile.gemm(a.as_subclass(Marked), b)) is Marked
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fake.watch(partial(octile.gemm, a, b))[1] == []


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiled_graph_has_plans_for_its_operators(fake):
    function = compiled(lambda a, b: octile.gemm(a, b))
    for _ in range(3):
        assert_as_without_a_plan(fake, partial(function, randn(80, 64), randn(64, 128)))
    assert (fake.plans, fake.operators) == (0, 1)


def test_stream_and_counters_are_each_calls_own(fake):
    call = common_calls.gemm_in_slices()
    warm_up(lambda: call)

    def launch_on(stream):
        fake.thread.stream = stream
        (launch,) = fake.watch(call)[1]
        assert (launch.stream, fake.plans) == (stream, 0)
        return launch.counters

    eager = [launch_on(stream) for stream in (0, 7, 8, 7)]
    assert eager[1] == eager[3]
    captured = []
    for fake.capture, stream in ((1, 7), (1, 8), (2, 7), (2, 7)):
        captured.append(launch_on(stream))
    assert captured[2] == captured[3]
    assert len({*eager, *captured}) == 6


def test_a_graphs_counters_serve_another_once_it_is_gone(fake):
    fake.thread.stream, call, seen = 7, common_calls.gemm_in_slices(), []
    for fake.capture in range(1, 30):
        seen.append(fake.watch(call)[1][0].counters)
        if fake.capture > 2:
            fake.destroy_graph(fake.capture - 1)
    assert len(set(seen)) == 3
    assert seen[0] not in seen[1:]


def test_counters_are_reused_among_many_graphs_that_stay(fake):
    fake.thread.stream, call, staying, passing = 7, common_calls.gemm_in_slices(), set(), set()
    for fake.capture in range(1, 101):
        staying.add(fake.watch(call)[1][0].counters)
    for fake.capture in range(101, 400):
        passing.add(fake.watch(call)[1][0].counters)
        fake.destroy_graph(fake.capture)
    assert len(staying) == 100
    assert len(passing) <= 10
    assert staying.isdisjoint(passing)


def test_a_kernel_may_have_several_counters_and_a_cluster(fake):
    launch = Launch(Kernel("three", None, (), 4, cluster=2), 5, (Counters(3), 9, Counters(2), Counters(1)))
    (launched,) = fake.watch(partial(registry.run, [launch], DEVICE, 0))[1]
    assert [address - launched.counters[0] for address in launched.counters] == [0, 12, 20]
    assert (launched.programs, launched.cluster) == (10, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: partial(octile.gemm, randn(4096, 2048), randn(1024, 2048).T, quant=common_calls.PER_ROW),
        lambda: partial(octile.layer_norm, randn(90, 70_000), randn(70_000)),
    ],
    ids=["gemm", "wide rows"],
)
def test_a_cooperative_kernel_fits_the_sms_of_its_stream(fake, make):
    call = make()
    for fake.sms in (132, 32, 8, 132, 32):
        assert_as_without_a_plan(fake, call)
        assert fake.sms < 132 or fake.watch(call)[1][0].programs > 64


@pytest.mark.parametrize("contexts", [[], [0xD0]], ids=["no context", "another device's"])
def test_threads_share_a_plan_and_keep_their_contexts(fake, contexts):
    def work(stream):
        fake.thread.stream, fake.thread.contexts = stream, list(contexts)
        for _ in range(20):
            assert_as_without_a_plan(fake, common_calls.gemm())
        assert fake.thread.contexts == contexts

    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        list(stack.enter_context(ThreadPoolExecutor(4)).map(work, range(4)))


def test_streaming_kernel_uses_pdl_only_on_a_small_grid(fake):
    few, many = (fake.watch(partial(octile.rms_norm, randn(rows, 4096), randn(4096)))[1][0] for rows in (8, 600))
    assert (few.kernel, few.early, many.early) == (many.kernel, True, False)


def test_tables_are_bounded(fake, monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 8)
    monkeypatch.setattr(plan_cache, "MOST_BINDINGS", 5)
    for width, rows in itertools.product(range(8, 200, 8), range(2, 9)):
        octile.rms_norm(randn(rows, width), randn(width))
        assert plan_cache.cache.plans <= 8
        assert len(plan_cache.cache.bindings) <= 5


LIGHT_IMPORT = """
import sys, octile, torch
assert not torch.cuda.is_initialized()
assert not {"transformers", "triton", "cuda.bindings.driver"} & set(sys.modules) - before

x = torch.ones(4, 64, device="cuda" if torch.cuda.is_available() else "cpu")
octile.gemm(x, x.T)
assert "torch._dynamo" not in sys.modules
"""


def test_neither_importing_nor_planning_loads_anything_heavy():
    subprocess.run([sys.executable, "-c", f"import sys, torch; before = set(sys.modules){LIGHT_IMPORT}"], check=True)
