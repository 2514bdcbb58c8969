"""`Linear` and `swap_linears`."""

import copy
import io

import pytest
import torch
from support.tiny_models import ERRORS, TEXTS, error, logits_of, new_decoder, tokenizer, transformers
from torch import nn

from octile import Quantized4, trace
from octile.models import Linear, swap_linears


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))


@pytest.mark.parametrize("weights", ["int8", "fp8"])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 4)])
def test_any_leading_axes(device, weights, leading):
    linear, x = nn.Linear(256, 256, device=device).bfloat16(), torch.randn(*leading, 256, device=device).bfloat16()
    y = Linear(linear, weights=weights)(x)
    assert y.dtype == torch.bfloat16
    assert error(y, linear(x)) < ERRORS[weights] / 3


def test_no_rows_and_no_bias():
    assert Linear(nn.Linear(8, 4, bias=False))(torch.empty(2, 0, 8)).shape == (2, 0, 4)


def test_a_cast_leaves_the_codes_and_the_state_dict_restores_them():
    layer, x = Linear(nn.Linear(64, 32), weights="fp8"), torch.randn(3, 64)
    other = Linear(nn.Linear(64, 32), weights="fp8").half()
    other.load_state_dict(layer.state_dict())
    assert other.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(other(x), layer(x))
    assert other.to("meta", torch.bfloat16).weight.device.type == "meta"


@pytest.mark.parametrize("weights", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=str)
def test_4_bit_weights(device, weights, dtype):
    linear, x = nn.Linear(256, 40, device=device, dtype=dtype), torch.randn(2, 3, 256, device=device, dtype=dtype)
    layer = Linear(linear, weights=weights)
    assert (layer.weight.format, layer(x).dtype) == (weights, dtype)
    assert error(layer(x), nn.functional.linear(x, layer.weight.dequantize(dtype), linear.bias)) < 0.01
    assert error(layer(x), linear(x)) < 0.2


@pytest.mark.parametrize("options", [{"group": 32, "symmetric": False}, {"format": "nvfp4"}], ids=str)
@pytest.mark.parametrize("assign", [False, True])
def test_a_4_bit_layers_state_is_the_unpacked_weight(options, assign):
    weight, other_weight = (Quantized4.from_float(torch.randn(10, 64), **options) for _ in range(2))
    layer, x = Linear(nn.Linear(64, 10), weights=weight), torch.randn(3, 64)
    other, before = Linear(nn.Linear(64, 10), weights=other_weight).half(), other_weight.dequantize()
    state, address = layer.state_dict(), other.weight.held_codes.data_ptr()
    assert torch.equal(state[f"weight4.{weight.format}_codes"], weight.unpack()[0])
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(x), layer(x))
    assert assign or other.weight.held_codes.data_ptr() == address
    assert torch.equal(other_weight.dequantize(), before)
    assert other.to("meta", torch.bfloat16).weight.device.type == "meta"
    with pytest.raises(RuntimeError, match=r"Missing.*mxfp4_codes"):
        Linear(nn.Linear(64, 10), weights="mxfp4").load_state_dict(state)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_a_model_in_4_bits_is_saved_and_compiled():
    model, x, file = mlp(), torch.randn(5, 64), io.BytesIO()
    assert swap_linears(model, weights="int4", group=32) == ["0", "2"]
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(torch.compile(loaded, fullgraph=True, dynamic=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: swap_linears(model, weights="int4"), "0 cannot be swapped.*K is 64.*128"),
        (lambda model: swap_linears(model, weights="mxfp4", calibration=[torch.ones(64)]), "calibration is for 8-bit"),
        (lambda model: swap_linears(model, group=32), "group is for.*'int8'"),
        (lambda model: Linear(model[0], weights="nvfp4", smooth=torch.ones(64)), "smooth is for 8-bit"),
        (lambda model: Linear(model[2], weights=Quantized4.from_float(model[0].weight, "mxfp4")), r"\[10, 64\]"),
        (lambda model: Linear(model[0], weights=Quantized4.from_float(model[0].weight, "mxfp4").T), r"no \.T"),
    ],
)
def test_4_bit_refusals(call, words):
    model = mlp()
    with pytest.raises(ValueError, match=words):
        call(model)
    assert type(model[0]) is nn.Linear


def test_calibration_tames_an_outlier():
    model, x = mlp(), torch.randn(200, 64)
    x[:, 3] *= 300
    model[0].weight[:, 3] /= 300
    plain, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    swap_linears(plain)
    swap_linears(calibrated, calibration=[x[:50], (x[50:100],), {"input": x[:0]}])
    assert error(calibrated(x[100:]), model(x[100:])) < error(plain(x[100:]), model(x[100:])) / 5


@pytest.mark.filterwarnings("error:swap_linears")
def test_a_transformers_model():
    model = new_decoder()
    expected = logits_of(model)
    batch = {"input_ids": tokenizer()(TEXTS[1], return_tensors="pt").input_ids}
    names = swap_linears(model, calibration=[batch], skip=["lm_head", "*.0.mlp.*"])
    assert (len(names), type(model.lm_head)) == (11, nn.Linear)
    assert 1e-3 < error(logits_of(model), expected) < ERRORS["int8"]


@pytest.mark.parametrize("part", ["", "model", "model.layers.1.mlp"])
def test_save_pretrained_is_refused_and_torch_save_is_not(tmp_path, part):
    model, file = new_decoder(), io.BytesIO()
    swap_linears(model.get_submodule(part))
    torch.save(model, file)
    file.seek(0)
    unpickled = torch.load(file, weights_only=False)
    assert torch.equal(logits_of(unpickled), logits_of(model))
    for each in (model, unpickled):
        with pytest.raises(ValueError, match=r"_proj is a quantized Linear from swap_linears"):
            each.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_warning_gives_the_share_left_in_floats(recwarn):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "num_hidden_layers": 1}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("gpt2", vocab_size=9, **sizes)
    )
    left = [each for name, each in model.named_parameters() if each.ndim > 1 and ".c_" in name]
    share = sum(each.numel() for each in left) / model.num_parameters()
    with pytest.warns(UserWarning, match=f"leaves {share:.1%} of the parameters as floats.*Conv1D") as caught:
        swap_linears(copy.deepcopy(model))
    assert caught[0].filename == __file__
    recwarn.clear()
    swap_linears(model, skip=["*.c_*"])
    assert not recwarn


def test_pytorchs_own_encoder_calls_the_new_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 64), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    expected = model(x)
    with pytest.warns(UserWarning, match=r"MultiheadAttention \(such as 'layers.0.self_attn'\), NonDynamically"):
        assert swap_linears(model) == ["layers.0.linear1", "layers.0.linear2"]
    with trace() as calls:
        assert error(model(x, src_key_padding_mask=padding)[0], expected[0]) < 0.02
    assert len(calls) == 4


def test_a_shared_layer_stays_shared():
    model = nn.Sequential(*[nn.Linear(8, 8)] * 2)
    assert swap_linears(model) == ["0", "1"]
    assert model[0] is model[1]


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiles_without_a_graph_break():
    model, x = mlp(), torch.randn(3, 64)
    swap_linears(model, calibration=[x])
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"weights": "int2"}, ValueError, "weights must be 'int8', 'fp8', 'int4'"),
        ({"skip": ["head"]}, ValueError, "skip names 'head', which matches no"),
        ({"skip": "0"}, TypeError, "skip must be a list of names"),
        ({"calibration": []}, ValueError, "calibration reached no linear layer"),
        ({"calibration": [torch.full((1, 64), torch.inf)]}, ValueError, "not finite"),
        ({"calibration": [torch.ones(1, 63)]}, RuntimeError, "cannot be multiplied"),
    ],
)
def test_an_error_changes_nothing(options, kind, message):
    model = mlp()
    with pytest.raises(kind, match=message):
        swap_linears(model, **options)
    assert (type(model[0]), len(model[0]._forward_pre_hooks)) == (nn.Linear, 0)


def test_other_mistakes():
    with pytest.raises(TypeError, match=r"use Linear\(module\)"):
        swap_linears(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="smooth must hold 8 finite positive factors"):
        Linear(nn.Linear(8, 8), smooth=torch.zeros(8))
