"""The decode suite: its shapes, and what its checks catch."""

import math

import pytest
import torch
from support.machine import needs_hopper
from torch.nn.attention import SDPBackend

from octile import PagedCache
from octile.bench.harness import timing
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.suites import decode
from octile.bench.suites.decode import (
    BF16,
    SUITE,
    Batch,
    Storage,
    _case,
    random_inputs,
    sampled_error,
    shuffled_pages,
    write_case,
    written,
)

CPU = torch.device("cpu")
GROUPS = {group.name: group for group in SUITE.groups}

INT8, E4M3 = Storage(torch.int8), Storage(torch.float8_e4m3fn)
EVEN = Batch((100, 100))
each_dtype = pytest.mark.parametrize("storage", [BF16, INT8, E4M3], ids=str)


@pytest.fixture(autouse=True)
def _a_peer_for_the_cpu(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(decode, "_PEER_BACKEND", SDPBackend.MATH)


def test_groups():
    assert {name: len({case.name for case in group.cases}) for name, group in GROUPS.items()} == {
        **{"bf16": 3, "int8": 3, "fp8": 3, "ragged": 2, "chunk": 1, "chunk-other": 3},
        **{"layouts": 8, "speculative": 4, "dense": 3, "portable": 6, "write": 3},
    }
    assert [case.name for case in GROUPS["fp8"].cases] == ["1×131072 e4m3", "64×4096 e4m3", "256×1024 e4m3"]


def test_work_is_the_cache_with_its_scales_or_the_visible_scores():
    assert GROUPS["bf16"].cases[1].work == 64 * 4096 * 8 * 2 * 256
    assert GROUPS["int8"].cases[1].work == 64 * 4096 * 8 * 2 * (128 + 4)
    assert GROUPS["ragged"].cases[0].work == 64 * 2032 * 8 * 2 * 256
    assert GROUPS["chunk"].cases[0].work == 4 * 32 * 128 * (2048 * 14336 + 2048**2 // 2)


def test_pages_are_shuffled_and_no_slot_is_shared():
    paged = shuffled_pages(Batch((100, 17, 160)), BF16, CPU)
    pages = (paged.slots // 16).unique_consecutive().tolist()
    assert pages != sorted(pages) == list(range(7 + 2 + 10))
    assert len(paged.slots.unique()) == 277


CASES = {
    **{str(storage): (EVEN, storage, decode._cudnn) for storage in (BF16, INT8, E4M3, *decode._LAYOUTS)},
    "ragged": (Batch((10, 70, 10)), INT8, decode._even_batch),
    "chunk": (Batch((100,), queries=40), E4M3, decode._dense_prefill),
    "speculative": (Batch((30, 30), queries=4), BF16, decode._one_query),
    "dense": (EVEN, BF16, decode._cudnn, decode._dense),
}


@pytest.mark.parametrize("arguments", CASES.values(), ids=CASES)
@pytest.mark.usefixtures("raced")
def test_contenders_pass_their_checks(arguments):
    errors = measure(_case(*arguments), CPU).errors
    assert len(errors) > 1
    assert all(0 < error < 0.02 for error in errors.values())


@each_dtype
def test_losing_one_key_in_a_hundred_fails_the_check(storage):
    inputs = random_inputs(EVEN, CPU)
    paged = written(inputs, storage)
    paged.lengths[-1] -= 1
    assert sampled_error(inputs, storage, paged.attend(inputs.q)) > 2 * storage.tolerance


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_another_heads_scale_fails_the_check(name):
    inputs = random_inputs(EVEN, CPU)
    paged = written(inputs, INT8)
    scale = getattr(paged.cache, name)
    scale.copy_(scale.flip(0))
    assert sampled_error(inputs, INT8, paged.attend(inputs.q)) > 2 * INT8.tolerance


@each_dtype
@pytest.mark.usefixtures("raced")
def test_write_passes_its_check(storage):
    assert 0 < measure(write_case(storage, tokens=40), CPU).errors["octile"] < 0.02


@pytest.mark.parametrize("forgotten", [["q"], ["q", "rotary"]], ids=str)
def test_a_write_that_does_not_rotate_stops_the_race(monkeypatch, raced, forgotten):
    write = PagedCache.write
    monkeypatch.setattr(PagedCache, "write", lambda *given, **named: write(*given, **named | dict.fromkeys(forgotten)))
    with pytest.raises(WrongResultError, match="octile is wrong"):
        measure(write_case(BF16, tokens=40), CPU)
    assert not raced


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("name", ["int8", "write"])
def test_contenders_replay_in_cuda_graphs(monkeypatch, name):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    assert math.isfinite(measure(GROUPS[name].cases[0], torch.device("cuda")).ratio)
