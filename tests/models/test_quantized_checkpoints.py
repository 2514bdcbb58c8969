"""Each format as its own library writes and dequantizes it, in `Decoder` and in `load`."""

import json

import pytest
import torch
from support.compressed import STATIC_CACHE, WEIGHT_ONLY, save_weight_only, save_with_the_package
from support.loaded import LOADERS, WEIGHT_ONLY_ERROR, logits, new_language_model, typical_error
from support.machine import thorough_case
from support.other_formats import (
    FP8,
    PACKED,
    assert_same_tensors,
    edit_tensors,
    in_transformers,
    save_fp8,
    save_gpt_oss,
    save_packed_file,
)
from support.tiny_models import ERRORS, edit_json, error, saved

from octile import Quantized4
from octile.checkpoints.awq import awq_scheme
from octile.checkpoints.weight_only import pack
from octile.models import Decoder, load

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
each_loader = pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)


def assert_saves_what_it_read(model, folder):
    model.save_pretrained(folder / "again")
    assert_same_tensors(folder / "again", folder)
    before, after = (json.loads((x / "config.json").read_text()) for x in (folder, folder / "again"))
    assert after["quantization_config"] == before["quantization_config"]


def assert_holds_the_weights_of(model, floats, tolerance=1e-6):
    """Each linear layer and expert of `load` is the same numbers, still in codes."""
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "_matrices")}
    assert layers
    for name, layer in layers.items():
        theirs = floats.get_submodule(name)
        expected = [theirs.weight] if len(layer._matrices) == 1 else [theirs.gate_up_proj, theirs.down_proj]
        for matrix, weight in zip(layer._matrices, expected, strict=True):
            weight = weight.mT if getattr(theirs, "is_transposed", False) else weight
            weight = weight if matrix.input_order is None else weight[:, matrix.input_order.cpu()]
            torch.testing.assert_close(matrix.weight.dequantize().cpu(), weight, atol=0, rtol=tolerance)


@each_loader
@pytest.mark.parametrize("name", PACKED)
def test_awq_and_gptq(tmp_path, name, loader):
    floats = save_packed_file(name, tmp_path)
    model = loader(tmp_path)
    assert error(logits(model), logits(floats)) < WEIGHT_ONLY_ERROR
    if loader is load:
        assert_holds_the_weights_of(model, floats, 2**-10)  # they dequantize to fp16
    assert_saves_what_it_read(model, tmp_path)


@each_loader
def test_compressed_tensors_with_a_weight_only_scheme_for_each_layer(tmp_path, loader):
    groups = {rf"re:.*\.{index}\..*_proj": weights for index, weights in enumerate(WEIGHT_ONLY.values())}
    sizes = {"num_hidden_layers": len(groups), "hidden_size": 128, "intermediate_size": 128, "attention_bias": True}
    save_weight_only(new_language_model(**sizes), groups, tmp_path, ignored=["model.layers.1.self_attn.o_proj"])
    model, floats = loader(tmp_path), in_transformers(tmp_path / "floats")
    assert error(logits(model), logits(floats)) < 2 * WEIGHT_ONLY_ERROR
    if loader is load:
        assert_holds_the_weights_of(model, floats, 2**-7)  # the package decompresses nvfp4 in bf16
    assert_saves_what_it_read(model, tmp_path)


@pytest.mark.parametrize("scheme", ["W8A8", "FP8", thorough_case("FP8_DYNAMIC"), thorough_case("FP8_BLOCK")])
def test_compressed_tensors_in_8_bits_through_load(tmp_path, scheme):
    save_with_the_package(new_language_model(), scheme, tmp_path, kv_cache_scheme=STATIC_CACHE)
    model = load(tmp_path)
    assert error(logits(model), logits(new_language_model())) < ERRORS["int8" if scheme == "W8A8" else "fp8"]
    assert_saves_what_it_read(model, tmp_path)


LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128, "head_dim": 128, "qk_nope_head_dim": 64}


@each_loader
@pytest.mark.parametrize(
    ("family", "options", "changes"),
    [
        ("qwen3_moe", {}, {}),
        ("mixtral", {}, {"weight_block_size": None, "activation_scheme": "static"}),
        ("deepseek_v3", LATENT, {"scale_fmt": "ue8m0"}),
        thorough_case("qwen3_moe", {}, {"weight_block_size": None}),
        thorough_case("llama", {}, {}),
    ],
)
def test_fp8(tmp_path, family, options, changes, loader):
    floats = save_fp8(new_language_model(family, **options), tmp_path, **changes)
    model = loader(tmp_path)
    assert 1e-3 < typical_error(logits(model), logits(floats)) < ERRORS["fp8"] / 2
    if loader is load:
        assert_holds_the_weights_of(model, floats, 2**-8)  # transformers dequantizes to bf16
    assert_saves_what_it_read(model, tmp_path)


@each_loader
def test_gpt_oss(tmp_path, loader):
    floats = save_gpt_oss(new_language_model("gpt_oss"), tmp_path)
    model = loader(tmp_path)
    assert typical_error(logits(model), logits(floats)) < WEIGHT_ONLY_ERROR
    if loader is load:
        assert_holds_the_weights_of(model, floats)
    assert_saves_what_it_read(model, tmp_path)


@each_loader
@pytest.mark.parametrize(
    ("family", "weights"),
    [("llama", "int4"), ("llama", "mxfp4"), ("gpt_oss", "mxfp4"), ("qwen3_moe", "int4"), ("mixtral", "int4")],
)
def test_transformers_loads_what_we_round(tmp_path, family, weights, loader):
    ours = loader(saved(new_language_model(family), tmp_path / "float"), weights=weights)
    ours.save_pretrained(tmp_path / "ours")
    assert typical_error(logits(ours), logits(in_transformers(tmp_path / "ours"))) < WEIGHT_ONLY_ERROR


def as_awq(name, weight):
    """One float matrix in AWQ's packing, which `test_awq_and_gptq` holds to AutoAWQ's, and the floats it stands for."""
    rounded = Quantized4.from_float(weight, group=32, symmetric=False)
    return {
        f"{name}.{part}": x.contiguous() for part, x in pack(awq_scheme(AWQ), rounded).items()
    }, rounded.dequantize()


@each_loader
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_experts_and_latent_attention_in_awq(tmp_path, family, loader):
    model, floats = new_language_model(family), {}

    def packed(tensors):
        for name in [x for x in tensors if ".layers." in x and tensors[x].ndim == 2 and ".gate." not in x]:
            layer, floats[name] = as_awq(name.removesuffix(".weight"), tensors.pop(name))
            tensors |= layer
        return tensors

    edit_tensors(saved(model, tmp_path), packed)
    edit_json(tmp_path / "config.json", quantization_config=AWQ)
    edit_tensors(saved(model, tmp_path / "floats"), lambda tensors: tensors | floats)
    ours = loader(tmp_path)
    assert typical_error(logits(ours), logits(in_transformers(tmp_path / "floats"))) < WEIGHT_ONLY_ERROR
    assert_saves_what_it_read(ours, tmp_path)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
W4A4 = {"targets": ["Linear"], "weights": NVFP4, "input_activations": NVFP4}


@each_loader
@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "mxfp4"}, "'mxfp4', which Octile supports only in gpt-oss"),
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\]"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits is 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "which is no regular expression"),
        (GPTQ | {"desc_act": True}, "experts are in act-order"),
        (
            {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": {"a": W4A4}},
            "a.weights.num_bits is 4",
        ),
    ],
)
def test_a_refusal_needs_no_weights(tmp_path, loader, description, message):
    new_language_model("mixtral", num_hidden_layers=1).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=description)
    with pytest.raises(ValueError, match=message):
        loader(tmp_path)


LAYER = "model.layers.0.self_attn.k_proj"


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name]).contiguous()}


@each_loader
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without(f"{LAYER}.scales"), f"has no tensor {LAYER}.scales"),
        (without(f"{LAYER}.qweight"), f"has no tensor {LAYER}.q?weight"),
        (without(f"{LAYER}.g_idx"), f"{LAYER}.*g_idx"),
        (changed(f"{LAYER}.scales", lambda x: x[:1]), rf"{LAYER}.scales has shape \[1, 64\]"),
        (changed(f"{LAYER}.scales", lambda x: x / 0), f"{LAYER}.scales holds NaN or infinity"),
        (changed(f"{LAYER}.qweight", torch.Tensor.long), "is torch.int64, but quantization_config implies torch.int32"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(tmp_path, loader, edit, message):
    save_packed_file("gptq-act-order", tmp_path)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        loader(tmp_path)


def test_fused_layers_must_share_their_act_order(tmp_path):
    save_packed_file("gptq-act-order", tmp_path)
    edit_tensors(tmp_path, changed(f"{LAYER}.g_idx", lambda x: x.flip(0)))
    with pytest.raises(ValueError, match="differ in g_idx"):
        Decoder.from_pretrained(tmp_path)


@each_loader
def test_fp8_codes_are_never_taken_for_floats(tmp_path, loader):
    save_fp8(new_language_model(num_hidden_layers=1), tmp_path)
    edit_tensors(tmp_path, without(f"{LAYER}.weight_scale_inv"))
    with pytest.raises(ValueError, match=f"has no tensor {LAYER}.weight_scale"):
        loader(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"but config\.json has no quantization_config"):
        loader(tmp_path)


@each_loader
def test_quantized_stacks_of_experts_are_refused(tmp_path, loader):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    saved(new_language_model("qwen3_moe", num_hidden_layers=1), tmp_path, save_original_format=False)
    edit_tensors(tmp_path, changed(name, lambda x: x.to(torch.float8_e4m3fn)))
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{name}_scale_inv": torch.ones(4, 2, 2)})
    edit_json(tmp_path / "config.json", quantization_config=FP8)
    with pytest.raises(ValueError, match=f"{name} is (a )?quantized"):
        loader(tmp_path)


@each_loader
def test_a_nan_scale_of_mxfp4_is_refused(tmp_path, loader):
    save_gpt_oss(new_language_model("gpt_oss"), tmp_path)
    edit_tensors(tmp_path, changed("model.layers.1.mlp.experts.down_proj_scales", lambda x: x | 255))
    with pytest.raises(ValueError, match="down_proj_scales holds NaN"):
        loader(tmp_path)
