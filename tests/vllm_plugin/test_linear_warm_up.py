"""The token counts that a layer warms up take every kernel that any other count takes. No GPU is needed."""

import math

import pytest
import torch
from support.machine import thorough_case

from octile import Quantized, Quantized4
from octile.checkpoints.scheme import Scheme
from octile.compat.vllm import warm_up
from octile.compat.vllm.linear_warm_up import LayerShape, WeightOnlyShape
from octile.runtime.gpu import named_gpu
from octile.runtime.offline import dry_run
from octile.runtime.trace import kernels_in, trace

E4M3 = torch.float8_e4m3fn
FP8, STATIC, BLOCKS = Scheme(E4M3, "channel", False), Scheme(E4M3, "tensor", True), Scheme(E4M3, "block", False)
INT8 = Scheme(torch.int8, "channel", False)
QKV, OUT, GATE_UP, DOWN = (6144, 4096), (4096, 4096), (14336, 2, 4096), (4096, 14336)  # Llama-3-8B's


def layer(scheme, weight, has_bias=False):
    scale = [size // 128 for size in weight] if scheme == BLOCKS else [*weight[:-1], 1]
    return LayerShape(scheme, torch.Size(weight), torch.Size(scale), torch.bfloat16, has_bias, follows_norm=True)


def weight_only(weight, group=128, has_bias=False):
    """A layer in int4, or with a group of None in int8."""
    rows, depth = math.prod(weight[:-1]), weight[-1]
    with torch.device("meta"):
        scale = torch.empty(rows, depth // (group or depth), dtype=torch.bfloat16)
        if group:
            held = Quantized4(torch.empty(rows, depth // 2, dtype=torch.uint8), scale, format="int4")
        else:
            held = Quantized(torch.empty(rows, depth, dtype=torch.int8), scale)
    return WeightOnlyShape.of(held, torch.bfloat16, has_bias, may_gate=len(weight) == 3)


def kernels(shape, counts, gpu):
    with dry_run(gpu), trace() as calls:
        for tokens in counts:
            shape.rehearse(tokens)
    return set(kernels_in(calls))


def warmed_up(shape, most, gpu, monkeypatch):
    loaded = set()
    monkeypatch.setattr(warm_up, "installed", lambda device: gpu)
    monkeypatch.setattr(warm_up, "preload", lambda launched, device: loaded.update(launched))
    warm_up.warm_up_layer.__wrapped__(shape, most, torch.device("meta"))
    return loaded


@pytest.mark.parametrize(
    ("shape", "most", "arch"),
    [
        *((layer(FP8, weight), 600, "sm_90") for weight in (QKV, OUT, GATE_UP, DOWN)),
        (layer(STATIC, GATE_UP), 600, "sm_90"),
        (layer(BLOCKS, DOWN), 600, "sm_90"),
        (layer(INT8, QKV, has_bias=True), 600, "sm_90"),
        (layer(FP8, (1000, 520)), 600, "sm_90"),  # TMA cannot read it
        (layer(FP8, OUT), 37, "sm_90"),
        (layer(INT8, DOWN), 600, "sm_80"),
        *((weight_only(weight), 600, "sm_90") for weight in (OUT, GATE_UP, DOWN)),
        (weight_only(QKV, 32, has_bias=True), 600, "sm_90"),
        (weight_only(GATE_UP, None), 600, "sm_90"),
        (weight_only(DOWN), 600, "sm_80"),
        thorough_case(weight_only(GATE_UP), 16384, "sm_90"),
        *(thorough_case(layer(FP8, weight), 16384, "sm_90") for weight in (QKV, OUT, GATE_UP, DOWN)),
    ],
)
def test_every_token_count_finds_its_kernels(shape, most, arch, monkeypatch):
    warmed = warmed_up(shape, most, gpu := named_gpu(arch), monkeypatch)
    assert warmed == kernels(shape, range(1, most + 1), gpu)
    assert sum(kernel.name.startswith("gemm") for kernel, *_ in warmed) > 1


@pytest.mark.parametrize(("scheme", "is_fast"), [(FP8, True), (STATIC, True), (BLOCKS, False), (INT8, False)])
def test_hopper_runs_the_layers_and_sums_as_vllms_kernels_do(scheme, is_fast):
    names = [kernel.name for kernel, *_ in kernels(layer(scheme, QKV), [1, 4096], named_gpu("sm_90"))]
    assert {(name.split("_")[1], "fast" in name) for name in names if name.startswith("gemm")} == {("hopper", is_fast)}


@pytest.mark.parametrize(
    "shape", [layer(FP8, GATE_UP), layer(STATIC, GATE_UP), layer(BLOCKS, OUT), weight_only(GATE_UP)]
)
def test_few_counts_are_planned(shape):
    assert len(warm_up.swept_kernels(shape, 16384, named_gpu("sm_90"))) < 100


def test_a_trace_gets_counts_that_this_card_can_skip(monkeypatch):
    with trace() as calls:
        warmed_up(layer(FP8, OUT), 600, named_gpu("sm_90"), monkeypatch)
    assert sum(call.name.startswith("gemm") for call in calls) >= 600 // 16
