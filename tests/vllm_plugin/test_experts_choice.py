"""Which layers of experts Octile takes, leaves to vLLM, or refuses. No weights are loaded."""

import re
from operator import attrgetter
from unittest import mock

import pytest
import torch
import transformers
from support.tiny_models import SIZES
from vllm_plugin.engines import isolated
from vllm_plugin.packed import ACT_ORDER, AWQ, GPTQ
from vllm_plugin.test_linear_choice import ALL_AWQ, ALL_GPTQ, FP8, ODD_GROUPS, W4A8, W4A16, W8A8, compressed

PREFIX = "model.layers.0.mlp.experts"
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
INT4 = compressed(W4A16, "pack-quantized")
FLOATS = "^OctileFloatExpertsMethod"
LEFT = "^Octile leaves experts to vLLM's own kernels: .*"
RANKS = "moe_config.moe_parallel_config"


def only(*targets):
    return compressed(W8A8 | {"targets": list(targets)})


def gate(description):
    return f"{FLOATS} Gated\\({description}\\)$"


# A checkpoint's description, the options of `outcome`, and a pattern for what that returns.
CASES = {
    "floats": (None, {}, gate("function='silu', interleaved=False, limit=None, alpha=1.0, shift=0.0")),
    "gelu": (None, {"activation": "gelu_pytorch_tanh"}, gate("function='gelu_tanh', .*")),
    "clamped": (None, {"swiglu_limit": 10}, gate("function='silu', .*limit=10.0, alpha=1.0, shift=0.0")),
    "gpt-oss's gate in halves": (
        None,
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
        gate(".*interleaved=False, limit=7.0, alpha=1.5, shift=1.0"),
    ),
    "another gate": (None, {"activation": "swiglustep"}, LEFT + "the activation is 'swiglustep'"),
    "a clamped gelu": (None, {"activation": "gelu", "swiglu_limit": 7.0}, LEFT + "swiglu_limit is 7.0.*'gelu'"),
    "weights on the input": (None, {"apply_router_weight_on_input": True}, LEFT + "router weights on the input"),
    "a large top-k": (None, {"top_k": 17}, LEFT + "a top-k above 16"),
    "another class": (None, {"subclass": "DbrxExperts"}, LEFT + "class is 'DbrxExperts'"),
    "LoRA": (None, {"changes": {"moe_config.is_lora_enabled": True}}, LEFT + "LoRA"),
    "EPLB": (None, {"changes": {f"{RANKS}.enable_eplb": True}}, LEFT + "EPLB"),
    "all-to-all": (None, {"changes": {f"{RANKS}.dp_size": 2}}, LEFT + "data, context or sequence parallelism"),
    "fused shared experts": (None, {"changes": {"expert_map_manager.num_fused_shared_experts": 1}}, LEFT + "shared"),
    "the user's back end": (None, {"changes": {"moe_config.moe_backend": "triton"}}, LEFT + "--moe-backend is triton"),
    "blocks": (BLOCKS, {}, "^OctileExpertsMethod"),
    "cut blocks": (BLOCKS, {"intermediate_size": 192}, LEFT + "blocks of 128, .* width is 192"),
    "rounded scales": (BLOCKS | {"scale_fmt": "ue8m0"}, {}, LEFT + "scale_fmt is 'ue8m0'"),
    "4 bits in fp8's format": (BLOCKS | {"store_dtype": "mxfp4"}, {}, LEFT + "store_dtype is 'mxfp4'"),
    "biases": (FP8, {"has_bias": True}, LEFT + "have biases"),
    "int8": (compressed(W8A8), {}, "^OctileExpertsMethod"),
    "stacks as targets": (only("re:.*experts.gate_up_proj", "re:.*experts.down_proj"), {}, "^OctileExpertsMethod"),
    "other targets": (only("re:.*self_attn.*"), {}, FLOATS),
    "ignored": (compressed(W8A8) | {"ignore": [r"re:.*experts\.\d+\..*"]}, {}, FLOATS),
    "half ignored": (compressed(W8A8) | {"ignore": ["re:.*down_proj"]}, {}, LEFT + "quantized in different ways"),
    "4 bits under 8": (compressed(W4A8), {}, LEFT + "num_bits is 4"),
    "odd groups": (compressed(ODD_GROUPS, "pack-quantized"), {}, LEFT + "group_size is 48"),
    "cut groups": (INT4, {"intermediate_size": 192}, LEFT + r"down_proj\.weight_scale covers 128 columns.* has 192"),
    "AWQ": (AWQ | ALL_AWQ, {}, "^OctileWeightOnlyExpertsMethod"),
    "AWQ elsewhere": (AWQ | {"modules_to_not_convert": ["mlp.experts"]}, {}, FLOATS),
    "GPTQ elsewhere": (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, {}, FLOATS),
    "act-order": (ACT_ORDER | ALL_GPTQ, {}, LEFT + "act-order"),
    "MXFP4 outside gpt-oss": ({"quant_method": "mxfp4"}, {}, "'mxfp4', which Octile supports only in gpt-oss"),
    "quantized already": (FP8, {"quantization": "octile_16bit"}, "octile_16bit is for floats"),
}


class Chosen(Exception):
    """Ends a layer's constructor once its method is known."""


def outcome(folder, description, quantization=None, subclass="RoutedExperts", changes=None, **options):
    """Return the class and activation of Octile's method, or why vLLM is left the layer, or else the refusal."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.layers import fused_moe

    from octile.compat.vllm import quantization as plug_in

    def choose(layer, prefix, quant_config, moe_config):
        for path, value in (changes or {}).items():
            owner, _, name = path.rpartition(".")
            object.__setattr__(attrgetter(owner)(layer), name, value)
        raise Chosen(quant_config.get_quant_method(layer, prefix))

    extra = {"quantization_config": description} if description else {}
    transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"], **extra).save_pretrained(folder)
    quantization = quantization or ("octile" if description else "octile_16bit")
    arguments = EngineArgs(str(folder), quantization=quantization, enforce_eager=True, skip_tokenizer_init=True)
    try:
        config = arguments.create_engine_config()
    except ValueError as refusal:
        return str(refusal)
    layer = {"num_experts": 32, "top_k": 2, "hidden_size": 256, "intermediate_size": 256, "prefix": PREFIX}
    layer["routed_experts_cls"] = type(subclass, (fused_moe.RoutedExperts,), {"_get_quant_method": choose})
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    with (
        set_current_vllm_config(config),
        mock.patch.object(plug_in._logger, "warning_once") as warn,
        mock.patch.object(type(config.quant_config), "_vllms_method", return_value=None),  # vLLM's need a GPU
    ):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        with pytest.raises(Chosen) as chosen:
            factory(quant_config=config.quant_config, params_dtype=torch.float16, **layer | options)
    if (method := chosen.value.args[0]) is None:
        return warn.call_args.args[0] % warn.call_args.args[1:]
    return f"{type(method).__name__} {method._activation}"


def all_outcomes(folder):
    return {
        name: outcome(folder / str(i), each, **options) for i, (name, (each, options, _)) in enumerate(CASES.items())
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return isolated(all_outcomes, tmp_path_factory.mktemp("configs"))


@pytest.mark.parametrize("name", CASES)
def test_the_choice(outcomes, name):
    assert re.search(CASES[name][2], outcomes[name])
