"""What the attention back end cannot do is refused while the engine starts, with the reason."""

from types import SimpleNamespace

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm_plugin.engines import EngineError, engine, isolated
from vllm_plugin.latent import REAL_SIZES

from octile.compat.vllm import backend, mla, refusals

MLA = {"use_mla": True, "head_size": 576}


def reasons(monkeypatch, capability=(9, 0), context_ranks=1, model=None, lora=None, prefill=None, **asked):
    """Ask as vLLM's CUDA platform does."""
    model = {"is_encoder_decoder": False, "is_diffusion": False, "rswa_window": None} | (model or {})
    parallel = SimpleNamespace(decode_context_parallel_size=context_ranks)
    config = SimpleNamespace(model_config=SimpleNamespace(**model), parallel_config=parallel, lora_config=lora)
    config.attention_config = SimpleNamespace(mla_prefill_backend=prefill)
    monkeypatch.setattr(backend, "get_current_vllm_config", lambda: config)
    asked = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._replace(**asked)._asdict()
    return "; ".join(backend.Chooser.validate_configuration(device_capability=DeviceCapability(*capability), **asked))


def test_what_is_supported_has_no_reason_against_it(monkeypatch):
    features = dict.fromkeys(("has_sink", "has_sliding_window", "use_non_causal", "use_per_head_quant_scales"), True)
    assert not reasons(monkeypatch, kv_cache_dtype="fp8", block_size=64, **features)


def test_each_kind_of_layer_in_one_process_gets_its_own_class(monkeypatch):
    kinds = {"OctileMlaBackend": MLA, "OctileSparseMlaBackend": MLA | {"use_sparse": True}, "OctileBackend": {}}
    for name, asked in kinds.items():
        assert not reasons(monkeypatch, **asked)
        assert backend.Chooser.full_cls_name() == (backend.__name__, name)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (MLA | {"lora": object()}, "LoRA"),
        (MLA | {"prefill": "FLASH_ATTN"}, "mla_prefill_backend"),
        (MLA | {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        (MLA | {"kv_cache_dtype": "fp8_ds_mla", "dtype": torch.float16}, "in bfloat16"),
        (MLA | {"context_ranks": 2}, "context parallelism"),
        (MLA | {"use_pcp": True}, "PCP"),
        (MLA | {"use_non_causal": True}, "non-causal"),
        (MLA | {"has_sliding_window": True}, "sliding window"),
        (MLA | {"use_kv_connector": True}, "KV connector"),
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


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kv_lora_rank": 1024}, "1024 latent values"),
        ({"qk_rope_head_dim": 192}, "192 for RoPE"),
        ({"kv_cache_dtype": "fp8_ds_mla", "kv_lora_rank": 256}, r"this model has \(256, 64\)"),
        ({"sinks": torch.zeros(16)}, "options: sinks$"),
        ({"kv_sharing_target_layer_name": "layers.0"}, "options: kv_sharing"),
    ],
)
def test_sizes_and_options_of_mla(changes, reason):
    with pytest.raises(NotImplementedError, match=reason):
        mla.OctileMla(
            **{"num_heads": 16, "head_size": 576, "scale": 1, "kv_cache_dtype": "auto"} | REAL_SIZES | changes
        )


def test_an_mla_layer_of_another_class_or_that_is_not_causal():
    with pytest.raises(NotImplementedError, match="own class of attention layer, SimpleNamespace"):
        refusals.check_latent_layer(SimpleNamespace())
    with pytest.raises(NotImplementedError, match="causal, and draft is not"):
        refusals.check_latent_layer(
            type("MLAAttention", (), {"layer_name": "draft", "non_causal_multi_token_decode": True})()
        )


def test_an_engine_does_not_start(llama):
    with pytest.raises(EngineError, match="kv_cache_dtype not supported"):
        isolated(engine, llama, skip_tokenizer_init=True, max_model_len=64, kv_cache_dtype="int4_per_token_head")
