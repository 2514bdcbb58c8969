"""`load`: transformers' own models on Octile's layers."""

import copy
import io

import pytest
import torch
from support.loaded import ROUNDED_ERRORS, assert_equal_in_floats, logits, new_language_model, typical_error
from support.machine import DEVICE, thorough_case
from support.other_formats import assert_same_tensors, edit_tensors, save_packed_file, stored_in
from support.tiny_models import (
    CALIBRATION,
    ERRORS,
    TEXTS,
    add_modules,
    edit_json,
    error,
    new_encoder,
    new_model,
    new_reranker,
    saved,
    tokenizer,
    transformers,
)

from octile import Quantized, Quantized4, trace
from octile.models import Decoder, Encoder, load

OPTIONS = {"gemma3_text": {"sliding_window": 6}, "gpt_oss": {"sliding_window": 6}}


def operations(model):
    with trace() as calls:
        logits(model)
    return {call.name.partition("_")[0] for call in calls}


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "gpt_oss"])
def test_a_float_checkpoint_equals_eager(tmp_path, family):
    eager = new_language_model(family, **OPTIONS.get(family, {}))
    model = load(saved(eager, tmp_path))
    assert (type(model), model.device, model.training) == (type(eager), DEVICE, False)
    assert_equal_in_floats(logits(model), logits(eager))
    assert operations(model) == ({"attention", "moe"} if family == "gpt_oss" else {"attention"})


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("gemma3_text", "int4"),
        ("phi3", "fp8"),
        ("mixtral", "int8"),
        ("gpt_oss", "int4"),
        ("gpt_oss", "mxfp4"),
        thorough_case("deepseek_v3", "mxfp4"),
        thorough_case("gemma4_text", "int8"),
        thorough_case("qwen3_moe", "int4"),
    ],
)
def test_rounded_weights_are_close_and_come_back_bit_for_bit(tmp_path, family, weights):
    eager = new_language_model(family, **OPTIONS.get(family, {}))
    model = load(saved(eager, tmp_path / "float"), weights=weights)
    assert 1e-3 < typical_error(logits(model), logits(eager)) < ROUNDED_ERRORS[weights]
    assert not [name for name, x in model.named_parameters() if x.is_meta or x.ndim == 3]
    model.save_pretrained(tmp_path / "rounded")
    assert torch.equal(logits(load(tmp_path / "rounded", weights=weights)), logits(model))
    with pytest.raises(ValueError, match="is quantized already"):
        load(tmp_path / "rounded", weights="int8" if weights == "fp8" else "fp8")


@pytest.mark.filterwarnings("ignore:other programs load")
@pytest.mark.parametrize(("family", "weights"), [("mixtral", "int4"), ("gpt_oss", "fp8")])
def test_decoder_and_load_save_the_same_checkpoint(tmp_path, family, weights):
    folder = saved(new_language_model(family).bfloat16(), tmp_path / "float")
    load(folder, weights=weights).save_pretrained(tmp_path / "load")
    Decoder.from_pretrained(folder, weights=weights).save_pretrained(tmp_path / "decoder")
    assert_same_tensors(tmp_path / "load", tmp_path / "decoder")


@pytest.fixture
def phi3(tmp_path):
    return saved(new_language_model("phi3", num_hidden_layers=1), tmp_path / "phi3")


def test_layers_hold_codes_and_the_head_floats(phi3):
    for weights, kind in (("int8", Quantized), ("int4", Quantized4)):
        model = load(phi3, weights=weights)
        assert isinstance(model.model.layers[0].mlp.down_proj.weight, kind)
        assert type(model.lm_head) is torch.nn.Linear


def test_generate_and_pipelines(phi3):
    model, words = load(phi3, weights="int4"), tokenizer()
    words.model_input_names = ["input_ids", "attention_mask"]
    ids = words(TEXTS[0], return_tensors="pt").input_ids.to(DEVICE)
    generated = model.generate(ids, max_new_tokens=5, do_sample=False)[0]
    scores = model(generated[None, :-1]).logits[0, -5:].float()
    assert (scores.amax(1) - scores[range(5), generated[-5:]] <= 0.1 * scores.std(1)).all()
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=words)
    (result,) = pipeline(TEXTS[0], max_new_tokens=5, do_sample=False, return_tensors=True, add_special_tokens=True)
    assert result["generated_token_ids"] == generated.tolist()


def test_a_model_can_be_moved_copied_and_restored(tmp_path):
    save_packed_file("gptq-act-order", tmp_path)
    model = load(tmp_path)
    expected, state, file = logits(model), model.state_dict(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model).cpu().to(DEVICE), torch.load(file, weights_only=False)):
        assert torch.equal(logits(other), expected)
    model.load_state_dict(state | {name: 2 * x for name, x in state.items() if name.endswith("down_proj.scales")})
    assert error(logits(model), expected) > 0.05
    model.load_state_dict(state)
    assert torch.equal(logits(model), expected)
    assert model.to("meta").model.layers[0].mlp.down_proj.weight.device.type == "meta"


def test_a_parent_that_reads_a_weight_gets_floats(tmp_path):
    options = {"num_hidden_layers": 1, "time_step_rank": 32, "state_size": 16}
    eager = new_model(transformers.AutoModelForCausalLM, "mamba", **options)
    with pytest.warns(UserWarning, match="leaves .* of the parameters as floats.*Conv1d"):
        model = load(saved(eager, tmp_path), weights="int8")
    assert model.backbone.layers[0].mixer.dt_proj.weight.is_floating_point()
    assert 1e-4 < error(logits(model), logits(eager)) < ERRORS["int8"]


def test_layers_that_the_format_cannot_hold_stay_floats_with_a_warning(tmp_path):
    folder = saved(new_language_model(intermediate_size=72, num_hidden_layers=1), tmp_path / "float")
    with pytest.warns(UserWarning, match="down_proj', because its inputs are no multiple of 32"):
        model = load(folder, weights="int4")
    assert model.config.quantization_config["ignore"] == ["model.layers.0.mlp.down_proj", "lm_head"]


def test_a_model_with_nothing_to_quantize_is_refused(tmp_path):
    transformers.GPT2Config(n_layer=1, architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"would quantize no layer.*Conv1D"):
        load(tmp_path, weights="int8")


def test_the_config_names_the_class_but_an_embedder_has_no_head(tmp_path):
    assert type(load(saved(new_reranker(), tmp_path / "reranker"))).__name__ == "BertForSequenceClassification"
    folder = saved(new_language_model("qwen3", num_hidden_layers=1), tmp_path / "embedder")
    add_modules(folder, ["Transformer", "Pooling"], pooling_mode="lasttoken")
    assert type(load(folder)).__name__ == "Qwen3Model"


def test_a_headless_model_finds_its_quantized_layers(tmp_path):
    folder = saved(new_language_model("mixtral"), tmp_path / "float")
    whole, ids = load(folder, weights="int8"), torch.tensor([[5, 6, 7]], device=DEVICE)
    whole.save_pretrained(tmp_path / "int8")
    add_modules(tmp_path / "int8", ["Transformer", "Pooling"], pooling_mode="lasttoken")
    assert torch.equal(load(tmp_path / "int8")(ids).last_hidden_state, whole.model(ids).last_hidden_state)


def test_a_multimodal_model_whose_names_change_as_it_loads(tmp_path):
    text = new_language_model("gemma3_text", num_hidden_layers=1).config.to_dict()
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    eager = transformers.Gemma3ForConditionalGeneration(config).eval()
    with pytest.warns(UserWarning, match="of the parameters as floats"):
        model = load(saved(eager, tmp_path / "float"), weights="int4")
    assert 1e-3 < typical_error(logits(model), logits(eager)) < ROUNDED_ERRORS["int4"]
    model.save_pretrained(tmp_path / "int4")
    layers = [{name.rpartition(".")[0] for name in stored_in(tmp_path / x)} for x in ("float", "int4")]
    assert layers[0] == layers[1]
    assert torch.equal(logits(load(tmp_path / "int4")), logits(model))


def test_an_encoder_that_is_smoothed_at_run_time(tmp_path):
    encoder = Encoder.from_pretrained(saved(new_encoder(), tmp_path / "float"), weights="int8", calibration=CALIBRATION)
    encoder.save_pretrained(tmp_path / "int8")
    hidden = load(tmp_path / "int8")(**tokenizer()(TEXTS[1], return_tensors="pt").to(DEVICE)).last_hidden_state
    assert error(hidden.mean(1), encoder.encode([TEXTS[1]])) < ERRORS["int8"] / 2


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_missing_or_spoiled_tensor_is_refused_by_name(phi3, weights):
    name = "model.layers.0.mlp.down_proj.weight"
    edit_tensors(phi3, lambda tensors: tensors | {name: tensors[name] / 0})
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        load(phi3, weights=weights)
    edit_tensors(phi3, lambda tensors: {key: x for key, x in tensors.items() if key != name})
    with pytest.raises(ValueError, match=f"has no tensor {name}"):
        load(phi3, weights=weights)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"architectures": ["OwnForCausalLM"]}, {}, "its architecture is OwnForCausalLM"),
        ({"model_type": "own"}, {}, "own"),
        ({}, {"weights": "int3"}, "weights must be"),
        ({}, {"device": "gpu"}, "cannot use the device 'gpu'"),
        (
            {"hidden_act": "mish", "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
            {},
            "mish",
        ),
    ],
)
def test_a_refusal_needs_no_weights(tmp_path, changes, options, message):
    new_language_model("mixtral", num_hidden_layers=1).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **options)


def test_experts_with_an_unknown_gate_keep_their_own_code(tmp_path):
    eager = new_language_model("mixtral", hidden_act="mish", num_hidden_layers=1)
    with pytest.warns(UserWarning, match="MixtralExperts stays on transformers' own code"):
        assert_equal_in_floats(logits(load(saved(eager, tmp_path))), logits(eager))
