"""`Decoder`'s mixtures of experts and latent attention against transformers, and its 4-bit weights."""

import pytest
import torch
from support.loaded import (
    MIXTURES,
    ROUNDED_ERRORS,
    assert_equal_in_floats,
    logits,
    new_language_model,
    typical_error,
)
from support.machine import thorough_case
from support.other_formats import edit_tensors, stored_in
from support.tiny_models import CALIBRATION, TEXTS, edit_json, new_tokens, saved, texts, tokenizer

from octile import trace
from octile.models import Decoder, _language_model

YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
MODELS = {
    "mixtral": ("mixtral", {"sliding_window": 6}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe with a dense layer": ("qwen3_moe", {"mlp_only_layers": [0], "attention_bias": True}),
    "gpt_oss": ("gpt_oss", {"sliding_window": 6, "initializer_range": 0.1}),
    "deepseek_v3": (
        "deepseek_v3",
        {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3 with plain queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
}


def decoded_logits(decoder, ids, prompt_length):
    """The logits of the tokens after a prompt, from a decode step for each."""
    network = decoder._network
    step = network.prefill([_language_model.Tokens(ids[:prompt_length])], room=len(ids)).next_step
    rows = []
    for token in torch.tensor(ids[prompt_length:], device=decoder.device):
        rows.append(network._logits(network._hidden(token[None], step)))
        step.advance()
    return torch.cat(rows).cpu()


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode_equal_transformers(tmp_path, name):
    family, options = MODELS[name]
    model = new_language_model(family, **options)
    decoder = Decoder.from_pretrained(saved(model, tmp_path))
    assert_equal_in_floats(logits(decoder), logits(model))
    ids = tokenizer()(TEXTS[3]).input_ids
    assert_equal_in_floats(decoded_logits(decoder, ids, 9), model(torch.tensor([ids])).logits[0, 9:])


def test_experts_that_are_stored_as_stacks(tmp_path):
    model = new_language_model("qwen3_moe")
    folder = saved(model, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored_in(folder)
    assert_equal_in_floats(logits(Decoder.from_pretrained(folder)), logits(model))


QUICK = {"llama": "int4", "mixtral": "mxfp4", "qwen3_moe": "fp8", "gpt_oss": "int4", "deepseek_v3": "int8"}
ROUNDINGS = [
    (pytest.param if weights == quick else thorough_case)(family, weights)
    for family, quick in QUICK.items()
    for weights in ("int8", "fp8", "int4", "mxfp4")
]


@pytest.mark.filterwarnings("ignore:other programs load")
@pytest.mark.parametrize(("family", "weights"), ROUNDINGS)
def test_rounded_weights_are_close_and_come_back_bit_for_bit(tmp_path, family, weights):
    model = new_language_model(family)
    calibration = CALIBRATION if weights == "int8" else None
    decoder = Decoder.from_pretrained(saved(model, tmp_path / "float"), weights=weights, calibration=calibration)
    assert 1e-3 < typical_error(logits(decoder), logits(model)) < ROUNDED_ERRORS[weights]
    decoder.save_pretrained(tmp_path / "rounded")
    assert torch.equal(logits(Decoder.from_pretrained(tmp_path / "rounded", weights=weights)), logits(decoder))
    large = {name for name, x in stored_in(tmp_path / "rounded").items() if x.itemsize > 1 and x.is_floating_point()}
    assert not [name for name in large if "expert" in name and name.endswith(("weight", "_proj"))]


@pytest.mark.parametrize(("width", "group"), [(256, 128), (192, 64), (160, 32)])
def test_int4_takes_the_largest_group_that_fits(tmp_path, width, group):
    decoder = Decoder.from_pretrained(saved(new_language_model(intermediate_size=width), tmp_path), weights="int4")
    assert {projection.weight.group for projection in decoder._network.projections.values()} == {group}


def test_gpt_oss_is_saved_in_its_own_mxfp4(tmp_path):
    decoder = Decoder.from_pretrained(saved(new_language_model("gpt_oss"), tmp_path / "float"), weights="mxfp4")
    decoder.save_pretrained(tmp_path / "mxfp4")
    codes = {name.split(".", 3)[3] for name, x in stored_in(tmp_path / "mxfp4").items() if x.dtype == torch.uint8}
    assert codes == {f"mlp.experts.{x}_proj_{part}" for x in ("gate_up", "down") for part in ("blocks", "scales")}


def test_saving_gpt_oss_in_another_format_warns(tmp_path):
    folder = saved(new_language_model("gpt_oss", num_hidden_layers=1), tmp_path / "float")
    with pytest.warns(UserWarning, match="other programs load a quantized gpt-oss only if"):
        Decoder.from_pretrained(folder, weights="int8").save_pretrained(tmp_path / "int8")


@pytest.mark.parametrize("kv", ["int8", "fp8"])
def test_a_latent_cache_in_8_bits(tmp_path, kv):
    folder, (text,) = saved(new_language_model("deepseek_v3", first_k_dense_replace=2), tmp_path), texts(30)
    plain, coded = Decoder.from_pretrained(folder), Decoder.from_pretrained(folder, kv=kv)
    plain.tokenizer = coded.tokenizer = tokenizer()
    assert coded._network.prefill(coded._tokenize(TEXTS)).next_step.caches[0].kv.itemsize == 1
    assert 0 < abs(coded.perplexity(text, window=32) / plain.perplexity(text, window=32) - 1) < 0.03


def test_deepseeks_layer_for_drafts_is_passed_over(tmp_path):
    model = new_language_model("deepseek_v3")
    edit_tensors(saved(model, tmp_path), lambda tensors: tensors | {"model.layers.2.enorm.weight": torch.ones(256)})
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_equal_in_floats(logits(Decoder.from_pretrained(tmp_path)), logits(model))
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"the checkpoint also has model\.layers\.2"):
        Decoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, {}, "num_experts_per_tok is 5"),
        ("mixtral", {"num_local_experts": 2_000}, {}, "num_local_experts is 2000"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, {}, "decoder_sparse_step is 0"),
        ("qwen3_moe", {"moe_intermediate_size": 48}, {"weights": "int4"}, "down_proj has 48 inputs"),
        ("gpt_oss", {"swiglu_limit": -1.0}, {}, "swiglu_limit is -1.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, {}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"n_group": 4}, {}, "n_group is 4"),
        ("deepseek_v3", {"num_experts_per_tok": 3}, {}, "num_experts_per_tok is 3"),
        ("deepseek_v3", {"kv_lora_rank": 1_024}, {}, "kv_lora_rank is 1024"),
        ("llama", {}, {"weights": "int4", "calibration": ["cat"]}, "calibration serves only .* 8 bits"),
    ],
)
def test_a_refusal_needs_no_weights(tmp_path, family, changes, options, message):
    new_language_model(family, num_hidden_layers=1).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(tmp_path, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "fp8", "int4", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", *MIXTURES])
def test_decode_is_replayed_from_a_graph(monkeypatch, tmp_path, family, weights):
    decoder = Decoder.from_pretrained(saved(new_language_model(family), tmp_path), weights=weights)
    prompts, sampling = [_language_model.Tokens([2, 7, 9]), _language_model.Tokens([2])], {"seed": 1, "top_p": 0.9}
    with trace() as calls:
        replayed = new_tokens(decoder, prompts, 14, temperature=1.0, top_k=20, **sampling)
    assert sum(call.name.startswith("write") for call in calls) == 2 * 3  # prefill, one step and the capture
    monkeypatch.setattr(_language_model, "Repeated", lambda step, device: step)
    assert replayed == new_tokens(decoder, prompts, 14, temperature=1.0, top_k=20, **sampling)
