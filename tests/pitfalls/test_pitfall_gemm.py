"""The sizes and values that break GEMMs, with 4-bit weights and with gates. test_pitfall_operands has their layouts."""

import pytest
import torch
from pitfalls.test_pitfall_memory import count_kernels
from support.four_bit import KINDS
from support.gemm import check_gemm, laid_out
from support.gemm_oracle import real_values
from support.gemm_recipes import E4M3, four_bit, same
from support.machine import DEVICE, too_slow_to_interpret
from support.tensors import randn

import octile
from octile import Gated, Quant, Quantized4

RECIPES = {
    **{kind: four_bit(kind, scalars="value", bias=True) for kind in ("int4 zeros", "mxfp4", "nvfp4")},
    "halves": same(torch.half, scalars="value", bias=True, activation=Gated()),
    "pairs": same(torch.half, scalars="value", bias=True, activation=Gated(interleaved=True)),
    "int4 in halves": four_bit("int4 zeros", scalars="value", bias=True, activation=Gated()),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


@each_recipe
def test_empty_extents(general_backend, recipe):
    for batch, *sizes in [((), 0, 64, 32), ((), 3, 0, 32), ((), 3, 64, 0), ((0,), 3, 64, 32)]:
        check_gemm(general_backend, **recipe.but(batch=batch).arguments(*sizes))


@each_recipe
@too_slow_to_interpret
def test_uneven_slices(backend, recipe):
    check_gemm(backend, **recipe.but(split_k=8).arguments(8, 64, 12_800))


@each_recipe
def test_a_batch_beyond_a_grids_side(gpu_backend, recipe):
    check_gemm(gpu_backend, **recipe.but(batch=(66_000,)).arguments(1, 64, 32))


def test_gated_fp8_sums_of_one_sign(gpu_backend):
    def error(depth):
        a, b = (torch.rand(rows, depth, device=DEVICE).to(E4M3) for rows in (8, 128))
        result = octile.gemm(a, b.T, activation=Gated("relu"), out_dtype=torch.float32, split_k=1, backend=gpu_backend)
        gates, ups = (real_values(a) @ real_values(b).T).chunk(2, 1)
        return (result / (gates * ups) - 1).abs().max()

    assert error(2**17) <= 2 * max(error(2**12), 2**-9)


def through_4_bits(values, **options):
    identity = Quantized4.from_float(torch.eye(64, dtype=torch.half, device=DEVICE), "mxfp4")
    return octile.gemm(values, identity.T, **options)


def with_gates_of_1(values):
    return torch.cat((torch.ones_like(values), values), 1)


def through_gates(values, **options):
    identity = laid_out(torch.eye(128, dtype=torch.half, device=DEVICE), "c")
    return octile.gemm(with_gates_of_1(values), identity, activation=Gated("relu"), **options)


def through_gated_rows(values, quant, backend):
    return octile.quantize(with_gates_of_1(values), quant, activation=Gated("relu"))


@pytest.mark.parametrize("copy", [through_4_bits, through_gates, through_gated_rows])
def test_codes_of_a_row_of_zeros_and_of_values_that_would_truncate(backend, copy):
    values = randn(2, 64).zero_()
    values[1, :3] = values.new_tensor([127, 0.9, -0.9])
    out = copy(values, quant=Quant(torch.int8), backend=backend)
    assert out.data.tolist() == [[0] * 64, [127, 1, -1] + [0] * 61]
    assert (out.scale.isfinite() & (out.scale > 0)).all()


@pytest.mark.parametrize("options", [{"format": name} for name in ("int4", "mxfp4", "nvfp4")] + [{"symmetric": False}])
def test_a_weights_row_of_zeros(options):
    weight = randn(2, 128)
    weight[0] = 0
    for values in (weight, 0 * weight):
        assert Quantized4.from_float(values, **options).dequantize()[0].tolist() == [0] * 128


@pytest.mark.parametrize(("kind", "activation"), [("int4", None), ("mxfp4", Gated()), (None, Gated())], ids=str)
def test_1_to_200_rows_need_a_handful_of_kernels(kind, activation):
    weight = (KINDS[kind].weight(512, 256) if kind else randn(512, 256)).to("meta").T

    def calls():
        for rows in range(1, 201):
            octile.gemm(torch.empty(rows, 256, dtype=torch.half, device="meta"), weight, activation=activation)

    assert count_kernels(calls) <= 6
