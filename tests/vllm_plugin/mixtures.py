"""Tiny mixtures of experts: the options of each family, and experts as the linear layers that quantizers know."""

import torch
from safetensors.torch import load_file, save_file
from support.tiny_models import edit_json, new_decoder, saved

# Two ranks each hold whole blocks of the width, which is not the hidden size.
EXPERTS, WIDTH = 4, 512
QWEN3 = {"family": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
QWEN3 |= {"norm_topk_prob": True}
# vLLM 0.36 runs transformers' model of this one. It has a shared expert behind a gate, and does not renormalize.
QWEN2 = QWEN3 | {"family": "qwen2_moe", "shared_expert_intermediate_size": 256, "norm_topk_prob": False}
QWEN2 |= {"head_dim": 64}  # the only size that vLLM 0.26 gives its heads
# This one routes as DeepSeek-V3 does, and has a shared expert.
GLM = {"family": "glm4_moe", "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH}
GLM |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_GPT_OSS = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "max_position_embeddings": 256}
_GPT_OSS |= {"rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0}, "sliding_window": 8}
_GPT_OSS |= {"intermediate_size": 160}  # five groups of MXFP4, which two ranks cannot share equally
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class _LinearExperts(torch.nn.ModuleList):
    def forward(self, x, experts, weights):
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(self):
            y = expert.down_proj(torch.nn.functional.silu(expert.gate_proj(x)) * expert.up_proj(x))
            total += y * (weights * (experts == index)).sum(1, keepdim=True)
        return total.to(x.dtype)


def _linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
    return layer


def unfuse_experts(model):
    """Give each expert three linear layers, under the names that checkpoints have for them."""
    for block in [module for module in model.modules() if hasattr(module, "experts")]:
        names, stacks = ("gate_proj", "up_proj", "down_proj"), block.experts
        matrices = zip(*stacks.gate_up_proj.chunk(2, 1), stacks.down_proj, strict=True)
        layers = (zip(names, map(_linear, each), strict=True) for each in matrices)
        block.experts = _LinearExperts(map(torch.nn.ModuleDict, layers))
    return model


def new_gpt_oss():
    """Its gates and ups are large enough to be clamped, and its experts' biases are not 0."""
    model = new_decoder("gpt_oss", **_GPT_OSS)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(std=0.3)
        parameter *= 6 if name.endswith("gate_up_proj") else 0.125 if name.endswith("down_proj") else 1
    return model.bfloat16()


def save_mxfp4(model, folder):
    """Write gpt-oss with random codes for its experts, and the dequantized model to its `floats`."""
    tensors = load_file(file := saved(model, folder) / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, depth, rows = tensors.pop(name).shape
            codes = torch.randint(16, (count, rows, depth // 32, 32), dtype=torch.uint8)
            exponents = (parameter.float().std() / 3).log2().round() + torch.randint(-1, 2, codes.shape[:-1])
            tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = (exponents + 127).byte()
            parameter.copy_((torch.cat([_E2M1, -_E2M1])[codes.long()] * exponents.exp2()[..., None]).flatten(2).mT)
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    saved(model, folder / "floats")
    return folder
