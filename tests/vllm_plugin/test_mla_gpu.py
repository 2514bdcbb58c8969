"""Tiny DeepSeek models on a GPU, under CUDA graphs. In each engine, a kernel that start-up did not load raises.

The engines of all the chosen tests start together, as in test_gpu.py. Run this file without xdist.
"""

import shutil

import pytest
from support.machine import needs_hopper
from vllm_plugin import latent, tiny
from vllm_plugin.test_gpu import COMPILED, on, with_graphs

pytestmark = pytest.mark.gpu
GRAPHS = with_graphs("FULL_DECODE_ONLY")


def error_of(answers, folder, **options):
    error = latent.log_prob_error(answers, folder, **options)
    print(f"Error in a log-probability: {error:.4f}")
    return error


@on(latent.answers, "deepseek", dtype="bfloat16", **COMPILED, **latent.SEVERAL_TURNS)
def test_dense_under_the_compiler(results, deepseek):
    ((answers, paths),) = results
    assert error_of(answers, deepseek) < tiny.BF16_ERROR
    assert paths >= {"decode", "fresh", "gathered", "merged", "mixed"}


@on(latent.answers, "deepseek_v2", kv_cache_dtype="fp8", drafts=3, **GRAPHS)
def test_speculative_decoding_over_an_fp8_cache(results, deepseek_v2):
    ((answers, paths),) = results
    assert error_of(answers, deepseek_v2) < latent.FP8_ERROR
    assert "accepted drafts" in paths


@on(latent.answers, "deepseek", scattered=True, kv_cache_dtype="fp8_ds_mla", **GRAPHS, **latent.SEVERAL_TURNS)
def test_sparse_over_rows_of_656_bytes(results, deepseek):
    ((answers, paths),) = results
    assert error_of(answers, deepseek, scattered=True) < latent.FP8_ERROR
    assert paths >= {"decode", "long and absorbed", "fresh"}


@pytest.fixture(scope="module")
def deepseek_v32(deepseek, tmp_path_factory):
    return latent.add_indexers(shutil.copytree(deepseek, tmp_path_factory.mktemp("deepseek_v32"), dirs_exist_ok=True))


def with_the_indexer(backend):
    """vLLM's indexer needs pages of 64, and compiles DeepGEMM's kernels with nvcc."""
    options = {"attention_backend": backend, "block_size": 64, "variables": {"VLLM_DEEP_GEMM_WARMUP": "skip"}}
    return latent.answers, "deepseek_v32", {"forced": True, **options, **GRAPHS}


@needs_hopper
@pytest.mark.parametrize("engines", [[with_the_indexer("CUSTOM"), with_the_indexer(None)]], ids=["deepseek_v32"])
def test_vllms_indexer_gives_what_it_does_in_stock_vllm(results, deepseek):
    (ours, paths), (stock, _) = results
    distance = (ours.log_probs - stock.log_probs).abs().mean((1, 2)).max().item()
    print(f"Distance from stock vLLM: {distance:.4f}")
    assert distance < min(2 * tiny.BF16_ERROR, error_of(stock, deepseek) / 2)  # the latter attends to every key
    assert "long and absorbed" in paths
