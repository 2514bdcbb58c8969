"""Whole engines of tiny DeepSeek models on the CPU, against transformers. Prefix caching and chunked prefill are on."""

import pytest
from support.machine import HAS_GPU
from vllm_plugin import latent, quantized, tiny
from vllm_plugin.engines import isolated
from vllm_plugin.mixtures import GLM
from vllm_plugin.test_attention import FLOAT_ERROR

pytestmark = pytest.mark.skipif(HAS_GPU, reason="test_mla_gpu.py covers the same on a GPU")


def test_dense(deepseek):
    answers, paths = isolated(latent.answers, deepseek, **latent.SEVERAL_TURNS)
    assert latent.log_prob_error(answers, deepseek) < FLOAT_ERROR
    assert paths == {"decode", "fresh", "gathered", "merged", "mixed"}


def test_speculative_decoding(deepseek_v2):
    answers, paths = isolated(latent.answers, deepseek_v2, drafts=3)
    assert latent.log_prob_error(answers, deepseek_v2) < FLOAT_ERROR
    assert "accepted drafts" in paths


def test_two_ranks(deepseek):
    answers, _ = isolated(latent.answers, deepseek, **quantized.TWO_RANKS)
    assert latent.log_prob_error(answers, deepseek) < FLOAT_ERROR


def test_fp8_cache(deepseek_v2):
    answers, _ = isolated(latent.answers, deepseek_v2, kv_cache_dtype="fp8")
    assert FLOAT_ERROR < latent.log_prob_error(answers, deepseek_v2) < latent.FP8_ERROR


def test_sparse(deepseek):
    answers, paths = isolated(latent.answers, deepseek, scattered=True, **latent.SEVERAL_TURNS)
    assert latent.log_prob_error(answers, deepseek, scattered=True) < FLOAT_ERROR
    assert latent.log_prob_error(answers, deepseek) > 4 * tiny.BF16_ERROR
    assert paths >= {"decode", "long and absorbed", "fresh", "mixed"}


def test_sparse_over_rows_of_656_bytes(tmp_path):
    latent.save_deepseek(tmp_path, **latent.REAL_SIZES)
    answers, _ = isolated(latent.answers, tmp_path, scattered=True, dtype="bfloat16", kv_cache_dtype="fp8_ds_mla")
    assert latent.log_prob_error(answers, tmp_path, scattered=True) < latent.FP8_ERROR


def test_with_linear_layers_and_experts_in_blocks_under_the_compiler(tmp_path):
    model = GLM | latent.REAL_SIZES | {"family": "deepseek_v3", "q_lora_rank": 128, "head_dim": 64}
    model |= {"num_key_value_heads": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    texts = quantized.prompts(*[1, 2] * 6, 20)
    folder = quantized.save_fp8(tmp_path, blocks=True, ignored=quantized.ROUTERS, **model)
    result = isolated(quantized.served, folder, texts, **quantized.COMPILED)
    quantized.check_in_fp32(result, quantized.expected(folder, texts))
    assert result.methods["model.layers.0.self_attn.kv_b_proj"] == "UnquantizedLinearMethod"
