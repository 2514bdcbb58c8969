"""Whole engines on layers that quantize only their weights, against the dequantized model in fp32."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compressed import WEIGHT_ONLY, save_weight_only
from support.machine import HAS_GPU
from vllm_plugin.engines import EngineError, isolated
from vllm_plugin.packed import ACT_ORDER, AWQ, GPTQ, save_packed
from vllm_plugin.quantized import COMPILED, FUSED_WEIGHT_ONLY, TWO_RANKS, new_model, prompts, served, weight_only_error

from octile.checkpoints.gptq import gptq_scheme
from octile.compat.vllm.weight_only import _check_layer

pytestmark = pytest.mark.skipif(HAS_GPU, reason="these are for the reference; see test_linear_gpu.py")

TEXTS = prompts(3, 10)
OURS, FLOATS = "OctileWeightOnlyLinearMethod", "UnquantizedLinearMethod"


def new_half(**options):
    return new_model(**options).half()


def run(folder, dtype="float16", **options):
    return isolated(served, folder, TEXTS, dtype=dtype, **options)


def checked(folder, dtype="float16", **options):
    result = run(folder, dtype, **options)
    assert weight_only_error(result, folder, TEXTS, dtype) < 1.5
    return result


def layers_in_floats(result):
    assert set(result.methods.values()) <= {OURS, FLOATS}
    return {name.removeprefix("model.layers.") for name, method in result.methods.items() if method == FLOATS}


@pytest.fixture
def mixed(tmp_path):
    """A compressed-tensors checkpoint with a scheme for each layer, biases, and an ignored layer."""
    model = new_half(num_hidden_layers=len(WEIGHT_ONLY), attention_bias=True, mlp_bias=True)
    groups = {rf"re:.*\.{index}\..*_proj": weights for index, weights in enumerate(WEIGHT_ONLY.values())}
    return save_weight_only(model, groups, tmp_path, ignored=["model.layers.1.self_attn.o_proj"])


def test_compressed_tensors_under_the_compiler(mixed):
    result, layers = checked(mixed, **COMPILED), len(WEIGHT_ONLY)
    assert layers_in_floats(result) == {"1.self_attn.o_proj"}
    assert result.operators == {"weight_only": 3 * layers - 1, "weight_only_swiglu": layers}


def test_compressed_tensors_on_two_ranks(mixed):
    assert layers_in_floats(checked(mixed, **TWO_RANKS)) == {"1.self_attn.o_proj"}


def test_awq_is_held_once_at_its_packed_size(tmp_path):
    description = AWQ | {"modules_to_not_convert": ["down_proj"]}
    save_packed(new_half(attention_bias=True), description, tmp_path, lambda name: None if "down" in name else {})
    result = checked(tmp_path, "bfloat16")
    assert layers_in_floats(result) == {"0.mlp.down_proj", "1.mlp.down_proj"}
    assert result.operators == {"weight_only": 6}
    values = 2 * 768 * 256  # each group of 128 has a 16-bit scale, and a byte for its zero point
    assert result.layer_bytes["model.layers.0.mlp.gate_up_proj"] == values // 2 + 3 * values // 128


def test_awq_that_the_checkpoint_has_fused_on_two_ranks(tmp_path):
    save_packed(new_half(family="phi3", head_dim=64), AWQ | {"group_size": 32}, tmp_path)
    assert not layers_in_floats(checked(tmp_path, **TWO_RANKS))


def test_gptq_with_a_rule_for_each_layer_on_two_ranks(tmp_path):
    changes = [{}, {"sym": False, "group_size": -1}, {"sym": False, "group_size": 32}, {"bits": 8}]
    rules = {r"-:.*\.0\.mlp\.(gate|up)_proj": {}} | {rf"+:.*\.{i}\..*": each for i, each in enumerate(changes)}

    def overrides(name):
        return None if name.endswith(("0.mlp.gate_proj", "0.mlp.up_proj")) else changes[int(name.split(".")[2])]

    description = GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": rules}
    save_packed(new_half(num_hidden_layers=len(changes)), description, tmp_path, overrides)
    assert layers_in_floats(checked(tmp_path, **TWO_RANKS)) == {"0.mlp.gate_up_proj"}


def test_act_order_under_the_compiler_and_from_its_cache(tmp_path):
    folder = save_packed(new_half(), ACT_ORDER, tmp_path / "model")
    variables = {"TORCHDYNAMO_DISABLE": "0", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    for is_cached in (False, True):
        result = checked(folder, "bfloat16", compiled=True, variables=variables)
        assert result.operators == FUSED_WEIGHT_ONLY
        assert (result.compiled_graphs == 0) == is_cached


def test_dummy_weights(tmp_path):
    result = run(save_packed(new_half(), ACT_ORDER, tmp_path), load_format="dummy")
    assert result.log_probabilities.isfinite().all()
    assert result.operators == {"weight_only": 8}


# --- Refusals that need a layer's sizes or tensors. test_linear_choice.py has those of the config.


@pytest.mark.parametrize(
    ("description", "changes", "message"),
    [
        (GPTQ, {"params_dtype": torch.float32}, "down has int4 weights, which need --dtype float16 or bfloat16"),
        (GPTQ, {"input_size_per_partition": 192}, r"down\.scales covers 128 columns.* tensor parallelism, has 192"),
        (ACT_ORDER, {"input_size_per_partition": 192}, "down is in act-order .* only without tensor parallelism"),
    ],
)
def test_a_layer_is_refused(description, changes, message):
    layer = {"prefix": "down", "params_dtype": torch.float16, "logical_widths": [256], "input_size": 384}
    with pytest.raises(ValueError, match=message):
        _check_layer(gptq_scheme(description, "down"), SimpleNamespace(**layer | changes))


def without(name):
    def save(folder):
        tensors = load_file(file := save_packed(new_half(), ACT_ORDER, folder) / "model.safetensors")
        save_file({key: tensor for key, tensor in tensors.items() if not key.endswith(name)}, file)

    return save


def with_two_orders(folder):
    save_packed(new_half(), ACT_ORDER, folder, lambda name: {"seed": int("k_proj" in name)})


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (without("1.self_attn.v_proj.qzeros"), r"lacks qzeros for all or part of model\.layers\.1\.self_attn\.qkv"),
        (with_two_orders, r"fused in model\.layers\.0\.self_attn\.qkv_proj differ in g_idx"),
    ],
    ids=["missing", "two orders"],
)
def test_tensors_are_refused(tmp_path, save, message):
    save(tmp_path)
    with pytest.raises(EngineError, match=message):
        run(tmp_path)
