"""`gemm` with a `Quantized4`, against the oracle."""

import pytest
import torch
from support.four_bit import KINDS, defined_values
from support.gemm import check_gemm
from support.gemm_recipes import SIMT, four_bit
from support.machine import rounded_rightly_here
from support.quant import Form
from support.quant_gemm import check_quantized_gemm, quantizing_keywords
from support.tracing import assert_same_as_eager, compiled

import octile
from octile import GemmConfig, Quantized4

# A recipe, and its M, N and K.
CASES = {
    "int4": (four_bit("int4", bias=True), (70, 100, 384)),
    "bf16 int4 in 64s": (four_bit("int4 64", torch.bfloat16, scalars="value", activation="gelu"), (5, 72, 192)),
    "zeros, K past a step": (four_bit("int4 zeros", scalars="device", c=True), (20, 67, 96)),
    "channels, K inside a run": (four_bit("int4 channels", batch=(2,)), (9, 40, 74)),
    "mxfp4 swiglu": (four_bit("mxfp4", scalars="value", bias=True, activation="swiglu"), (17, 144, 160)),
    "mxfp4 by columns, split": (four_bit("mxfp4", orders="cccc", split_k=3), (33, 48, 2880)),
    "nvfp4 experts": (four_bit("nvfp4", batch=(2, 3)), (3, 24, 80)),
    "nvfp4 shared by a batch": (four_bit("nvfp4 one", batch=(2,), b_batched=False), (3, 24, 16)),
    "nvfp4 without tensor cores": (four_bit("nvfp4 float", config=SIMT, scalars="value"), (3, 24, 48)),
    "past the reference's block": (four_bit("int4 zeros"), (2, 1030, 1056)),
    "steps of several groups": (four_bit("int4 64", config=GemmConfig(tile=(16, 32, 128))), (3, 40, 192)),
    "no K": (four_bit("int4", bias=True), (3, 8, 0)),
    "no N": (four_bit("mxfp4"), (3, 0, 32)),
    "no M": (four_bit("nvfp4"), (0, 8, 32)),
}


@pytest.mark.parametrize("case", CASES)
def test_product(general_backend, case):
    recipe, sizes = CASES[case]
    check_gemm(general_backend, **recipe.but(a=rounded_rightly_here(recipe.a), out=torch.half).arguments(*sizes))


@pytest.mark.parametrize("form", [Form(), Form(group=32, smooth=True)], ids=["rows", "groups"])
def test_quantized_result(general_backend, form):
    recipe = four_bit("int4", scalars="value", bias=True)
    check_quantized_gemm(general_backend, **quantizing_keywords(recipe, form, (20, 96, 256)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_identity_picks_out_every_weight(general_backend, device, kind):
    """A sum's slack could hide one misplaced code."""
    given = KINDS[kind].given(24, 256)
    identity = torch.eye(256, dtype=torch.half, device=device)
    result = octile.gemm(identity, Quantized4(**given).T, out_dtype=torch.float32, backend=general_backend)
    torch.testing.assert_close(result.double().T, defined_values(**given).view(24, 256), rtol=2**-11, atol=0)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_byte_as_a_scale(general_backend, device, format):
    dtype = rounded_rightly_here(torch.bfloat16)
    scale = torch.arange(256, device=device).to(torch.uint8)[:, None]
    given = {"scale": scale.view(torch.float8_e4m3fn), "global_scale": 1.0} if format == "nvfp4" else {"scale": scale}
    depth = 16 if format == "nvfp4" else 32
    given |= {"codes": scale.new_zeros(256, depth // 2), "format": format}
    given["codes"][:, 0] = 2  # the first weight of each row is 1
    a = torch.ones(1, depth, dtype=dtype, device=device)
    result = octile.gemm(a, Quantized4(**given).T, out_dtype=torch.float32, backend=general_backend)
    expected = defined_values(**given)[:, 0].float()
    fits = (expected.to(dtype).float() == expected) | expected.isnan()
    torch.testing.assert_close(result[0, fits], expected[fits], rtol=0, atol=2**-126, equal_nan=True)


def test_an_expert_is_a_view_that_multiplies_alone(general_backend):
    arguments = four_bit("nvfp4", batch=(3,)).arguments(4, 20, 48)
    check_gemm(general_backend, **arguments | {"a": arguments["a"][2], "b": arguments["b"][2]})


@pytest.mark.gpu
def test_the_reference_on_a_gpu():
    check_gemm("reference", **four_bit("nvfp4").arguments(4, 20, 48))


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("kind", ["int4 zeros", "nvfp4", "nvfp4 float"])
def test_torch_compile(device, kind):
    def layer(x, weight, given):
        return octile.gemm(x, weight[1].T), octile.gemm(x, Quantized4(**given).T)

    function = compiled(layer)
    for m, n, k in (5, 24, 64), (9, 40, 96):
        x = torch.randn(m, k, dtype=torch.half, device=device)
        assert_same_as_eager(function, layer, x, KINDS[kind].weight(2, n, k), KINDS[kind].given(n, k))


def test_hopper_leaves_them_to_the_portable_kernel():
    pytest.importorskip("triton")
    keywords = four_bit("int4 zeros").keywords(8, 64, 64)
    found = octile.support(octile.gemm, **keywords, arch="sm_90")
    assert (found.backend, "not hopper: b is int4" in found.reason) == ("portable", True)
    assert "fp16xint4" in found.kernels[0]
    assert "group32_zeros" in found.kernels[0]
    short_steps = keywords | {"config": GemmConfig(tile=(16, 16, 16))}
    assert "(16, 16, 32)" in octile.support(octile.gemm, **short_steps, arch="sm_80").reason


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda a, b: {"b": b.T}, ValueError, r"pass b\.T"),
        (lambda a, b: {"a": a.float()}, TypeError, "Quantized4.*float32"),
        (lambda a, b: {"a": octile.Quantized(a.char(), 1.0)}, TypeError, "Quantized4.*int8"),
        (lambda a, b: {"a": b}, TypeError, "a must be.*not Quantized4"),
        (lambda a, b: {"a": a[:, :32]}, ValueError, r"b must have shape \[32, N\]"),
        (lambda a, b: {"layout": "interleaved"}, TypeError, "interleaved.*Quantized4"),
        (lambda a, b: {"b": b.to("meta")}, ValueError, "meta.*one device"),
    ],
)
def test_refusals(change, error, words):
    keywords = four_bit("mxfp4").keywords(8, 64, 64)
    with pytest.raises(error, match=words):
        octile.gemm(**keywords | change(keywords["a"], keywords["b"]))
