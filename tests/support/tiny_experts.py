"""Tiny random mixture-of-experts models of transformers, and inputs for one module of their experts."""

import torch

from support.machine import DEVICE
from support.tiny_models import new_decoder

EXPERTS, HIDDEN, WIDTH = 4, 256, 128
_SIZES = {"intermediate_size": WIDTH, "num_experts_per_tok": 2}
_DEEPSEEK = {"moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS, "q_lora_rank": 32}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH},
    "gpt_oss": {"num_local_experts": EXPERTS},
    "deepseek_v3": _DEEPSEEK
    | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "kv_lora_rank": 32, "num_key_value_heads": 4},
    "deepseek_v4": _DEEPSEEK | {"swiglu_limit": 1.0, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 2,
        "moe_intermediate_size": WIDTH,
        "vocab_size_per_layer_input": 64,
    },
}


def new_moe(family="mixtral", **options):
    """Return a model of two layers on eager experts, whose biases are not 0."""
    model = new_decoder(family, **_SIZES | FAMILIES[family] | options, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.normal_(std=0.5)
    return model.to(DEVICE)


def experts_in(model):
    return [layer for name, layer in model.named_modules() if name.endswith("experts") and "shared" not in name]


def token_ids():
    return torch.randint(5, 60, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def routed_tokens(dtype=torch.float32, tokens=13):
    """Return hidden states that are large enough to reach the gates' clamps, and their experts and weights."""
    x = 8 * torch.randn(tokens, HIDDEN, device=DEVICE)
    weights, experts = torch.rand(tokens, EXPERTS, device=DEVICE).topk(2)
    return x.to(dtype), experts, weights.to(dtype)


def run_on(implementation, experts, *inputs):
    experts.config._experts_implementation = implementation
    return experts(*inputs)
