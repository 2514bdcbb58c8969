"""Tiny random models give eager attention's results on Octile, or an error that names what is missing."""

from itertools import product

import pytest
import torch
from support.machine import DEVICE
from tiny_models import DECODERS, LENGTH, MODELS, SPANS, assert_close, padding_mask, tokens, transformers, twins

import octile
from octile.compat.transformers import register

T5 = {"d_kv": 32, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
GENERATION = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}


@pytest.mark.parametrize("padding", SPANS)
@pytest.mark.parametrize("kind", MODELS)
def test_forward(kind, padding):
    ids, mask = tokens(), padding_mask(padding)
    with octile.trace() as calls:
        actual, expected = (model(ids, attention_mask=mask).last_hidden_state for model in twins(kind))
    assert_close(actual, expected, mask)
    assert len(calls) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "padding"), [*product(DECODERS, ["full", "left"]), ("llama", "right")])
def test_generate(kind, padding, cache):
    ids, mask = tokens(), padding_mask(padding)
    actual, expected = (
        torch.stack(model.generate(ids, attention_mask=mask, cache_implementation=cache, **GENERATION).logits)
        for model in twins(kind, transformers.AutoModelForCausalLM)
    )
    assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # transformers 5.17 has no other name for it
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_prefill_in_chunks(kind, padding, static):
    ours, eager = twins(kind)
    ids, mask = tokens(), padding_mask(padding)
    cache = transformers.StaticCache(ours.config, 20) if static else transformers.DynamicCache(config=ours.config)
    chunks = [
        ours(ids[:, a:b], None if mask is None else mask[:, :b], past_key_values=cache).last_hidden_state
        for a, b in ((0, 3), (3, 8), (8, 9), (9, 12))
    ]
    assert_close(torch.cat(chunks, dim=1), eager(ids, attention_mask=mask).last_hidden_state, mask)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_lone_text_that_is_padded_all_the_same(kind):
    ours, eager = twins(kind)
    ids, cache = tokens()[:1], transformers.DynamicCache(config=ours.config)
    mask = torch.ones_like(ids).index_fill(1, torch.tensor([0, 1, LENGTH - 3], device=DEVICE), 0)
    ours(ids[:, :-1], mask[:, :-1], None, cache)
    step = ours(ids[:, -1:], mask, None, cache).last_hidden_state
    assert_close(step, eager(ids, attention_mask=mask).last_hidden_state[:, -1:])


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("length", [5, LENGTH])
def test_cross_attention_pads_only_the_keys(padding, length):
    sizes = {"decoder_attention_heads": 4, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.1}
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask(padding), "decoder_input_ids": tokens(length)}
    assert_close(*(model(**inputs).last_hidden_state for model in twins("bart", **sizes)))


def test_padded_positions_that_see_a_token_are_as_in_eager_attention():
    ids, mask = tokens(), padding_mask("right")
    assert_close(*(model(ids, mask).last_hidden_state for model in twins("llama")))


def test_decoder_made_bidirectional():
    ids, mask = tokens(), padding_mask("right")
    assert_close(*(model(ids, mask).last_hidden_state for model in twins("llama", is_causal=False)), mask)


def test_layers_that_get_no_mask():
    pixels = torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_close(
        *(model(pixels).last_hidden_state for model in twins("siglip_vision_model", image_size=8, patch_size=2))
    )


@pytest.mark.parametrize(
    ("module_causal", "options", "expected"),
    [
        (True, {}, [0, 0.5, 1, 1.5]),
        (True, {"is_causal": False}, [1.5, 1.5, 1.5, 1.5]),
        (True, {"sliding_window": 2}, [0, 0.5, 1.5, 2.5]),
        (False, {"sliding_window": 2}, [0.5, 1, 2, 2.5]),
    ],
)
def test_keywords_decide_without_a_mask(module_causal, options, expected):
    register()
    module = torch.nn.Module()
    module.is_causal = module_causal
    v = torch.arange(4.0)[:, None].expand(1, 1, 4, 32)  # equal scores give the mean of the visible positions
    out, _ = transformers.AttentionInterface()["octile"](module, v * 0, v, v, None, **options)
    assert out[0, :, 0, 0].tolist() == pytest.approx(expected)


def test_autocast():
    ids = tokens()
    with torch.autocast(DEVICE.type, torch.float16):
        actual, expected = (model(ids).last_hidden_state for model in twins("llama"))
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("padding", ["none", "right", "holes"])
def test_t5(padding):
    models = twins("t5", transformers.AutoModelForSeq2SeqLM, **T5)
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask(padding)}
    decoder = {"decoder_input_ids": tokens(), "decoder_attention_mask": padding_mask(padding)}
    with octile.trace() as calls:
        assert_close(*(model(**inputs, **decoder).logits for model in models), padding_mask(padding))
    assert len(calls) == 6
    for cache in ("dynamic", "static"):
        results = (model.generate(**inputs, cache_implementation=cache, **GENERATION) for model in models)
        assert_close(*(torch.stack(result.logits) for result in results))


def test_dropout_follows_the_models_mode():
    ours, _ = twins("bert", hidden_dropout_prob=0.0)
    ids = tokens()
    assert torch.equal(ours(ids).last_hidden_state, ours(ids).last_hidden_state)
    assert not torch.equal(ours.train()(ids).last_hidden_state, ours(ids).last_hidden_state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"block_indices": torch.zeros(1)}, "sparse attention"),
        ({"indices": torch.zeros(1, 3, 2, dtype=torch.int32)}, "`indices` of shape"),
        ({"sinks": torch.zeros(1, 2, 4, 1)}, "a sink for each query"),
        ({"attention_mask": torch.ones(1, 4)}, "not 4-D"),
        ({"cu_seq_lens_q": torch.tensor([0, 4])}, "cu_seq_lens_k"),
    ],
)
def test_what_cannot_be_honoured_is_named(options, message):
    register()
    with pytest.raises(ValueError, match=message):
        transformers.AttentionInterface()["octile"](torch.nn.Module(), *torch.randn(3, 1, 2, 4, 8), **options)


@pytest.mark.parametrize("heads", [(), (2,)], ids=["shared", "by head"])
@pytest.mark.parametrize("additive", [False, True])
def test_indices_hide_keys_that_the_mask_shows(heads, additive):
    register()
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    indices = torch.randint(-1, 6, (1, *heads, 4, 3)).index_fill(-1, torch.tensor(0), 0)
    causal = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    mask = torch.where(causal, 0, torch.finfo().min) if additive else causal
    out, _ = transformers.AttentionInterface()["octile"](torch.nn.Module(), q, k, v, mask, indices=indices)
    visible = causal & (indices[..., None] == torch.arange(4)).any(-2).view(1, -1, 4, 4)
    expected = (q @ k.mT * 8**-0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_causal_layer_that_is_given_no_mask_is_refused():
    layer = twins("llama")[0].layers[0].self_attn
    with pytest.raises(ValueError, match="causal LlamaAttention that is given no mask"):
        transformers.AttentionInterface()["octile"](layer, *torch.randn(3, 1, 2, 4, 8), None)


def test_window_keyword_alone_hides_nothing_in_transformers_own_layers():
    """DiffusionGemma's decoder passes one, and its eager attention and SDPA both ignore it."""
    layer, qkv = twins("bert")[0].encoder.layer[0].attention.self, torch.randn(3, 1, 2, 4, 8)
    attend = transformers.AttentionInterface()["octile"]
    assert torch.equal(attend(layer, *qkv, None, sliding_window=2)[0], attend(layer, *qkv, None)[0])
