"""What follows from one declaration: operators, checks, signatures and a backward pass."""

import inspect
from typing import NamedTuple, get_type_hints

import numpy as np
import pytest
import torch
from support.attention import batched_qkv
from support.operators import assert_operator_passes_opcheck
from support.tensors import indices, randn
from support.tracing import assert_same_as_eager, compiled

import octile
from octile.operands.checks import Written
from octile.ops.attention import api, merge
from octile.ops.core.gradients import Formula
from octile.ops.core.operation import Operation, Prepared
from octile.ops.gemm import api as gemm_api
from octile.ops.moe import api as moe_api

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


class Shift(NamedTuple):
    shift: float = 0.0


class AffineCall(NamedTuple):
    x: torch.Tensor
    gain: torch.Tensor | float
    options: Shift = Shift()
    out: Written[torch.Tensor | None] = None


def prepare(call):
    out = torch.empty_like(call.x) if call.out is None else call.out
    return Prepared((out if call.out is None else None,), lambda: out.copy_(call.x * call.gain + call.options.shift))


def backward(call, results, gradients):
    return {"x": gradients[0] * call["gain"], "gain": (gradients[0] * call["x"]).sum()}


AFFINE = Operation("_test_affine", AffineCall, prepare, results=1, formula=Formula(backward))


def affine(x, gain, **options):
    return AFFINE({"x": x, "gain": gain, **options})


def test_a_declaration_traces_whole():
    x = torch.randn(5, 3)
    assert torch.equal(affine(x, 2, shift=1)[0], 2 * x + 1)
    assert_same_as_eager(compiled(affine), affine, x, torch.tensor(3.0))
    out = torch.zeros(5, 3)
    compiled(lambda x, out: affine(x, 2.0, out=out))(x, out)
    assert torch.equal(out, 2 * x)


@pytest.mark.parametrize("options", [{}, {"out": torch.zeros(5, 3)}], ids=["functional", "out"])
def test_its_operators_pass_opcheck(options):
    assert_operator_passes_opcheck(lambda: affine(torch.randn(5, 3), 2.0, **options))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_its_backward_formula_gets_the_call(wrap):
    x, gain = torch.randn(5, 3, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    wrap(affine)(x, gain, shift=1.0)[0].sum().backward()
    assert x.grad.eq(3).all()
    torch.testing.assert_close(gain.grad, x.sum())


def test_its_checks_name_the_argument():
    x = torch.randn(5, 3)
    with pytest.raises(TypeError, match="gain must be a tensor or a number, not str"):
        affine(x, "2")
    with pytest.raises(TypeError, match="no option 'shfit'; it takes x, gain, shift, out"):
        affine(x, 2, shfit=1)
    with pytest.raises(ValueError, match="gain is on meta but x is on cpu"):
        affine(x, torch.empty((), device="meta"))
    with pytest.raises(ValueError, match="out overlaps x"):
        affine(x, 2, out=x[:])


@pytest.mark.parametrize(
    ("function", "typed"),
    [
        (octile.attention, api._DenseOptions),
        (octile.packed_attention, api._PackedOptions),
        (octile.paged_attention, api._PagedOptions),
        (octile.merge_attention, merge._Options),
        (octile.gemm, gemm_api._Options),
        (octile.route, moe_api._RouteOptions),
        (octile.grouped_gemm, moe_api._GroupedOptions),
        (octile.moe, moe_api._MoeOptions),
    ],
)
def test_type_checkers_see_every_option(function, typed):
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert get_type_hints(typed) == {
        name: kind for name, kind in keywords.items() if name not in ("quant", "return_lse")
    }


def test_numpy_scalars_pass_for_pythons():
    qkv = batched_qkv(9, 20)
    given = {"scale": np.float32(0.25), "window": (np.int64(3), np.int32(0)), "causal": np.True_, "splits": np.int8(1)}
    expected = octile.attention(*qkv, scale=0.25, window=(3, 0), causal=True, splits=1)
    assert torch.equal(octile.attention(*qkv, **given), expected)


@pytest.mark.parametrize(
    "operand",
    [
        octile.quantize(randn(4, 64), octile.Quant(torch.int8, group=32)),
        octile.Quantized(torch.ones(4, dtype=torch.int8), 0.5),
        octile.Sequences(indices([0, 4]), max_length=4),
        octile.PagedCache.empty(2, 2, 4, 8, dtype=torch.int8, k_layout="phds", scale_layout="sh"),
    ],
    ids=lambda operand: type(operand).__name__,
)
def test_an_operand_moves_whole(operand):
    moved = operand.to("meta")
    assert type(moved) is type(operand)
    for name, value in vars(operand).items():
        after = getattr(moved, name)
        if isinstance(value, torch.Tensor):
            assert (after.is_meta, after.shape, after.dtype) == (True, value.shape, value.dtype)
            assert getattr(operand.to(value.device), name) is value
        else:
            assert after == value
    with pytest.raises(TypeError, match="takes a device"):
        operand.to(torch.float16)
