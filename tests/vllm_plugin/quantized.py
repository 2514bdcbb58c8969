"""Tiny quantized checkpoints, their log-probabilities in plain PyTorch, and the same from a vLLM engine."""

import json
import random
import re
from collections import Counter
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from support.compressed import quantization, save_with_the_package, weight_bounds
from support.machine import HAS_GPU
from support.tiny_models import WORDS, edit_json, new_decoder, saved
from vllm_plugin.engines import engine
from vllm_plugin.mixtures import unfuse_experts

from octile.compat.vllm.releases import RELEASE

E4M3, BLOCK = torch.float8_e4m3fn, 128
# Two ranks each hold whole blocks, and no matrix is square.
SIZES = {"head_dim": 128, "intermediate_size": 768, "max_position_embeddings": 256}
REPLY = [7, 7]  # every prompt is made to go on with these tokens
# A compiled step of two Llama layers. Inductor's kernel for the embedding also normalizes and quantizes it.
FUSED = {"norm_quantize": 3, "quantize": 2, "gemm_swiglu_quantize": 2, "gemm": 6}
FUSED_WEIGHT_ONLY = {"weight_only": 6, "weight_only_swiglu": 2}
ROUTERS = [f"model.layers.{index}.mlp.gate" for index in range(2)]  # checkpoints leave them in floats
# Options of `isolated(served, ...)`.
COMPILED = {"compiled": True, "variables": {"TORCHDYNAMO_DISABLE": "0", "VLLM_DISABLE_COMPILE_CACHE": "1"}}
TWO_RANKS = {"tensor_parallel_size": 2, "variables": {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}}


def prompts(*lengths):
    generator = random.Random(0)
    return [generator.choices(range(5, len(WORDS)), k=length) for length in lengths]


def new_model(family="llama", **options):
    """Each matrix has its own magnitude, so that a scale from its neighbour in a fused layer is far off."""
    model = unfuse_experts(new_decoder(family, **SIZES | options))
    for name, parameter in model.named_parameters():
        parameter *= 0.5 if re.search("(k|up|down|o)_proj.weight", name) else 1
    return model


# --- Writing checkpoints.


def one_scheme_for_each_layer():
    """Return the groups of a compressed-tensors checkpoint of five layers, with 8-bit weights and inputs."""
    *targets, last = ([rf"re:.*\.layers\.{index}\..*_proj"] for index in range(5))
    per_tensor = {"num_bits": 8, "type": "int", "strategy": "tensor"}
    static_int8 = quantization.QuantizationScheme(targets=last, weights=per_tensor, input_activations=per_tensor)
    return dict(zip(["W8A8", "FP8_DYNAMIC", "FP8", "FP8_BLOCK"], targets, strict=True)) | {"static": static_int8}


def save_compressed(folder, scheme, ignored=(), **model_options):
    return save_with_the_package(new_model(**model_options), scheme, folder, ignore=["lm_head", *ignored])


def save_fp8(folder, *, blocks=False, static=False, ignored=(), **model_options):
    """Write a checkpoint whose `quant_method` is `"fp8"`."""
    saved(new_model(**model_options), folder)
    tensors = load_file(folder / "model.safetensors")
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith(("_proj.weight", "_mqa.weight"))]:
        if layer not in ignored:
            weight = tensors[f"{layer}.weight"]
            scale = weight_bounds(weight, (0, 0) if blocks else (1,)) / 448
            tensors[f"{layer}.weight"] = (weight / _spread(scale, weight)).to(E4M3)
            tensors[f"{layer}.weight_scale_inv" if blocks else f"{layer}.weight_scale"] = scale
        if static and layer not in ignored:
            tensors[f"{layer}.input_scale"] = torch.tensor(0.02 if "k_proj" in layer else 0.03)
    save_file(tensors, folder / "model.safetensors")
    description = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    description |= {"ignored_layers": list(ignored)} | ({"weight_block_size": [BLOCK, BLOCK]} if blocks else {})
    edit_json(folder / "config.json", quantization_config=description)
    return folder


def add_cache_scales(folder, **scales):
    tensors = load_file(file := folder / "model.safetensors")
    attentions = [name.removesuffix(".o_proj.weight") for name in tensors if name.endswith(".o_proj.weight")]
    tensors |= {f"{layer}.{name}": torch.tensor([value]) for layer in attentions for name, value in scales.items()}
    save_file(tensors, file)


def edit_description(folder, **changes):
    description = json.loads((file := folder / "config.json").read_text())["quantization_config"]
    edit_json(file, quantization_config=description | changes)
    return folder


# --- The reference.


def _spread(scale, weight):
    """Return a scale that broadcasts to its weight."""
    if scale.numel() == 1 or scale.shape == (len(weight), 1):
        return scale
    return scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]


def _rounded(x, dtype, group, scale=None):
    """Return x after a round trip through 8 bits. A dynamic scale is for `group` columns."""
    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    x = x.unflatten(-1, (-1, group))
    scale = x.abs().amax(-1, keepdim=True) / limits.max if scale is None else scale
    codes = (x / scale).round() if dtype == torch.int8 else x / scale
    return (codes.clamp(limits.min, limits.max).to(dtype).float() * scale).flatten(-2)


def _round_input(rounding, layer, inputs):
    return rounding(*inputs)


def _static_scale(tensors, layer):
    """Return the largest of the input scales of the layers that vLLM fuses with this one, if they have any."""
    parent, _, name = layer.rpartition(".")
    if ".experts." in layer:  # a rank's experts all share one
        stack = layer.partition(".experts.")[0] + ".experts."
        scales = [x for key, x in tensors.items() if key.startswith(stack) and key.endswith(f"{name}.input_scale")]
        return max(scales, default=None)
    names = next((each for each in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]) if name in each), [name])
    return max(tensors[f"{parent}.{each}.input_scale"] for each in names) if f"{layer}.input_scale" in tensors else None


@torch.no_grad()
def expected(folder, texts, *, at_load=None, ranks=1, cuts_experts=True, round_inputs=True, dtype=torch.float32):
    """Return what `served` should, from transformers' model in fp32 with the checkpoint's weights dequantized."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, tensors = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    vars(config).pop("quantization_config", None)
    model = unfuse_experts(AutoModelForCausalLM.from_config(config, dtype=dtype).eval())
    for name, parameter in model.named_parameters():
        layer, stored = name.removesuffix(".weight"), tensors[name]
        parameter.copy_(stored)
        if stored.itemsize > 1 and not (at_load and layer.endswith("_proj")):
            continue
        is_cut = layer.endswith(("o_proj", "down_proj")) and (cuts_experts or ".experts." not in layer)
        group = stored.shape[1] // (ranks if is_cut else 1)  # a rank's part of K
        if at_load:
            parameter.copy_(_rounded(stored.float(), at_load, group))
        else:
            scale = tensors.get(f"{layer}.weight_scale", tensors.get(f"{layer}.weight_scale_inv")).float()
            parameter *= _spread(scale, stored)
            group = BLOCK if scale.ndim == 2 and scale.shape[1] > 1 else group
        if ".experts." in layer and layer.endswith("down_proj"):
            group = BLOCK
        if round_inputs and not layer.endswith("kv_b_proj"):  # which Octile's MLA multiplies by in floats
            rounding = partial(
                _rounded, dtype=at_load or stored.dtype, group=group, scale=_static_scale(tensors, layer)
            )
            model.get_submodule(layer).register_forward_pre_hook(partial(_round_input, rounding))
    return log_probabilities(model, texts)


@torch.no_grad()
def log_probabilities(model, texts):
    """Return what `served` should, from a model of transformers'."""
    logits = [model(torch.tensor([text + REPLY[:-1]])).logits[0] for text in texts]
    return torch.cat(logits).float().log_softmax(-1)


def transformers_own(folder, texts, dtype=torch.float32):
    """Return what `served` should for a checkpoint of floats, from transformers' own loader and experts."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    return log_probabilities(model, texts)


def check_in_fp32(result, exact):
    """Most positions agree to fp32's precision. At the others a value lay on the boundary between two codes."""
    errors = (result.log_probabilities - exact).abs().amax(1)
    assert errors.quantile(0.7) < 1e-4, errors
    assert errors.max() < 0.3, errors


def typical_error(log_probabilities, exact):
    """Return the median position's error. Rounding sends a few tokens to other experts, which would swamp a mean."""
    return (log_probabilities - exact).norm(dim=1).median().item()


def median_error(result, floats, texts, dtype):
    """Return an engine's `typical_error` against the model in `floats`, over transformers' own in that dtype."""
    exact, rounded = (transformers_own(floats, texts, each) for each in (torch.float32, getattr(torch, dtype)))
    return typical_error(result.log_probabilities, exact) / typical_error(rounded, exact)


def weight_only_error(result, folder, texts, dtype):
    """Return an engine's error against the dequantized model in `floats`, over transformers' own in that dtype."""
    exact, rounded = (expected(folder / "floats", texts, dtype=each) for each in (torch.float32, getattr(torch, dtype)))
    return ((result.log_probabilities - exact).norm() / (rounded - exact).norm()).item()


# --- The engine.


class Served(NamedTuple):
    log_probabilities: torch.Tensor  # [positions, vocabulary], of the token after each position
    methods: dict  # the class of the method of each linear layer and each layer of experts, by the layer's name
    cache_scales: list  # K's and V's, for each layer
    layer_bytes: dict  # the memory behind those layers' parameters
    operators: Counter  # how often one step outside CUDA graphs called each of the plug-in's operators
    late_kernels: list  # those of Octile's that no layer's warm-up loaded
    compiled_graphs: int  # by Inductor, and not found in a cache


def served(folder, texts, *, compiled=False, **options):
    """Start an engine and ask it about the prompts. Call this inside `isolated`."""
    from torch._dynamo.utils import counters
    from vllm import ModelRegistry, SamplingParams
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.worker import gpu_worker

    from octile.runtime.launch import registry

    if RELEASE == "0.26":  # this saves a process that inspects the class. 0.36 runs transformers' Llama instead
        ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    gpu_worker.warmup_kernels = lambda *_, **__: None  # it compiles every sampler
    if compiled and not HAS_GPU:
        _keep_vllms_compiler()
    warmed_up = _watch_warm_up()
    defaults = {"quantization": "octile", "enforce_eager": not compiled, "max_num_batched_tokens": 64}
    llm = engine(
        folder, skip_tokenizer_init=True, max_logprobs=len(WORDS), enable_prefix_caching=False, **defaults | options
    )

    def ask(texts, **sampling):
        parameters = SamplingParams(temperature=0, detokenize=False, allowed_token_ids=REPLY[:1], **sampling)
        return llm.generate([{"prompt_token_ids": text} for text in texts], parameters, use_tqdm=False)

    answers = ask(texts, max_tokens=len(REPLY), logprobs=len(WORDS), prompt_logprobs=len(WORDS))
    rows = [row for answer in answers for row in (*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ask(prompts(40), max_tokens=1)
    names = [event.name.removeprefix("octile::_vllm_") for event in profile.events() if "octile::_vllm_" in event.name]
    return Served(
        torch.tensor([[row[token].logprob for token in range(len(WORDS))] for row in rows]),
        *llm.apply_model(_describe)[0],
        Counter(names),
        [kernel.name for kernel, *_ in set(registry._loaded) - warmed_up],
        counters["inductor"]["fxgraph_cache_miss"],
    )


def _watch_warm_up():
    """Return a set that gains the loaded kernels whenever a layer has warmed up."""
    from octile.compat.vllm import experts, linear_base
    from octile.runtime.launch import registry

    kernels, usual = set(), linear_base.warm_up_layer

    def warm_up_layer(*args):
        usual(*args)
        kernels.update(registry._loaded)

    linear_base.warm_up_layer = experts.warm_up_layer = warm_up_layer
    return kernels


def _describe(model):
    layers = dict(model.named_modules())
    names = [name for name in layers if name.endswith(("_proj", "routed_experts"))]
    methods = {name: type(layers[name].quant_method).__name__ for name in names}
    caches = [layer for layer in layers.values() if hasattr(layer, "_k_scale")]
    sizes = {name: sum(each.untyped_storage().nbytes() for each in layers[name].parameters()) for name in methods}
    return methods, [(layer._k_scale.item(), layer._v_scale.item()) for layer in caches], sizes


def _keep_vllms_compiler():
    """vLLM's CPU platform would trade vLLM's compiler for plain `torch.compile`, which runs none of its passes."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe import MoERunner
    from vllm.platforms import current_platform

    def opaque_forward(runner):
        """As on a GPU, the compiler then sees one operator for a router and its experts."""
        return torch.ops.vllm.moe_forward_shared if runner.shared_experts else torch.ops.vllm.moe_forward

    MoERunner._select_forward = opaque_forward
    usual = current_platform.check_and_update_config

    def update(config):
        compilation, passes = config.compilation_config, config.compilation_config.pass_config
        compilation.mode = CompilationMode.NONE
        usual(config)
        compilation.mode, compilation.compile_sizes = CompilationMode.VLLM_COMPILE, []
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # these need vLLM's CUDA operators

    current_platform.check_and_update_config = update
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # and so does this
