"""`scaled_dot_product_attention` against PyTorch's own, in fp64 on the CPU."""

import subprocess
import sys

import pytest
import torch
from support.machine import DEVICE
from support.tensors import randn
from support.tracing import compiled
from torch.nn import functional
from torch.nn.attention import bias

from octile.compat.sdpa import scaled_dot_product_attention

# In a process of its own, because importing PyTorch's test library freezes global flags. It imports `expecttest` too,
# which no sample needs.
SAVE_SAMPLES = """
import sys, unittest, unittest.mock, torch
sys.modules["expecttest"] = unittest.mock.MagicMock(TestCase=unittest.TestCase)
from torch.testing._internal.common_methods_invocations import op_db
(info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
samples = [((each.input, *each.args), each.kwargs) for each in info.sample_inputs("cpu", torch.float32)]
torch.save(samples, sys.argv[1])
"""


def moved(value, device, dtype):
    if type(value) is not torch.Tensor:
        return value
    return value.to(device, dtype if value.is_floating_point() else None)


def run(function, device, dtype, args, options):
    options = {name: moved(value, device, dtype) for name, value in options.items()}
    return function(*(moved(value, device, dtype) for value in args), **options)


def assert_as_pytorch(*args, **options):
    actual = run(scaled_dot_product_attention, DEVICE, torch.float32, args, options)
    expected = run(functional.scaled_dot_product_attention, "cpu", torch.float64, args, options)
    torch.testing.assert_close(actual.cpu(), expected.float(), atol=2e-4, rtol=2e-4)


def assert_dropped_as_pytorch(q, k, v, dropout_p, **options):
    """The generators differ. With one-hot values, each weight is either 0 or PyTorch's, scaled up."""
    one_hot = torch.eye(*v.shape[-2:]).expand(v.shape)
    options |= {"scale": 0.01}  # so that no weight underflows
    weights = functional.scaled_dot_product_attention(q, k, one_hot, **options)
    args = q, k, one_hot
    kept = run(scaled_dot_product_attention, DEVICE, torch.float32, args, options | {"dropout_p": dropout_p}).cpu()
    torch.testing.assert_close(kept, weights * (kept != 0) / (1 - dropout_p), atol=2e-4, rtol=2e-4)
    return (kept == 0)[weights > 0]


def test_pytorchs_own_samples(tmp_path):
    subprocess.run([sys.executable, "-c", SAVE_SAMPLES, tmp_path / "samples.pt"], check=True)
    samples, dropped = torch.load(tmp_path / "samples.pt"), {}
    assert len(samples) >= 12
    for args, options in samples:
        if options.get("dropout_p"):
            dropped.setdefault(options["dropout_p"], []).append(assert_dropped_as_pytorch(*args, **options))
        else:
            assert_as_pytorch(*args, **options)
    assert dropped
    for share, flags in dropped.items():
        assert torch.cat(flags).float().mean().item() == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "grouped"),
    [
        ((), (), (), (5, 7), False),
        ((4,), (1,), (), (4, 1, 7), False),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 1, 5, 7), False),
        ((2, 1, 3, 4), (2, 1, 1), (3, 4), (3, 4, 5, 7), False),
        ((2, 1), (2, 4), (2, 4), (5, 7), False),
        ((2, 4), (2, 2), (2, 2), (2, 4, 5, 7), True),
        ((3, 2, 6), (2, 2), (3, 1, 3), (6, 5, 7), True),
        ((0, 4), (0, 4), (0, 4), (5, 7), False),
    ],
)
def test_any_batch_axes(q, k, v, mask, grouped):
    qkv = torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 8)
    assert_as_pytorch(*qkv, is_causal=True, enable_gqa=grouped)
    assert_as_pytorch(*qkv, torch.randn(mask), scale=0.7, enable_gqa=grouped)


def test_bool_mask_with_an_empty_row_and_a_narrower_value():
    mask = torch.rand(5, 7) < 0.6
    mask[2] = False
    assert_as_pytorch(torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 4), mask)


@pytest.mark.parametrize("make", [bias.causal_upper_left, bias.causal_lower_right])
def test_causal_bias(make):
    assert_as_pytorch(torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 4, 7, 8), attn_mask=make(5, 7))


def test_dropout_of_everything():
    assert_as_pytorch(*torch.randn(3, 2, 4, 5, 8), dropout_p=1.0, is_causal=True)


def test_heads_that_were_side_by_side_still_are():
    qkv = randn(3, 2, 5, 4, 8, dtype=torch.float32).transpose(2, 3)
    assert_as_pytorch(*qkv, is_causal=True)
    assert scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).is_contiguous()


def test_autocast():
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            f(q, k, v.half()) for f in (scaled_dot_product_attention, functional.scaled_dot_product_attention)
        )
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiles_whole():
    args = *randn(3, 2, 3, 4, 5, 8, dtype=torch.float32), randn(3, 1, 5, 5, dtype=torch.float32)
    assert torch.equal(compiled(scaled_dot_product_attention)(*args), scaled_dot_product_attention(*args))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(8,), (7, 8), (7, 8)], {}, "query must have at least 2 axes"),
        ([(1, 4, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)], {}, "enable_gqa=True"),
        ([(1, 4, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8)], {"enable_gqa": True}, "3 heads, which must divide"),
        ([(4, 1, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)], {}, "must broadcast"),
        ([(5, 8), (7, 8), (7, 8), (2, 5, 7)], {}, "attn_mask must broadcast"),
        ([(5, 8)] * 3, {"attn_mask": bias.causal_upper_left(5, 5), "is_causal": True}, "conflicts"),
        ([(5, 8)] * 3, {"dropout_p": -0.1}, "dropout.p"),
    ],
)
def test_bad_argument_is_named(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(*map(torch.randn, shapes), **options)


def test_nested_tensor_is_refused():
    nested = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    with pytest.raises(ValueError, match="query is a nested tensor"):
        scaled_dot_product_attention(nested, nested, nested)
