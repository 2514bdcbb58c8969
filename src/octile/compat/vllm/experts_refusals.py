"""Which of vLLM's expert layers Octile can run. Each `ValueError` here leaves a layer to vLLM's own kernels."""

from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts

from octile import Gated
from octile.checkpoints.scheme import check_option
from octile.kernels.moe.arguments import MAX_EXPERTS, MAX_TOP_K

# These subclasses change only how a checkpoint is read. Any other may change what the layer computes.
_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
_GATES = {
    "silu": Gated(),
    "gelu": Gated("gelu"),
    "gelu_tanh": Gated("gelu_tanh"),
    "swigluoai": Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0),
    "swigluoai_uninterleave": Gated(),
}
_GATE_OPTIONS = {"swiglu_limit": "limit", "swiglu_alpha": "alpha", "swiglu_beta": "shift"}
# The options that vLLM's kernels agree in reading. With any other activation they differ.
_SETTABLE = {"silu": ["swiglu_limit"], "swigluoai_uninterleave": list(_GATE_OPTIONS)}


def activation_of(moe: Any) -> Gated:
    """Return the activation of a `FusedMoEConfig`."""
    check_option("the activation", name := moe.activation.value, _GATES)
    fields = dict(vars(_GATES[name]))
    for option, field in _GATE_OPTIONS.items():
        if (value := getattr(moe, option)) is not None and value != fields[field]:
            if option not in _SETTABLE.get(name, ()):
                raise ValueError(f"{option} is {value}, which Octile does not take with the activation {name!r}")
            fields[field] = float(value)
    return Gated(**fields)


def check_layer(layer: RoutedExperts) -> None:
    """Refuse what Octile cannot honour in any format."""
    moe, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
    if moe.moe_backend != "auto":
        raise ValueError(f"--moe-backend is {moe.moe_backend}")
    check_option("the layer's class", type(layer).__name__, _LAYERS)
    check_option("its config's class", type(moe).__name__, ["FusedMoEConfig"])
    lacking = {
        "router weights on the input": layer.apply_router_weight_on_input,
        "LoRA on experts": moe.is_lora_enabled,
        "EPLB": ranks.enable_eplb,
        "data, context or sequence parallelism, which exchange tokens among ranks": (
            max(ranks.dp_size, ranks.pcp_size, ranks.sp_size) > 1
        ),
        "shared experts that are fused with the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "experts that the model pads": (
            moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition
        ),
        "a quantization of inputs that the model chooses": getattr(moe, "qat_activation_key", None),
        f"a top-k above {MAX_TOP_K}": moe.experts_per_token > MAX_TOP_K,
        f"more than {MAX_EXPERTS} experts on a rank": moe.num_local_experts > MAX_EXPERTS,
    }
    if used := [feature for feature, is_used in lacking.items() if is_used]:
        raise ValueError(f"Octile does not support {'; '.join(used)}")
