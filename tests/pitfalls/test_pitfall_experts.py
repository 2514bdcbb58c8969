"""The inputs that break kernels, through `route`, `grouped_gemm` and `moe`.

tests/moe has empty extents, bad indices and one graph for any routing. The test of streams takes every common call.
"""

from functools import partial

import numpy as np
import pytest
import torch
from compile.offline import SM_90, launches_of
from moe.test_grouped_gemm import assert_right
from moe.test_route import assert_routes
from pitfalls.test_pitfall_memory import layouts_in_turn
from support.gemm_oracle import real_values
from support.guards import bits, poisoned_allocations
from support.machine import DEVICE, too_slow_to_interpret
from support.moe import checked_moe, expert_weights, layer, quantized
from support.quant_oracle import E4M3
from support.refusals import assert_refused
from support.streams import capture
from support.tensors import indices, randn, spread_over
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile
from octile import Quant, Quantized, Sequences
from octile.runtime.arguments import flatten

INT8, FP32 = torch.int8, torch.float32
one_token_and_several = pytest.mark.parametrize("tokens", [1, 5])  # one is not sorted


def groups_of(*starts):
    return Sequences(indices(starts))


def test_very_low_logits_give_equal_weights(general_backend):
    for low in (-32768.0, torch.finfo(FP32).min):
        experts, weights = octile.route(randn(1, 60, dtype=FP32).fill_(low), 4, backend=general_backend)
        assert (experts.tolist(), weights.tolist()) == ([[0, 1, 2, 3]], [[0.25] * 4])


@pytest.mark.parametrize("mask", [torch.finfo(FP32).min, -torch.inf])
@pytest.mark.parametrize("groups", [None, (17, 2)])
def test_lowest_float_as_a_mask_on_experts(general_backend, mask, groups):
    logits, bias = randn(3, 136, dtype=FP32), randn(136, dtype=FP32).zero_()
    bias[:128] = mask
    choose = partial(octile.route, top_k=4, backend=general_backend)
    experts, weights = choose(logits[:, 128:])
    for masked in (choose(logits + bias, groups=groups), choose(logits, bias=bias, groups=groups)):
        torch.testing.assert_close(masked, (experts + 128, weights))


def test_experts_of_a_dropped_run_lose_to_masked_ones(general_backend):
    bias = randn(8, dtype=FP32).zero_()
    bias[6:], bias[4:6] = -torch.inf, 1
    assert octile.route(0 * randn(1, 8), 4, bias=bias, groups=(2, 1), backend=general_backend)[0].tolist() == [
        [4, 5, 6, 7]
    ]


@one_token_and_several
@pytest.mark.parametrize("inputs", [None, Quant(INT8, group=128)], ids=["floats", "codes"])
def test_experts_that_nobody_chose_may_hold_nan(backend, tokens, inputs):
    """The width ends inside a block, so a load that runs past it meets the next expert."""
    arguments = layer(tokens, count=3, hidden=160, width=144, kind=(INT8, (128, 128)) if inputs else torch.half)
    arguments |= {"experts": arguments["experts"].fill_(1), "gate_up_bias": randn(3, 288), "down_bias": randn(3, 160)}
    clean = octile.moe(**arguments, inputs=inputs, backend=backend)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        getattr(arguments[name], "scale", arguments[name])[::2] = torch.nan
    with poisoned_allocations():
        assert_same_bits(octile.moe(**arguments, inputs=inputs, backend=backend), clean)


@pytest.mark.parametrize("quant", [None, Quant(INT8)], ids=["floats", "codes"])
def test_neighbouring_groups_and_their_scales_may_hold_nan(backend, quant):
    a, b = quantized(30, 160, block=(1, 128)), expert_weights((INT8, (128, 128)), 3, 160, 48)
    multiply = partial(octile.grouped_gemm, a, b, groups_of(2, 9, 20, 27), quant=quant, backend=backend)
    clean = real_values(multiply())
    a.scale[:9] = a.scale[20:] = b.scale[::2] = torch.nan
    assert torch.equal(real_values(multiply())[9:20], clean[9:20])


FAR = [("x", 0), ("weights", 0), ("gate_up_bias", 0), ("down_bias", 0), ("out", 0), ("gate_up", 0), ("down", 0)]


@pytest.mark.parametrize(("name", "axis"), [*FAR, ("weights", 1), ("gate_up", 2), ("down", 2)])
def test_a_layers_offsets_past_32_bits(backend, huge_buffer, name, axis):
    arguments = layer(tokens=40, top_k=3) | {"gate_up_bias": randn(4, 64), "down_bias": randn(4, 64)}
    arguments["weights"] = arguments["weights"].half()
    compact = octile.moe(**arguments, backend=backend)
    far = {name: far_apart(huge_buffer, arguments.get(name, 0 * compact), axis)}
    assert_same_bits(octile.moe(**arguments | far, backend=backend), compact)


def far_apart(buffer, tensor, axis):
    """As `spread_over`, but weights stay stored with K last."""
    if tensor.ndim < 3:
        return spread_over(buffer, tensor, axis)
    return spread_over(buffer, tensor.mT, axis and 1).mT


@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_a_grouped_gemms_offsets_past_32_bits(backend, huge_buffer, name):
    arguments = {"a": randn(40, 64), "b": randn(3, 32, 64).mT, "groups": groups_of(0, 9, 20, 40), "bias": randn(3, 32)}
    compact = octile.grouped_gemm(**arguments, backend=backend)
    far = {name: far_apart(huge_buffer, arguments.get(name, 0 * compact), 0)}
    assert_same_bits(octile.grouped_gemm(**arguments | far, backend=backend), compact)


@pytest.mark.parametrize("axis", [0, 1])
def test_logits_offsets_past_32_bits(general_backend, huge_buffer, axis):
    assert_routes(spread_over(huge_buffer, randn(40, 40), axis), 4, general_backend)


def test_more_tokens_than_a_grids_side(gpu_backend):
    """Each is a copy of one of seven, and they take two chunks."""
    arguments, copies = layer(top_k=1), torch.arange(66_000, device=DEVICE) % 7
    few = checked_moe(arguments, gpu_backend)
    many = arguments | {name: arguments[name][copies] for name in ("x", "experts", "weights")}
    with poisoned_allocations():
        torch.testing.assert_close(octile.moe(**many, backend=gpu_backend), few[copies], rtol=0.01, atol=0.01)
        assert_same_bits(octile.route(many["x"], 4), tuple(each[copies] for each in octile.route(arguments["x"], 4)))


def test_more_row_tiles_than_a_grids_side(gpu_backend):
    rows = 66_000 * 256
    a, b = randn(rows, 16), torch.eye(16, dtype=torch.half, device=DEVICE).repeat(2, 1, 1).mT
    assert torch.equal(octile.grouped_gemm(a, b, groups_of(0, 5, rows), backend=gpu_backend), a)


def test_each_layout_in_turn(general_backend):
    """On a GPU, the back end that each layout falls to is left to Octile."""
    backend, arguments = None if DEVICE.type == "cuda" else general_backend, layer(tokens=3, count=3, width=64)
    for rows, gate_up, down in layouts_in_turn(*randn(3, 3, 64, 64) / 8):
        x = rows[:, 0]
        assert_routes(x, 4, backend)
        assert_right(x, down, groups_of(0, 1, 1, 3), backend)
        checked_moe(arguments | {"x": x, "gate_up": gate_up.mT, "down": down.mT, "activation": "gelu"}, backend)


@pytest.mark.parametrize(("hidden", "width"), [(40, 72), (80, 96), (160, 40)])
def test_odd_sizes(fastest_backend, hidden, width):
    checked_moe(layer(hidden=hidden, width=width), fastest_backend)
    assert_right(randn(9, hidden), expert_weights(torch.half, 2, hidden, width), groups_of(0, 2, 9), fastest_backend)


@too_slow_to_interpret
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_long_k_in_uneven_slices(backend, tokens):
    checked_moe(layer(tokens, hidden=12_800), backend)


@pytest.mark.parametrize("operation", ["grouped_gemm", "moe"])
def test_fp8_sums_of_one_sign(gpu_backend, operation):
    def error(depth):
        a, b = quantized(3, depth, dtype=E4M3), expert_weights(E4M3, 1, depth, 32)
        for operand in (a, b):
            bits(operand.data).bitwise_and_(0x7F)
        exact, options = real_values(a) @ real_values(b)[0], {"out_dtype": FP32, "backend": gpu_backend}
        if operation == "moe":  # whose second GEMM copies the hidden values to its first columns
            down = torch.eye(depth, 32, dtype=torch.half, device=DEVICE).T[None]
            choices = indices([[0]] * 3), torch.ones(3, 1, device=DEVICE)
            result = octile.moe(a, b, down, *choices, activation="relu", **options)[:, :32]
        else:
            result = octile.grouped_gemm(a, b, groups_of(0, 3), **options)
        return (result / exact - 1).abs().max()

    assert error(2**17) <= 2 * max(error(2**12), 2**-10)


SCALES = {  # of `[E, N, K]` weights
    "float": lambda *shape: (0.004, None),
    "tensor": lambda *shape: (torch.tensor(0.004, device=DEVICE), None),
    "experts": lambda e, n, k: (some_scales(e, 1, 1), None),
    "shared channels": lambda e, n, k: (some_scales(n, 1), None),
    "halves": lambda e, n, k: (some_scales(e, 2, 1), (n // 2, k)),  # as when gate and up were quantized apart
    "groups": lambda e, n, k: (some_scales(e, n, k // 32).half(), (1, 32)),
}


def some_scales(*shape):
    return 0.004 * 4 ** (torch.rand(shape, device=DEVICE) - 1)


@one_token_and_several
@pytest.mark.parametrize("scales", SCALES.values(), ids=SCALES)
def test_every_kind_of_scale_reaches_the_result(general_backend, scales, tokens):
    shapes = {"gate_up": (4, 64, 64), "down": (4, 64, 32)}
    weights = {name: Quantized(quantized(*shape).data, *scales(*shape)).T for name, shape in shapes.items()}
    x = Quantized(quantized(tokens, 64).data, 0.03)
    checked_moe(layer(tokens) | weights, general_backend)
    checked_moe(layer(tokens) | weights | {"x": x, "inputs": Quant(INT8)}, general_backend, out_dtype=torch.half)
    assert_right(x, weights["gate_up"], groups_of(0, 0, 0, 1, tokens), general_backend, out_dtype=torch.half)


@pytest.mark.parametrize("inputs", [Quant(INT8), Quant(INT8, group=128)], ids=["rows", "groups"])
def test_codes_of_a_row_of_zeros_and_of_values_that_would_truncate(fastest_backend, inputs):
    """The weights copy their inputs, and the biases plant the values. The third token has no expert."""
    values, wanted = randn(3, 64).zero_(), [[0] * 64, [127, 1, -1] + [0] * 61, [0] * 64]
    values[1, :3] = values.new_tensor([127, 0.9, -0.9])
    eye, options = (
        Quantized(torch.eye(64, dtype=INT8, device=DEVICE).repeat(3, 1, 1), 1.0).T,
        {"backend": fastest_backend},
    )
    choices = indices([[0], [1], [-1]]), torch.ones(3, 1, device=DEVICE)
    run = partial(octile.moe, 0 * values, eye, eye, *choices, activation="relu", inputs=inputs, **options)
    assert run(gate_up_bias=values.abs()).tolist() == torch.tensor(wanted).abs().tolist()
    grouped = octile.grouped_gemm(values, eye, groups_of(0, 1, 2, 2), quant=inputs, **options)
    for out in (run(down_bias=values, quant=inputs), grouped):
        assert out.data.tolist() == wanted
        assert (out.scale.isfinite() & (out.scale > 0)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 3000])  # the sort is one launch, and two
def test_two_graphs_replay_at_once_on_two_streams(tokens):
    def both(arguments, groups):
        y = octile.moe(**arguments, inputs=Quant(INT8))
        return y, octile.grouped_gemm(y, arguments["gate_up"], groups)

    calls = [partial(both, layer(tokens, kind=INT8), groups_of(0, cut, cut, 30, tokens)) for cut in (3, 17)]
    graphs, streams = [capture(call) for call in calls], [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for _ in range(200):
        for (graph, _result), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_graph, result), call in zip(graphs, calls, strict=True):
        assert_same_bits(result, call())


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiled_calls_on_transposed_views():
    arguments = layer()

    def block(x, starts):
        experts, weights = octile.route(x.T[:, :4], 2)
        y = octile.moe(x.T, arguments["gate_up"], arguments["down"], experts, weights)
        return (
            experts,
            weights,
            y,
            octile.grouped_gemm(x.T, arguments["gate_up"], Sequences(starts, max_length=x.shape[1])),
        )

    assert_same_as_eager(compiled(block), block, randn(64, 9), indices([0, 2, 2, 5, 9]))


def test_1_to_200_tokens_need_a_handful_of_kernels():
    empty = partial(torch.empty, dtype=torch.half, device="meta")
    gate_up, down, groups = empty(8, 512, 256).mT, empty(8, 256, 256).mT, Sequences(empty(9, dtype=torch.int32))

    def calls():
        for tokens in range(1, 201):
            octile.moe(empty(tokens, 256), gate_up, down, *octile.route(empty(tokens, 8), 2))
            octile.grouped_gemm(empty(tokens, 256), gate_up, groups)

    kernels = {(x.kernel, flatten(x.arguments, [])) for x in launches_of(calls, SM_90)}
    assert len(kernels) <= 20  # seven launches, of which three are GEMMs with a few tiles each


def test_scalars_as_callers_pass_them(general_backend):
    logits = randn(3, 16)
    assert_routes(logits, 4, general_backend, scale=2)
    assert_routes(logits, 4, general_backend, scale=np.float64(2.5))
    for wrong in ({"top_k": True}, {"renormalize": 2.5}, {"groups": (4.0, 2)}, {"groups": 4}):
        assert_refused(octile.route, {"logits": logits, "top_k": 4} | wrong, *wrong)
