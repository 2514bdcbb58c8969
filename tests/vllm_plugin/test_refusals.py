"""What the attention back end cannot do is refused while the engine starts, with the reason."""

from types import SimpleNamespace

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm_plugin.engines import EngineError, engine, isolated

from octile.compat.vllm import backend, refusals


def reasons(monkeypatch, capability=(9, 0), context_ranks=1, model=None, **asked):
    """Ask as vLLM's CUDA platform does."""
    model = {"is_encoder_decoder": False, "is_diffusion": False, "rswa_window": None} | (model or {})
    parallel = SimpleNamespace(decode_context_parallel_size=context_ranks)
    config = SimpleNamespace(model_config=SimpleNamespace(**model), parallel_config=parallel)
    monkeypatch.setattr(backend, "get_current_vllm_config", lambda: config)
    asked = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._replace(**asked)._asdict()
    return "; ".join(
        backend.OctileBackend.validate_configuration(device_capability=DeviceCapability(*capability), **asked)
    )


def test_what_is_supported_has_no_reason_against_it(monkeypatch):
    features = dict.fromkeys(("has_sink", "has_sliding_window", "use_non_causal", "use_per_head_quant_scales"), True)
    assert not reasons(monkeypatch, kv_cache_dtype="fp8", block_size=64, **features)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_kv_connector": True}, "KV connector"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_pcp": True}, "PCP"),
        ({"context_ranks": 2}, "context parallelism"),
        ({"attn_type": "encoder_decoder"}, "attention type"),
        ({"model": {"is_encoder_decoder": True}}, "cross attention"),
        ({"model": {"is_diffusion": True}}, "diffusion"),
        ({"model": {"rswa_window": 128}}, "R-SWA"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "the model's dtype"),
        ({"head_size": 100}, "head_size"),
        ({"head_size": 576}, "head_size"),
        ({"block_size": 8}, "block_size"),
        ({"capability": (7, 5)}, "compute capability"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configuration(asked, reason, monkeypatch):
    assert reason in reasons(monkeypatch, **asked)


def test_options_of_a_layer():
    refusals.check_layer_options({"dual_chunk_attention_config": None, "chunk_lookback": -1})
    with pytest.raises(NotImplementedError, match=r"options: dual_chunk_attention_config$"):
        refusals.check_layer_options({"dual_chunk_attention_config": {"chunk_size": 8}, "chunk_lookback": -1})


def test_unequal_heads():
    with pytest.raises(NotImplementedError, match="192 in K and 128 in V"):
        refusals.check_head_sizes(SimpleNamespace(layer_name="layers.0", head_size=192, head_size_v=128))


def test_an_engine_does_not_start(llama):
    with pytest.raises(EngineError, match="kv_cache_dtype not supported"):
        isolated(engine, llama, skip_tokenizer_init=True, max_model_len=64, kv_cache_dtype="int4_per_token_head")
