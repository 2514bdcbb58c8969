"""`experts_implementation="octile"` gives eager's results, or an error that names what is missing."""

import copy
import warnings

import pytest
import torch
from support.machine import DEVICE, thorough_case
from support.tiny_experts import EXPERTS, FAMILIES, experts_in, new_moe, routed_tokens, run_on, token_ids
from support.tiny_models import error, transformers
from torch import nn
from torch.nn import functional
from transformers.integrations import finegrained_fp8

import octile
from octile.compat import _transformers_experts
from octile.compat.transformers import register

REFUSAL = 'experts_implementation="octile" does not support '
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _registered():
    register()


def new_experts(family="mixtral", **options):
    return experts_in(new_moe(family, **options))[0]


def difference(experts, *inputs):
    actual, expected = (run_on(name, experts, *inputs) for name in ("octile", "eager"))
    assert actual.dtype == expected.dtype
    return error(actual, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family):
    model = new_moe(family)
    expected = model(token_ids()).logits
    model.set_experts_implementation("octile")
    with octile.trace() as calls:
        assert error(model(token_ids()).logits, expected) < 1e-4
    assert [call.name.partition("_")[0] for call in calls] == ["moe", "moe"]


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v4", "gemma4_text"])
def test_values_that_reach_the_clamps(family, dtype, bound):
    assert difference(new_experts(family).to(dtype), *routed_tokens(dtype)) < bound


def test_loading_by_name_and_generating(tmp_path):
    eager = new_moe()
    eager.save_pretrained(tmp_path)
    options = {"attn_implementation": "octile", "experts_implementation": "octile"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*bypass")
        ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(DEVICE)
    with octile.trace() as calls:
        assert torch.equal(*(model.generate(token_ids(), max_new_tokens=3) for model in (ours, eager)))
    assert sum(call.name.startswith("moe") for call in calls) == 6


def test_expert_parallelisms_mark_adds_nothing():
    experts, (x, chosen, weights) = new_experts("gpt_oss"), routed_tokens()
    elsewhere = chosen >= 2
    expected = run_on("eager", experts, x, chosen, weights.masked_fill(elsewhere, 0))
    actual = run_on("octile", experts, x, chosen.masked_fill(elsewhere, EXPERTS), weights)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_no_tokens():
    assert run_on("octile", new_experts(), *routed_tokens(tokens=0)).shape == (0, 256)


def test_experts_without_a_gate():
    config = transformers.NemotronHConfig(
        hidden_size=256, moe_intermediate_size=64, n_routed_experts=EXPERTS, mlp_hidden_act="relu"
    )
    experts = transformers.models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config).to(DEVICE)
    for weight in experts.requires_grad_(False).parameters():
        weight.normal_(std=0.05)
    assert difference(experts, *routed_tokens()) < 1e-5


def test_a_gate_that_changes_after_a_call():
    experts, inputs = new_experts("deepseek_v4"), routed_tokens()
    for name, value in (("limit", 2.0), ("limit", float("inf")), ("act_fn", nn.GELU())):
        run_on("octile", experts, *inputs)
        setattr(experts, name, value)
        assert difference(experts, *inputs) < 1e-5


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("act_fn", nn.Mish(), "`_apply_gate` is unknown.*mish"),
        ("_apply_gate", lambda x: functional.silu(x), "contradicts its `has_gate`"),
        ("is_concatenated", False, "contradicts its `has_gate` or `is_concatenated`"),
        ("gate_up_proj", nn.Parameter(torch.zeros(4, 256, 256).to(FP8)), "float8_e4m3fn, in another format"),
    ],
)
def test_refusals(name, value, words):
    experts = new_experts()
    setattr(experts, name, value)
    with pytest.raises(ValueError, match=f"{REFUSAL}MixtralExperts, because .*{words}"):
        run_on("octile", experts, *routed_tokens())


def test_a_flag_of_a_later_transformers_is_refused():
    experts = new_experts()
    if not hasattr(experts, "has_post_expert_norm"):
        pytest.skip("this transformers has no flag that Octile does not implement")
    experts.has_post_expert_norm = True
    with pytest.raises(ValueError, match=f"{REFUSAL}.*`has_post_expert_norm`"):
        run_on("octile", experts, *routed_tokens())


def test_experts_that_bypass_the_interface_say_so():
    with torch.device("meta"), pytest.warns(UserWarning, match="bypass transformers' experts.*Llama4TextExperts"):
        transformers.Llama4TextModel(
            transformers.Llama4TextConfig(num_hidden_layers=1, experts_implementation="octile")
        )


@pytest.mark.parametrize("trained", ["gate_up_proj", "down_proj_bias", "hidden states", "routing weights"])
def test_backward_raises(trained):
    experts, (x, chosen, weights) = new_experts("gpt_oss"), routed_tokens()
    ({"hidden states": x, "routing weights": weights} | dict(experts.named_parameters()))[trained].requires_grad_()
    with pytest.raises(RuntimeError, match="Octile is forward-only"):
        run_on("octile", experts, x, chosen, weights).sum().backward()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_autocast(family):
    experts, inputs = new_experts(family), routed_tokens()
    with torch.autocast(DEVICE.type, torch.bfloat16), octile.trace() as calls:
        assert difference(experts, *inputs) < 0.02
    assert "bf16" in calls[0].name


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("family", ["gpt_oss", thorough_case("gemma4_text"), thorough_case("deepseek_v4"), "fp8"])
def test_compiles_without_a_graph_break(family):
    experts = fp8_twins()[0] if family == "fp8" else new_experts(family)
    experts.config._experts_implementation = "octile"
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (13, 5):
        inputs = routed_tokens(tokens=tokens)
        assert torch.equal(compiled(*inputs), experts(*inputs))


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_layers_that_share_compiled_code_keep_their_own_gates():
    first, inputs = new_experts("deepseek_v4"), routed_tokens()
    compiled = torch.compile(run_on, fullgraph=True, backend="aot_eager")
    for limit in (1.0, 2.0, 3.0):  # the second makes Dynamo treat it as a symbol
        layer = copy.deepcopy(first)
        layer.limit = limit
        assert error(compiled("octile", layer, *inputs), run_on("eager", layer, *inputs)) < 1e-5


@pytest.mark.thorough
@pytest.mark.usefixtures("_forget_compiled_functions")
def test_a_whole_model_compiles():
    model = new_moe()
    expected = model(token_ids()).logits
    model.set_experts_implementation("octile")
    assert error(torch.compile(model, fullgraph=True, backend="aot_eager")(token_ids()).logits, expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt_oss", "fp8"])
def test_one_cuda_graph_serves_any_routing(kind):
    experts = fp8_twins()[0] if kind == "fp8" else new_experts(kind).bfloat16()
    inputs, graph = routed_tokens(torch.bfloat16), torch.cuda.CUDAGraph()
    run_on("octile", experts, *inputs)
    with torch.cuda.graph(graph):
        out = experts(*inputs)
    for held, new in zip(inputs, routed_tokens(torch.bfloat16), strict=True):
        held.copy_(new)
    graph.replay()
    assert torch.equal(out, experts(*inputs))


def fp8_twins(family="qwen3_moe", quantization=None, **options):
    """Return transformers' fp8 experts with random codes and scales, and float experts of the same values."""
    model = new_moe(family, **options)
    floats, config = copy.deepcopy(experts_in(model)[0]), transformers.FineGrainedFP8Config(**quantization or {})
    experts = experts_in(finegrained_fp8.replace_with_fp8_linear(model, quantization_config=config))[0]
    experts.to_empty(device=DEVICE).requires_grad_(False)
    for name in ("gate_up_proj", "down_proj"):
        codes, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        codes.copy_(torch.randn(codes.shape) * 50)
        scale.copy_(2 ** (-12 + 3 * torch.rand(scale.shape)))
        rows, columns = config.weight_block_size or codes.shape[1:]
        spread = scale.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)
        getattr(floats, name).copy_(codes.float() * spread[:, : codes.shape[1], : codes.shape[2]])
    return experts, floats


@pytest.mark.parametrize(
    ("family", "quantization", "options"),
    [
        ("qwen3_moe", {}, {}),
        ("deepseek_v4", {"scale_fmt": "ue8m0"}, {}),
        ("gemma4_text", {}, {"moe_intermediate_size": 192}),  # the ups start inside a block, and down's last is short
        ("mixtral", {"weight_block_size": (1, 32)}, {}),
    ],
)
def test_fp8(family, quantization, options):
    """transformers' own fp8 kernels need a GPU and its hub, so the float experts stand in for them."""
    (experts, floats), (x, chosen, weights) = fp8_twins(family, quantization, **options), routed_tokens(torch.bfloat16)
    with octile.trace() as calls:
        actual = run_on("octile", experts, x, chosen, weights)
    assert (actual.dtype, len(calls)) == (torch.bfloat16, 1)
    # Under a tight clamp, x's rounding alone gives errors of up to 0.2. What remains is the hidden values' rounding.
    rounded = octile.quantize(x, octile.Quant(torch.float8_e4m3fn, group=experts.block_size[1])).dequantize()
    assert 0.01 < error(actual, run_on("eager", floats, rounded.float(), chosen, weights.float())) < 0.06


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "fp8"])
def test_weights_are_read_in_place(monkeypatch, kind):
    experts, seen = fp8_twins()[0] if kind == "fp8" else new_experts(kind), []
    monkeypatch.setattr(_transformers_experts, "moe", lambda x, gate_up, down, *_, **__: seen.extend((gate_up, down)))
    run_on("octile", experts, *routed_tokens())
    assert [each.data.data_ptr() for each in seen] == [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("activation_scheme", "static", "`activation_scheme` is 'static'"),
        ("block_size", None, "`block_size` is None"),
        ("block_size", (128, 256), r"`block_size` is \(128, 256\)"),
        ("gate_up_proj", torch.zeros(4, 256, 128, dtype=torch.int8), "fp4"),
        ("gate_up_proj_scale_inv", torch.ones(4, 3, 2), r"`gate_up_proj_scale_inv` is .*\[4, 3, 2\]"),
        ("down_proj_scale_inv", torch.ones(4, 2, 1, dtype=torch.uint8), "`down_proj_scale_inv` is torch.uint8"),
    ],
)
def test_fp8_refusals(name, value, words):
    experts = fp8_twins()[0]
    setattr(experts, name, nn.Parameter(value, requires_grad=False) if isinstance(value, torch.Tensor) else value)
    with pytest.raises(ValueError, match=f"{REFUSAL}FP8Experts, because .*{words}"):
        run_on("octile", experts, *routed_tokens())
