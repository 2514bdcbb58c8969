"""Whole engines on Octile's experts, against transformers' model with the checkpoint's weights dequantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compressed import WEIGHT_ONLY, save_weight_only
from support.machine import HAS_GPU
from support.tiny_models import new_decoder, saved
from vllm_plugin.engines import EngineError, isolated
from vllm_plugin.mixtures import EXPERTS, GLM, QWEN2, QWEN3, WIDTH, new_gpt_oss, save_mxfp4
from vllm_plugin.packed import AWQ, GPTQ, save_packed
from vllm_plugin.quantized import (
    COMPILED,
    E4M3,
    ROUTERS,
    SIZES,
    TWO_RANKS,
    check_in_fp32,
    edit_description,
    expected,
    median_error,
    new_model,
    one_scheme_for_each_layer,
    prompts,
    save_compressed,
    save_fp8,
    served,
    transformers_own,
)

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the bounds are for the reference; see test_experts_gpu.py")

TEXTS = prompts(*[1, 2] * 6, 10)  # a code that rounds the other way moves all later positions, so most are short
EXPERT_PARALLEL = TWO_RANKS | {"enable_expert_parallel": True}
FLOATS, EIGHT_BITS, PACKED = "OctileFloatExpertsMethod", "OctileExpertsMethod", "OctileWeightOnlyExpertsMethod"
FIRST = "model.layers.0.mlp.experts.routed_experts"
VALUES = EXPERTS * 3 * WIDTH * 256  # in one layer's experts


def run(folder, **options):
    return isolated(served, folder, TEXTS, **options)


def methods(result):
    return [method for name, method in result.methods.items() if name.endswith("routed_experts")]


def matrices_of(layer):
    return [
        f"model.layers.{layer}.mlp.experts.{e}.{name}_proj" for e in range(EXPERTS) for name in ("gate", "up", "down")
    ]


# --- Floats.


@pytest.mark.parametrize(
    ("family", "options"),
    [(QWEN3, EXPERT_PARALLEL), (QWEN2, COMPILED), (GLM, TWO_RANKS)],
    ids=["expert parallel", "shared and compiled", "grouped routing on two ranks"],
)
def test_floats_equal_transformers(tmp_path, family, options):
    result = run(saved(new_decoder(**SIZES | family), tmp_path), quantization="octile_16bit", **options)
    torch.testing.assert_close(result.log_probabilities, transformers_own(tmp_path, TEXTS), atol=1e-4, rtol=0)
    assert methods(result) == [FLOATS] * 2
    assert set(result.methods.values()) == {FLOATS, "UnquantizedLinearMethod"}


def test_gpt_oss_in_bf16(tmp_path):
    result = run(saved(new_gpt_oss(), tmp_path), quantization="octile_16bit", dtype="bfloat16")
    assert median_error(result, tmp_path, TEXTS, "bfloat16") < 1.5
    assert result.operators == {"experts": 2}


# --- 8-bit weights and inputs.


@pytest.fixture
def mixed(tmp_path):
    """A compressed-tensors checkpoint with a scheme for each layer, and a last layer whose experts are ignored."""
    groups = one_scheme_for_each_layer() | {"FP8_DYNAMIC": [r"re:.*\.layers\.[15]\..*_proj"]}
    return save_compressed(tmp_path, groups, matrices_of(5), num_hidden_layers=6, **QWEN3)


@pytest.mark.parametrize("options", [COMPILED, TWO_RANKS, EXPERT_PARALLEL], ids=["compiled", "cut", "expert parallel"])
def test_compressed_tensors(mixed, options):
    result, ranks = run(mixed, **options), options.get("tensor_parallel_size", 1)
    check_in_fp32(result, expected(mixed, TEXTS, ranks=ranks))
    assert methods(result) == [*[EIGHT_BITS] * 5, FLOATS]
    assert VALUES < ranks * result.layer_bytes[FIRST] < 1.03 * VALUES


def test_block_fp8_with_a_shared_expert_and_an_ignored_layer(tmp_path):
    save_fp8(tmp_path, blocks=True, ignored=[*ROUTERS, *matrices_of(1)], **QWEN2)
    check_in_fp32(result := run(tmp_path), expected(tmp_path, TEXTS))
    assert methods(result) == [EIGHT_BITS, FLOATS]


def test_static_scales_give_way_to_the_largest(tmp_path):
    tensors = load_file(file := save_fp8(tmp_path, static=True, ignored=ROUTERS, **QWEN3) / "model.safetensors")
    for layer in matrices_of(0):
        tensors[f"{layer}.input_scale"] *= (0.3 if "down" in layer else 1) * (1.3 if ".experts.2." in layer else 1)
    save_file(tensors, file)
    check_in_fp32(run(tmp_path), expected(tmp_path, TEXTS))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [("octile", E4M3, EXPERT_PARALLEL), ("octile_int8", torch.int8, {})],
    ids=["fp8", "int8"],
)
def test_quantizing_at_load(tmp_path, name, dtype, options):
    result = run(saved(new_model(**QWEN3), tmp_path), quantization=name, **options)
    ranks = options.get("tensor_parallel_size", 1)
    check_in_fp32(result, expected(tmp_path, TEXTS, at_load=dtype, ranks=ranks, cuts_experts=False))
    assert methods(result) == ["OctileAtLoadExpertsMethod"] * 2
    assert VALUES < ranks * result.layer_bytes[FIRST] < 1.03 * VALUES


def test_gpt_oss_is_quantized_at_load_with_its_biases(tmp_path):
    result = run(saved(new_gpt_oss(), tmp_path), quantization="octile_int8")
    assert (result.log_probabilities - transformers_own(tmp_path, TEXTS)).abs().median() < 0.03
    assert methods(result) == ["OctileAtLoadExpertsMethod"] * 2


# --- Quantized weights under 16-bit inputs.


def checked(folder, dtype="float16", **options):
    result = run(folder, dtype=dtype, **options)
    assert median_error(result, folder / "floats", TEXTS, dtype) < 1.5
    return result


@pytest.mark.parametrize("options", [COMPILED, TWO_RANKS], ids=["compiled", "cut"])
def test_compressed_tensors_under_16_bit_inputs(tmp_path, options):
    groups = {rf"re:.*\.layers\.{index}\..*_proj": weights for index, weights in enumerate(WEIGHT_ONLY.values())}
    save_weight_only(new_model(num_hidden_layers=len(groups), **QWEN3).half(), groups, tmp_path)
    assert methods(checked(tmp_path, **options)) == [PACKED] * len(groups)


def test_the_target_linear_matches_experts(tmp_path):
    save_weight_only(new_model(**QWEN3).half(), {"Linear": WEIGHT_ONLY["int4"]}, tmp_path)
    assert methods(checked(edit_description(tmp_path, ignore=["lm_head", *ROUTERS]))) == [PACKED] * 2


def test_awq_is_held_once_at_its_packed_size(tmp_path):
    result = checked(save_packed(new_model(**QWEN3).half(), AWQ, tmp_path), **EXPERT_PARALLEL)
    assert methods(result) == [PACKED] * 2
    assert 2 * result.layer_bytes[FIRST] == VALUES // 2 + 3 * VALUES // 128  # with a scale and a zero point per group


@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_with_a_rule_for_each_layer_on_two_ranks(tmp_path, symmetric):
    changes = [{}, {"group_size": -1}, None]
    rules = {r"+:.*\.layers\.1\..*": changes[1], r"-:.*\.layers\.2\..*": {}}
    description = GPTQ | {"sym": symmetric, "checkpoint_format": "gptq_v2", "dynamic": rules}
    model = new_model(num_hidden_layers=3, **QWEN3).half()
    save_packed(model, description, tmp_path, lambda name: changes[int(name.split(".")[2])])
    assert methods(checked(tmp_path, **TWO_RANKS)) == [PACKED, PACKED, FLOATS]


@pytest.mark.parametrize(
    ("options", "width"),
    [(COMPILED, 160), (TWO_RANKS, 96), (EXPERT_PARALLEL, 80)],
    ids=["compiled", "cut", "expert parallel"],
)
def test_gpt_oss_in_mxfp4(tmp_path, options, width):
    result = checked(save_mxfp4(new_gpt_oss(), tmp_path), "bfloat16", **options)
    assert methods(result) == ["OctileGptOssExpertsMethod"] * 2
    values = EXPERTS * 3 * width * 256
    assert 0 < result.layer_bytes[FIRST] - (values // 2 + values // 32) < 5000  # the rest is the biases


# --- Tensors that are not there.


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda folder: saved(new_model(**QWEN3), folder), id="at load"),
        pytest.param(lambda folder: save_packed(new_model(**QWEN3).half(), GPTQ, folder), id="GPTQ"),
    ],
)
def test_dummy_weights(tmp_path, save):
    result = run(save(tmp_path), load_format="dummy", dtype="float16")
    assert result.log_probabilities.isfinite().all()
    assert result.operators["experts"] == 2


@pytest.mark.parametrize(
    ("save", "name", "message"),
    [
        (lambda folder: saved(new_model(**QWEN3), folder), "up_proj.weight", "w13_weight"),
        (lambda folder: save_fp8(folder, ignored=ROUTERS, **QWEN3), "up_proj.weight_scale", "w13_weight_scale"),
        (lambda folder: save_packed(new_model(**QWEN3).half(), AWQ, folder), "down_proj.qzeros", "w2_qzeros"),
    ],
    ids=["at load", "fp8", "AWQ"],
)
def test_a_missing_tensor_is_refused(tmp_path, save, name, message):
    tensors = load_file(file := save(tmp_path) / "model.safetensors")
    del tensors[f"model.layers.1.mlp.experts.2.{name}"]
    save_file(tensors, file)
    with pytest.raises(EngineError, match=rf"lacks {message} for all or part of model\.layers\.1\.mlp\.experts"):
        run(tmp_path, dtype="float16")


def test_codes_are_not_taken_for_floats(tmp_path):
    edit_description(save_fp8(tmp_path, ignored=ROUTERS, **QWEN3), ignored_layers=[*ROUTERS, *matrices_of(1)])
    with pytest.raises(EngineError, match=r"leaves model\.layers\.1\.mlp\.experts in floats, but .*float8_e4m3fn"):
        run(tmp_path)
