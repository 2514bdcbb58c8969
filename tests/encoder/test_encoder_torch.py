"""`packed_attention` under opcheck, torch.compile and autograd."""

import pytest
import torch
from support.attention import back_to_back
from support.eight_bit import INT8
from support.encoder import INT8_BY_TOKEN, Encoder, hinted, in_layout
from support.operators import assert_operator_passes_opcheck
from support.quant import PER_ROW, tensors_of
from support.tracing import assert_same_as_eager, compiled

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")

ENCODERS = {
    "t3hd": INT8_BY_TOKEN,
    "th3d": Encoder("th3d"),
    "interleaved": Encoder("interleaved", INT8, "tensor", form=PER_ROW, probs_scale=1 / 127),
}


def arguments(encoder, lengths):
    return in_layout(encoder.fused(sum(lengths)), encoder.layout), hinted(back_to_back(lengths), max(lengths))


@pytest.mark.parametrize("layout", ["th3d", "interleaved"])
def test_opcheck(layout):
    inputs, options = arguments(ENCODERS[layout], [5, 9]), ENCODERS[layout].options(2)
    assert_operator_passes_opcheck(lambda: octile.packed_attention(*inputs, backend="reference", **options))


def test_opcheck_into_out():
    qkv, seqs = arguments(Encoder("interleaved"), [5, 9])
    options = {"layout": "interleaved", "out": torch.zeros_like(qkv[0]), "backend": "reference"}
    assert_operator_passes_opcheck(lambda: octile.packed_attention(qkv, seqs, **options))


@pytest.mark.parametrize("layout", ENCODERS)
def test_compile_any_lengths(layout):
    encoder = ENCODERS[layout]
    options = encoder.options(2)

    def function(qkv, seqs):
        return tensors_of(octile.packed_attention(qkv, seqs, return_lse=True, backend="reference", **options))

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(encoder, [5, 9, 0, 7]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(encoder, [70, 1, 33, 4, 4, 9]))
