"""A replayed call gives the driver what the long way would, and what cannot be replayed never is."""

import contextlib
import gc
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
from support.operators import OperatorSpy
from support.tensors import misaligned, randn
from support.tracing import compiled, describe
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode

import octile
from octile.operands import checks
from octile.ops import replay


def warm_up(make):
    """Returns the calls and their results, so that no later tensor gets one of their addresses."""
    return [(call, call()) for call in (make(), make())]


def in_common_terms(call, result, launches):
    """With each address as an offset into a tensor that the test can see, or else as a temporary's number."""
    storages = [tensor.untyped_storage() for tensor in tensors_in((call, result))]
    temporaries = {}

    def name(address):
        for number, storage in enumerate(storages):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return number, address - storage.data_ptr()
        return temporaries.setdefault(address, len(temporaries)) if address else None

    return [launch._replace(addresses=tuple(map(name, launch.addresses))) for launch in launches]


def assert_as_the_long_way(fake, call):
    """The driver's counts are then those of the call that could be replayed."""
    with octile.trace():
        expected, expected_launches = fake.watch(call)
    result, launches = fake.watch(call)
    assert type(result) is type(expected)
    assert describe(tensors_in(result)) == describe(tensors_in(expected))
    assert launches
    assert in_common_terms(call, result, launches) == in_common_terms(call, expected, expected_launches)
    return result


@pytest.mark.parametrize("make", COMMON_CALLS)
def test_third_call_is_replayed_on_its_own_tensors(fake, make):
    _earlier = warm_up(make)
    call = make()
    result = assert_as_the_long_way(fake, call)
    assert (fake.plans, fake.operators, fake.encodings) == (0, 0, 0)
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
            assert_as_the_long_way(fake, partial(octile.attention, *qkv))
    assert fake.plans == 0


def test_views_that_slide_are_not_recorded_without_end(fake):
    rows = randn(1, 100, 2, 64)
    for start in range(30):
        assert_as_the_long_way(fake, partial(octile.attention, rows[:, :40], *[rows[:, start : start + 40]] * 2))
    assert all(len(known.by_overlaps) <= 16 for known in replay._recorded.values())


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
            assert assert_as_the_long_way(fake, partial(octile.gemm, a, b, c, out=out)) is out


def test_each_detail_of_a_signature_counts(fake):
    a, b = randn(2, 64, 64)
    for _ in range(3):
        for x in (a, a.T, a[:48], misaligned(a, 1), misaligned(a, 8)):
            assert_as_the_long_way(fake, partial(octile.gemm, x, b))
        for alpha in (0.0, -0.0, 2, 3.0):
            assert_as_the_long_way(fake, partial(octile.gemm, a, b, alpha=alpha))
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


def test_call_that_copies_is_never_replayed(fake):
    for _ in range(4):
        fake.watch(partial(octile.rms_norm, randn(2, 3, 4, 64).transpose(0, 1), randn(64)))
        assert fake.plans == 1


@pytest.mark.parametrize("declared", [False, True])
def test_tensor_from_elsewhere_stops_replays_unless_it_is_declared_a_constant(fake, monkeypatch, declared):
    weight = randn(64)
    if declared:
        monkeypatch.setattr(replay.recorder, "fixed_addresses", {weight.data_ptr()})
    function = replay.replayed(lambda x: octile.rms_norm(x, weight))
    for _ in range(3):
        assert_as_the_long_way(fake, partial(function, randn(4, 64)))
    assert fake.operators == (not declared)


def test_a_seed_is_drawn_for_every_call_and_the_operator_replays(fake):
    call = partial(octile.attention, *batched_qkv(40, 70), dropout=octile.Dropout(0.1))
    for _ in range(5):  # two to find that the whole call cannot be recorded, and two to record its operator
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
        operators = fake.operators
        assert not result.requires_grad
        with pytest.raises(RuntimeError, match="forward-only"):
            octile.gemm(a, b).sum().backward()
    assert operators == 0


@pytest.mark.parametrize("watcher", [OperatorSpy, BaseTorchFunctionMode, octile.trace])
def test_whoever_watches_sees_the_operator(fake, watcher):
    call = common_calls.gemm()
    warm_up(lambda: call)
    for _ in range(3):
        with watcher():
            assert_as_the_long_way(fake, call)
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
def test_compiled_graph_replays_its_operators(fake):
    function = compiled(lambda a, b: octile.gemm(a, b))
    for _ in range(3):
        assert_as_the_long_way(fake, partial(function, randn(80, 64), randn(64, 128)))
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
    fake.capturing = True
    assert eager[1] == eager[3]
    assert len({*eager, launch_on(7), launch_on(7)}) == 5


@pytest.mark.parametrize("contexts", [[], [0xD0]], ids=["no context", "another device's"])
def test_threads_replay_at_once_and_keep_their_contexts(fake, contexts):
    def work(stream):
        fake.thread.stream, fake.thread.contexts = stream, list(contexts)
        for _ in range(20):
            assert_as_the_long_way(fake, common_calls.gemm())
        assert fake.thread.contexts == contexts

    common_calls.gemm()()  # the fake registry has no lock
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        list(stack.enter_context(ThreadPoolExecutor(4)).map(work, range(4)))


def test_streaming_kernel_starts_early_only_on_a_small_grid(fake):
    few, many = (fake.watch(partial(octile.rms_norm, randn(rows, 4096), randn(4096)))[1][0] for rows in (8, 600))
    assert (few.kernel, few.early, many.early) == (many.kernel, True, False)


def test_tables_are_bounded(fake, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_SIGNATURES", 8)
    for rows in range(1, 30):
        warm_up(lambda rows=rows: partial(octile.rms_norm, randn(rows, 64), randn(64)))
    assert max(len(replay._recorded), len(replay._worth_recording)) <= 8


LIGHT_IMPORT = """
import sys, octile, torch
assert not torch.cuda.is_initialized()
assert not {"transformers", "triton", "cuda.bindings.driver"} & set(sys.modules) - before

x = torch.ones(4, 64, device="cuda" if torch.cuda.is_available() else "cpu")
octile.ops.replay.recorder.record(lambda: octile.gemm(x, x.T), [x], {})
assert "torch._dynamo" not in sys.modules
"""


def test_neither_importing_nor_recording_loads_anything_heavy():
    subprocess.run([sys.executable, "-c", f"import sys, torch; before = set(sys.modules){LIGHT_IMPORT}"], check=True)
