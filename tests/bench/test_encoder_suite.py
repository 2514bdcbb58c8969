"""The encoder suite: its shapes, its peers, and their checks."""

import functools
import math

import pytest
import torch
from support.machine import needs_hopper
from torch.nn.attention import SDPBackend

from octile import Sequences, trace
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape
from octile.bench.harness.measure import measure
from octile.bench.peers import attention as attention_peers
from octile.bench.suites import encoder
from octile.bench.suites.encoder import SUITE, _case

CPU = torch.device("cpu")
SINGLE, RAGGED = (Shape(lengths, 2, 2, 64, causal=False, dtype=torch.float16) for lengths in [(48,), (33, 64, 40)])

RACES = {"16-bit": encoder._SIXTEEN_BIT, "int8": encoder._INT8_IN_AND_OUT, "tensorrt": encoder._TENSORRT}
each_race = pytest.mark.parametrize("race", RACES.values(), ids=RACES)


@pytest.fixture
def _cpu_peers(monkeypatch):
    monkeypatch.setattr(encoder, "in_cudnn", functools.partial(attention_peers._sdpa, SDPBackend.MATH))
    monkeypatch.setattr(encoder, "in_varlen", lambda inputs: encoder._fused(inputs).attend())


def test_shapes():
    assert [group.name for group in SUITE.groups] == list(RACES)
    assert [(len(shape.lengths), max(shape.lengths)) for shape in encoder.SHAPES] == [(1, 128), (32, 128), (128, 384)]
    assert all(min(shape.lengths) >= max(shape.lengths) / 4 for shape in encoder.SHAPES)
    assert [group.cases[0].input_bytes // (128 * 3 * 768) for group in SUITE.groups] == [2, 1, 1]


@each_race
@pytest.mark.parametrize("shape", [SINGLE, RAGGED], ids=str)
@pytest.mark.usefixtures("_cpu_peers")
def test_contenders_pass_their_checks(raced, shape, race):
    result = measure(_case(shape, race), CPU)
    peers = ["varlen_attn", "padded cuDNN"] if race is RACES["16-bit"] else ["octile fp16"]
    assert list(raced) == ["octile", *peers]
    assert max(result.errors.values()) < 0.005


@each_race
def test_a_key_from_the_next_sequence_fails_the_check(monkeypatch, race):
    torch.manual_seed(0)
    case, attend = _case(RAGGED, race), encoder.packed_attention
    trial = case.prepare(CPU)
    starts = torch.tensor([0, 34, 97, 137])
    with monkeypatch.context() as patch:
        patch.setattr(encoder, "packed_attention", lambda qkv, _, **options: attend(qkv, Sequences(starts), **options))
        out = trial.ours()
    assert trial.error(out) > 2 * case.tolerance


@each_race
def test_preparing_a_trial_runs_no_attention(race):
    with trace() as calls:
        _case(RAGGED, race).prepare(CPU)
    assert not calls


@pytest.mark.parametrize("shape", [SINGLE, RAGGED], ids=str)
def test_varlen_attn_accepts_our_arguments(shape):
    out = attention_peers.in_varlen(encoder._packed_inputs(shape, torch.device("meta")))
    assert out.shape == (sum(shape.lengths), 2, 64)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("group", SUITE.groups, ids=lambda group: group.name)
def test_encoder_contenders_replay_in_cuda_graphs(monkeypatch, group):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    assert math.isfinite(measure(group.cases[1], torch.device("cuda")).ratio)
