"""The suites' shapes, and the check that stands before every timing."""

import dataclasses
import math

import pytest
import torch

from octile.bench.harness import attention as attention_cases
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape, attention_case
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.peers.attention import CUDNN, FLASH_ATTENTION_2, VARLEN
from octile.bench.suites.prefill import SUITE

CPU = torch.device("cpu")

BATCHED = Shape((400, 400, 400), heads=4, kv_heads=2, dim=64, causal=True)
PACKED = Shape((30, 500, 200), heads=4, kv_heads=2, dim=64, causal=True)


def test_prefill_groups():
    sizes = {group.name: len({case.name for case in group.cases}) for group in SUITE.groups}
    assert sizes == {"standard": 12, "uneven": 12, "grouped": 4, "ragged": 1, "portable": 12}


def test_operations_are_halved_when_causal():
    work = {case.name: case.work for case in SUITE.groups[0].cases}
    assert work["4×4096 h16 d128"] == 4 * 4 * 16 * 4096 * 4096 * 128
    assert work["4×4096 h32 d64 causal"] == 2 * 4 * 32 * 4096 * 4096 * 64


def test_groups_are_selected_in_the_suites_order():
    assert [group.name for group in SUITE.select(["ragged", "standard", "ragged"])] == ["standard", "ragged"]
    assert SUITE.select([]) == SUITE.groups


@pytest.mark.parametrize("causal", [False, True])
def test_every_contender_is_checked_and_raced_on_rotating_buffers(raced, causal):
    result = measure(attention_case(dataclasses.replace(BATCHED, causal=causal), FLASH_ATTENTION_2), CPU)
    assert list(result.errors) == list(raced) == ["octile", "FlashAttention-2"]
    assert all(0 < error < 0.01 for error in result.errors.values())
    assert len(result.kernels) == 1
    first, second = raced["octile"]
    assert not torch.equal(first(), second())


@pytest.mark.parametrize("shape", [BATCHED, PACKED], ids=str)
@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("value", [0.0, math.nan])
def test_one_wrong_row_stops_the_race(raced, shape, row, value):
    def faulty(inputs):
        out = attention_cases.in_octile(inputs)
        out.view(-1, shape.dim)[row] = value
        return out

    with pytest.raises(WrongResultError, match=f"faulty is wrong on {shape}"):
        measure(attention_case(shape, {"faulty": faulty}), CPU)
    assert not raced


def test_varlen_attn_accepts_our_arguments():
    trial = attention_case(PACKED, VARLEN).prepare(torch.device("meta"))
    assert trial.peers["varlen_attn"]().shape == (730, 4, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "peers"), [(BATCHED, CUDNN | FLASH_ATTENTION_2), (PACKED, VARLEN)])
def test_contenders_replay_in_cuda_graphs(monkeypatch, shape, peers):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    result = measure(attention_case(shape, peers), torch.device("cuda"))
    assert list(result.microseconds) == ["octile", *peers]
    assert math.isfinite(result.ratio)
