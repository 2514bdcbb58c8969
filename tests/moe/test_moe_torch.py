"""`route`, `grouped_gemm` and `moe` under torch.compile, in CUDA graphs, and in traces."""

import json
from functools import partial

import pytest
import torch
from support import common_calls
from support.machine import thorough_case
from support.moe import layer
from support.operators import assert_operator_passes_opcheck
from support.streams import capture
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile
from octile import Gated, Quant, Sequences
from octile.cli import _calls
from octile.runtime.calls import from_json, to_json
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.trace import kernels_in, sample_of

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def block(x, logits, starts, gate_up, down, inputs):
    experts, weights = octile.route(logits, 2, scoring="sigmoid", groups=(2, 1), scale=2.5)
    y = octile.moe(x, gate_up, down, experts, weights, inputs=inputs)
    grouped = octile.grouped_gemm(y, gate_up, Sequences(starts), activation=Gated(), quant=Quant(torch.int8))
    return experts, weights, y, grouped.data, grouped.scale


def tokens_of(count):
    return randn(count, 64), randn(count, 4), indices([0, count // 3, count // 3, count // 2, count])


def weights_of(kind):
    arguments = layer(kind=kind)
    return arguments["gate_up"], arguments["down"], Quant(kind, group=32) if kind == torch.int8 else None


@pytest.mark.parametrize("kind", [torch.int8, thorough_case(torch.half), thorough_case("nvfp4")], ids=str)
def test_one_compiled_graph_serves_any_number_of_tokens(kind):
    fast, weights = compiled(block), weights_of(kind)
    assert_same_as_eager(fast, block, *tokens_of(9), *weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, block, *tokens_of(30), *weights)


@pytest.mark.parametrize(
    "make",
    [common_calls.route, common_calls.grouped_gemm, common_calls.moe, lambda: common_calls.moe(out=randn(9, 128))],
)
def test_opcheck(make):
    assert_operator_passes_opcheck(make())


def test_backward_raises():
    arguments = layer()
    arguments["weights"] = octile.route(randn(7, 4).requires_grad_(), 2)[1]
    with pytest.raises(RuntimeError, match=r"backward|forward"):
        octile.moe(**arguments).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.half, torch.int8], ids=str)
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_one_cuda_graph_serves_any_routing_with_the_same_bits(kind, tokens):
    x, logits, starts = tokens_of(tokens)
    call = partial(block, x, logits, starts, *weights_of(kind))
    graph, result = capture(call)
    for spread in (0, 1, 1):  # at 0, all tokens choose the same experts
        logits.normal_().mul_(spread)
        starts.copy_(torch.randint_like(starts, tokens + 1).sort().values)
        graph.replay()
        with octile.trace():
            assert_same_bits(result, call())


@pytest.mark.parametrize("kind", [torch.int8, "nvfp4"], ids=str)
def test_a_trace_gives_a_pack_the_same_kernels(kind):
    pytest.importorskip("triton")
    arguments = *tokens_of(9), *weights_of(kind)
    with dry_run(NAMED["sm_90"]), octile.trace() as calls:
        block(*arguments)
    assert [call.name.split("_")[0] for call in calls] == ["route", "moe", "grouped"]
    assert [call.backend for call in calls] == ["portable", "hopper", "hopper"]
    planned = {kernel for recorded in sample_of(calls) for kernel in _calls.plan(*from_json(as_saved(recorded)))}
    assert planned == set(kernels_in(calls))


def as_saved(recorded):
    return json.loads(json.dumps(to_json(*recorded)))
