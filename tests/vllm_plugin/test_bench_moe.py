"""`octile bench moe` calls vLLM's own Python rightly, as far as a machine with no GPU can tell."""

import os
import sys
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from support.machine import HAS_GPU
from vllm_plugin.engines import isolated

from octile.bench.harness import experts
from octile.bench.harness.routing import route_case
from octile.bench.peers import vllm_moe
from octile.bench.suites.moe import _GPT_OSS_20B, _ODD_WIDTHS, _ROUTERS

pytestmark = [
    pytest.mark.skipif(HAS_GPU, reason="with a GPU, tests/bench races the real kernels"),
    pytest.mark.skipif(not version("vllm").startswith("0.26"), reason="the peers are those of vLLM 0.26"),
]

CPU = torch.device("cpu")
SIZES = {"experts": 16, "top_k": 2, "hidden": 256, "width": 128}  # two tokens are then too few for its C++ sort


def peer_of(case):
    trial = case.prepare(CPU)
    (build,) = trial.optional_peers.values()
    return build()


def errors_of_fused_experts():
    """Its Triton kernels run in the interpreter, which needs fp32. Its own PyTorch stands in for its C++."""
    fused_moe, activations = map(vllm_moe._of_layers, ("fused_moe.fused_moe", "activation"))
    gates = {
        "silu_and_mul": activations.SiluAndMul.forward_native,
        "gelu_tanh_and_mul": lambda x: activations.GeluAndMul.forward_native(SimpleNamespace(approximate="tanh"), x),
        "swigluoai_and_mul": lambda x: activations.SwigluOAIAndMul.forward_native(Mock(alpha=1.702, limit=7.0), x),
    }
    for name, gate in gates.items():
        setattr(torch.ops._C, name, lambda out, x, gate=gate: out.copy_(gate(x)))
    torch.ops._moe_C.moe_sum = lambda parts, out, *_: torch.sum(parts, 1, out=out)
    layers = _GPT_OSS_20B, _ODD_WIDTHS[0], replace(_ODD_WIDTHS[1], format="fp8")
    cases = (experts.layer_case(replace(each, **SIZES), 2, "even", vllm_moe.FUSED_EXPERTS, {}) for each in layers)
    with patch.object(experts, "DTYPE", torch.float32), patch.object(fused_moe, "get_device_name_as_file_name", str):
        return [peer.error(peer.call()) for peer in map(peer_of, cases)]


def launches_of_matmul_ogs():
    """The host's side runs as on Hopper, with all of its checks, and the kernels are only listed."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import KernelInterface

    launches, card = [], SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=232_448)
    layer = replace(_GPT_OSS_20B, format="mxfp4", experts=4)
    with (
        patch.object(driver, "_active", Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32))),
        patch("torch.cuda.get_device_properties", lambda device: card),
        patch("torch.cuda.get_device_capability", lambda: (9, 0)),
        patch.object(KernelInterface, "__getitem__", lambda _, grid: lambda *_, **options: launches.append(options)),
    ):
        out = peer_of(experts.layer_case(layer, 5, "even", vllm_moe.MATMUL_OGS, {})).call()
    return out.shape, [options["SWIZZLE_MX_VALUE"] for options in launches if "SWIZZLE_MX_VALUE" in options]


def arguments_of_the_routers():
    """What reaches each of its C++ kernels, apart from tensors."""
    operators, seen = vllm_moe.imported("vllm._custom_ops"), []

    def record(*arguments):
        seen.append([each for each in arguments if not isinstance(each, (torch.Tensor, type(None)))])
        return None, None

    with patch.multiple(operators, topk_softmax=record, grouped_topk=record, topk_hash_softplus_sqrt=record):
        for router in _ROUTERS[2:]:
            peer_of(route_case(router, 3, vllm_moe.ROUTERS, {})).call()
    return seen


def interpreted():
    return errors_of_fused_experts(), arguments_of_the_routers()


def test_fused_experts_and_the_routers_take_our_arguments():
    (*floats, fp8), routers = isolated(interpreted)
    assert max(floats) < 1e-5
    assert fp8 < 0.25  # the interpreter does not round to fp8 as a GPU does
    assert routers == [[True], [8, 4, 8, True, 2.5, 1], [True, 1.5]]


def test_matmul_ogs_takes_our_arguments():
    """It refuses the interpreter, so this process does not have the path on which tests switch that on."""
    paths = os.pathsep.join(filter(None, sys.path))
    assert isolated(launches_of_matmul_ogs, variables={"PYTHONPATH": paths}) == ((5, 2880), ["HOPPER_VALUE"] * 2)
