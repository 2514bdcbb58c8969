"""The vllm suite: whole engines at vLLM's defaults, stock against Octile, with the same weights and cache size."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from octile.bench.engines.matches import Match
from octile.bench.engines.race import LARGEST_PAGE
from octile.bench.engines.setups import Cache, Model, Setup, Weights
from octile.bench.engines.workloads import Workload

_SCALES_ALLOWANCE = 132 / 128  # an fp32 scale for each token and head of 128
_LAYERS = 8


def _compressed_tensors(layout: str, **group: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
    }


# llm-compressor's usual recipes.
_FP8_CODES = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_DYNAMIC = _compressed_tensors(
    "float-quantized",
    weights={**_FP8_CODES, "strategy": "channel", "dynamic": False},
    input_activations={**_FP8_CODES, "strategy": "token", "dynamic": True},
)
_W4A16 = _compressed_tensors(
    "pack-quantized", weights={"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
)


class Pairing(NamedTuple):
    """A precision in which a model is raced."""

    name: str
    title: str
    weights: Weights
    stock_cache: Cache
    our_cache: Cache
    tolerance: float  # of `disagreement`


_BF16_CACHE, _FP8_CACHE, _INT8_CACHE = Cache("auto", 2), Cache("fp8", 1), Cache("int8_per_token_head", 1)
_FP8_WEIGHTS = Weights("fp8", 1, _FP8_DYNAMIC)

# Rounding explains about 0.015 in bf16 and 0.13 in fp8. Reading another head's V for half of the keys gives 0.6.
BF16 = Pairing("bf16", "bf16", Weights("bf16", 2), _BF16_CACHE, _BF16_CACHE, 0.08)
FP8 = Pairing("fp8", "fp8 weights and cache", _FP8_WEIGHTS, _FP8_CACHE, _FP8_CACHE, 0.35)
# FlashAttention-3 takes no int8 cache, so stock vLLM's fastest 8-bit one is fp8.
INT8 = FP8._replace(name="int8", title="fp8 weights, and our int8 cache against its fp8 one", our_cache=_INT8_CACHE)
INT4 = BF16._replace(name="int4", title="int4 weights", weights=Weights("int4", 0.5 + 2 / 128, _W4A16))

# Rounding also sends a few tokens to other experts. In narrow models on a CPU, it explains about 0.1 for Qwen3 and 0.05
# for gpt-oss. Giving each expert its neighbour's down matrix gives 0.4.
_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_BLOCKS["modules_to_not_convert"] = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(_LAYERS))]
BLOCK_FP8 = Pairing("fp8", "block fp8 weights", Weights("block fp8", 1, _BLOCKS), _BF16_CACHE, _BF16_CACHE, 0.25)
_MXFP4_WEIGHTS = Weights("MXFP4", 0.5 + 1 / 32, {"quant_method": "mxfp4"})
MXFP4 = Pairing("mxfp4", "MXFP4 experts", _MXFP4_WEIGHTS, _BF16_CACHE, _BF16_CACHE, 0.15)

CHAT = Workload("chat", "chat", requests=128, fresh=(200, 4_000), new_tokens=128)
WORKLOADS = (
    CHAT,
    Workload("agent", "agents' turns", requests=32, cached=(16_000, 32_000), fresh=(30, 300), new_tokens=128),
)

LLAMA = Model(
    "llama",
    f"{_LAYERS} layers of Llama-3-8B",
    {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": _LAYERS,
        "hidden_size": 4_096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 32_768,
        "rope_theta": 500_000.0,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
    },
    layer_parameters=4_096 * (6_144 + 4_096 + 3 * 14_336),
    layer_cache_values=2 * 8 * 128,
)
QWEN3_MOE = Model(
    "qwen3moe",
    f"{_LAYERS} layers of Qwen3-30B-A3B",
    {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": _LAYERS,
        "hidden_size": 2_048,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151_936,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000.0,
        "dtype": "bfloat16",
    },
    layer_parameters=2_048 * (5_120 + 4_096 + 128 * 3 * 768),
    layer_cache_values=2 * 4 * 128,
)
GPT_OSS = Model(
    "gptoss",
    f"{_LAYERS} layers of gpt-oss-120b",
    {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": _LAYERS,
        "hidden_size": 2_880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "intermediate_size": 2_880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "vocab_size": 201_088,
        "max_position_embeddings": 131_072,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150_000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4_096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "dtype": "bfloat16",
    },
    layer_parameters=2_880 * (5_120 + 4_096 + 128 * 3 * 2_880),
    layer_cache_values=2 * 8 * 64,
    # YaRN widens the scores, and the gate's shift enlarges each expert's output. Without these factors, one token that
    # rounding sends to another expert changes all later layers, and bf16 differs from fp32 by 0.6.
    gains={"qkv_proj.weight": 0.5**0.5, "router.weight": 2, "w2_weight": 0.25},
)
_RANKS = 8
# What one rank holds under tensor parallelism. Of the model's 61 layers, all but three have experts.
DEEPSEEK = Model(
    "deepseek",
    f"{_LAYERS} layers of DeepSeek-V3, as one rank of {_RANKS}",
    {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": _LAYERS,
        "hidden_size": 7_168,
        "first_k_dense_replace": 0,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2_048 // _RANKS,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_attention_heads": 128 // _RANKS,
        "num_key_value_heads": 128 // _RANKS,
        "q_lora_rank": 1_536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "vocab_size": 129_280 // _RANKS,
        "max_position_embeddings": 163_840,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10_000.0,
            "factor": 40.0,
            "original_max_position_embeddings": 4_096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "dtype": "bfloat16",
    },
    layer_parameters=7_168 * (2_112 + 2_048 + 257 * 3 * 256) + 1_536 * 3_072 + 512 * 4_096,
    layer_cache_values=512 + 64,
    # At start-up, stock vLLM has nvcc compile DeepGEMM's kernels one by one, for each size of graph and each matrix.
    options={"compilation_config": {"cudagraph_capture_sizes": list(range(16, CHAT.requests + 1, 16))}},
    # YaRN widens the scores. And a token's experts have nearly equal weights, so one that rounding exchanges would
    # change their sum by half. Even so, rounding explains about 0.16 in a narrow model on a CPU.
    gains={"q_b_proj.weight": 0.7, "w2_weight": 0.25},
)


def matches_of(model: Model, pairings: Sequence[Pairing], workloads: Sequence[Workload] = WORKLOADS) -> Iterator[Match]:
    """Yield a match for each pairing on each workload, and one for its start-up."""
    tokens = max(each.cache_tokens + each.requests * LARGEST_PAGE for each in workloads)
    for name, title, weights, stock_cache, our_cache, tolerance in pairings:
        value_bytes = _SCALES_ALLOWANCE if our_cache.itemsize == 1 else our_cache.itemsize
        cache_bytes = round(tokens * model.layers * model.layer_cache_values * value_bytes)
        stock = Setup(model, weights, stock_cache, cache_bytes, on_octile=False)
        ours = Setup(model, weights, our_cache, cache_bytes, on_octile=True)
        for workload in (*workloads, None):
            job, job_title = (workload.name, workload.title) if workload else ("start", "start-up")
            heading = f"{model.title}, {title}: {job_title}"
            yield Match(f"{model.name}-{job}-{name}", heading, stock, ours, tolerance, workload)


MATCHES = [
    *matches_of(LLAMA, [BF16, FP8, INT8, INT4]),
    *matches_of(QWEN3_MOE, [BLOCK_FP8], [CHAT]),
    *matches_of(GPT_OSS, [MXFP4], [CHAT]),
    *matches_of(DEEPSEEK, [BLOCK_FP8._replace(tolerance=FP8.tolerance)], [CHAT]),
]
