"""The fused suite: its shapes, its contenders, and its check."""

import math

import pytest
import torch
from support.machine import needs_hopper

from octile import Quantized
from octile.bench.harness import attention as attention_cases
from octile.bench.harness import gemm as gemm_cases
from octile.bench.harness import timing
from octile.bench.harness.measure import measure
from octile.bench.suites import fused

CPU = torch.device("cpu")
LAYER = gemm_cases.Shape(96, 256, 384)
BATCH = attention_cases.Shape((200, 200), heads=2, kv_heads=2, dim=64, causal=True)

CASES = {
    "gelu": fused._gemm_case(LAYER, bias_and_gelu=True),
    "gemm": fused._gemm_case(LAYER),
    "per-head": fused._attention_case(BATCH, fused._per_head, fused._unquantized),
    "static": fused._attention_case(BATCH, fused._static, fused._unquantized),
    "per-token": fused._attention_case(BATCH, fused._per_token, fused._two_passes),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_groups():
    sizes = {group.name: len({case.name for case in group.cases}) for group in fused.SUITE.groups}
    assert sizes == {"gelu": 1, "gemm": 5, "per-head": 8, "static": 8, "per-token": 8}


@pytest.mark.parametrize("group", fused.SUITE.groups, ids=lambda group: group.name)
def test_every_contender_accepts_every_shape(group):
    for case in group.cases:
        trial = case.prepare(torch.device("meta"))
        (peer,) = trial.peers.values()
        ours = trial.ours()
        assert ours.dtype == torch.int8
        assert ours.shape.numel() == peer().shape.numel()


@each_case
def test_contenders_agree(raced, case):
    result = measure(case, CPU)
    assert len(raced) == 2
    assert len(result.kernels) == 1
    assert max(result.errors.values()) < 0.005


@each_case
@pytest.mark.parametrize("row", [0, -1])
def test_one_wrong_row_fails_the_check(case, row):
    trial = case.prepare(CPU)
    result = trial.ours()
    result.data.flatten(end_dim=-2)[row] = 0
    assert trial.error(result) > case.tolerance


@each_case
@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_a_wrong_scale_fails_the_check(case, factor):
    trial = case.prepare(CPU)
    result = trial.ours()
    assert not trial.error(Quantized(result.data, result.scale * factor, result.block)) <= case.tolerance


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("group", fused.SUITE.groups, ids=lambda group: group.name)
def test_fused_contenders_replay_in_cuda_graphs(monkeypatch, group):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    assert math.isfinite(measure(group.cases[0], torch.device("cuda")).ratio)
