"""The moe suite: its routings, what its peers are given, and its checks."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.four_bit import defined_values
from support.machine import needs_hopper
from support.moe_oracle import naive_moe, naive_route

from octile import Gated, Quantized
from octile.bench.harness import experts, timing
from octile.bench.harness.experts import Layer, layer_case
from octile.bench.harness.grouped import Shape, grouped_case
from octile.bench.harness.measure import measure
from octile.bench.harness.routing import random_logits, route_case
from octile.bench.harness.suite import Peer
from octile.bench.peers import vllm_moe
from octile.bench.peers.moe import PLAIN_GROUPED, PLAIN_LAYER, PLAIN_ROUTE
from octile.bench.suites.moe import _ROUTERS, SUITE

CPU = torch.device("cpu")
BF16 = Layer("tiny", 16, 2, 256, 128)
FP8 = replace(BF16, format="fp8")
GPT_OSS = replace(BF16, gate=vllm_moe.GPT_OSS_GATE, has_biases=True)
GATES = {
    "silu": Gated(),
    "gelu_tanh": Gated("gelu_tanh"),
    "swigluoai": Gated(interleaved=True, limit=7, alpha=1.702, shift=1),
}


def real(codes, scale, rows=128):
    return codes.double() if scale is None else Quantized(codes, scale, (rows, 128)).dequantize(torch.float64)


def configuration(w1_scale=None, w2_scale=None, w1_bias=None, w2_bias=None, block_shape=None):
    assert block_shape in (None, [128, 128])
    return (w1_scale, w2_scale), {"gate_up_bias": w1_bias, "down_bias": w2_bias}


def fused_experts(x, w1, w2, topk_weights, topk_ids, *, activation, quant_config):
    scales, biases = quant_config
    assert all(each.is_contiguous() for each in (x, w1, w2, topk_weights, topk_ids))
    assert (topk_weights.dtype, topk_ids.dtype) == (torch.float32, torch.int32)
    assert scales[0] is None or w2.shape[2] % 128 == 0
    w1, w2 = (real(*pair).mT for pair in zip((w1, w2), scales, strict=True))
    return naive_moe(x, w1, w2, topk_ids, topk_weights, activation=activation, **biases).to(x.dtype)


def triton_kernel_moe_forward(x, w1, w2, logits, topk, *, renormalize, quant_config):
    scales, biases = quant_config
    assert {bias.dtype for bias in biases.values()} == {torch.float32}
    w1, w2 = (defined_values(*pair, "mxfp4").mT for pair in zip((w1, w2), scales, strict=True))
    chosen, weights = naive_route(logits, topk, renormalize=renormalize)
    return naive_moe(x, w1, w2, torch.tensor(chosen), weights, activation=GATES["swigluoai"], **biases).to(x.dtype)


def m_grouped_fp8_gemm_nt_contiguous(a, b, out, owners):
    """A block of 128 rows belongs to the group of its first."""
    assert all(each.is_contiguous() for each in (a[0], a[1].T, *b, out))
    assert (owners.dtype, len(owners), len(out) % 128) == (torch.int32, len(out), 0)
    for rows, target, group in zip(real(*a, 1).split(128), out.split(128), owners[::128], strict=True):
        assert group >= 0
        target.copy_(rows @ real(*b)[group].T)


def fp8_m_grouped_gemm_nt_masked(a, b, out, lengths, expected_m):
    assert all(each.is_contiguous() for each in (a[0], a[1].mT, *b, out))
    assert (lengths.dtype, expected_m) == (torch.int32, lengths.sum() // len(lengths))
    for rows, weight, target, length in zip(real(*a, 1), real(*b), out, lengths, strict=True):
        target[:length] = rows[:length] @ weight.T


def any_router(
    hidden, logits, *, topk, renormalize, scoring_func, e_score_correction_bias=None, routed_scaling_factor=1, **groups
):
    scoring = {"sqrtsoftplus": "sqrt_softplus"}.get(scoring_func, scoring_func)
    groups = (groups["num_expert_group"], groups["topk_group"]) if groups else None
    chosen, weights = naive_route(logits, topk, scoring, renormalize, e_score_correction_bias, groups)
    return weights.flip(1) * routed_scaling_factor, torch.tensor(chosen).flip(1)


@pytest.fixture
def _kernels(monkeypatch):
    """Stand in for vLLM, with one namespace for all of its modules."""
    functions = fused_experts, triton_kernel_moe_forward, m_grouped_fp8_gemm_nt_contiguous, fp8_m_grouped_gemm_nt_masked
    module = SimpleNamespace(
        **{each.__name__: each for each in functions},
        **dict.fromkeys(("fused_topk", "fused_topk_bias", "fused_grouped_topk"), any_router),
        **dict.fromkeys(("fp8_w8a8_moe_quant_config", "mxfp4_w4a16_moe_quant_config"), configuration),
        biased_moe_quant_config=lambda *biases: configuration(None, None, *biases),
        MoEActivation=GATES.get,
        _swizzle_mxfp4=lambda codes, scale: (codes, None, scale),
        PrecisionConfig=lambda weight_scale, flex_ctx: weight_scale,
        FlexCtx=dict,
        get_mk_alignment_for_contiguous_layout=lambda: [128, 128],
    )
    monkeypatch.setattr(vllm_moe, "imported", lambda name: module)


@pytest.fixture
def _no_vllm(monkeypatch):
    for name in ("vllm", "vllm.config", "vllm.utils.deep_gemm"):
        monkeypatch.setitem(sys.modules, name, None)


def of_layer(layer, peers, tokens=9, load="skewed"):
    return layer_case(layer, tokens, load, peers, PLAIN_LAYER)


def of_groups(masked, peers):
    return grouped_case(Shape(12, 256, 256), 40 - 38 * masked, "skewed", masked, peers, PLAIN_GROUPED)


CASES = {
    "bf16": (of_layer(BF16, vllm_moe.FUSED_EXPERTS), "fused_experts"),
    "gelu": (of_layer(replace(BF16, gate=Gated("gelu_tanh")), vllm_moe.FUSED_EXPERTS), "fused_experts"),
    "gpt-oss": (of_layer(GPT_OSS, vllm_moe.FUSED_EXPERTS), "fused_experts"),
    "fp8": (of_layer(FP8, vllm_moe.FUSED_EXPERTS), "fused_experts"),
    "padded": (of_layer(replace(FP8, width=192), vllm_moe.PADDED_FUSED_EXPERTS), "fused_experts, padded"),
    "mxfp4": (of_layer(replace(GPT_OSS, format="mxfp4"), vllm_moe.MATMUL_OGS), "matmul_ogs"),
    "contiguous": (of_groups(False, vllm_moe.DEEP_GEMM_CONTIGUOUS), "DeepGEMM"),
    "masked": (of_groups(True, vllm_moe.DEEP_GEMM_MASKED), "DeepGEMM"),
    **{router.name: (route_case(router, 9, vllm_moe.ROUTERS, PLAIN_ROUTE), "vLLM") for router in _ROUTERS},
}
each_case = pytest.mark.parametrize(("case", "peer"), CASES.values(), ids=CASES)


def test_groups():
    sizes = {group.name: len({case.name for case in group.cases}) for group in SUITE.groups}
    layers = {"fp8": 4, "bf16": 5, "mxfp4": 2}
    assert sizes == {
        **{
            f"{name}-{size}": count * each for name, count in layers.items() for size, each in (("few", 9), ("many", 6))
        },
        **{"fp8-widths": 6, "bf16-widths": 6, "grouped-contiguous": 16, "grouped-masked": 16, "route": 15},
    }


@each_case
@pytest.mark.usefixtures("_kernels")
def test_with_vllm_its_kernel_is_the_only_peer(raced, case, peer):
    result = measure(case, CPU)
    assert (list(raced), result.absent) == (["octile", peer], {})
    assert result.errors[peer] < 0.005


@each_case
@pytest.mark.usefixtures("_no_vllm")
def test_without_vllm_pytorch_races(raced, case, peer):
    result = measure(case, CPU)
    _, plain = raced
    assert plain.startswith("PyTorch")
    assert result.errors[plain] < 0.01
    assert list(result.absent) == [peer]


@pytest.mark.parametrize("name", ["bf16", "fp8", "mxfp4", "contiguous"])
@pytest.mark.parametrize("factor", [0.85, math.nan])
def test_one_wrong_row_fails_the_check(name, factor):
    case = CASES[name][0]
    trial = case.prepare(CPU)
    out = trial.ours()
    assert trial.error(out) <= case.tolerance
    out[5] *= factor
    assert not trial.error(out) <= case.tolerance


@pytest.mark.parametrize("router", _ROUTERS, ids=lambda router: router.name)
def test_one_wrong_expert_fails_the_check(router):
    case = CASES[router.name][0]
    trial = case.prepare(CPU)
    chosen, weights = trial.ours()
    chosen[5, -1] = min(set(range(router.experts)) - set(chosen[5].tolist()))
    assert trial.error((chosen, weights)) > 20 * case.tolerance


@pytest.mark.parametrize(("load", "least", "most"), [("even", 1, 1.3), ("skewed", 10, 16)])
def test_the_busiest_experts_load_and_that_no_choice_is_a_tie(load, least, most):
    best, chosen = random_logits(4096, 128, load, CPU).bfloat16().topk(9)
    assert (best.diff() < 0).all()
    assert least < chosen[:, :8].flatten().bincount().max() / (4096 * 8 / 128) < most


def test_shared_weights_do_not_repeat_a_later_cases_tokens():
    """A token that equals a gate's row has one huge hidden value, and so twice the usual error in fp8."""
    torch.manual_seed(0)
    weights = experts.random_weights(Layer("repeats", 2, 1, 256, 16), torch.device("cpu")).gate_up
    torch.manual_seed(0)
    assert not torch.equal(weights * 256**0.5, torch.randn_like(weights))


def test_trials_share_the_weights_and_take_turns_at_the_experts():
    case = of_layer(replace(BF16, experts=64), {"inputs": Peer}, tokens=6)
    inputs = [trial.optional_peers["inputs"]().call for trial in case.rotation(CPU, 5)]
    chosen = [each.choices[0].flatten() for each in inputs]
    loads = {tuple(sorted(each.bincount(minlength=64).tolist())) for each in chosen}
    assert len({each.weights for each in inputs}) == len(loads) == 1
    assert len(torch.cat(chosen).unique()) == 5 * len(chosen[0].unique())
    assert case.input_bytes == 2 * (2 * 3 * 256 * 128 + 6 * 256)


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_weights_keep_the_spread_of_their_inputs(format):
    values = experts.matrices_in_bf16(experts.random_matrices((2, 256, 2880), format, CPU))
    assert 0.7 < values.float().std() * 2880**0.5 < 1.5


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("group", SUITE.groups, ids=lambda group: group.name)
def test_the_real_contenders_replay_in_cuda_graphs(monkeypatch, group):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    result = measure(group.cases[1], torch.device("cuda"))
    assert set(result.absent.values()) <= {"vLLM is not installed"}
    assert math.isfinite(result.ratio)
