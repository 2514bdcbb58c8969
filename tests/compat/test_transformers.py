"""Tiny random models give eager attention's results on Octile, or an error that names what is missing."""

import copy

import pytest
import torch
from support.machine import DEVICE

import octile

transformers = pytest.importorskip("transformers")

LENGTH = 12
SIZES = {
    "vocab_size": 50,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,  # large enough for a wrong mask to show
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
ENCODERS = {
    "bert": {},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
}
MODELS = ENCODERS | DECODERS
SPANS = {
    "none": None,
    "full": [(0, 12), (0, 12), (0, 12)],
    "right": [(0, 12), (0, 7), (0, 1)],
    "left": [(0, 12), (5, 12), (11, 12)],
    "both": [(2, 9), (0, 0), (6, 7)],
}


@pytest.fixture(autouse=True)
def _registered():
    from octile.compat.transformers import register

    register()
    with torch.no_grad():
        yield


def twins(kind, auto_class=transformers.AutoModel, **options):
    """Return one random model twice: on Octile, and on eager attention."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | options)
    ours, eager = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE).eval()
        for name in ("octile", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def tokens(length=LENGTH):
    return torch.randint(3, 50, (3, length), device=DEVICE)


def padding_mask(padding):
    if SPANS[padding] is None:
        return None
    return torch.tensor([[int(a <= i < b) for i in range(LENGTH)] for a, b in SPANS[padding]], device=DEVICE)


def assert_close(actual, expected, mask=None):
    """Compare the rows of real tokens; what padding's rows hold is not defined."""
    rows = ... if mask is None else mask.bool()
    assert actual.isfinite().all()
    torch.testing.assert_close(actual[rows], expected[rows], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("padding", SPANS)
@pytest.mark.parametrize("kind", MODELS)
def test_forward(kind, padding):
    ids, mask = tokens(), padding_mask(padding)
    with octile.trace() as calls:
        actual, expected = (model(ids, attention_mask=mask).last_hidden_state for model in twins(kind))
    assert_close(actual, expected, mask)
    assert len(calls) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["full", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generate(kind, padding, cache):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ids, mask = tokens(), padding_mask(padding)
    actual, expected = (
        torch.stack(model.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits)
        for model in twins(kind, transformers.AutoModelForCausalLM)
    )
    assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # transformers 5.17 has no other name for it
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right", "both"])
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


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("length", [5, LENGTH])
def test_cross_attention_pads_only_the_keys(padding, length):
    sizes = {"decoder_attention_heads": 4, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.1}
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask(padding), "decoder_input_ids": tokens(length)}
    assert_close(*(model(**inputs).last_hidden_state for model in twins("bart", **sizes)))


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


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "message"),
    [
        ("bert", {}, {"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "attention_mask with holes"),
        ("llama", {}, {"attention_mask": torch.tensor([[0, 1, 0, 1]])}, "attention_mask with holes"),
        ("llama", {}, {"attention_mask": torch.zeros(1, 1, 4, 4)}, "4-D attention_mask"),
        ("llama", {"use_cache": False}, {"position_ids": torch.tensor([[0, 1, 0, 1]])}, "packed_sequence"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
        ("llama", {}, {"output_attentions": torch.tensor(True)}, "output_attentions"),
        ("gemma2", GROUPED, {}, "softcap"),
        ("gpt_oss", GROUPED | {"num_local_experts": 4}, {}, "attention sinks"),
        ("t5", {}, {"decoder_input_ids": torch.tensor([[1]])}, "position_bias"),
        ("llama4_text", GROUPED | {"intermediate_size_mlp": 32, "attention_chunk_size": 2}, {}, "chunked_overlay"),
    ],
)
def test_what_cannot_be_honoured_is_named(kind, options, inputs, message):
    ours, _ = twins(kind, **options)
    with pytest.raises(ValueError, match=message):
        ours(tokens(4)[:1], **{name: value.to(DEVICE) for name, value in inputs.items()})


def test_dropout_is_refused():
    ours, _ = twins("bert")
    with pytest.raises(ValueError, match=r"dropout=0\.1"):
        ours.train()(tokens())


@pytest.mark.parametrize("keyword", ["or_mask_function", "and_mask_function"])
def test_overlays_are_refused(keyword):
    def first_key(batch, head, query, key):
        return key == 0

    config = transformers.MistralConfig(attn_implementation="octile")
    with pytest.raises(ValueError, match=r"the mask pattern \w+_masks"):
        transformers.masking_utils.create_sliding_window_causal_mask(
            config, torch.empty(1, 4, 0), None, None, **{keyword: first_key}
        )
