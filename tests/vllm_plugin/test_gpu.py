"""Whole engines on a GPU. In each, a kernel that start-up did not load raises.

An engine takes a minute to start, so those of all the chosen tests start together. Run this file without xdist.
"""

import pytest
from support.machine import needs_hopper
from vllm_plugin import tiny

pytestmark = pytest.mark.gpu
SIZES = {"cudagraph_capture_sizes": [4, 8, 32, 128]}  # the largest pads the second turn, which is a mixed step
COMPILED = {"compilation_config": SIZES}  # vLLM's default: Inductor, whole graphs for decode, piecewise for the rest
MARGIN = 1.25  # each distance is a mean of rounding errors, so two equally good back ends differ by chance


def with_graphs(mode):
    return {"compilation_config": {"mode": 0, "cudagraph_mode": mode, **SIZES}, "dtype": "bfloat16"}


def forced(backend, dtype, cache="auto"):
    options = {"attention_backend": backend, "dtype": dtype, "kv_cache_dtype": cache}
    return tiny.llama_answers, "llama", {"forced": True, **options, **COMPILED}


def against_flash_attention(dtype, cache):
    engines = [forced("CUSTOM", dtype, cache), forced("TRITON_ATTN", dtype, cache), forced("FLASH_ATTN", dtype)]
    return pytest.param(engines, id=f"{dtype}-{cache}")


def on(function, model, **options):
    return pytest.mark.parametrize("engines", [[(function, model, options)]], ids=[model])


@needs_hopper
@pytest.mark.parametrize(
    "engines",
    [
        against_flash_attention("bfloat16", "auto"),
        against_flash_attention("float16", "auto"),
        against_flash_attention("bfloat16", "fp8"),
        against_flash_attention("bfloat16", "int8_per_token_head"),
        against_flash_attention("bfloat16", "fp8_per_token_head"),
    ],
)
def test_as_close_to_flash_attention_3_as_the_triton_back_end(results):
    octile, triton, flash = results
    assert octile.tokens == triton.tokens == flash.tokens
    ours, theirs = ((each.log_probs - flash.log_probs).abs().mean().item() for each in (octile, triton))
    print(f"Distance from FlashAttention-3: Octile {ours:.4f}, Triton {theirs:.4f}")
    assert ours <= MARGIN * theirs


@on(tiny.llama_answers, "llama", layers=tiny.OPTIONS, **with_graphs("FULL"))
def test_window_sinks_soft_cap_and_alibi_with_mixed_steps_in_whole_graphs(results, llama):
    assert tiny.log_prob_error(results[0], llama, tiny.OPTIONS) < tiny.BF16_ERROR


@on(tiny.llama_answers, "llama", dtype="bfloat16", **tiny.ALL_IN_8_BITS, **COMPILED)
def test_with_8_bit_linear_layers(results, llama):
    assert tiny.log_prob_error(results[0], llama) < tiny.INT8_ERROR


@on(tiny.speculated_answers, "llama", **with_graphs("FULL_DECODE_ONLY"))
def test_speculative_decoding(results, llama):
    ((answers, accepted),) = results
    assert tiny.log_prob_error(answers, llama) < tiny.BF16_ERROR
    assert accepted >= 2 * len(answers.tokens)


@on(tiny.bert_embeddings, "bert", dtype="bfloat16", **COMPILED)
def test_encoder_only(results, bert):
    assert tiny.embedding_error(results[0], bert) < tiny.BF16_ERROR / 2
