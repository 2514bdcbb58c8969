"""Tiny DeepSeek models with random weights. Their latent rows and heads have the real sizes on a GPU."""

import json
from collections import Counter

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import edit_json
from vllm_plugin import tiny

REAL_SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_SMALL_SIZES = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
HEADS = 16 if HAS_GPU else 4
# So few pages are expanded at once that the longest prompt takes three turns. vLLM's workspace would take it in one.
SEVERAL_TURNS = {"workspace": 0, "max_num_batched_tokens": 1024 if HAS_GPU else 20}
FP8_ERROR = 0.06 if HAS_GPU else 0.1  # in a log-probability, with an 8-bit cache
TOP_K = 768 if HAS_GPU else 24  # some prompts are longer, and some shorter
_PRIME = 4099  # above any position


def save_deepseek(folder, family="deepseek_v3", **options):
    """It has no experts, among which rounding would move tokens. Its scores have a spread of 2."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "q_lora_rank": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "first_k_dense_replace": 2}
    sizes |= {"vocab_size": tiny.VOCABULARY, "max_position_embeddings": tiny.LONGEST}
    config = transformers.AutoConfig.for_model(family, **sizes | (REAL_SIZES if HAS_GPU else _SMALL_SIZES) | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            is_query = name.endswith(("q_b_proj.weight", "q_proj.weight"))
            weight.normal_(0, 1 if "embed" in name else (2 if is_query else 1) / weight.shape[1] ** 0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


def add_indexers(folder, top_k=2048, heads=64, dim=128):
    """Make a checkpoint DeepSeek-V3.2's."""
    tensors = load_file(file := folder / "model.safetensors")
    for attention in [name.removesuffix(".q_a_proj.weight") for name in tensors if name.endswith(".q_a_proj.weight")]:
        rank, hidden = tensors[f"{attention}.q_a_proj.weight"].shape
        shapes = {"wq_b": (heads * dim, rank), "wk": (dim, hidden), "weights_proj": (heads, hidden)}
        own = {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        own |= {"k_norm.weight": torch.ones(dim), "k_norm.bias": torch.zeros(dim)}
        tensors |= {f"{attention}.indexer.{name}": tensor.bfloat16() for name, tensor in own.items()}
    save_file(tensors, file)
    sizes = {"index_topk": top_k, "index_n_heads": heads, "index_head_dim": dim}
    edit_json(folder / "config.json", model_type="deepseek_v32", **sizes)
    return folder


def chosen_keys(positions, layer):
    """Return up to `TOP_K` scattered positions for each query, none after its own, and then −1."""
    keys = torch.arange(tiny.LONGEST, device=positions.device)
    scores = (keys + 1) * ((31 * positions[:, None] + 977 * layer) % (_PRIME - 1) + 1) % _PRIME  # with no ties
    best = scores.masked_fill(keys > positions[:, None], -1).topk(TOP_K)
    return best.indices.masked_fill(best.values < 0, -1)


# --- In vLLM. These run inside `isolated`.


class _ScatteringIndexer(torch.nn.Module):
    """vLLM's own indexer needs a GPU, and rounds its scores to fp8, so that no reference can tell what it chose."""

    topk_tokens = TOP_K

    def __init__(self, *arguments, **keywords):
        from vllm.model_executor.models.utils import extract_layer_index

        super().__init__()
        self.topk_indices_buffer, self.layer = arguments[6], extract_layer_index(arguments[7])

    def forward(self, hidden_states, q, positions, rotary):
        self.topk_indices_buffer[: len(positions)] = chosen_keys(positions, self.layer)


def answers(folder, forced=False, workspace=None, scattered=False, drafts=0, **options):
    """Return what `tiny.ask` does, and which of Octile's paths the steps took.

    Args:
        scattered: Makes the model sparse, over `chosen_keys`.
        drafts: How many tokens the model drafts for itself.
    """
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.models import deepseek_v2

    if scattered:
        deepseek_v2.Indexer, options["hf_overrides"] = _ScatteringIndexer, {"index_topk": TOP_K}
    if drafts:
        options |= tiny.drafting(folder, drafts)
    if workspace is not None:
        MLAAttention.chunked_prefill_workspace_size = workspace
    options |= {"skip_tokenizer_init": True, "max_logprobs": tiny.VOCABULARY, "enable_prefix_caching": True}
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    llm = tiny.start(folder, architecture, getattr(deepseek_v2, architecture), **options)
    paths = _count_paths()
    result = tiny.ask(llm, forced)
    paths["accepted drafts"] = tiny.accepted_drafts(llm) if drafts else 0
    return result, set(+paths)


def _count_paths():
    from octile.compat.vllm.mla_builder import LatentStepBuilder

    paths, usual = Counter(), LatentStepBuilder.build

    def build(*args, **keywords):
        step = usual(*args, **keywords)
        paths.update("long and absorbed" if part.splits else "decode" for part in step.decode)
        for *earlier, last in (group.keys for group in step.expanded):
            paths["fresh" if last.pages is None else "merged" if earlier else "gathered"] += 1
        paths["mixed"] += bool(step.decode and step.expanded)
        return step

    LatentStepBuilder.build = build
    return paths


# --- In transformers.


def _scattered_attention(module, q, k, v, mask, scaling, **_):
    positions = torch.arange(q.shape[2], device=q.device)
    is_seen = torch.zeros(len(positions), tiny.LONGEST + 1, dtype=torch.bool, device=q.device)
    is_seen[positions[:, None], chosen_keys(positions, module.layer_idx)] = True  # −1 is the spare last column
    scores = (q @ k.mT * scaling).masked_fill(~is_seen[:, : len(positions)], -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2), None


@torch.no_grad()
def log_prob_error(answers, folder, scattered=False):
    transformers.AttentionInterface.register("scattered", _scattered_attention)
    attention = "scattered" if scattered else "eager"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
    return tiny.error_against(answers, model.to(DEVICE, torch.float32))
