"""Whole engines on the CPU, in fp32, against transformers. Prefix caching and chunked prefill are on."""

import pytest
from support.machine import HAS_GPU
from vllm_plugin import tiny
from vllm_plugin.engines import isolated

pytestmark = pytest.mark.skipif(HAS_GPU, reason="test_gpu.py covers the same on a GPU")
FLOAT_ERROR = 1e-4


def test_window_sinks_soft_cap_and_alibi(llama):
    answers = isolated(tiny.llama_answers, llama, layers=tiny.OPTIONS)
    assert tiny.log_prob_error(answers, llama, tiny.OPTIONS) < FLOAT_ERROR
    for option in set().union(*tiny.OPTIONS):  # each matters by more than the GPU's test tolerates
        assert tiny.log_prob_error(answers, llama, [layer - {option} for layer in tiny.OPTIONS]) > 4 * tiny.BF16_ERROR


@pytest.mark.parametrize(("cache", "most"), [("fp8", 0.1), ("fp8_per_token_head", 0.1), ("int8_per_token_head", 0.02)])
def test_8_bit_cache(llama, cache, most):
    answers = isolated(tiny.llama_answers, llama, kv_cache_dtype=cache)
    assert FLOAT_ERROR < tiny.log_prob_error(answers, llama) < most


def test_with_8_bit_linear_layers(llama):
    answers = isolated(tiny.llama_answers, llama, dtype="bfloat16", **tiny.ALL_IN_8_BITS)
    assert tiny.log_prob_error(answers, llama) < tiny.INT8_ERROR


def test_speculative_decoding(llama):
    answers, accepted = isolated(tiny.speculated_answers, llama)
    assert tiny.log_prob_error(answers, llama) < FLOAT_ERROR
    assert accepted >= len(answers.tokens) * tiny.NEW_TOKENS / 2


def test_encoder_only(bert):
    assert tiny.embedding_error(isolated(tiny.bert_embeddings, bert), bert) < FLOAT_ERROR
