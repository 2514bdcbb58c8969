"""Quantizing calls as torch operators: opcheck, torch.compile and autograd. No kernel matters, so all use the CPU."""

import pytest
import torch
from support.operators import assert_operator_passes_opcheck
from support.quant import tensors_of
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

WIDTH, HEADS = 32, 2

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def heads_of(x):
    return x.unflatten(-1, (HEADS, -1))


def merge_twice(x, quant, **options):
    lse = x.new_zeros(x.shape[0], HEADS, x.shape[1])
    return octile.merge_attention([heads_of(x)] * 2, [lse] * 2, quant=quant, **options)[0]


# Each quantizes something of the shape of x, [batch, rows, WIDTH].
ROW_CALLS = {
    "quantize": lambda x, quant: octile.quantize(x, quant, activation="silu"),
    "rms_norm": lambda x, quant: octile.rms_norm(x, torch.ones(WIDTH), quant=quant),
    "layer_norm": lambda x, quant: octile.layer_norm(x, torch.ones(WIDTH), residual=x, quant=quant)[0],
}
CALLS_WITH_OUT = {
    "gemm": lambda x, quant, **options: octile.gemm(x, torch.eye(WIDTH), quant=quant, **options),
    "attention": lambda x, quant, **options: octile.attention(*[heads_of(x)] * 3, quant=quant, **options),
    "merge": merge_twice,
}
CALLS = ROW_CALLS | CALLS_WITH_OUT


def blank_out(x):
    return octile.Quantized(torch.zeros_like(x, dtype=torch.int8), torch.zeros_like(x[..., :1]))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    options = {"scale": torch.tensor(0.1)} if name in ("rms_norm", "merge") else {"group": 24}
    quant = octile.Quant(torch.int8, smooth=torch.rand(WIDTH), **options)
    assert_operator_passes_opcheck(lambda: CALLS[name](torch.randn(2, 5, WIDTH), quant))


@pytest.mark.parametrize("name", CALLS_WITH_OUT)
def test_opcheck_into_out(name):
    x = torch.randn(2, 5, WIDTH)
    assert_operator_passes_opcheck(lambda: CALLS[name](x, octile.Quant(torch.int8), out=blank_out(x)))


def test_opcheck_with_keep():
    x, residual, keep = torch.randn(3, 5, WIDTH)
    assert_operator_passes_opcheck(
        lambda: octile.rms_norm(x, torch.ones(WIDTH), residual=residual, keep=keep, quant=octile.Quant(torch.int8))
    )


def three_quants(smooth, scale):
    return (
        octile.Quant(torch.int8, smooth=smooth, rounding="truncate"),
        octile.Quant(torch.float8_e4m3fn, group=24, scale_dtype=torch.half),
        octile.Quant(torch.float8_e5m2, scale=scale),
    )


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_compile_every_producer_at_any_size(built):
    def function(x, operands):
        quants = three_quants(*operands) if built == "inside" else operands[::-1]
        return tensors_of(tuple(call(x, quants[index % 3]) for index, call in enumerate(CALLS.values())))

    def arguments(batch, rows):
        operands = torch.rand(WIDTH), torch.rand(())
        transposed = torch.randn(rows, batch, WIDTH).transpose(0, 1)
        return transposed, operands if built == "inside" else three_quants(*operands)

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(4, 19))


def test_compile_a_chain_with_a_float_scale_as_an_argument():
    def function(x, weight, scale):
        activations = octile.quantize(x, octile.Quant(torch.int8, scale=scale))
        return tensors_of(octile.gemm(activations, weight.T, quant=octile.Quant(torch.int8)))

    fast, weight = compiled(function), octile.quantize(torch.randn(48, WIDTH), octile.Quant(torch.int8))
    for scale in (0.03, 0.5):
        assert_same_as_eager(fast, function, torch.randn(5, WIDTH), weight, scale)


def test_compiled_calls_write_a_callers_tensors():
    def function(x, outs, keep):
        for call, out in zip(CALLS_WITH_OUT.values(), outs, strict=True):
            call(x, octile.Quant(torch.int8), out=out)
        octile.rms_norm(x, torch.ones(WIDTH), quant=octile.Quant(torch.int8), keep=keep)

    x = torch.randn(3, 5, WIDTH)
    actual, expected = ((tuple(blank_out(x) for _ in CALLS_WITH_OUT), torch.zeros_like(x)) for _ in range(2))
    compiled(function)(x, *actual)
    function(x, *expected)
    assert_same_bits(tensors_of(actual), tensors_of(expected))


def assert_forward_only(function, source):
    expected = function()
    source.requires_grad_()
    result = function()
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match="forward-only"):
        result.sum().backward()


@pytest.mark.parametrize("source", ["x", "smooth"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_forward_runs_and_backward_raises(name, dtype, source):
    inputs = {"x": torch.randn(2, 5, WIDTH), "smooth": torch.rand(WIDTH)}
    quant = octile.Quant(dtype, smooth=inputs["smooth"])
    assert_forward_only(lambda: CALLS[name](inputs["x"], quant).dequantize(), inputs[source])


@pytest.mark.parametrize("name", CALLS_WITH_OUT)
def test_backward_through_a_callers_out_raises(name):
    x = torch.randn(2, 5, WIDTH)
    assert_forward_only(lambda: CALLS[name](x, octile.Quant(torch.int8), out=blank_out(x)).dequantize(), x)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_backward_through_each_result_of_a_norm_raises(name):
    def results():
        keep = torch.empty_like(x)
        return *getattr(octile, name)(x, torch.ones(WIDTH), residual=torch.ones_like(x), keep=keep), keep

    for index in range(3):
        x = torch.randn(5, WIDTH)
        assert_forward_only(lambda index=index: results()[index], x)
