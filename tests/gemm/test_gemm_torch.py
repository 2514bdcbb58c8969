"""GEMM as torch operators: opcheck, fake tensors, torch.compile and autograd."""

import pytest
import torch
from support.gemm import run_guarded
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES
from support.operators import assert_operator_passes_opcheck
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled, describe
from torch._subclasses import FakeTensorMode

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
@pytest.mark.parametrize("name", ["fp16 device scalars", "int8 groups", "interleaved to int8"])
def test_opcheck(name, into):
    keywords = RECIPES[name].keywords(5, 32, 96) | {"backend": "reference"}
    out = torch.zeros_like(octile.gemm(**keywords)) if into else None
    assert_operator_passes_opcheck(lambda: octile.gemm(**keywords, out=out))


def faked(mode, value):
    if isinstance(value, octile.Quantized):
        return octile.Quantized(faked(mode, value.data), faked(mode, value.scale), value.block)
    return mode.from_tensor(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", ["bf16 batches gelu", "fp16 swiglu", "e4m3 blocks", "interleaved vectors"])
def test_fake_tensors_have_the_real_shape_and_strides(name):
    keywords = RECIPES[name].keywords(5, 32, 96)
    real = octile.gemm(**keywords, backend="reference")
    with FakeTensorMode() as mode, octile.trace() as calls:
        fake = octile.gemm(**{key: faked(mode, value) for key, value in keywords.items()})
    assert describe([fake]) == describe([real])
    assert not calls


def fp16_operands(*sizes):
    keywords = FIXED_FP16.keywords(*sizes)
    return keywords["a"].clone(), keywords["b"].clone(), keywords["c"].clone()


def fixed_gemm(a, b, c, **options):
    return octile.gemm(a, b, c, **{"alpha": 0.5, "beta": 2.0} | options, split_k=1, config=FIXED_FP16.config)


def test_compile_transposed_weights_of_any_size(backend):
    def function(a, weight, c):
        return (fixed_gemm(a, weight.T, c, backend=backend),)

    def arguments(*sizes):
        a, b, c = fp16_operands(*sizes)
        return a, b.T.contiguous(), c

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(9, 32, 48))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(130, 80, 96))


@pytest.mark.parametrize("built", ["inside", "outside"])
@pytest.mark.parametrize("name", ["int8 vectors", "e4m3 blocks"])
def test_compile_with_quantized_operands(name, built):
    recipe = RECIPES[name]
    a_block, b_block = (form if isinstance(form, tuple) else None for form in (recipe.a_scale, recipe.b_scale))

    def function(a, b, bias):
        if built == "inside":
            a, b = octile.Quantized(*a, a_block), octile.Quantized(*b, b_block)
        return (octile.gemm(a, b, bias=bias),)

    def arguments(*sizes):
        keywords = recipe.keywords(*sizes)
        a, b = ((keywords[key].data.clone(), keywords[key].scale.clone()) for key in "ab")
        if built == "outside":
            a, b = octile.Quantized(*a, a_block), octile.Quantized(*b, b_block)
        return a, b, keywords["bias"].clone() if recipe.bias else None

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(*RAGGED))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(210, 304, 368))


def test_compile_with_scalars_as_arguments():
    def function(a, b, c, alpha, beta):
        return (octile.gemm(a, b, c, alpha=alpha, beta=beta, backend="reference"),)

    fast, operands = compiled(function), fp16_operands(9, 32, 48)
    for alpha, beta in [(0.3, 2.0), (0.1, -1.5), (1.0, 0.0)]:
        assert_same_as_eager(fast, function, *operands, alpha, beta)


def test_compile_the_interleaved_layout():
    def function(x, weight):
        panels = octile.gemm(octile.interleave(x), octile.interleave(weight), layout="interleaved", backend="reference")
        return (octile.deinterleave(panels),)

    x, weight = (torch.randint(-128, 128, (rows, 96), dtype=torch.int8) for rows in (5, 64))
    assert torch.equal(compiled(function)(x, weight)[0], x.int() @ weight.int().T)


def chained(a, b, c):
    """The functional form, a caller's out, and out as c, with PyTorch's own work before and after."""
    first = fixed_gemm(a * 2, b, c)
    second = fixed_gemm(a, b, first, out=torch.empty_like(first))
    fixed_gemm(a, b, first, out=first)
    return -first, -second


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_every_form(compiler):
    assert_same_as_eager(compiled(chained, compiler), chained, *fp16_operands(*RAGGED))


def test_inference_mode_and_autocast_change_nothing(backend, device):
    arguments = FIXED_FP16.arguments(9, 32, 48)
    expected, _ = run_guarded(backend, **arguments)
    for mode in (torch.inference_mode(), torch.autocast(device.type, torch.bfloat16)):
        with mode:
            assert_same_bits(run_guarded(backend, **arguments)[0], expected)


def everything_differentiable(a, scale, c, bias, alpha, out):
    b = octile.Quantized(torch.ones(8, 6, dtype=torch.int8), scale)
    return octile.gemm(a, b, c, alpha=alpha, bias=bias, out=torch.empty_like(c) if out else None, backend="reference")


@pytest.mark.parametrize("out", [False, True], ids=["functional", "out"])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [*((name, lambda function: function) for name in ("a", "scale", "c", "bias", "alpha")), ("a", compiled)],
)
def test_forward_runs_and_backward_raises(name, wrap, out):
    inputs = {"a": torch.randn(4, 8).half(), "c": torch.randn(4, 6).half(), "bias": torch.randn(6).half()}
    inputs |= {"scale": torch.rand(1, 6), "alpha": torch.rand(())}
    expected = everything_differentiable(**inputs, out=out)
    inputs[name].requires_grad_()
    result = wrap(everything_differentiable)(**inputs, out=out)
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match="forward-only"):
        result.sum().backward()
