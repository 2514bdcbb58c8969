"""One function that uses the public operations together compiles, and replays in a CUDA graph."""

import pytest
import torch
from support.attention import back_to_back
from support.machine import DEVICE
from support.operators import assert_operator_passes_opcheck
from support.streams import capture
from support.tensors import randn
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

HEADS, DIM = 2, 64
WIDTH = HEADS * DIM

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def layer(x, starts, seed, gain, weight):
    int8, seqs = octile.Quant(torch.int8), octile.Sequences(starts)
    normed, total = octile.layer_norm(x, gain, gain, residual=x, quant=int8)
    qkv = octile.gemm(normed, octile.quantize(weight, int8).T, out_dtype=x.dtype).unflatten(1, (3, HEADS, DIM))
    dropout = octile.Dropout(0.2, seed)
    outs, lses = zip(
        octile.packed_attention(qkv, seqs, return_lse=True),
        octile.attention(*qkv.unbind(1), q_seqs=seqs, dropout=dropout, return_lse=True),
        strict=True,
    )
    merged, _ = octile.merge_attention(outs, lses)
    return total, octile.rms_norm(merged.flatten(1), gain), octile.deinterleave(octile.interleave(normed.data))


def inputs(*lengths):
    seed = torch.tensor(len(lengths), device=DEVICE)
    return randn(sum(lengths), WIDTH), back_to_back(lengths).starts, seed, randn(WIDTH), randn(3 * WIDTH, WIDTH) / 11


@pytest.mark.gpu
def test_one_inductor_graph_serves_any_lengths():
    fast = compiled(layer, "inductor")
    assert_same_as_eager(fast, layer, *inputs(30, 41, 7, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):  # by the last, each operator runs from a cached plan
            assert_same_as_eager(fast, layer, *inputs(5, 60, 0, 22, 13))


@pytest.mark.gpu
def test_cuda_graph_reads_new_lengths_and_seeds():
    x, starts, seed, *weights = inputs(30, 41, 7, 9)
    graph, result = capture(lambda: layer(x, starts, seed, *weights))
    for lengths in ((1, 0, 80, 6), (20, 20, 20, 20)):
        x.normal_()
        starts.copy_(back_to_back(lengths).starts)
        seed += 1
        graph.replay()
        with octile.trace():
            assert_same_bits(result, layer(x, starts, seed, *weights))


@pytest.mark.parametrize("norm", [octile.rms_norm, octile.layer_norm])
def test_opcheck_norms_that_do_not_quantize(norm):
    assert_operator_passes_opcheck(lambda: norm(torch.randn(2, 5, 32), torch.ones(32)))
