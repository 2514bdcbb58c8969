"""8-bit attention under opcheck, torch.compile and CUDA graphs."""

import pytest
import torch
from support.attention import attend, batched_qkv
from support.eight_bit import INT8, MIXES, Mix, all_three
from support.operators import assert_operator_passes_opcheck
from support.quant_oracle import E4M3
from support.streams import capture
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
def test_opcheck(into):
    qkv = all_three(INT8, "head").batched(9, 20)
    out = torch.zeros_like(qkv[0].data, dtype=torch.half) if into else None
    assert_operator_passes_opcheck(lambda: octile.attention(*qkv, probs_scale=1 / 127, out=out, backend="reference"))


def test_compile_any_size_and_scale():
    """Q is built inside the function, and K and V outside it. V's scale is a number."""

    def function(codes, scale, k, v):
        return octile.attention(octile.Quantized(codes, scale), k, v, return_lse=True, backend="reference")

    def arguments(queries, keys, batch):
        q, k, v = Mix((E4M3, "token"), (E4M3, "token"), (E4M3, "number")).batched(queries, keys, batch=batch)
        return q.data, q.scale, k, v

    fast = compiled(function)
    for sizes in [(9, 20, 3), (70, 33, 5)]:
        assert_same_as_eager(fast, function, *arguments(*sizes))


def test_compile_compute():
    def function(*qkv):
        return octile.attention(*qkv, compute=INT8, return_lse=True, backend="reference")

    assert_same_as_eager(compiled(function), function, *batched_qkv(9, 20))


@pytest.mark.parametrize("name", ["e4m3 by tensor", "int8 by token"])
def test_graph_reads_new_scales(gpu_backend, name):
    qkv = MIXES[name].batched(140, 270)
    graph, result = capture(lambda: octile.attention(*qkv, return_lse=True, backend=gpu_backend))
    for operand, factor in zip(qkv, (0.5, -1.5, 3), strict=True):
        operand.scale.mul_(factor)
    graph.replay()
    assert_same_bits(result, attend(*qkv, gpu_backend))
