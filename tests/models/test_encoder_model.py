"""`Encoder` against transformers."""

import pytest
import torch
from support.tiny_models import (
    CALIBRATION,
    ERRORS,
    FLOAT_ERROR,
    MAX_TOKENS,
    TEXTS,
    add_modules,
    count_characters,
    edit_json,
    error,
    mean_vectors,
    new_decoder,
    new_encoder,
    new_reranker,
    saved,
    texts,
    token_vectors,
    tokenizer,
)

from octile import trace
from octile.models import Encoder


@pytest.fixture(scope="module")
def bert():
    return new_encoder()


@pytest.fixture
def folder(bert, tmp_path):
    return saved(bert, tmp_path)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert"])
def test_families(tmp_path, family):
    model = new_encoder(family)
    embeddings = Encoder.from_pretrained(saved(model, tmp_path)).encode([*TEXTS, ""])
    assert embeddings.dtype == torch.float32
    assert error(embeddings, mean_vectors(model, [*TEXTS, ""])) < FLOAT_ERROR


@pytest.mark.parametrize(("weights", "calibration"), [("int8", None), ("int8", CALIBRATION), ("fp8", None)])
def test_eight_bits(bert, folder, weights, calibration):
    encoder = Encoder.from_pretrained(folder, weights=weights, calibration=calibration)
    with trace() as calls:
        embeddings = encoder.encode(TEXTS)
    assert 1e-3 < error(embeddings, mean_vectors(bert)) < ERRORS[weights]
    assert (
        sum(call.name.startswith("gemm") and {"fp8": "e4m3"}.get(weights, weights) in call.name for call in calls) == 8
    )


def test_calibration_tames_an_outlier(tmp_path):
    model = new_encoder(num_hidden_layers=1)
    model.embeddings.LayerNorm.bias[7] = 100
    for name in ("query", "key", "value"):
        model.encoder.layer[0].attention.self.get_submodule(name).weight[:, 7] /= 100
    model.encoder.layer[0].attention.output.dense.bias[7] -= 100  # so that it does not swamp the result
    plain, calibrated = (
        error(
            Encoder.from_pretrained(saved(model, tmp_path), weights="int8", calibration=calibration).encode(TEXTS),
            mean_vectors(model),
        )
        for calibration in (None, CALIBRATION)
    )
    assert calibrated < plain / 3


@pytest.mark.parametrize("text", [TEXTS[0], ""])
def test_a_single_string_gives_one_vector(folder, text):
    encoder = Encoder.from_pretrained(folder)
    assert torch.equal(encoder.encode(text), encoder.encode([text])[0])


def test_batches_change_nothing(folder):
    encoder = Encoder.from_pretrained(folder)
    assert error(encoder.encode(iter(TEXTS), batch_tokens=25), encoder.encode(TEXTS)) < FLOAT_ERROR
    assert encoder.encode([]).shape == (0, 256)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "cls"}, lambda x: x[0]),
    ],
)
def test_the_models_own_pooling(bert, folder, settings, pool):
    add_modules(folder, ["Transformer", "Pooling"], **settings)
    expected = torch.stack([pool(token_vectors(bert, text)) for text in TEXTS])
    assert error(Encoder.from_pretrained(folder).encode(TEXTS), expected) < FLOAT_ERROR


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("roberta", 3)])
def test_reranking(tmp_path, family, labels):
    model, pairs = new_reranker(family, labels), [(TEXTS[0], TEXTS[1]), ("", "cat"), (TEXTS[3], TEXTS[2])]
    expected = model(**tokenizer()(pairs, padding=True, return_tensors="pt")).logits.squeeze(1)
    encoder = Encoder.from_pretrained(saved(model, tmp_path))
    torch.testing.assert_close(encoder.score(pairs).cpu(), expected, atol=FLOAT_ERROR, rtol=0)
    assert encoder.score([]).shape == (0, *expected.shape[1:])
    with pytest.raises(ValueError, match=r"pairs\[1\] has 3 texts"):
        encoder.score([("a", "b"), ("a", "b", "c")])
    with pytest.raises(TypeError, match=r"pairs\[0\] must be a list of strings"):
        encoder.score(("ab", "cd"))


@pytest.mark.parametrize(("family", "limit"), [("bert", MAX_TOKENS), ("roberta", MAX_TOKENS - 1)])
def test_long_texts_are_cut(tmp_path, family, limit):
    encoder, (long,) = Encoder.from_pretrained(saved(new_encoder(family), tmp_path)), texts(100)
    with pytest.warns(UserWarning, match=f"cutting 1 of 2 texts to the limit of {limit} tokens"):
        cut, short = encoder.encode([long, " ".join(long.split()[: limit - 2])])
    assert error(cut, short) < 1e-3


def test_only_the_start_of_a_huge_text_is_tokenized(monkeypatch, folder):
    encoder, (text,) = Encoder.from_pretrained(folder), texts(MAX_TOKENS - 2)
    expected = encoder.encode(text)
    lengths = count_characters(monkeypatch, encoder.tokenizer)
    with pytest.warns(UserWarning, match="cutting 1 of 1 texts"):
        assert torch.equal(encoder.encode(f"{text} " * 10_000), expected)
    assert sum(lengths) < 100_000


def test_bad_arguments(folder):
    encoder = Encoder.from_pretrained(folder)
    for call, kind, message in (
        (lambda: encoder.encode(3), TypeError, "texts must be a list of strings, not int"),
        (lambda: encoder.encode(["cat", None]), TypeError, r"texts\[1\] must be a string"),
        (lambda: encoder.encode(["\udc80"]), ValueError, r"texts\[0\] is not valid Unicode"),
        (lambda: encoder.encode(["cat"], batch_tokens=0), ValueError, "batch_tokens must be a positive int"),
        (lambda: encoder.score([("a", "b")]), ValueError, "has no head for sequence classification"),
        (lambda: Encoder.from_pretrained(folder, weights="int2"), ValueError, "weights must be 'int8', 'fp8', 'int4'"),
        (lambda: Encoder.from_pretrained(folder, calibration=["cat"]), ValueError, "give weights"),
        (lambda: Encoder.from_pretrained(folder, weights="int8", calibration=[" "]), ValueError, "holds no text"),
        (lambda: Encoder.from_pretrained(folder, device="gpu"), ValueError, "cannot use the device 'gpu'"),
    ):
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"is_decoder": True}, "is_decoder is True"),
        ({"intermediate_size": 128}, r"intermediate.dense.weight has shape \[256, 256\], but config.json implies"),
        ({"num_hidden_layers": 3}, "has no tensor encoder.layer.2"),
    ],
)
def test_configs_are_refused_by_name(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kinds", "pooling", "message"),
    [
        (["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}, "modules.json is 'Dense'"),
        (["Transformer", "Normalize", "Pooling"], {"pooling_mode": "mean"}, "has Transformer, Normalize, Pooling"),
        (["Transformer", "Pooling"], {"pooling_mode_weightedmean_tokens": True}, "pooling mode is 'weightedmean_tok"),
    ],
)
def test_other_poolings_are_refused(folder, kinds, pooling, message):
    add_modules(folder, kinds, **pooling)
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(folder)


@pytest.mark.parametrize(("truncate_dim", "width"), [(128, 128), (999, 256)])
def test_truncate_dim_cuts_the_normalized_vector(bert, folder, truncate_dim, width):
    add_modules(folder, ["Transformer", "Pooling", "Normalize"], pooling_mode="mean")
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=truncate_dim)
    encoder, expected = Encoder.from_pretrained(folder), torch.nn.functional.normalize(mean_vectors(bert))
    assert error(encoder.encode(TEXTS), expected[:, :width]) < FLOAT_ERROR
    assert encoder.encode([]).shape == (0, width)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_seq_length": 9, "do_lower_case": False, "unpad_inputs": True, "model_args": {}, "query_length": 5},
        {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 9}},
        {"max_seq_length": 5, "processing_kwargs": {"text": {"max_length": 9, "truncation": True}}},
        {"processing_kwargs": {"text": {"max_length": 20}, "common": {"max_length": 9}}},
    ],
)
def test_a_saved_limit_on_tokens(folder, settings):
    edit_json(folder / "sentence_bert_config.json", **settings)
    assert Encoder.from_pretrained(folder).max_tokens == 9


def test_settings_in_a_file_named_after_the_family(tmp_path):
    edit_json(saved(new_encoder("roberta"), tmp_path) / "sentence_roberta_config.json", max_seq_length=9)
    assert Encoder.from_pretrained(tmp_path).max_tokens == 9


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim is 0"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name is 'query'"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name is 'token_"),
        ("sentence_bert_config.json", {"max_seq_length": "9"}, "max_seq_length is '9'"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers is 1"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task is 'fill-mask'"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"truncation": False}}}, "truncation is False"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler"),
    ],
)
def test_other_saved_options_are_refused_by_name(folder, file, settings, message):
    add_modules(folder, ["Transformer", "Pooling", "Normalize"], pooling_mode="mean")
    edit_json(folder / file, **settings)
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(folder)


def test_a_decoder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="model_type is 'llama', and Octile supports only 'bert'"):
        Encoder.from_pretrained(saved(new_decoder(), tmp_path))


def test_a_token_outside_the_vocabulary(tmp_path):
    with pytest.raises(ValueError, match="gave token 63, but the model's vocab_size is 32"):
        Encoder.from_pretrained(saved(new_encoder(vocab_size=32), tmp_path)).encode(["w54"])
