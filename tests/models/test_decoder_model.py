"""`Decoder` against transformers."""

import math

import pytest
import torch
from support.tiny_models import (
    CALIBRATION,
    ERRORS,
    FLOAT_ERROR,
    MAX_TOKENS,
    TEXTS,
    count_characters,
    edit_json,
    error,
    logits_of,
    new_decoder,
    new_tokens,
    our_logits,
    saved,
    texts,
    tokenizer,
)

from octile import trace
from octile.models import Decoder, _language_model, _tokens

LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA_3}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
}


def model_and_folder(name, tmp_path):
    family, options = MODELS[name]
    model = new_decoder(family, **options)
    return model, saved(model, tmp_path)


def load(folder, **options):
    """transformers gives some families their own kind of tokenizer, whatever the folder's files say."""
    decoder = Decoder.from_pretrained(folder, **options)
    side, decoder.tokenizer = decoder.tokenizer.truncation_side, tokenizer()
    decoder.tokenizer.truncation_side = side
    return decoder


@pytest.fixture(scope="module")
def llama():
    return new_decoder()


@pytest.fixture
def folder(llama, tmp_path):
    return saved(llama, tmp_path)


def assert_decodes_like(model, decoder, tolerance, steps=9):
    """Rounding may settle a near tie either way, so each of our tokens is judged in the context that we made."""
    prompts = decoder._tokenize(TEXTS)
    for prompt, new in zip(prompts, new_tokens(decoder, prompts, steps), strict=True):
        logits = model(torch.tensor([prompt.ids + new[:-1]])).logits[0, -steps:]
        shortfall = logits.amax(1) - logits[range(steps), new]
        assert (shortfall <= 3 * tolerance * logits.std(1)).all()


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode(tmp_path, name):
    model, folder = model_and_folder(name, tmp_path)
    decoder = load(folder)
    assert error(our_logits(decoder), logits_of(model)) < FLOAT_ERROR
    assert_decodes_like(model, decoder, FLOAT_ERROR)


@pytest.mark.parametrize(("bits", "calibration"), [("int8", CALIBRATION), ("fp8", None)])
def test_eight_bit_weights_and_cache(llama, folder, bits, calibration):
    decoder = load(folder, weights=bits, kv=bits, calibration=calibration)
    assert 1e-3 < error(our_logits(decoder), logits_of(llama)) < ERRORS[bits]
    assert decoder._network.prefill(decoder._tokenize(TEXTS)).next_step.caches[0].k.itemsize == 1
    assert_decodes_like(llama, decoder, ERRORS[bits])


def test_calibration_tames_an_outlier_at_every_gemm(tmp_path):
    """Each pair of edits leaves the model's function as it was."""
    model = new_decoder(num_hidden_layers=1, attention_bias=True, mlp_bias=True)
    layer = model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    for source, readers, columns in (
        (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj), [7]),
        (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj), [7]),
        (attention.v_proj, (attention.o_proj,), [7, 64 + 7]),
        (mlp.up_proj, (mlp.down_proj,), [7]),
    ):
        for parameter in source.parameters():
            parameter[7] *= 200
        for reader in readers:
            reader.weight[:, columns] /= 200
    plain, calibrated = (
        error(
            our_logits(load(saved(model, tmp_path), weights="int8", calibration=calibration, device="cpu")),
            logits_of(model),
        )
        for calibration in (None, CALIBRATION)
    )
    assert calibrated < ERRORS["int8"] < plain / 3


def test_perplexity(llama, folder):
    (text,) = texts(70)
    windows = tokenizer()(text, return_tensors="pt").input_ids.split(32, dim=1)
    losses = [llama(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in windows]
    plain = load(folder)
    assert plain.perplexity(text, window=32) == pytest.approx(math.exp(sum(losses) / 69), rel=FLOAT_ERROR)
    assert plain.perplexity(text, window=32, windows=1) == pytest.approx(math.exp(losses[0] / 31), rel=FLOAT_ERROR)
    assert 0 < abs(load(folder, kv="int8").perplexity(text, window=32) / plain.perplexity(text, window=32) - 1) < 0.02


def test_a_few_windows_tokenize_only_the_start(monkeypatch, folder):
    decoder, (text,) = load(folder), texts(100)
    expected = decoder.perplexity(text, window=32, windows=2)
    lengths = count_characters(monkeypatch, decoder.tokenizer)
    assert decoder.perplexity(f"{text} " * 5_000, window=32, windows=2) == expected
    assert sum(lengths) < 100_000


@pytest.mark.parametrize("gap", [" ", " " * 40])
def test_a_prefix_has_the_whole_texts_tokens_wherever_it_is_cut(monkeypatch, gap):
    monkeypatch.setattr(_tokens, "_SHORTEST_PREFIX", 1)
    words, text = tokenizer(), texts(150)[0].replace(" ", gap)
    whole = words(text).input_ids
    for count in range(1, 160):
        assert words(_tokens.prefix_for(words, text, count)).input_ids[:count] == whole[:count]


def test_generation_stops_at_the_end_token(llama, folder):
    free = load(folder, device="cpu")
    (ids,) = new_tokens(free, free._tokenize(TEXTS[:1]), 12)
    stop = next(index for index in range(2, 12) if ids[index] not in ids[:index])
    edit_json(folder / "generation_config.json", eos_token_id=[ids[stop], 1])
    with trace() as calls:
        (text,) = load(folder, device="cpu").generate(TEXTS[:1], max_new_tokens=12)
    assert text == " " + tokenizer().decode(ids[:stop], skip_special_tokens=True)
    assert sum(call.name.startswith("gemm") for call in calls) == 9 * (stop + 1)


def spoil_logits(monkeypatch, decoder, step, value):
    """One logit of the first prompt is `value` at that step. The device counts steps, so a graph's replays do too."""
    logits_of_hidden, steps = decoder._network._logits, torch.zeros((), dtype=torch.int32, device=decoder.device)

    def spoiled(hidden):
        logits = logits_of_hidden(hidden)
        logits[0, 5] = logits[0, 5].where(steps != step, value)
        steps.add_(1)
        return logits

    monkeypatch.setattr(decoder._network, "_logits", spoiled)


@pytest.mark.parametrize(("step", "value", "temperature"), [(0, math.nan, 0), (5, math.inf, 0), (11, math.nan, 0.7)])
def test_logits_that_are_not_finite_raise(monkeypatch, folder, step, value, temperature):
    decoder = load(folder)
    decoder._stops = []
    spoil_logits(monkeypatch, decoder, step, value)
    with pytest.raises(ValueError, match="a NaN or an infinity in the model's logits"):
        decoder.generate(TEXTS[:2], max_new_tokens=12, temperature=temperature)


def test_logits_after_a_sequences_end_do_not_matter(monkeypatch, folder):
    decoder = load(folder)
    decoder._stops = new_tokens(decoder, decoder._tokenize(TEXTS), 1)[0]
    expected = decoder.generate(TEXTS, max_new_tokens=6)
    assert max(len(text.split()) for text in expected) > 2
    spoil_logits(monkeypatch, decoder, 2, math.nan)
    assert decoder.generate(TEXTS, max_new_tokens=6) == expected


def test_batches_change_nothing(folder):
    decoder = load(folder, device="cpu")
    assert decoder.generate(TEXTS, max_new_tokens=3, batch_tokens=30) == decoder.generate(TEXTS, max_new_tokens=3)
    assert decoder.generate([], max_new_tokens=3) == []


@pytest.mark.parametrize("prompt", [TEXTS[0], ""])
def test_a_single_string_gives_a_single_string(folder, prompt):
    decoder = load(folder)
    assert [decoder.generate(prompt, max_new_tokens=3)] == decoder.generate([prompt], max_new_tokens=3)


def test_a_chat_template_brings_its_own_special_tokens(folder):
    decoder = load(folder, device="cpu")
    decoder.tokenizer.chat_template = "[CLS] the {{ messages[0].content }}{{ ' [SEP]' if add_generation_prompt }}"
    assert decoder.generate(["cat"], max_new_tokens=4, chat=True) == decoder.generate(["the cat"], max_new_tokens=4)


def test_an_empty_prompt_starts_from_the_end_of_a_text(folder):
    edit_json(folder / "generation_config.json", eos_token_id=3)
    decoder = load(folder, device="cpu")
    decoder.tokenizer.chat_template = "{{ messages[0].content }}"
    empty, spelled = decoder.generate(["", "[SEP]"], max_new_tokens=4, chat=True)
    assert empty == spelled != ""


def test_a_long_prompt_keeps_its_end(folder):
    decoder, (long,) = load(folder, device="cpu"), texts(100)
    with pytest.warns(UserWarning, match=f"cutting 1 of 2 texts to the limit of {MAX_TOKENS - 4} tokens"):
        cut, short = decoder.generate([long, " ".join(long.split()[-(MAX_TOKENS - 6) :])], max_new_tokens=4)
    assert cut == short


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, "int8", "fp8"])
def test_decode_is_replayed_from_a_graph(monkeypatch, folder, bits):
    decoder = load(folder, weights=bits, kv=bits)
    with trace() as calls:
        replayed = decoder.generate(TEXTS, max_new_tokens=14)
    assert sum(call.name.startswith("gemm") for call in calls) == 9 * 3  # prefill, the first step and the capture
    monkeypatch.setattr(_language_model, "Repeated", lambda step, device: step)
    assert replayed == decoder.generate(TEXTS, max_new_tokens=14)


@pytest.mark.gpu
def test_each_replay_draws_afresh(folder):
    rows = new_tokens(load(folder), [_tokens.Tokens([2])] * 4, 40, temperature=1e3)
    assert all(len(set(row)) > 15 for row in rows)


def test_bad_arguments(folder):
    decoder = load(folder)
    for call, kind, message in (
        (lambda: decoder.generate(None), TypeError, "prompts must be a list of strings"),
        (lambda: decoder.generate(["cat"], max_new_tokens=0), ValueError, "max_new_tokens must be a positive int"),
        (lambda: decoder.generate(["cat"], max_new_tokens=46), ValueError, "leaves a prompt no room in 48"),
        (lambda: decoder.generate(["cat"], temperature=-1), ValueError, "temperature must be finite and at least 0"),
        (lambda: decoder.generate(["cat"], max_new_tokens=1, chat=True), ValueError, "has no chat template"),
        (lambda: decoder.perplexity("cat"), ValueError, "window is 512, but must be from 2 to the model's limit of 48"),
        (lambda: load(folder, kv="int4"), ValueError, "kv must be 'int8' or 'fp8'"),
    ):
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architecture is LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is 'bitsandbytes'"),
    ],
)
def test_configs_are_refused_by_name(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=message):
        load(folder)
