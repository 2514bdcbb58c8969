"""`Gated` as GEMM's activation, against the oracle."""

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import E4M3, Recipe, four_bit, same, scaled
from support.hooks import plus_1001
from support.machine import needs_hopper, thorough_case
from support.quant import Form
from support.quant_gemm import check_quantized_gemm, quantizing_keywords
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile
from octile import Gated, GemmConfig

HALVES, PAIRS = Gated(), Gated(interleaved=True)
CLAMPED = {"limit": 1.5, "alpha": 1.702, "shift": 1.0}
FP16 = same(torch.half, scalars="value", c=True, bias=True)
FP8_BLOCKS = scaled(E4M3, (1, 128), (128, 128), torch.half, scalars="value")
INT8 = scaled(torch.int8, "vector", "vector", torch.half, scalars="value", bias=True)

# A recipe, and its M, N and K. Every back end takes these in both orders.
CASES = {
    "fp16": (FP16, (200, 304, 80)),
    "few rows": (FP16, (5, 304, 80)),
    "fp16 by columns": (FP16.but(orders="rccc", batch=(2,)), (136, 176, 48)),
    "split": (INT8.but(split_k=2), (70, 176, 400)),
    "a last tile that overlaps": (INT8.but(config=GemmConfig(tile=(128, 128, 128))), (130, 400, 144)),
    "fp8 blocks": (FP8_BLOCKS, (130, 512, 256)),
    "fp8 blocks, half of one shared": (FP8_BLOCKS, (130, 384, 256)),
    "fp8 blocks, cut anywhere": (FP8_BLOCKS, (130, 304, 256)),
    "fp8 blocks, few rows": (FP8_BLOCKS, (5, 304, 256)),
    "int8 weights": (Recipe(torch.half, torch.int8, torch.half, b_scale=(64, 1), scalars="value"), (70, 176, 128)),
    "interleaved layout": (INT8.but(width=32, c=True), (70, 192, 64)),
}
EVERYDAY = "fp16", "few rows", "fp8 blocks"
GENERAL_CASES = {
    "odd half": (FP16, (20, 150, 48)),
    "one pair": (FP16, (3, 2, 16)),
    "b contiguous along N": (FP16.but(orders="rrrr"), (20, 160, 48)),
    "fp64": (same(torch.float64, scalars="value", bias=True), (9, 44, 20)),
    "past the reference's block": (FP16, (2, 2100, 16)),
    "int4": (four_bit("int4 zeros", scalars="value", bias=True), (9, 150, 96)),
    "nvfp4 by columns": (four_bit("nvfp4", scalars="value", orders="rccc", batch=(2,)), (9, 80, 48)),
}
each_order = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "pairs"])


@each_order
@pytest.mark.parametrize("case", [name if name in EVERYDAY else thorough_case(name) for name in CASES])
def test_swiglu_in_either_order(backend, case, interleaved):
    recipe, sizes = CASES[case]
    check_gemm(backend, **recipe.but(activation=Gated(interleaved=interleaved)).arguments(*sizes))


WIDE_TILES = [(FP16, (128, 256, 64)), (FP16, (128, 160, 64)), (INT8, (128, 192, 128)), (FP8_BLOCKS, (128, 256, 128))]


@pytest.mark.gpu
@needs_hopper
@each_order
@pytest.mark.parametrize(("recipe", "tile"), WIDE_TILES, ids=[str(tile) for _, tile in WIDE_TILES])
def test_hoppers_tiles_of_several_pieces(recipe, tile, interleaved):
    recipe = recipe.but(activation=Gated(interleaved=interleaved), config=GemmConfig(tile=tile), split_k=1)
    check_gemm("hopper", **recipe.arguments(300, 1408, 384))


@pytest.mark.parametrize("m", [5, 130])
def test_pairs_of_a_b_that_is_contiguous_along_n(backend, m):
    check_gemm(backend, **FP16.but(orders="rrrr", activation=PAIRS).arguments(m, 176, 48))


@each_order
@pytest.mark.parametrize("case", GENERAL_CASES)
def test_any_shape_and_operand(general_backend, case, interleaved):
    recipe, sizes = GENERAL_CASES[case]
    activation = Gated(interleaved=interleaved, limit=1.1, alpha=1.702, shift=0.1)
    check_gemm(general_backend, **recipe.but(activation=activation).arguments(*sizes))


@pytest.mark.parametrize(
    "activation",
    [Gated(interleaved=True, **CLAMPED), Gated("gelu_tanh"), Gated((plus_1001, lambda x: x + 1001), **CLAMPED)],
    ids=["clamped", "gelu_tanh", "custom"],
)
def test_functions_and_options(backend, activation):
    check_gemm(backend, **FP16.but(activation=activation, out=torch.float32).arguments(70, 96, 48))


@pytest.mark.parametrize("function", ["silu", "gelu_tanh", thorough_case("gelu"), thorough_case("relu")])
def test_gates_from_tail_to_tail(backend, device, function):
    near, far = torch.linspace(-6, 6, 200, device=device), torch.logspace(1, 12, 20, device=device)
    arguments = same(torch.half, torch.float32, activation=Gated(function)).arguments(3, 480, 16)
    arguments["a"].zero_()
    gates = torch.cat([near, far, -far])
    check_gemm(backend, **arguments | {"bias": torch.cat([gates, torch.randn_like(gates)])})


def test_a_limit_does_not_hide_nan(backend):
    keywords = FP16.but(activation=Gated(interleaved=True, **CLAMPED), out=torch.float32).keywords(70, 96, 48)
    keywords["c"][0, 2] = keywords["c"][1, 5] = torch.nan
    assert octile.gemm(**keywords, backend=backend).isnan().nonzero().tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(("form", "m"), [(Form(), 200), (Form(group=64, smooth=True), 200), (Form(group=32), 5)])
def test_columns_past_the_end_reach_no_scale(backend, form, m):
    keywords = quantizing_keywords(INT8.but(activation=Gated(shift=50.0)), form, (m, 160, 128))
    keywords["bias"][80:] = 1000 * (torch.arange(80) < 8)
    check_quantized_gemm(backend, **keywords)


def test_swiglu_is_a_spelling_of_gated(backend):
    keywords = FP16.keywords(200, 304, 80)
    with octile.trace() as calls:
        results = [octile.gemm(**keywords | {"activation": each}, backend=backend) for each in ("swiglu", PAIRS)]
    assert_same_bits(*results)
    assert calls[0].name == calls[1].name


def test_known_values_of_gpt_oss(device):
    x = torch.tensor([[9.0, -9.0, -9.0, 9.0, 1.0, 0.5]], device=device)
    activation = Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)
    gates, ups = x.new_tensor([7, -9, 1]), x.new_tensor([-6, 8, 1.5])
    result = octile.gemm(x, torch.eye(6, device=device), activation=activation)
    torch.testing.assert_close(result[0], gates * (1.702 * gates).sigmoid() * ups)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_torch_compile(device):
    custom = plus_1001, lambda x: x + 1001

    def layer(x, weight, outside):
        codes = octile.quantize(x, octile.Quant(torch.int8), activation=outside).data
        return codes, *(octile.gemm(x, weight.T, activation=each) for each in (outside, Gated(custom, limit=2)))

    function = compiled(layer)
    for m, n, outside in (5, 32, HALVES), (9, 48, Gated(**CLAMPED)), (9, 48, Gated(**CLAMPED | {"limit": 0.5})):
        x, weight = (torch.randn(rows, 64, dtype=torch.half, device=device) for rows in (m, n))
        assert_same_as_eager(function, layer, x, weight, outside)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Gated("swiglu"), ValueError, "activation.function must be.*not 'swiglu'"),
        (lambda: Gated(Gated()), TypeError, "elementwise.*Gated"),
        (lambda: Gated(None), TypeError, "elementwise.*None"),
        (lambda: Gated(torch.relu), TypeError, "activation.function.*triton.jit"),
        (lambda: Gated(interleaved="yes"), TypeError, "interleaved"),
        (lambda: Gated(limit=0), ValueError, "limit must be positive"),
        (lambda: Gated(limit=torch.tensor(7.0)), TypeError, "limit must be a number"),
        (lambda: Gated(alpha=0.0), ValueError, "alpha must be positive"),
        (lambda: Gated(shift=torch.nan), ValueError, "shift must be finite"),
        (lambda: HALVES, ValueError, "N is 7.*multiple of 2.*Gated"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        octile.gemm(torch.ones(2, 4), torch.ones(4, 7), activation=make())
