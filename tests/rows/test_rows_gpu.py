"""What only a GPU reaches: grid limits, 64-bit offsets, graphs, and the choice of a back end."""

import pytest
import torch
from support.guards import Guarded
from support.machine import needs_hopper
from support.quant import PER_ROW, Form, tensors_of
from support.rows import check_norm, check_quantize, norm_inputs, random_rows
from support.streams import capture
from support.tensors import spread_over
from support.tolerance import assert_same_bits

import octile

pytestmark = pytest.mark.gpu

WIDTH = 512


def test_rows_beyond_a_grid_axis():
    for shape in [(70_001, WIDTH), (66_000, 2, WIDTH)]:
        check_quantize(random_rows(*shape).transpose(0, -2), PER_ROW.quant(WIDTH), "portable")
    inputs = norm_inputs("rms_norm", 70_001, WIDTH, residual=torch.half)
    check_norm("rms_norm", "portable", **inputs, quant=PER_ROW.quant(WIDTH))


def test_offsets_past_32_bits(huge_buffer):
    quant = PER_ROW.quant(WIDTH)
    for axis in range(3):
        check_quantize(spread_over(huge_buffer, random_rows(3, 5, WIDTH), axis), quant, "portable")

    inputs = norm_inputs("rms_norm", 5, WIDTH, residual=torch.half) | {"quant": quant}
    inputs["keep"] = torch.empty_like(inputs["x"])
    expected = *tensors_of(octile.rms_norm(**inputs)), inputs["keep"].clone()
    for name in ("x", "residual", "keep"):
        inputs["keep"].zero_()
        spread = inputs | {name: spread_over(huge_buffer, inputs[name], 0)}
        assert_same_bits((*tensors_of(octile.rms_norm(**spread)), spread["keep"]), expected)


def test_more_than_2_to_the_31_codes():
    row, quant = random_rows(1, WIDTH), PER_ROW.quant(WIDTH)
    expected = check_quantize(row, quant, "portable")
    result = octile.quantize(row.expand(2**31 // WIDTH + 9, WIDTH), quant)
    assert (result.data[-20:] == expected.data).all()
    assert (result.scale == expected.scale).all()


def test_graph_reads_new_values_and_smoothing():
    inputs = norm_inputs("layer_norm", 9, 768, residual=torch.half)
    quant, keep = Form(smooth=True).quant(768), torch.empty_like(inputs["x"])

    def call():
        return tensors_of(octile.layer_norm(**inputs, quant=quant, keep=keep))

    graph, result = capture(call)
    for tensor in (*inputs.values(), quant.smooth):
        tensor.normal_()
    graph.replay()
    assert_same_bits((*result, keep.clone()), (*call(), keep))


def test_graph_holds_a_float_scale():
    """Copying it from the host would break the capture."""
    x, quant = random_rows(1, WIDTH), Form(static="float").quant(WIDTH)
    graph, result = capture(lambda: octile.quantize(x, quant))
    x.normal_()
    graph.replay()
    assert_same_bits(tensors_of(result), tensors_of(check_quantize(x, quant, "portable")))


@pytest.mark.parametrize("backend", [None, pytest.param("hopper", marks=needs_hopper)])
def test_every_gpu_runs_the_portable_kernel(backend):
    with octile.trace() as calls:
        octile.quantize(random_rows(3, WIDTH), PER_ROW.quant(WIDTH), backend=backend)
    assert [call.backend for call in calls] == ["portable"]


def test_reference_on_a_gpu():
    inputs = norm_inputs("layer_norm", 9, 400, residual=torch.half)
    quant, keep = Form(torch.float8_e4m3fn, group=128, smooth=True).quant(400), Guarded((9, 400), torch.half)
    check_norm("layer_norm", "reference", **inputs, quant=quant, keep=keep)


def test_programs_that_share_a_row_go_through_many_rows():
    width = 70_000
    check_quantize(random_rows(301, width), PER_ROW.quant(width), "portable")
    inputs = norm_inputs("layer_norm", 3, 101, width, residual=torch.half)
    check_norm("layer_norm", "portable", **inputs, quant=PER_ROW.quant(width))
