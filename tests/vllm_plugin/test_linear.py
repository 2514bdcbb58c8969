"""Whole engines on Octile's linear layers, against dequantized weights and rounded inputs in plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compressed import STATIC_CACHE
from support.machine import HAS_GPU
from support.tiny_models import CALIBRATION, saved
from vllm_plugin.engines import EngineError, isolated
from vllm_plugin.quantized import (
    E4M3,
    FUSED,
    TWO_RANKS,
    add_cache_scales,
    check_in_fp32,
    edit_description,
    expected,
    new_model,
    one_scheme_for_each_layer,
    prompts,
    save_compressed,
    save_fp8,
    served,
)

from octile.models import Decoder

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the bounds are for fp32 on the reference; see test_linear_gpu.py")

TEXTS = prompts(*range(3, 11))
OURS, AT_LOAD, FLOATS = "OctileLinearMethod", "OctileAtLoadLinearMethod", "UnquantizedLinearMethod"


@pytest.fixture
def mixed(tmp_path):
    """A compressed-tensors checkpoint with every scheme, and an ignored layer."""
    ignored = ["model.layers.1.self_attn.o_proj"]
    return save_compressed(tmp_path, one_scheme_for_each_layer(), ignored, num_hidden_layers=5)


def run(folder, variables=None, **options):
    return isolated(served, folder, TEXTS, variables=variables, **options)


def check(result, folder, **options):
    check_in_fp32(result, expected(folder, TEXTS, **options))


def test_compressed_tensors(mixed):
    check(result := run(mixed), mixed)
    assert {name for name, method in result.methods.items() if method != OURS} == {"model.layers.1.self_attn.o_proj"}
    assert result.operators == {"quantize": 19, "gemm": 19}


@pytest.mark.parametrize(
    "options", [{}, {"static": True, "attention_bias": True}, {"blocks": True, "intermediate_size": 384}]
)
def test_fp8_checkpoints(tmp_path, options):
    ignored = [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up")]
    check(result := run(save_fp8(tmp_path, ignored=ignored, **options)), tmp_path)
    assert result.methods.pop("model.layers.1.mlp.gate_up_proj") == FLOATS
    assert set(result.methods.values()) == {OURS}


def test_matrices_that_the_checkpoint_has_fused(tmp_path):
    check(run(save_fp8(tmp_path, family="phi3", head_dim=64)), tmp_path)


def test_a_checkpoint_that_octile_wrote(tmp_path):
    floats = saved(new_model(), tmp_path / "floats")
    Decoder.from_pretrained(floats, weights="int8", calibration=CALIBRATION, device="cpu").save_pretrained(
        tmp_path / "8"
    )
    check(run(tmp_path / "8"), tmp_path / "8")


@pytest.mark.parametrize(("name", "dtype"), [("octile", E4M3), ("octile_int8", torch.int8)])
def test_quantizing_at_load(tmp_path, name, dtype):
    check(result := run(saved(new_model(attention_bias=True), tmp_path), quantization=name), tmp_path, at_load=dtype)
    assert set(result.methods.values()) == {AT_LOAD}


def test_dummy_weights_are_quantized_too(tmp_path):
    result = run(saved(new_model(), tmp_path), load_format="dummy")
    assert result.log_probabilities.isfinite().all()
    assert result.operators == {"quantize": 8, "gemm": 8}


@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8"])
def test_the_caches_scales_are_loaded(tmp_path, layout):
    if layout == "fp8":
        folder, options = save_fp8(tmp_path), {"kv_cache_dtype": "fp8"}
    else:
        folder, options = edit_description(save_compressed(tmp_path, "FP8_DYNAMIC"), kv_cache_scheme=STATIC_CACHE), {}
    add_cache_scales(folder, k_scale=0.02, v_scale=0.03)
    result = run(folder, **options)
    assert result.cache_scales == [pytest.approx((0.02, 0.03))] * 2
    assert 1e-3 < (result.log_probabilities - expected(tmp_path, TEXTS)).abs().mean() < 0.1


def test_two_ranks(mixed):
    check(run(mixed, **TWO_RANKS), mixed, ranks=2)


def test_two_ranks_quantize_at_load(tmp_path):
    folder = saved(new_model(attention_bias=True), tmp_path)
    check(run(folder, **TWO_RANKS), folder, at_load=E4M3, ranks=2)


# --- Under vLLM's compiler.


def compiled(folder, cache=None, **options):
    caching = {"VLLM_CACHE_ROOT": str(cache)} if cache else {"VLLM_DISABLE_COMPILE_CACHE": "1"}
    return run(folder, {"TORCHDYNAMO_DISABLE": "0"} | caching, compiled=True, **options)


def test_every_scheme_is_fused(mixed):
    check(result := compiled(mixed), mixed)
    # Inductor quantizes after the embedding's norm, after the ignored layer, and after SwiGLU over blocks.
    assert result.operators == {"norm_quantize": 8, "quantize": 4, "gemm_swiglu_quantize": 4, "gemm": 15}


def test_bf16_is_fused_too(tmp_path):
    result = compiled(folder := saved(new_model().bfloat16(), tmp_path), dtype="bfloat16")
    exact, rounded = (expected(folder, TEXTS, at_load=E4M3, round_inputs=each) for each in (False, True))
    assert (result.log_probabilities - exact).std() < 1.15 * (rounded - exact).std()
    assert result.operators == FUSED


def test_the_compile_cache_tells_formats_apart(tmp_path):
    folder = saved(new_model(), tmp_path)
    for name, dtype, is_cached in [("octile", E4M3, False), ("octile_int8", torch.int8, False), ("octile", E4M3, True)]:
        check(result := compiled(folder, folder / "cache", quantization=name), folder, at_load=dtype)
        assert result.operators == FUSED
        assert (result.compiled_graphs == 0) == is_cached


def test_inductor_quantizes_after_other_norms_and_gates(tmp_path):
    folder = saved(new_model("gemma", tie_word_embeddings=True), tmp_path)
    check(result := compiled(folder), folder, at_load=E4M3)
    assert result.operators == {"quantize": 2, "gemm": 8}


def test_an_interleaved_layer_is_right_where_swiglu_is_not_fused(tmp_path):
    folder = save_fp8(tmp_path, ignored=["model.layers.0.mlp.down_proj"])
    check(result := compiled(folder), folder)
    assert result.operators["gemm_swiglu_quantize"] == 1


# --- Refusals.


def test_a_missing_scale_is_refused(tmp_path):
    tensors = load_file(file := save_fp8(tmp_path) / "model.safetensors")
    del tensors["model.layers.1.self_attn.v_proj.weight_scale"]
    save_file(tensors, file)
    with pytest.raises(
        EngineError, match=r"lacks weight_scale for all or part of model\.layers\.1\.self_attn\.qkv_proj"
    ):
        run(tmp_path)


def test_a_block_that_is_cut_is_refused(tmp_path):
    with pytest.raises(EngineError, match=r"gate_up_proj has scales in blocks of 128, .* a part of 192 rows"):
        run(save_fp8(tmp_path, blocks=True, intermediate_size=192))
