"""transformers' continuous batching on Octile, against eager attention on one prompt at a time."""

import pytest
import torch
from packaging.version import Version
from support.loaded import new_language_model
from support.machine import thorough_case
from support.tiny_models import FLOAT_ERROR, TEXTS, saved, tokenizer, transformers

from octile import paged_attention
from octile.compat import _transformers_batching
from octile.models import load

STEPS = 9
OPTIONS = {
    "phi3": {},
    "mixtral": {},
    "mistral": {"sliding_window": 6},
    "gpt_oss": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0},
    "deepseek_v3": {"qk_nope_head_dim": 64},
}


def generated(model, prompts, **options):
    """Pages are short and batches small, so that prompts come in chunks, beside other requests' decode steps."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            **{page: 16}, num_blocks=64, max_batch_tokens=16, **options
        ),
        progress_bar=False,
    )
    return [result.generated_tokens for result in results.values()]


def assert_generates_like(eager, model, **options):
    """Rounding may settle a near tie either way, so each token is judged in the context that was generated."""
    prompts = tokenizer()(TEXTS).input_ids
    for prompt, new in zip(prompts, generated(model, prompts, **options), strict=True):
        logits = eager(torch.tensor([prompt + new[:-1]])).logits[0, -STEPS:]
        assert (logits.amax(1) - logits[range(STEPS), new] <= 10 * FLOAT_ERROR * logits.std(1)).all()


@pytest.mark.parametrize(
    "family", ["phi3", "gpt_oss", "mistral", *map(thorough_case, ("mixtral", "gemma2", "deepseek_v3"))]
)
def test_each_request_gets_its_own_tokens(monkeypatch, tmp_path, family):
    if family == "deepseek_v3" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("its paged cache cannot hold keys and values of different sizes")
    calls = []  # its loop has a thread of its own, which `trace` would not see
    monkeypatch.setattr(
        _transformers_batching, "paged_attention", lambda *x, **y: calls.append(1) or paged_attention(*x, **y)
    )
    eager = new_language_model(family, **OPTIONS[family], attn_implementation="eager")
    model = load(saved(eager, tmp_path))
    assert_generates_like(eager, model)
    assert bool(calls) == (family in ("phi3", "mixtral"))
    assert model.config._attn_implementation == "octile"


def test_quantized_layers(tmp_path):
    model = load(saved(new_language_model("phi3"), tmp_path), weights="int4")
    assert_generates_like(lambda ids: model(ids.to(model.device)), model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["phi3", "mixtral", "gpt_oss"])
def test_under_cuda_graphs(tmp_path, family):
    eager = new_language_model(family, **OPTIONS[family], attn_implementation="eager")
    assert_generates_like(eager, load(saved(eager, tmp_path)), use_cuda_graph=True)
