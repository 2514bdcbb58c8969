"""`moe` against its oracle."""

import pytest
import torch
from support.guards import Guarded
from support.machine import rounded_rightly_here, rounds_to_fp8, skip_if_inexact_here, slow_case, thorough_case
from support.moe import checked_moe, layer, quantized
from support.moe_oracle import naive_moe
from support.quant_oracle import assert_quantized
from support.refusals import assert_refused
from support.tensors import indices, randn
from support.tolerance import assert_same_bits

import octile
from octile import Gated, Quant
from octile.kernels.moe import arguments as limits
from octile.ops.moe import plan

HALF, INT8, E4M3 = torch.half, torch.int8, torch.float8_e4m3fn


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16, torch.float32], ids=str)
def test_floats(general_backend, dtype):
    skip_if_inexact_here(dtype)
    assert checked_moe(layer(hidden=72, width=44, kind=dtype, dtype=dtype), general_backend).dtype == dtype


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
def test_16_bit_floats_in_aligned_rows(backend, dtype):
    skip_if_inexact_here(dtype)
    arguments = layer(hidden=72, width=48, kind=dtype, dtype=dtype)
    checked_moe(arguments | {"x": randn(7, 2, 72, dtype=dtype)[:, 1]}, backend, out_dtype=dtype)


def test_fp64_runs_on_the_reference():
    assert checked_moe(layer(kind=torch.float64, dtype=torch.float64), None).dtype == torch.float64


@pytest.mark.parametrize("kind", [INT8, slow_case((E4M3, (128, 128))), "int4 zeros", "mxfp4", "nvfp4"], ids=str)
def test_quantized_weights_under_16_bits(backend, kind):
    checked_moe(layer(count=3, hidden=96, width=160, kind=kind), backend)


@pytest.mark.thorough
@pytest.mark.parametrize("tokens", [1, 4, 128])
def test_the_experts_of_a_tiny_gpt_oss(backend, tokens):
    """Each GEMM is one step of its narrowest tile. The plug-in's tests have this layer in an engine."""
    dtype, gate = rounded_rightly_here(torch.bfloat16), Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)
    biases = {"gate_up_bias": randn(4, 320, dtype=dtype), "down_bias": randn(4, 256, dtype=dtype)}
    checked_moe(layer(tokens, 4, 2, 256, 160, "mxfp4", dtype, gate) | biases, backend)


@pytest.mark.parametrize("dtype", [INT8, pytest.param(E4M3, marks=rounds_to_fp8)], ids=str)
@pytest.mark.parametrize(
    ("block", "options", "width"),
    [(None, {}, 80), ((128, 128), {"group": 128}, 176), ((128, 128), {"group": 128}, 48), (None, {"scale": 0.04}, 32)],
    ids=["rows", "blocks", "one block", "static"],
)
def test_quantized_inputs(backend, dtype, block, options, width):
    arguments = layer(count=3, hidden=160, width=width, kind=(dtype, block))
    checked_moe(arguments | {"inputs": Quant(dtype, **options), "gate_up_bias": randn(3, 2 * width)}, backend)


@pytest.mark.parametrize("inputs", [None, Quant(INT8, group=32)], ids=["16-bit hidden", "8-bit hidden"])
def test_x_that_is_quantized_already(backend, inputs):
    arguments = layer(kind=INT8) | {"x": quantized(7, 64, block=(4, 32)), "inputs": inputs}
    if inputs is None:
        arguments["down"] = arguments["down"].dequantize(HALF)
    checked_moe(arguments, backend, out_dtype=HALF)


@pytest.mark.parametrize("inputs", [None, Quant(INT8), Quant(INT8, group=32)], ids=["floats", "rows", "groups"])
def test_one_token_gives_the_same_without_a_sort(backend, inputs):
    arguments = layer(tokens=2, top_k=3, width=80, kind=INT8) | {"inputs": inputs}
    first = {name: arguments[name][:1] for name in ("x", "experts", "weights")}
    assert_same_bits(checked_moe(arguments | first, backend), octile.moe(**arguments, backend=backend)[:1])


def test_gpt_oss_layout(backend):
    arguments = layer(activation=Gated(interleaved=True, limit=1.0, alpha=1.702, shift=1.0))
    arguments |= {name: arguments[name].contiguous() for name in ("gate_up", "down")}
    checked_moe(arguments | {"gate_up_bias": randn(4, 64), "down_bias": randn(4, 64)}, backend)


def test_elementwise_activation_and_strided_arguments(general_backend):
    arguments = layer(activation="gelu")
    arguments |= {"experts": arguments["experts"].long(), "weights": arguments["weights"].half()}
    arguments |= {name: arguments[name].T.contiguous().T for name in ("x", "experts", "weights")}
    out = Guarded((64, 9), HALF, lambda x: x.T[:7])
    assert checked_moe(arguments, general_backend, out=out.tensor) is out.tensor
    out.assert_guards_intact()


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "count": 1024, "top_k": 16},
        {"tokens": 1, "count": 2, "top_k": 3},
        {"tokens": 150, "count": 1, "top_k": 1},
        {"tokens": 50, "count": 5, "top_k": 3},
        thorough_case({"tokens": 700, "count": 70, "top_k": 3}),
    ],
    ids=str,
)
def test_sizes(backend, sizes):
    checked_moe(layer(hidden=16, width=16, **sizes), backend)


@pytest.mark.thorough
@pytest.mark.parametrize(("hidden", "width", "kind"), [(256, 704, (INT8, (128, 128))), (2880, 64, "mxfp4")])
def test_widths_that_are_no_multiple_of_a_tile(backend, hidden, width, kind):
    inputs = None if kind == "mxfp4" else Quant(INT8, group=128)
    checked_moe(layer(count=2, hidden=hidden, width=width, kind=kind) | {"inputs": inputs}, backend)


@pytest.mark.parametrize("inputs", [None, Quant(INT8)], ids=["floats", "codes"])
def test_chunks(backend, monkeypatch, inputs):
    arguments = layer(tokens=11, count=2, kind=INT8) | {"inputs": inputs}
    whole = octile.moe(**arguments, backend=backend)
    monkeypatch.setattr(limits, "CHUNK_ASSIGNMENTS", 11)
    with octile.trace():  # so that no plan is used
        assert_same_bits(checked_moe(arguments, backend), whole)


@pytest.mark.parametrize("tokens", [1, 7])
def test_expert_map_and_experts_that_add_nothing(backend, tokens):
    arguments = layer(tokens, count=2, top_k=4) | {"expert_map": indices([1, -1, 0], torch.int64)}
    arguments["experts"] = indices([[0, 3, -1, 2], [1, 1, -1, 3], [2, 2, 0, 1], *[[-1, 3, 1, 0]] * 4][:tokens])
    arguments["weights"][arguments["experts"] % 2 == 1] = torch.nan
    result = checked_moe(arguments | {"down_bias": randn(2, 64)}, backend)
    assert not result[1:2].any()


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("expert_map", [None, [2, 4, -7, 0]])
def test_bad_indices_are_skipped_where_they_are_not_checked(backend, monkeypatch, tokens, expert_map):
    monkeypatch.setattr(plan, "checks_values", lambda device: False)
    experts = indices([[2**32 + 1, 0, 1], [-2, 2, 5], [3, -(2**40), 2**31 - 1]][:tokens], torch.int64)
    checked_moe(
        layer(tokens, top_k=3) | {"experts": experts, "expert_map": expert_map and indices(expert_map)}, backend
    )


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"count": 0}, {"hidden": 0}], ids=str)
def test_nothing_to_add(general_backend, sizes):
    arguments = layer() if "hidden" in sizes else layer(**sizes)
    if "hidden" in sizes:
        arguments |= {"x": randn(7, 0), "gate_up": randn(4, 0, 64), "down": randn(4, 32, 0)}
    result = octile.moe(**arguments, backend=general_backend)
    assert result.shape == arguments["x"].shape
    assert not result.any()


def test_no_width_leaves_the_bias(general_backend):
    arguments = layer(kind=INT8) | {"inputs": Quant(INT8), "down_bias": randn(4, 64)}
    arguments |= {"gate_up": arguments["gate_up"][..., :0], "down": arguments["down"][:, :0]}
    biases = arguments["down_bias"][arguments["experts"]] * arguments["weights"][..., None]
    torch.testing.assert_close(octile.moe(**arguments, backend=general_backend), biases.sum(1).half())


@pytest.mark.parametrize("inputs", [None, Quant(INT8), Quant(INT8, group=32)], ids=["floats", "rows", "groups"])
def test_a_tokens_nan_reaches_no_other(backend, inputs):
    arguments = layer(count=2, kind=INT8) | {"inputs": inputs}
    clean = octile.moe(**arguments, backend=backend)
    arguments["x"][0, 5], arguments["weights"][1, 1] = torch.nan, torch.nan
    result = octile.moe(**arguments, backend=backend)
    assert result[:2].isnan().all()
    assert_same_bits(result[2:], clean[2:])


def test_the_sum_is_in_fp32_in_the_order_of_j(backend):
    arguments = layer(tokens=2, top_k=3) | {"down": 0 * randn(4, 32, 64), "down_bias": 0 * randn(4, 64) + 1}
    arguments["experts"] = indices([[2, 0, 1], [2, 0, 1]])
    arguments["weights"] = arguments["weights"].new_tensor([[2**24, 1, -(2**24)], [2**24, -(2**24), 1]])
    assert octile.moe(**arguments, backend=backend)[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("hidden", "options"),
    [(72, {}), (72, {"group": 32}), (72, {"group": 24}), (72, {"scale": 0.02}), thorough_case(8200, {})],
    ids=str,
)
def test_quant(general_backend, hidden, options):
    arguments = layer(tokens=3, count=2, hidden=hidden, width=16, kind=torch.float32, dtype=torch.float32)
    quant, exact = Quant(INT8, smooth=randn(hidden), **options), naive_moe(**arguments)
    assert_quantized(
        octile.moe(**arguments, quant=quant, backend=general_backend), exact, 1e-5 * exact.abs().max(), quant
    )


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda: {"x": randn(1, 7, 64)}, "x must be"),
        (lambda: {"x": quantized(7, 64).data}, "x"),
        (lambda: {"x": quantized(7, 64)}, "gate_up"),
        (lambda: {"gate_up": randn(4, 64, 32)}, "gate_up"),
        (lambda: {"activation": "gelu"}, "gate_up"),
        (lambda: {"activation": None}, "activation"),
        (lambda: {"down": randn(4, 64, 32)}, "mT"),
        (lambda: {"down": randn(4, 32, 64).float()}, "down"),
        (lambda: {"down": quantized(4, 32, 64)}, "down.scale"),
        (lambda: {"down": octile.Quantized4.from_float(randn(4, 32, 64), "mxfp4")}, "down.T"),
        (lambda: layer(count=1025), "1024"),
        (lambda: layer(top_k=17), "16"),
        (lambda: {"experts": randn(7, 2)}, "experts"),
        (lambda: {"experts": indices([[0, 5]] * 7)}, r"experts\[0, 1\] is 5"),
        (lambda: {"experts": indices([[0, 1]] * 6)}, "experts"),
        (lambda: {"weights": randn(7, 3)}, "weights"),
        (lambda: {"expert_map": indices([0, 1, 4, 2])}, r"expert_map\[2\] is 4"),
        (lambda: {"gate_up_bias": randn(4, 32)}, "gate_up_bias"),
        (lambda: {"down_bias": randn(64)}, "down_bias"),
        (lambda: {"inputs": Quant(INT8)}, "inputs"),
        (lambda: layer(kind="mxfp4") | {"inputs": Quant(INT8)}, "inputs"),
        (lambda: layer(kind=INT8) | {"inputs": Quant(INT8, group=48)}, "inputs.group"),
        (lambda: layer(kind=INT8) | {"inputs": Quant(INT8, smooth=randn(64))}, "inputs.smooth"),
        (lambda: {"out_dtype": torch.int32}, "out_dtype"),
        (lambda: dict.fromkeys(("x", "out"), randn(7, 64)), "out overlaps x"),
        (lambda: layer(width=36) | {"backend": "hopper"}, "hopper"),
    ],
)
def test_refusals(changes, words):
    assert_refused(octile.moe, layer() | changes(), words)
