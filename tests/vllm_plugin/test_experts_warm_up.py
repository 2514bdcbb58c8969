"""The token counts that a layer of experts warms up take every kernel that any other count takes. No GPU is needed."""

import pytest
import torch
from support.machine import thorough_case
from vllm_plugin.test_linear_warm_up import kernels

from octile import Gated, Quant, Quantized, Quantized4
from octile.compat.vllm import warm_up
from octile.compat.vllm.experts_ops import Experts, ExpertsShape
from octile.runtime.gpu import named_gpu
from octile.runtime.trace import Trace, kernels_in

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
QWEN3, GPT_OSS = (128, 8, 2048, 768), (128, 4, 2880, 2880)  # experts, top-k, hidden size and width


def layer(sizes, format, ranks=1):
    """`ranks` share the experts."""
    all_experts, top_k, hidden, width = sizes

    def empty(*shape, dtype=torch.float32):
        return torch.empty(all_experts // ranks, *shape, dtype=dtype)

    def weight(rows, depth):
        if format == "bf16":
            return empty(rows, depth, dtype=BF16).mT
        if format in ("int4", "mxfp4"):
            scale = empty(rows, depth // 128, dtype=BF16) if format == "int4" else empty(rows, depth // 32).byte()
            return Quantized4(empty(rows, depth // 2, dtype=torch.uint8), scale, format=format).T
        if format == "blocks":
            return Quantized(empty(rows, depth, dtype=E4M3), empty(rows // 128, depth // 128), (128, 128)).T
        return Quantized(empty(rows, depth, dtype=E4M3), empty(rows, 1)).T

    with torch.device("meta"):
        static, groups = Quant(E4M3, scale=torch.empty(())), Quant(E4M3, group=128)
        options = {
            "blocks": {"inputs": groups},
            "channels": {"inputs": groups, "x_quant": Quant(E4M3)},
            "static": {"inputs": static, "x_quant": static},
            "mxfp4": {
                "activation": Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0),
                "gate_up_bias": empty(2 * width, dtype=BF16),
                "down_bias": empty(hidden, dtype=BF16),
            },
        }
        held = Experts(weight(2 * width, hidden), weight(hidden, width), Gated())._replace(**options.get(format, {}))
        return ExpertsShape.of(held, torch.empty(all_experts, dtype=torch.int32) if ranks > 1 else None, top_k, BF16)


def every_threshold(most):
    """Return every count up to 600, and beyond that a sample with both sides of each multiple of 256."""
    edges = {edge + step for edge in range(256, most, 256) for step in (-1, 0, 1)}
    return [count for count in range(1, most + 1) if count <= 600 or count in edges or count % 37 == 0 or count == most]


@pytest.mark.parametrize(
    ("shape", "most", "arch"),
    [
        (layer(QWEN3, "blocks"), 16384, "sm_90"),
        (layer(GPT_OSS, "mxfp4"), 16384, "sm_90"),
        (layer(QWEN3, "channels", ranks=4), 600, "sm_90"),
        (layer(QWEN3, "static"), 600, "sm_90"),
        (layer(QWEN3, "bf16", ranks=2), 600, "sm_90"),
        (layer(QWEN3, "int4"), 600, "sm_80"),
        *(thorough_case(layer(QWEN3, format), 16384, "sm_90") for format in ("bf16", "channels", "int4")),
    ],
)
def test_every_token_count_finds_its_kernels(shape, most, arch):
    counts = warm_up.swept_kernels(shape, most, gpu := named_gpu(arch))
    warmed = set().union(*counts.values())
    assert warmed >= kernels(shape, every_threshold(most), gpu)
    assert len(warmed) > 5
    assert len(counts) < 200  # or the start would be slow


def test_a_trace_has_every_kernel_that_is_loaded(monkeypatch, tmp_path):
    shape, gpu, loaded, calls = layer(QWEN3, "blocks"), named_gpu("sm_90"), set(), Trace()
    monkeypatch.setenv("OCTILE_VLLM_TRACE", str(tmp_path / "trace.json"))
    monkeypatch.setattr(warm_up, "_calls", calls)
    monkeypatch.setattr(warm_up, "installed", lambda device: gpu)
    monkeypatch.setattr(warm_up, "preload", lambda launched, device: loaded.update(launched))
    warm_up.warm_up_layer.__wrapped__(shape, 300, torch.device("meta"))
    assert loaded == set(kernels_in(calls)) == kernels(shape, range(1, 301), gpu)
    assert (tmp_path / "trace.json").exists()
