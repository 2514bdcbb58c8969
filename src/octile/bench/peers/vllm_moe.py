"""vLLM's kernels for experts, called as its own layers call them on Hopper.

Importing this module does not import vLLM.
"""

import functools
import itertools
from types import ModuleType
from typing import Any

import torch

from octile import Gated, Quantized, Quantized4
from octile.bench.harness import experts, grouped, routing
from octile.bench.harness.gemm import BLOCK
from octile.bench.harness.suite import Peer
from octile.bench.peers.vllm import column_major, imported, scale_of
from octile.operands.scale_grid import count_blocks

GPT_OSS_GATE = Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)

_LAYERS = "vllm.model_executor.layers"
_ACTIVATIONS = {Gated(): "silu", Gated("gelu_tanh"): "gelu_tanh", GPT_OSS_GATE: "swigluoai"}
_NO_GROUP = -1  # DeepGEMM's mark on a row of padding


def _of_layers(module: str) -> ModuleType:
    imported("vllm.config")  # the layers' imports are circular unless this comes first
    return imported(f"{_LAYERS}.{module}")


def _fused_experts(inputs: experts.Inputs) -> Peer:
    weights, configs, (chosen, shares) = inputs.weights, _of_layers("fused_moe.config"), inputs.choices
    gate_up, down, biases = weights.gate_up, weights.down, (weights.gate_up_bias, weights.down_bias)
    if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
        config = configs.fp8_w8a8_moe_quant_config(
            scale_of(gate_up), scale_of(down), w1_bias=biases[0], w2_bias=biases[1], block_shape=[BLOCK, BLOCK]
        )
        gate_up, down = gate_up.data, down.data
    else:
        config = configs.biased_moe_quant_config(*biases)
    activation = _of_layers("fused_moe.activation").MoEActivation(_ACTIVATIONS[weights.layer.gate])
    run = _of_layers("fused_moe.fused_moe").fused_experts
    call = functools.partial(run, inputs.x, gate_up, down, shares, chosen, activation=activation, quant_config=config)
    return Peer(call, inputs.error)


def _padded_fused_experts(inputs: experts.Inputs) -> Peer:
    """In block fp8 it takes only widths of whole blocks."""
    return _fused_experts(experts.padded_to_blocks(inputs))


@functools.lru_cache(maxsize=1)  # a layer's cases follow each other
def _swizzled(weights: experts.Weights) -> tuple[Any, Any, Any]:
    """Return both weights in the order that `matmul_ogs` reads, and the configuration with their scales and biases."""
    swizzle, codes, precisions = _of_layers("quantization.utils.mxfp4_utils")._swizzle_mxfp4, [], []
    for weight in (weights.gate_up, weights.down):
        assert isinstance(weight, Quantized4)
        values, flex, scale = swizzle(*weight.unpack()[:2])
        matmul = imported("triton_kernels.matmul_ogs")  # swizzling has given vLLM's own copy this name
        codes.append(values)
        precisions.append(matmul.PrecisionConfig(weight_scale=scale, flex_ctx=matmul.FlexCtx(rhs_data=flex)))
    configure = _of_layers("fused_moe.config").mxfp4_w4a16_moe_quant_config
    return codes[0], codes[1], configure(*precisions, weights.gate_up_bias, weights.down_bias)


def _matmul_ogs(inputs: experts.Inputs) -> Peer:
    """Its default for gpt-oss on Hopper, which starts from the logits and has only that model's gate."""
    run = _of_layers("fused_moe.experts.gpt_oss_triton_kernels_moe").triton_kernel_moe_forward
    (gate_up, down, config), top_k = _swizzled(inputs.weights), inputs.weights.layer.top_k
    return Peer(
        functools.partial(run, inputs.x, gate_up, down, inputs.logits, top_k, renormalize=True, quant_config=config)
    )


def _contiguous(inputs: grouped.Inputs) -> Peer:
    """Each group must start at a multiple of its alignment, so it gets a padded copy of a, which is not timed."""
    deep_gemm, weights = imported("vllm.utils.deep_gemm"), inputs.weights.stored
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()[0]
    starts = [0, *itertools.accumulate(count_blocks(length, alignment) * alignment for length in inputs.lengths)]
    rows, lengths, out = inputs.rows(starts), inputs.indices(inputs.lengths), inputs.new_output(starts[-1])

    def padded(values: torch.Tensor, filler: int = 0) -> torch.Tensor:
        return values.new_full((len(out), *values.shape[1:]), filler).index_copy_(0, rows, values)

    a = padded(inputs.a.data.view(torch.uint8)).view(inputs.a.dtype), column_major(padded(scale_of(inputs.a)))
    owners = padded(torch.repeat_interleave(lengths), _NO_GROUP)

    def call() -> torch.Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, (weights.data, scale_of(weights)), out, owners)
        return out

    return Peer(call, inputs.check(starts))


def _masked(inputs: grouped.Inputs) -> Peer:
    multiply, weights = imported("vllm.utils.deep_gemm").fp8_m_grouped_gemm_nt_masked, inputs.weights.stored
    out, lengths = inputs.new_output(inputs.a.shape[0]), inputs.indices(inputs.lengths)
    codes, scale, by_group = (x.unflatten(0, (len(lengths), -1)) for x in (inputs.a.data, scale_of(inputs.a), out))
    a = codes, column_major(scale)

    def call() -> torch.Tensor:
        multiply(a, (weights.data, scale_of(weights)), by_group, lengths, inputs.mean_length)
        return out

    return Peer(call)


def _route(inputs: routing.Inputs) -> Peer:
    router, logits = inputs.router, inputs.logits
    options: dict[str, Any] = {
        "topk": router.top_k,
        "renormalize": True,
        "scoring_func": router.scoring.replace("_", ""),
    }
    if inputs.bias is not None:
        options |= {"e_score_correction_bias": inputs.bias, "routed_scaling_factor": router.scale}
    if router.groups is not None:
        options |= {"num_expert_group": router.groups[0], "topk_group": router.groups[1]}
        choose = _of_layers("fused_moe.router.grouped_topk_router").fused_grouped_topk
    elif inputs.bias is not None:
        choose = _of_layers("fused_moe.router.fused_topk_bias_router").fused_topk_bias
    else:
        choose = _of_layers("fused_moe.router.fused_topk_router").fused_topk

    def call() -> routing.Choices:
        weights, chosen, *_ = choose(logits, logits, **options)  # of the hidden states it takes only length and device
        return chosen, weights

    return Peer(call)


FUSED_EXPERTS: experts.OptionalPeers = {"fused_experts": _fused_experts}
PADDED_FUSED_EXPERTS: experts.OptionalPeers = {"fused_experts, padded": _padded_fused_experts}
MATMUL_OGS: experts.OptionalPeers = {"matmul_ogs": _matmul_ogs}
DEEP_GEMM_CONTIGUOUS: grouped.OptionalPeers = {"DeepGEMM": _contiguous}
DEEP_GEMM_MASKED: grouped.OptionalPeers = {"DeepGEMM": _masked}
ROUTERS: routing.OptionalPeers = {"vLLM": _route}
