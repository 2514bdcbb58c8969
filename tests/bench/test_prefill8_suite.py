"""The prefill8 suite: its shapes, and what its checks catch."""

import dataclasses
import functools
import math

import pytest
import torch
from support.machine import needs_hopper
from torch.nn.attention import SDPBackend

from octile import Quantized, attention
from octile.bench.harness import attention as attention_cases
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape
from octile.bench.harness.measure import measure
from octile.bench.harness.numerics import Scaling
from octile.bench.peers import attention as attention_peers
from octile.bench.suites import prefill8
from octile.bench.suites.prefill8 import SUITE, _case

CPU = torch.device("cpu")
SHAPE = Shape((192,), heads=2, kv_heads=2, dim=128, causal=False)

QUANTIZED = {"tensor": prefill8._FP8_PER_TENSOR, "head": prefill8._FP8_PER_HEAD, "token": prefill8._INT8_PER_TOKEN}
MODES = QUANTIZED | {
    "fp8-unscaled": prefill8._FP8_UNSCALED,
    "compute-int8": prefill8._COMPUTE_INT8,
    "compute-fp8": prefill8._COMPUTE_FP8,
}


def test_groups():
    expected = ["fp8-tensor", "fp8-head", "fp8-unscaled", "compute-int8", "int8", "compute-fp8"]
    assert [group.name for group in SUITE.groups] == expected
    names = [f"{batch} h16 d128{mask}" for mask in ("", " causal") for batch in ("4×4096", "1×16384")]
    assert all([case.name for case in group.cases] == names for group in SUITE.groups)
    assert [group.cases[0].input_bytes // (3 * 16384 * 2048) for group in SUITE.groups] == [1, 1, 1, 2, 1, 2]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_contenders_pass_their_checks(monkeypatch, raced, mode):
    monkeypatch.setattr(prefill8, "in_cudnn", functools.partial(attention_peers._sdpa, SDPBackend.MATH))
    result = measure(_case(dataclasses.replace(SHAPE, causal=True), mode), CPU)
    assert result.errors["cuDNN bf16"] < 0.01
    assert raced["octile"][0]().dtype == torch.bfloat16


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_losing_one_key_in_a_hundred_fails_the_check(mode):
    torch.manual_seed(0)
    inputs = attention_cases.random_inputs(SHAPE, CPU)
    _, error = mode.ours(inputs)
    assert error(attention(inputs.q, inputs.k[:, 2:], inputs.v[:, 2:])) > 1.5 * mode.tolerance


@pytest.mark.parametrize("mode", QUANTIZED.values(), ids=QUANTIZED)
@pytest.mark.parametrize("operand", range(3), ids=list("qkv"))
def test_a_dropped_or_misplaced_scale_fails_the_check(mode, operand):
    torch.manual_seed(0)
    ours, error = mode.ours(attention_cases.random_inputs(SHAPE, CPU))
    operands = list(ours.args)
    data, scale = operands[operand].data, operands[operand].scale
    operands[operand] = Quantized(data, scale.flip(2) if scale.ndim else 1.0)
    assert error(attention(*operands)) > 2 * mode.tolerance


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(
    ("per", "shape"), [("tensor", ()), ("head", (1, 1, 3, 1)), ("token", (2, 5, 3, 1)), ("channel", (1, 1, 3, 8))]
)
def test_scalings(dtype, per, shape):
    x = torch.randn(2, 5, 3, 8)
    x[:, :, 0] = 0
    quantized = Scaling(dtype, per).quantize(x)
    assert (quantized.dtype, quantized.scale.shape) == (dtype, shape)
    torch.testing.assert_close(quantized.dequantize(), x, rtol=1 / 8, atol=x.abs().max().item() / 250)


@pytest.mark.gpu
@needs_hopper
def test_fp8_contenders_replay_in_cuda_graphs(monkeypatch):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    assert math.isfinite(measure(SUITE.groups[0].cases[0], torch.device("cuda")).ratio)
