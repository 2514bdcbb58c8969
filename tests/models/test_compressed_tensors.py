"""Both directions, against the compressed-tensors package and transformers' loader for it."""

import pytest
import torch
from support.compressed import STATIC_CACHE, save_with_the_package
from support.tiny_models import (
    CALIBRATION,
    ERRORS,
    TEXTS,
    error,
    logits_of,
    mean_vectors,
    new_decoder,
    new_encoder,
    new_reranker,
    our_logits,
    saved,
    tokenizer,
    transformers,
)

from octile.models import Decoder, Encoder

safetensors = pytest.importorskip("safetensors.torch")

SCHEMES = {"W8A8": "int8", "FP8_DYNAMIC": "fp8", "FP8": "fp8", "FP8_BLOCK": "fp8"}


def theirs(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


@pytest.mark.parametrize(
    ("scheme", "options"), [*((scheme, {}) for scheme in SCHEMES), ("FP8_BLOCK", {"num_key_value_heads": 1})]
)
def test_we_load_theirs(tmp_path, scheme, options):
    folder = save_with_the_package(new_decoder(**options), scheme, tmp_path / "theirs")
    decoder, model = Decoder.from_pretrained(folder, device="cpu"), theirs(transformers.AutoModelForCausalLM, folder)
    assert error(our_logits(decoder), logits_of(model)) < ERRORS[SCHEMES[scheme]]

    # The forward pass has expanded their weights. Ours are the same numbers, still in 8 bits.
    for site, projection in decoder._network.projections.items():
        weights = [model.get_submodule(name).weight for name in site.names]
        expected = torch.stack(weights, 1).flatten(0, 1) if site.interleaved else torch.cat(weights)
        assert projection.weight.data.itemsize == 1
        torch.testing.assert_close(projection.weight.dequantize().T, expected, atol=0, rtol=1e-6)
        assert projection.quant.group == (128 if scheme == "FP8_BLOCK" else None)
        assert projection.quant.scale == getattr(model.get_submodule(site.names[0]), "input_scale", None)

    decoder.save_pretrained(tmp_path / "ours")
    before, after = (safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("theirs", "ours"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in before)


def test_we_load_their_encoder(tmp_path):
    folder = save_with_the_package(new_encoder(), "W8A8", tmp_path)
    assert error(Encoder.from_pretrained(folder).encode(TEXTS), mean_vectors(new_encoder())) < ERRORS["int8"]


def test_we_take_their_cache_scales(tmp_path):
    folder = save_with_the_package(new_decoder(), "FP8_DYNAMIC", tmp_path, kv_cache_scheme=STATIC_CACHE)
    static, dynamic = (Decoder.from_pretrained(folder, kv=kv, device="cpu") for kv in (None, "int8"))
    cache = static._network.prefill(static._tokenize(TEXTS)).next_step.caches[1]
    assert (cache.k.dtype, cache.k_scale, cache.v_scale) == (torch.float8_e4m3fn, 0.02, 0.03)
    assert static.perplexity(TEXTS[1], window=32) == pytest.approx(dynamic.perplexity(TEXTS[1], window=32), rel=0.05)


@pytest.mark.parametrize("weights", ["int8", "fp8"])
def test_they_load_our_decoder(tmp_path, weights):
    model = new_decoder(tie_word_embeddings=weights == "int8")
    ours = Decoder.from_pretrained(
        saved(model, tmp_path / "float"), weights=weights, calibration=CALIBRATION, device="cpu"
    )
    ours.save_pretrained(tmp_path / "ours")
    logits = logits_of(theirs(transformers.AutoModelForCausalLM, tmp_path / "ours"))
    assert 1e-3 < error(logits, logits_of(model)) < ERRORS[weights]


def test_they_load_our_reranker(tmp_path):
    model, batch = new_reranker(), tokenizer()([TEXTS[:2], TEXTS[2:]], padding=True, return_tensors="pt")
    Encoder.from_pretrained(saved(model, tmp_path / "float"), weights="int8").save_pretrained(tmp_path / "ours")
    loaded = theirs(transformers.AutoModelForSequenceClassification, tmp_path / "ours")
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits, atol=0.05, rtol=0)


def test_they_refuse_an_encoder_that_is_smoothed_at_run_time(tmp_path):
    source = saved(new_encoder(), tmp_path / "float")
    Encoder.from_pretrained(source, weights="int8", calibration=CALIBRATION).save_pretrained(tmp_path / "ours")
    with pytest.raises(ValueError, match="octile-smoothed-v1"):
        transformers.AutoModel.from_pretrained(tmp_path / "ours")
