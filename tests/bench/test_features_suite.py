"""The features suite: its shapes, its peers, and their checks."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from support.machine import needs_hopper
from torch.nn.attention import SDPBackend

from octile.bench.harness import attention as attention_cases
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape, attention_case
from octile.bench.harness.measure import measure
from octile.bench.peers import attention as attention_peers
from octile.bench.suites import features
from octile.bench.suites.features import SUITE, _feature_case

CPU = torch.device("cpu")
UNMASKED = Shape((96, 96), heads=4, kv_heads=4, dim=64, causal=False)
CAUSAL = dataclasses.replace(UNMASKED, causal=True)
WINDOWED = dataclasses.replace(CAUSAL, window=40)

CASES = {
    "softcap-plain": _feature_case(CAUSAL, features._SOFTCAP, features._plain),
    "softcap-flex": _feature_case(CAUSAL, features._SOFTCAP, features._causal_flex),
    "alibi-flex": _feature_case(CAUSAL, features._ALIBI, features._causal_flex),
    "bias": _feature_case(UNMASKED, features._BIAS, features._cudnn_with_mask),
    "padding": _feature_case(UNMASKED, features._PADDING, features._cudnn_or_plain),
    "dropout": _feature_case(UNMASKED, features._DROPPING, features._cudnn_dropping),
    "window": _feature_case(WINDOWED, features._NONE, features._causal_flex),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def sdpa_on_the_cpu(inputs, **options):
    return attention_peers._sdpa(SDPBackend.MATH, inputs, **options)


def dense_flex_attention(q, k, v, score_mod, block_mask):
    rows = torch.arange(q.shape[2])
    indices = None, torch.arange(q.shape[1])[:, None, None], rows[:, None], rows
    scores = score_mod(q.float() @ k.float().mT / q.shape[-1] ** 0.5, *indices)
    return scores.where(block_mask.mask_mod(*indices), -math.inf).softmax(-1) @ v.float()


@pytest.fixture
def _cpu_peers(monkeypatch):
    """cuDNN needs a GPU, and compiling FlexAttention takes many seconds."""
    monkeypatch.setattr(features, "in_cudnn", sdpa_on_the_cpu)
    monkeypatch.setattr(
        attention_peers, "create_block_mask", lambda mask_mod, *_, **__: SimpleNamespace(mask_mod=mask_mod)
    )
    monkeypatch.setattr(torch, "compile", lambda function, **_: dense_flex_attention)


def test_operations_count_visible_scores_and_both_dims():
    work = {case.name: case.work for group in SUITE.groups for case in group.cases}
    assert work["1×16384 h16 d128 causal window 1024"] == 4 * 128 * 16 * sum(min(i, 1024) + 1 for i in range(16384))
    assert work["4×4096 h16 d192/128"] == 2 * (192 + 128) * 16 * 4 * 4096**2
    assert work["4×4096 h8 d256 causal"] == work["4×4096 h16 d128 causal cap 50"] == 2 * 2048 * 4 * 4096**2


@each_case
@pytest.mark.usefixtures("_cpu_peers")
def test_contenders_pass_their_checks(raced, case):
    result = measure(case, CPU)
    assert len(raced) == 2
    assert max(result.errors.values()) < 0.01


@each_case
@pytest.mark.usefixtures("_cpu_peers")
def test_a_kernel_without_the_feature_fails_the_check(case):
    torch.manual_seed(0)
    trial = case.prepare(CPU)
    (inputs,) = trial.ours.args
    plain = attention_cases.in_octile(dataclasses.replace(inputs, shape=dataclasses.replace(inputs.shape, window=None)))
    assert trial.error(plain) > 2 * case.tolerance


def test_sampled_rows_follow_a_window_and_a_narrower_v(raced):
    shape = dataclasses.replace(WINDOWED, lengths=(400,), v_dim=32)
    assert measure(attention_case(shape, {}), CPU).errors["octile"] < 0.01
    assert raced["octile"][0]().shape == (1, 400, 4, 32)


@pytest.mark.parametrize(
    ("dropped", "factor", "passes"),
    [
        pytest.param(0.1, 1, True, id="exact"),
        pytest.param(0.125, 1, True, id="rounded"),
        pytest.param(0.125, 0.875 / 0.9, True, id="rounded up, scaled as asked"),
        pytest.param(0.0625, 0.9375 / 0.9, True, id="rounded down, scaled as asked"),
        pytest.param(0, 1, False, id="none"),
        pytest.param(0.2, 1, False, id="too much"),
        pytest.param(0.1, 0.9, False, id="not scaled"),
        pytest.param(0.1, 0, False, id="zeros"),
        pytest.param(0.1, math.nan, False, id="NaN"),
    ],
)
def test_another_stream_of_dropout_is_checked_by_its_statistics(dropped, factor, passes):
    torch.manual_seed(0)
    inputs = attention_cases.random_inputs(UNMASKED, CPU)
    out = sdpa_on_the_cpu(inputs, dropout_p=dropped) * factor
    assert (features._dropout_error(inputs, 0.1, out) <= attention_cases.TOLERANCE) == passes
    assert not features._dropout_error(inputs, 0.1, out.flip(1)) <= attention_cases.TOLERANCE


@pytest.mark.parametrize(("name", "substitute"), [("padding", "plain octile"), ("dropout", "cuDNN at 0.125")])
def test_a_substitute_for_cudnn_goes_by_its_own_name(monkeypatch, raced, name, substitute):
    def picky(inputs, attn_mask=None, dropout_p=0.0):
        if attn_mask is not None or dropout_p % (1 / 16):
            raise RuntimeError("no kernel")
        return sdpa_on_the_cpu(inputs, dropout_p=dropout_p)

    monkeypatch.setattr(features, "in_cudnn", picky)
    with pytest.warns(UserWarning, match="cuDNN refused .*: no kernel"):
        assert list(measure(CASES[name], CPU).microseconds) == ["octile", substitute]


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("group", SUITE.select(["alibi-flex", "padding", "dropout"]), ids=lambda group: group.name)
def test_feature_contenders_replay_in_cuda_graphs(monkeypatch, group):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    assert math.isfinite(measure(group.cases[0], torch.device("cuda")).ratio)
