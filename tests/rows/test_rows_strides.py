"""Any strides and alignment."""

import pytest
import torch
from support.guards import Guarded
from support.quant import PER_ROW, Form
from support.rows import check_norm, check_quantize, norm_inputs, random_rows
from support.tensors import misaligned, stored_as, with_row_pitch

import octile

SHAPE = (2, 5, 512)


def every_other_column(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


LAYOUTS = {
    "padded rows": lambda x: with_row_pitch(x, 528),
    "odd pitch": lambda x: with_row_pitch(x, 577),
    "one element in": lambda x: misaligned(x, 1),
    "four elements in": lambda x: misaligned(x, 4),
    "every other column": every_other_column,
    "column-major": lambda x: stored_as(x, (2, 0, 1)),
    "leading axes swapped": lambda x: stored_as(x, (1, 0, 2)),
    "one row repeated": lambda x: x[:1, :1].expand(SHAPE),
    "one column repeated": lambda x: x[..., :1].expand(SHAPE),
}


def test_layouts_in_turn(general_backend):
    """In one test, so that a kernel cached for one layout would meet the others."""
    for layout in LAYOUTS.values():
        check_quantize(layout(random_rows(*SHAPE)), PER_ROW.quant(512), general_backend)


def test_leading_axes_that_cannot_be_merged(general_backend):
    x = random_rows(3, 4, 3, 4, 512)[:2, :3, :2, :3]
    check_quantize(x, PER_ROW.quant(512), general_backend)


def test_a_few_heads_of_many_tokens(general_backend):
    inputs = norm_inputs("rms_norm", 19, 7, 64, residual=torch.half)
    inputs = {name: tensor[:, 2:5] if tensor.ndim == 3 else tensor for name, tensor in inputs.items()}
    keep = Guarded((19, 4, 64), torch.half, lambda keep: keep[:, 1:])
    check_norm("rms_norm", general_backend, **inputs, quant=PER_ROW.quant(64), keep=keep)


@pytest.mark.parametrize(
    ("x", "residual", "vectors", "keep"),
    [
        ("padded rows", "leading axes swapped", "one element in", lambda keep: keep[..., 3:515]),
        ("column-major", "odd pitch", "every other column", lambda keep: keep[..., ::2]),
    ],
    ids=["misaligned", "strided"],
)
def test_each_tensor_of_a_norm_has_its_own_layout(general_backend, x, residual, vectors, keep):
    inputs = norm_inputs("layer_norm", *SHAPE, residual=torch.half)
    layouts = {"x": x, "residual": residual, "weight": vectors, "bias": vectors}
    inputs = {name: LAYOUTS[layouts[name]](tensor) for name, tensor in inputs.items()}
    quant = octile.Quant(torch.int8, smooth=LAYOUTS[vectors](Form(smooth=True).quant(512).smooth.half()))
    check_norm("layer_norm", general_backend, **inputs, quant=quant, keep=Guarded((2, 5, 1024), torch.half, keep))
