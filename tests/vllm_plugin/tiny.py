"""Tiny models with random weights: what vLLM computes with them, and what transformers does in fp32."""

import random
from typing import NamedTuple

import tokenizers
import torch
import transformers
from support.machine import DEVICE, HAS_GPU
from vllm_plugin.engines import engine

VOCABULARY, HEADS, KV_HEADS, NEW_TOKENS, FORCED_TOKEN = 256, 8, 2, 6, 7
# On a GPU the longest prompt makes enough tiles for split-KV, and for 8-bit keys to be dequantized only once.
DIM, CHUNK, LENGTHS = (128, 2560, (3, 14, 40, 333, 900, 3000)) if HAS_GPU else (32, 48, (3, 14, 40, 100))
LONGEST = max(LENGTHS) + 64
WINDOW, SOFT_CAP = 24, 2.0
SLOPES = [2.0**-head for head in range(1, HEADS + 1)]
SINKS = [2.0 + head / 2 for head in range(HEADS)]
OPTIONS = ({"window"}, {"window", "sinks"}, {"softcap"}, {"alibi"})  # for each layer of the model that has them
PLAIN = (set(),) * len(OPTIONS)
ALL_IN_8_BITS = {"quantization": "octile_int8", "kv_cache_dtype": "int8_per_token_head"}
INT8_ERROR = 0.1  # in a log-probability, with those options
BF16_ERROR = 0.05  # in a log-probability. Leaving out any one option makes an error of four times as much


class Answers(NamedTuple):
    tokens: list[list[int]]  # each prompt and its completion
    log_probs: torch.Tensor  # [requests, NEW_TOKENS, VOCABULARY]


def save_llama(folder):
    """Weights are scaled so that scores have a spread of 2. With smaller ones any attention would pass."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=len(OPTIONS),
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=DIM,
        max_position_embeddings=LONGEST,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(0, 1 if "embed" in name else (2 if "q_proj" in name else 1) / weight.shape[1] ** 0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


def save_bert(folder):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=LONGEST,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).bfloat16().save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def prompts(seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(VOCABULARY), k=length) for length in LENGTHS]


# --- In vLLM. These run inside `isolated`.


def start(folder, architecture, model_class, **options):
    """Return an engine in which a kernel that was not loaded at start-up raises."""
    from vllm import ModelRegistry
    from vllm.v1.worker import gpu_worker

    import octile

    ModelRegistry.register_model(architecture, model_class)  # or vLLM starts a process to inspect it
    gpu_worker.warmup_kernels = lambda *_, **__: None  # it compiles every sampler, and would warm Octile up too
    sizes = {"max_model_len": LONGEST, "max_num_batched_tokens": CHUNK, "max_num_seqs": 8}
    llm = engine(folder, **sizes | options)
    octile.load_kernels(strict=True)
    return llm


def start_llama(folder, layers=PLAIN, **options):
    """Return an engine whose Llama has these options in each layer. No real model has them all."""
    from vllm.model_executor.models import llama
    from vllm.model_executor.models.utils import extract_layer_index

    plain = llama.Attention

    def with_options(*args, prefix, **keywords):
        known = {
            "window": {"per_layer_sliding_window": WINDOW},
            "sinks": {"sinks": torch.tensor(SINKS)},
            "softcap": {"logits_soft_cap": SOFT_CAP},
            "alibi": {"alibi_slopes": SLOPES},
        }
        for name in layers[extract_layer_index(prefix) % len(layers)]:
            keywords |= known[name]
        return plain(*args, prefix=prefix, **keywords)

    llama.Attention = with_options
    try:
        options |= {"skip_tokenizer_init": True, "max_logprobs": VOCABULARY, "enable_prefix_caching": True}
        return start(folder, "LlamaForCausalLM", llama.LlamaForCausalLM, **options)
    finally:
        llama.Attention = plain


def ask(llm, forced=False):
    """Complete the prompts, and then the same with a short turn added, which finds most of its keys in the cache.

    With `forced`, every engine generates the same tokens. The log-probabilities are those from before the forcing.
    """
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        detokenize=False,
        logprobs=VOCABULARY,
        allowed_token_ids=[FORCED_TOKEN] if forced else None,
    )
    results = []
    for batch in (prompts(), [[*prompt, *range(20, 29)] for prompt in prompts()]):
        results += llm.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling, use_tqdm=False)
    assert results[-1].num_cached_tokens
    steps = [result.outputs[0].logprobs for result in results]
    log_probs = [[[step[token].logprob for token in range(VOCABULARY)] for step in each] for each in steps]
    tokens = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    return Answers(tokens, torch.tensor(log_probs))


def llama_answers(folder, forced=False, **options):
    return ask(start_llama(folder, **options), forced)


def drafting(folder, drafts):
    """Return the options with which a model drafts for itself."""
    config = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": drafts}
    return {"speculative_config": config | {"attention_backend": "CUSTOM"}, "disable_log_stats": False}


def accepted_drafts(llm):
    (accepted,) = (each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")
    return accepted


def speculated_answers(folder, **options):
    """Return the answers of a model that drafts for itself, and how many drafts were accepted."""
    llm = start_llama(folder, **drafting(folder, 3), **options)
    return ask(llm), accepted_drafts(llm)


def bert_embeddings(folder, **options):
    from vllm.config import PoolerConfig
    from vllm.model_executor.models.bert import BertEmbeddingModel

    pooling = {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type="MEAN")}
    llm = start(folder, "BertModel", BertEmbeddingModel, max_num_batched_tokens=LONGEST, **pooling | options)
    results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts()], use_tqdm=False)
    return torch.tensor([result.outputs.embedding for result in results])


# --- In transformers.


def _attention(module, q, k, v, mask, scaling, **_):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    positions = torch.arange(q.shape[2], device=q.device)
    distance, scores = positions[:, None] - positions, q @ k.mT * scaling
    if "softcap" in module.options:
        scores = SOFT_CAP * torch.tanh(scores / SOFT_CAP)
    if "alibi" in module.options:
        scores = scores - q.new_tensor(SLOPES)[:, None, None] * distance
    reach = WINDOW if "window" in module.options else len(positions)
    scores = scores.masked_fill((distance < 0) | (distance >= reach), -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if "sinks" in module.options:
        lse = lse.logaddexp(q.new_tensor(SINKS)[:, None, None])
    return ((scores - lse).exp() @ v).transpose(1, 2), None


@torch.no_grad()
def log_prob_error(answers, folder, layers=PLAIN):
    transformers.AttentionInterface.register("with_options", _attention)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, attn_implementation="with_options")
    for layer, options in zip(model.to(DEVICE, torch.float32).model.layers, layers, strict=True):
        layer.self_attn.options = options
    return error_against(answers, model)


def error_against(answers, model):
    """Return the mean error of the log-probabilities, in the request where that is largest."""
    logits = [model(torch.tensor([tokens[:-1]], device=DEVICE)).logits[0, -NEW_TOKENS:] for tokens in answers.tokens]
    return (answers.log_probs - torch.stack(logits).log_softmax(-1).cpu()).abs().mean((1, 2)).max().item()


@torch.no_grad()
def embedding_error(embeddings, folder):
    """Return the largest distance from the true embedding, whose norm is 1."""
    model = transformers.BertModel.from_pretrained(folder).to(DEVICE, torch.float32)
    means = [model(torch.tensor([prompt], device=DEVICE)).last_hidden_state[0].mean(0) for prompt in prompts()]
    return (embeddings - torch.nn.functional.normalize(torch.stack(means)).cpu()).norm(dim=1).max().item()
