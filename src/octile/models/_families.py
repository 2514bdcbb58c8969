"""The families that `Decoder` runs: for each, the blocks that its config gives a layer. Anything else is refused."""

from collections.abc import Callable
from typing import Any

from octile import Gated
from octile.checkpoints.scheme import check_option
from octile.checkpoints.sites import MIXTRAL_NAMES
from octile.kernels.moe.arguments import MAX_EXPERTS, MAX_TOP_K
from octile.models._attention_blocks import GroupedShape, LatentShape
from octile.models._mlp_blocks import DenseShape, SparseShape
from octile.models._numbers import FP32, check_divides, check_real, check_whole, checked_head_size
from octile.models._stack import LayerShape, Rotation, StackShape
from octile.operands.checks import INT64_MAX
from octile.operands.limits import MAX_HEAD_DIM

_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change their frequencies as a text grows
_ROTARY_FACTORS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_LARGEST_AMPLITUDE = 16.0  # YaRN's is under 2, and its square multiplies every score


def _llama(config: Any, index: int) -> LayerShape:
    check_option("layer_types", getattr(config, "layer_types", None), [None])
    attention = _grouped(config, None, bias=config.attention_bias)
    return LayerShape(attention, DenseShape(config.intermediate_size, config.mlp_bias))


def _mistral(config: Any, index: int) -> LayerShape:
    return LayerShape(_grouped(config, _one_window(config)), DenseShape(config.intermediate_size))


def _mixtral(config: Any, index: int) -> LayerShape:
    mlp = _sparse(config, "num_local_experts", config.intermediate_size, module="block_sparse_moe", names=MIXTRAL_NAMES)
    return LayerShape(_grouped(config, _one_window(config)), mlp)


def _qwen2(config: Any, index: int) -> LayerShape:
    return LayerShape(_grouped(config, _window_of(config, index), qkv_bias=True), DenseShape(config.intermediate_size))


def _qwen3(config: Any, index: int) -> LayerShape:
    attention = _grouped(config, _window_of(config, index), bias=config.attention_bias, head_norms=True)
    return LayerShape(attention, DenseShape(config.intermediate_size))


def _qwen3_moe(config: Any, index: int) -> LayerShape:
    attention = _grouped(config, _one_window(config), bias=config.attention_bias, head_norms=True)
    check_whole("decoder_sparse_step", config.decoder_sparse_step, 1, INT64_MAX)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return LayerShape(attention, DenseShape(config.intermediate_size))
    routing = {"renormalize": bool(config.norm_topk_prob)}
    return LayerShape(attention, _sparse(config, "num_experts", config.moe_intermediate_size, routing=routing))


def _gpt_oss(config: Any, index: int) -> LayerShape:
    limit, alpha = getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
    check_real("swiglu_limit", limit)
    check_real("swiglu_alpha", alpha)
    gate = Gated(interleaved=True, limit=limit, alpha=alpha, shift=1.0)
    options = {"activation": gate, "bias": True, "router": "router", "transposed": True}
    attention = _grouped(config, _window_of(config, index), bias=config.attention_bias, sinks=True)
    return LayerShape(attention, _sparse(config, "num_local_experts", config.intermediate_size, **options))


def _deepseek_v3(config: Any, index: int) -> LayerShape:
    # transformers ignores these three, but the model's own code obeys them.
    for key, usual in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        check_option(key, getattr(config, key, usual), [usual])
    check_whole("first_k_dense_replace", config.first_k_dense_replace, 0, INT64_MAX)
    if index < config.first_k_dense_replace:
        return LayerShape(_latent(config), DenseShape(config.intermediate_size))
    check_whole("n_shared_experts", config.n_shared_experts, 0, MAX_EXPERTS)
    check_real("routed_scaling_factor", config.routed_scaling_factor)
    routing = {"scoring": "sigmoid", "renormalize": bool(config.norm_topk_prob), "scale": config.routed_scaling_factor}
    width = config.moe_intermediate_size
    options = {"corrected": True, "shared_width": config.n_shared_experts * width}
    mlp = _sparse(config, "n_routed_experts", width, routing=routing | _expert_groups(config), **options)
    return LayerShape(_latent(config), mlp)


FAMILIES: dict[str, Callable[[Any, int], LayerShape]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gpt_oss": _gpt_oss,
    "deepseek_v3": _deepseek_v3,
}


def shape_of(config: Any) -> StackShape:
    for architecture in config.architectures or ():
        if not architecture.endswith("ForCausalLM"):
            raise ValueError(f"its architecture is {architecture}, and Octile supports only causal language models")
    check_option("hidden_act", config.hidden_act, ["silu"])
    check_option("is_causal", getattr(config, "is_causal", True), [True])
    layers = tuple(FAMILIES[config.model_type](config, index) for index in range(config.num_hidden_layers))
    is_latent = isinstance(layers[0].attention, LatentShape)
    rotation = Rotation(*_rotation(config), interleaved=is_latent and bool(config.rope_interleave))
    drafts = getattr(config, "num_nextn_predict_layers", 0) if is_latent else 0
    check_whole("num_nextn_predict_layers", drafts, 0, INT64_MAX)
    return StackShape(layers, config.hidden_size, config.max_position_embeddings, rotation, config.rms_norm_eps, drafts)


def _grouped(config: Any, window: int | None, bias: bool = False, **options: bool) -> GroupedShape:
    check_divides(config, "num_key_value_heads", "num_attention_heads")
    dim = _even("head_dim", checked_head_size(config, getattr(config, "head_dim", None)))
    options = {"qkv_bias": bias, "out_bias": bias} | options
    return GroupedShape(config.num_attention_heads, config.num_key_value_heads, dim, window, **options)


def _latent(config: Any) -> LatentShape:
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import yarn_apply_mscale

    check_option("num_key_value_heads", config.num_key_value_heads, [config.num_attention_heads])
    if config.q_lora_rank is None:  # its one GEMM of the queries has no bias, and is joined to one that would
        check_option("attention_bias without a q_lora_rank", config.attention_bias, [False])
    nope_dim, rope_dim = config.qk_nope_head_dim, _even("qk_rope_head_dim", config.qk_rope_head_dim)
    check_option("head_dim", config.head_dim, [rope_dim])
    check_whole("qk_nope_head_dim + qk_rope_head_dim", nope_dim + rope_dim, 1, MAX_HEAD_DIM)
    check_whole("v_head_dim", config.v_head_dim, 1, MAX_HEAD_DIM)
    scale = yarn_apply_mscale(config.rope_parameters, (nope_dim + rope_dim) ** -0.5)
    check_real("the scale that rope_parameters.mscale_all_dim gives", scale, most=_LARGEST_AMPLITUDE**2)
    ranks, dims = (config.q_lora_rank, config.kv_lora_rank), (nope_dim, rope_dim, config.v_head_dim)
    return LatentShape(config.num_attention_heads, *ranks, *dims, scale, config.attention_bias)


def _even(key: str, dim: int) -> int:
    if dim % 2:
        raise ValueError(f"{key} is {dim}, but must be even for the rotary embedding")
    return dim


def _sparse(config: Any, count_key: str, width: int, **options: Any) -> SparseShape:
    check_whole(count_key, count := getattr(config, count_key), 1, MAX_EXPERTS)
    check_whole("num_experts_per_tok", config.num_experts_per_tok, 1, min(count, MAX_TOP_K))
    return SparseShape(count, config.num_experts_per_tok, width, **options)


def _expert_groups(config: Any) -> dict[str, tuple[int, int]]:
    """Return `route`'s `groups`, unless every group is kept."""
    check_whole("n_routed_experts", config.n_routed_experts, 2, MAX_EXPERTS)
    check_whole("n_group", config.n_group, 1, config.n_routed_experts // 2)
    check_divides(config, "n_group", "n_routed_experts")
    check_whole("topk_group", config.topk_group, 1, config.n_group)
    kept = config.topk_group * config.n_routed_experts // config.n_group
    check_whole("num_experts_per_tok", config.num_experts_per_tok, 1, kept)
    return {"groups": (config.n_group, config.topk_group)} if config.topk_group < config.n_group else {}


def _one_window(config: Any) -> int | None:
    check_option("layer_types", getattr(config, "layer_types", None), [None])
    return _window(config)


def _window_of(config: Any, index: int) -> int | None:
    check_option("an entry of layer_types", kind := config.layer_types[index], ["full_attention", "sliding_attention"])
    window = _window(config)
    return window if kind == "sliding_attention" else None


def _window(config: Any) -> int | None:
    window: int | None = config.sliding_window
    if window is not None:
        check_whole("sliding_window", window, 1, INT64_MAX)
    return window


def _rotation(config: Any) -> tuple[tuple[float, ...], float]:
    """The rotary embedding's frequencies and amplitude."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = config.rope_parameters
    check_option("rope_type", parameters.get("rope_type"), _FIXED_ROTATIONS)
    check_option("partial_rotary_factor", parameters.get("partial_rotary_factor", 1.0), [1.0])
    check_real("rope_theta", parameters.get("rope_theta"))
    for key in _ROTARY_FACTORS:
        if parameters.get(key) is not None:
            check_real(f"rope_parameters.{key}", parameters[key])
    rotary = LlamaRotaryEmbedding(config)
    fastest = rotary.inv_freq.abs().max().item()
    check_real("the highest frequency of rope_parameters", fastest, 0, FP32.max / config.max_position_embeddings)
    check_real("rope_parameters.attention_factor", rotary.attention_scaling, most=_LARGEST_AMPLITUDE)
    return tuple(rotary.inv_freq.tolist()), rotary.attention_scaling
