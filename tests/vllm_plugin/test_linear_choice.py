"""Which checkpoints and layers Octile takes, leaves to vLLM, or refuses. No weights are loaded."""

import os
import re
from unittest import mock

import pytest
import torch
import transformers
from support.tiny_models import SIZES
from vllm_plugin.engines import isolated
from vllm_plugin.packed import ACT_ORDER, AWQ, GPTQ

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT8 = {"num_bits": 8, "type": "int"}
W8A8 = {"weights": INT8 | {"strategy": "channel"}, "input_activations": INT8 | {"strategy": "token", "dynamic": True}}
W4A16 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
ZERO_POINTS = W8A8 | {"input_activations": W8A8["input_activations"] | {"symmetric": False}}
W4A8 = W4A16 | {"input_activations": W8A8["input_activations"]}
ODD_GROUPS = {"weights": W4A16["weights"] | {"group_size": 48}}
# These spare vLLM a look at the tensors, to see which layers are quantized.
ALL_AWQ, ALL_GPTQ = {"modules_to_not_convert": ["visual"]}, {"modules_in_block_to_quantize": [["_proj"]]}
WEIGHT_ONLY = "^OctileWeightOnlyLinearMethod$"


def compressed(group, layout="int-quantized"):
    groups = {"group_0": {"targets": ["Linear"], **group}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


# A checkpoint's description, the options of `outcome`, and a pattern for what that returns.
CASES = {
    "int8": (compressed(W8A8), {}, "^OctileLinearMethod$"),
    "4 bits": (compressed(W4A16, "pack-quantized"), {}, WEIGHT_ONLY),
    "odd groups": (compressed(ODD_GROUPS, "pack-quantized"), {}, "^Octile cannot run .*o_proj: .*group_size is 48"),
    "4 bits under 8": (compressed(W4A8), {}, "^CompressedTensorsLinearMethod .*num_bits is 4"),
    "zero points": (compressed(ZERO_POINTS), {}, "^CompressedTensorsLinearMethod .*is not symmetric"),
    "other blocks": (FP8 | {"weight_block_size": [64, 64]}, {}, r"^Fp8LinearMethod .*weight_block_size is \[64, 64\]"),
    "rounded scales": (FP8 | {"scale_fmt": "ue8m0"}, {}, "^Fp8LinearMethod .*scale_fmt is 'ue8m0'"),
    "latent attention": (FP8, {"name": "kv_b_proj"}, "^Fp8LinearMethod Octile leaves kv_b_proj to vLLM"),
    "our latent attention": (FP8, {"name": "kv_b_proj", "attention_backend": "CUSTOM"}, "^OctileDequantizedMethod$"),
    "our latent attention in floats": (None, {"name": "kv_b_proj", "attention_backend": "CUSTOM"}, "^Unquantized"),
    "AWQ": (AWQ | ALL_AWQ, {}, WEIGHT_ONLY),
    "AWQ for GEMV": (AWQ | ALL_AWQ | {"version": "gemv"}, {}, "version is 'gemv', and Octile supports only"),
    "GPTQ": (GPTQ | ALL_GPTQ, {}, WEIGHT_ONLY),
    "GPTQ elsewhere": (GPTQ | {"modules_in_block_to_quantize": [["mlp"]]}, {}, "^UnquantizedLinearMethod$"),
    "3 bits": (GPTQ | ALL_GPTQ | {"bits": 3}, {}, "^Octile cannot run .*o_proj: bits is 3"),
    "GPTQ that vLLM lacks": (ACT_ORDER | ALL_GPTQ, {"name": "kv_b_proj"}, "kv_b_proj to vLLM's .*, which refuse it"),
    "another method": ({"quant_method": "quark"}, {}, "quant_method is 'quark', and Octile supports only"),
    "smoothed": (compressed(W8A8, "octile-smoothed-v1"), {}, "only octile.models can run"),
    "quantized twice": (FP8, {"quantization": "octile_int8"}, "octile_int8 is for floats"),
    "batch invariance": (None, {"variables": {"VLLM_BATCH_INVARIANT": "1"}}, "VLLM_BATCH_INVARIANT is set"),
    "more options": (
        None,
        {"quantization_config": {"linear": "fp8_per_block"}},
        "quantization.config (is only|cannot)",
    ),
}


def outcome(folder, description, name="o_proj", variables=None, **options):
    """Return the class of a layer's method followed by any warnings, or else the refusal."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import LinearBase

    from octile.compat.vllm import quantization

    extra = {"quantization_config": description} if description else {}
    transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"], **extra).save_pretrained(folder)
    torch.nn.Module.__init__(layer := LinearBase.__new__(LinearBase))
    options = {"quantization": "octile", "enforce_eager": True, "skip_tokenizer_init": True} | options
    try:
        config = EngineArgs(str(folder), **options).create_engine_config()
        with (
            set_current_vllm_config(config),
            mock.patch.dict(os.environ, variables or {}),
            mock.patch.object(quantization._logger, "warning_once") as warn,
        ):
            method = config.quant_config.get_quant_method(layer, f"model.layers.0.self_attn.{name}")
    except ValueError as refusal:
        return str(refusal)
    return " ".join([type(method).__name__, *(call.args[0] % call.args[1:] for call in warn.call_args_list)])


def all_outcomes(folder):
    return {name: outcome(folder / name, description, **options) for name, (description, options, _) in CASES.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return isolated(all_outcomes, tmp_path_factory.mktemp("configs"))


@pytest.mark.parametrize("name", CASES)
def test_the_choice(outcomes, name):
    assert re.search(CASES[name][2], outcomes[name])


def test_a_format_that_a_model_extends_is_refused():
    from octile.compat.vllm.quantization import OctileConfig

    with pytest.raises(ValueError, match="needs vLLM's --quantization deepseek_v4_fp8"):
        OctileConfig.override_quantization_method(FP8, "octile", mock.Mock(model_type="deepseek_v4"))


def test_the_users_pass_still_runs_and_is_in_the_caches_key():
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from vllm.compilation.passes.inductor_pass import CallableInductorPass
    from vllm.config import CompilationConfig, CompilationMode

    from octile.compat.vllm.fusion import add_pass

    def added_twice(**passes):
        config = CompilationConfig(
            mode=CompilationMode.VLLM_COMPILE, backend="inductor", inductor_compile_config=passes
        )
        add_pass(config)
        add_pass(config)
        return config.inductor_compile_config["post_grad_custom_post_pass"]

    seen, graph = [], torch.fx.Graph()
    both = added_twice(post_grad_custom_post_pass=CallableInductorPass(seen.append, "theirs"))
    with V.set_fake_mode(FakeTensorMode()):
        both(graph)
    assert seen == [graph]
    assert both.uuid() != added_twice().uuid()
