"""`swap_linears` on transformers' experts and their routers."""

import copy
import io

import pytest
import torch
from support.machine import thorough_case
from support.tiny_experts import FAMILIES, experts_in, new_moe, routed_tokens, token_ids
from support.tiny_models import error
from torch import nn

from octile import Quant, Quantized4, quantize, trace
from octile.models import Linear, swap_linears

FORMATS = ["int8", "fp8", "int4", "mxfp4", "nvfp4"]
BYTES = {"int8": 1.04, "fp8": 1.04, "int4": 0.54, "mxfp4": 0.54, "nvfp4": 0.57}  # for a weight, with its scales


def block(family="mixtral"):
    return nn.ModuleDict({"experts": experts_in(new_moe(family))[0]})


def swapped(model, **options):
    swap_linears(model, **options)
    return model


def rounded(weight, weights):
    """Return an `[E, N, K]` weight with the values that a format keeps."""
    if weights in ("int8", "fp8"):
        return quantize(weight, Quant(torch.int8 if weights == "int8" else torch.float8_e4m3fn)).dequantize()
    return Quantized4.from_float(weight, weights).dequantize()


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize(("family", "dtype"), [("mixtral", torch.float16), ("gpt_oss", torch.float32)], ids=str)
def test_formats(family, dtype, weights):
    model, (x, chosen, shares) = block(family).to(dtype), routed_tokens(dtype)
    floats = copy.deepcopy(model.experts)
    for weight in (floats.gate_up_proj, floats.down_proj):
        stored = weight.mT if floats.is_transposed else weight
        stored.copy_(rounded(stored, weights))
    assert swap_linears(model, weights=weights) == ["experts"]
    with trace() as calls:
        actual = model.experts(x, chosen, shares)
    assert (actual.dtype, len(calls)) == (dtype, 1)
    assert error(actual, floats(x, chosen, shares)) < {"int8": 0.04, "fp8": 0.15}.get(weights, 0.02)


@pytest.mark.parametrize("weights", FORMATS)
def test_each_weight_is_held_once_at_its_packed_size(weights):
    model = block()
    count = sum(each.numel() for each in model.parameters())
    swap_linears(model, weights=weights)
    held = [*model.parameters(), *model.buffers()]
    held += [x for each in model.modules() if hasattr(each, "value") for x in vars(each.value).values()]
    size = sum(x.untyped_storage().nbytes() for x in held if isinstance(x, torch.Tensor))
    assert 0.9 * BYTES[weights] < size / count < BYTES[weights]


@pytest.mark.filterwarnings("error:swap_linears")
@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "deepseek_v4"])
def test_whole_models(family):
    model = new_moe(family)
    expected = model(token_ids()).logits
    names = swap_linears(model, calibration=[token_ids()])
    assert sum(name.endswith(".experts") for name in names) == 2
    errors = (model(token_ids()).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 1e-3 < errors.median() < 0.1  # a few tokens may go to other experts


@pytest.mark.filterwarnings("error:swap_linears")
def test_a_router_stays_floats_even_in_a_second_call():
    model = swapped(swapped(new_moe("gemma4_text"), skip=["lm_head"]))
    assert type(model.model.layers[0].router.proj) is nn.Linear


def test_skip():
    model = new_moe()
    names = swap_linears(model, skip=["*.0.mlp.experts", "*.gate"])
    assert [name for name in names if "mlp" in name] == ["model.layers.1.mlp.experts"]


def test_tied_experts_stay_tied():
    first, second = experts_in(new_moe())
    second.gate_up_proj, second.down_proj = first.gate_up_proj, first.down_proj
    model = swapped(nn.ModuleList([first, second]))
    assert model[0] is model[1]


def with_own_forward(experts):
    class Doubled(type(experts)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    experts.__class__ = Doubled


def offloaded(experts):
    experts.to("meta").forward = experts.forward


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda experts: setattr(experts, "act_fn", nn.Mish()), "`_apply_gate` is unknown.*mish"),
        (with_own_forward, "a `forward` of its own"),
        (lambda experts: experts.to(torch.float8_e4m3fn), "quantized, sharded or parametrized"),
        (lambda experts: nn.utils.parametrize.register_parametrization(experts, "down_proj", nn.Tanh()), "parametr"),
        (offloaded, "offloaded"),
    ],
)
def test_experts_that_a_copy_would_not_equal_stay_with_a_warning(change, words):
    model = block()
    change(experts := model.experts)
    with pytest.warns(UserWarning, match=f"leaves 100.0%.*such as 'experts', because .*{words}"):
        assert swap_linears(model) == []
    assert model.experts is experts


def test_a_group_that_does_not_divide_changes_nothing():
    model = new_moe(intermediate_size=96)
    with pytest.raises(ValueError, match=r"experts cannot be swapped.*K is 96.*128"):
        swap_linears(model, weights="int4")
    assert not any(isinstance(each, Linear) for each in model.modules())
    assert "model.layers.0.mlp.experts" in swap_linears(model, weights="int4", group=32)


@pytest.mark.parametrize("weights", ["fp8", "nvfp4"])
def test_state_dict_pickle_and_casts(weights):
    model, inputs, file = swapped(block("gpt_oss"), weights=weights), routed_tokens(), io.BytesIO()
    torch.save(model, file)
    sketch = swapped(block("gpt_oss").to("meta"), weights=weights)
    sketch.load_state_dict(model.state_dict(), assign=True)
    other = block("gpt_oss")
    other.experts.down_proj.neg_()
    swapped(other, weights=weights).half().load_state_dict(model.state_dict())
    for each in (sketch, other, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(each.experts(*inputs), model.experts(*inputs))
    assert model.to("meta", torch.bfloat16).experts.down.weight.device.type == "meta"


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_a_state_with_float_experts_and_8_bit_routers_loads(family):
    """Octile 0.1.0 swapped every `torch.nn.Linear`, and nothing else."""
    old, new = new_moe(family), new_moe(family)
    for name, layer in list(old.named_modules()):
        if type(layer) is nn.Linear:
            old.set_submodule(name, Linear(layer, smooth=0.5 + torch.rand(layer.in_features)))
    for parameter in new.parameters():
        parameter.normal_(std=0.05)
    new = copy.deepcopy(swapped(new, calibration=[token_ids()]))
    new.load_state_dict(old.state_dict())
    actual, expected = (model(token_ids()).logits for model in (new, old))
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.08


def test_save_pretrained_is_refused(tmp_path):
    model = new_moe()
    swap_linears(model.model.layers[1].mlp)
    with pytest.raises(ValueError, match=r"experts.gate_up is a quantized stack of experts from swap_linears"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_backward_raises(weights):
    x, *choices = routed_tokens()
    with pytest.raises(RuntimeError, match="Octile is forward-only"):
        swapped(block(), weights=weights).experts(x.requires_grad_(), *choices).sum().backward()


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("weights", ["int8", thorough_case("mxfp4")])
def test_compiles_without_a_graph_break(weights):
    experts, inputs = swapped(block("gpt_oss"), weights=weights).experts, routed_tokens()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), experts(*inputs))
