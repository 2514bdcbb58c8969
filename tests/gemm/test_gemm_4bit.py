"""`gemm` with a `Quantized4`, against the oracle."""

import pytest
import torch
from support.four_bit import KINDS, Kind, defined_values
from support.gemm import check_gemm
from support.gemm_recipes import SIMT, Recipe, four_bit
from support.machine import needs_hopper, rounded_rightly_here, thorough_case
from support.quant import Form
from support.quant_gemm import check_quantized_gemm, quantizing_keywords
from support.tracing import assert_same_as_eager, compiled

import octile
from octile import GemmConfig, Quantized4

# A recipe, and its M, N and K.
CASES = {
    "int4": (four_bit("int4", bias=True), (70, 104, 384)),
    "bf16 int4 in 64s": (four_bit("int4 64", torch.bfloat16, scalars="value", activation="gelu"), (5, 72, 192)),
    "bf16 under fp16 scales": (four_bit("int4", torch.bfloat16), (40, 136, 640)),
    "zeros, K past a step": (four_bit("int4 zeros", scalars="device", c=True), (20, 72, 96)),
    "channels, K inside a run": (four_bit("int4 channels", batch=(2,)), (9, 40, 74)),
    "mxfp4 swiglu": (four_bit("mxfp4", scalars="value", bias=True, activation="swiglu"), (17, 144, 160)),
    "mxfp4 by columns, split": (four_bit("mxfp4", orders="cccc", split_k=3), (40, 48, 2880)),
    "nvfp4 experts": (four_bit("nvfp4", batch=(2, 3)), (3, 24, 80)),
    "nvfp4 shared by a batch": (four_bit("nvfp4 one", batch=(2,), b_batched=False), (3, 24, 16)),
    "past the reference's block": (four_bit("int4 zeros"), (2, 1032, 1056)),
    "no N": (four_bit("mxfp4"), (3, 0, 32)),
    "no M": (four_bit("nvfp4"), (0, 8, 32)),
}
GENERAL_CASES = {
    "odd N": (four_bit("int4 zeros"), (20, 67, 96)),
    "nvfp4 without tensor cores": (four_bit("nvfp4 float", config=SIMT, scalars="value"), (3, 24, 48)),
    "steps of several groups": (four_bit("int4 64", config=GemmConfig(tile=(16, 32, 128))), (3, 40, 192)),
    "no K": (four_bit("int4", bias=True), (3, 8, 0)),
}


def check_case(backend, recipe, sizes):
    check_gemm(backend, **recipe.but(a=rounded_rightly_here(recipe.a), out=torch.half).arguments(*sizes))


@pytest.mark.parametrize("case", CASES)
def test_product(backend, case):
    check_case(backend, *CASES[case])


@pytest.mark.parametrize("case", GENERAL_CASES)
def test_any_shape_and_config(general_backend, case):
    check_case(general_backend, *GENERAL_CASES[case])


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("m", [9, 200])
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "pairs"])
@pytest.mark.parametrize("kind", ["int4 zeros", "int4 64", "nvfp4"])
def test_hopper_pairs_the_scales_of_gates_and_ups(kind, interleaved, m):
    recipe = four_bit(kind, torch.bfloat16, scalars="value", activation=octile.Gated(interleaved=interleaved))
    check_gemm("hopper", **recipe.arguments(m, 352, 320))


@pytest.mark.parametrize("form", [Form(), Form(group=32, smooth=True)], ids=["rows", "groups"])
def test_quantized_result(backend, form):
    recipe = four_bit("int4", scalars="value", bias=True)
    check_quantized_gemm(backend, **quantizing_keywords(recipe, form, (20, 96, 256)))


@pytest.mark.parametrize(("dtype", "rows"), [(torch.half, 256), (torch.bfloat16, 16)], ids=["fp16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_identity_picks_out_every_weight(backend, device, kind, dtype, rows):
    """A sum's slack could hide one misplaced code, or a weight that was rounded twice."""
    given, dtype = KINDS[kind].given(24, 256), rounded_rightly_here(dtype)
    weight, identity = Quantized4(**given).T, torch.eye(256, dtype=dtype, device=device)
    parts = [octile.gemm(part, weight, out_dtype=torch.float32, backend=backend) for part in identity.split(rows)]
    expected, rounding = defined_values(**given).view(24, 256), torch.finfo(dtype).eps / 2
    torch.testing.assert_close(torch.cat(parts).double().T, expected, rtol=rounding, atol=0)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_every_byte_as_a_zero_point(backend, device, dtype):
    zero = torch.arange(256, device=device).to(torch.uint8)[:, None]
    a = torch.eye(2, 32, dtype=rounded_rightly_here(dtype), device=device)
    weight = Quantized4(zero.new_full((256, 16), 0xF0), a.new_ones(256, 1), format="int4", zero=zero)
    result = octile.gemm(a, weight.T, out_dtype=torch.float32, backend=backend)
    assert result.tolist() == [[code - each for each in range(256)] for code in (0, 15)]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_byte_as_a_scale(backend, device, format):
    dtype = rounded_rightly_here(torch.bfloat16)
    scale = torch.arange(256, device=device).to(torch.uint8)[:, None]
    given = {"scale": scale.view(torch.float8_e4m3fn), "global_scale": 1.0} if format == "nvfp4" else {"scale": scale}
    depth = 16 if format == "nvfp4" else 32
    given |= {"codes": scale.new_zeros(256, depth // 2), "format": format}
    given["codes"][:, 0] = 2  # the first weight of each row is 1
    a = torch.ones(1, depth, dtype=dtype, device=device)
    result = octile.gemm(a, Quantized4(**given).T, out_dtype=torch.float32, backend=backend)
    expected = defined_values(**given)[:, 0].float()
    fits = (expected.to(dtype).float() == expected) | expected.isnan()
    torch.testing.assert_close(result[0, fits], expected[fits], rtol=0, atol=2**-126, equal_nan=True)


def test_an_expert_is_a_view_that_multiplies_alone(backend):
    arguments = four_bit("nvfp4", batch=(3,)).arguments(4, 24, 48)
    check_gemm(backend, **arguments | {"a": arguments["a"][2], "b": arguments["b"][2]})


@pytest.mark.gpu
def test_the_reference_on_a_gpu():
    check_gemm("reference", **four_bit("nvfp4").arguments(4, 20, 48))


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("kind", [thorough_case("int4 zeros"), "nvfp4", thorough_case("nvfp4 float")])
def test_torch_compile(device, kind):
    def layer(x, weight, given):
        return octile.gemm(x, weight[1].T), octile.gemm(x, Quantized4(**given).T)

    function = compiled(layer)
    for m, n, k in (5, 24, 64), (9, 40, 96):
        x = torch.randn(m, k, dtype=torch.half, device=device)
        assert_same_as_eager(function, layer, x, KINDS[kind].weight(2, n, k), KINDS[kind].given(n, k))


def test_kernels_are_named_for_the_format():
    pytest.importorskip("triton")
    keywords = four_bit("int4 zeros").keywords(8, 64, 64)
    for arch, backend in ("sm_90", "hopper"), ("sm_80", "portable"):
        (kernel,) = octile.support(octile.gemm, **keywords, arch=arch).kernels
        assert f"{backend}_fp16xint4" in kernel
        assert "group32_zeros" in kernel
    short_steps = keywords | {"config": GemmConfig(tile=(16, 16, 16))}
    assert "(16, 16, 32)" in octile.support(octile.gemm, **short_steps, arch="sm_80").reason


@pytest.mark.parametrize(
    ("kind", "n", "words"),
    [(Kind("int4", 32, scale_dtype=torch.float64), 64, "scales in float64"), (KINDS["mxfp4"], 48, "multiple of 32")],
)
def test_scales_that_tma_cannot_copy_go_to_the_portable_kernel(kind, n, words):
    pytest.importorskip("triton")
    keywords = Recipe(torch.half, kind, torch.half, activation=octile.Gated()).keywords(8, n, 64)
    found = octile.support(octile.gemm, **keywords, arch="sm_90")
    assert found.backend == "portable"
    assert words in found.reason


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
