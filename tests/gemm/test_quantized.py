"""Quantized: what its scale means, and views that keep the scale in step."""

import pytest
import torch
from support.gemm_oracle import real_values
from support.refusals import assert_refused

from octile import Quantized

SCALES = {
    "float": (None, None),
    "tensor": ((), None),
    "rows": ((8, 1), None),
    "columns": ((192,), None),
    "groups": ((8, 6), (1, 32)),
    "blocks": ((4, 6), (2, 32)),
}
VIEWS = {
    "transpose": lambda x: [x.T],
    "rows": lambda x: [x[2:6]],
    "split rows": lambda x: x.split([2, 6]),
    "split columns": lambda x: x.split([64, 128], -1),
}


def quantized(form):
    shape, block = SCALES[form]
    data = torch.randint(-128, 128, (8, 192), dtype=torch.int8)
    return Quantized(data, 0.25 if shape is None else torch.rand(shape), block)


def assert_views_agree(x, view):
    for part, expected in zip(view(x), view(real_values(x)), strict=True):
        assert part.data.untyped_storage().data_ptr() == x.data.untyped_storage().data_ptr()
        torch.testing.assert_close(part.dequantize(), expected.float())


def test_dequantize_blocks_that_overhang():
    x = Quantized(torch.full((3, 3), -2, dtype=torch.int8), torch.tensor([[1.0, 2.0], [3.0, 4.0]]), (2, 2))
    expected = torch.tensor([[-2, -2, -4], [-2, -2, -4], [-6, -6, -8]])
    torch.testing.assert_close(x.dequantize(), expected.float())
    torch.testing.assert_close(x.dequantize(torch.half), expected.half())


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form", SCALES)
def test_view(form, view):
    assert_views_agree(quantized(form), VIEWS[view])


@pytest.mark.parametrize("form", ["float", "tensor", "rows", "columns", "groups"])
def test_fused_projection_comes_apart_into_heads(form):
    assert_views_agree(quantized(form), lambda x: x.unflatten(-1, (3, 2, 32)).unbind(1))


MISTAKES = {
    "data is 16-bit": ({"data": torch.ones(8, 64).half()}, "data", "float16"),
    "scale is text": ({"scale": "1"}, "scale"),
    "scale does not broadcast": ({"scale": torch.ones(8)}, "scale"),
    "too few blocks": ({"scale": torch.ones(8, 3), "block": (1, 16)}, "scale"),
    "block is one number": ({"scale": torch.ones(8, 2), "block": 32}, "block"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(mistake):
    changes, *mentions = MISTAKES[mistake]
    assert_refused(Quantized, {"data": torch.ones(8, 64, dtype=torch.int8), "scale": 1.0} | changes, *mentions)
