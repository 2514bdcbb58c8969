"""8-bit operands in padded and packed sequences under a window: garbage, odd scales, and a quantized output."""

import pytest
import torch
from support.eight_bit import INT8, KEYS, MIXES, QUERIES, Mix, rescaled, with_garbage
from support.features import keys_in_reach, packed_call, padded_call
from support.machine import INTERPRETED, slow_case
from support.quant import PER_ROW, Form
from support.quant_oracle import E4M3

RAGGED = {
    "e4m3 by token, packed": (MIXES["e4m3 by token"], packed_call),
    "e4m3 by tensor, padded": (MIXES["e4m3 by tensor"], padded_call),
    "e4m3 v by columns, packed": (
        Mix((INT8, "head"), (INT8, "token"), (E4M3, "number"), column_major_v=True),
        packed_call,
    ),
    "k and v, padded": (Mix(torch.half, (E4M3, "token"), (INT8, "token")), padded_call),
}


@pytest.fixture(params=RAGGED)
def case(request):
    """A mix, its operands, the options, and the keys that may be read."""
    mix, ragged_call = RAGGED[request.param]
    qkv, options, _ = ragged_call(**mix.sizes, heads=1 if INTERPRETED else 2, kv_heads=1)
    return mix, mix.operands(qkv), options, keys_in_reach(*qkv[:2], **options)


@pytest.mark.parametrize("into", [False, slow_case(True)], ids=["new", "into"])
def test_garbage_outside_the_sequences_and_before_the_first_window(backend, case, into):
    mix, (q, k, v), options, reached = case
    own_rows = keys_in_reach(*[q.data] * 2, **options | {"k_seqs": options["q_seqs"]})
    dirty = with_garbage(q, own_rows), with_garbage(k, reached), with_garbage(v, reached)
    mix.check(dirty, backend, into=into, clean=(q, k, v), **options)


@pytest.mark.parametrize("factors", [(-1, 1, -1), slow_case((1, -1, 0)), slow_case((0, 1, 1)), (1, 0, 1)], ids=str)
def test_negative_and_zero_scales(backend, case, factors):
    """A hidden key stays hidden, and the largest logit is not that of the largest product."""
    mix, qkv, options, _ = case
    qkv = [x * f if isinstance(x, torch.Tensor) else rescaled(x, f) for x, f in zip(qkv, factors, strict=True)]
    mix.check(qkv, backend, **options)


@pytest.mark.parametrize("name", ["e4m3 by token", "int8 by token", "int8 k and v"])
def test_scales_whose_sign_changes_from_token_to_token(backend, name):
    q, k, v = (
        x if isinstance(x, torch.Tensor) else rescaled(x, torch.randint_like(x.scale, -1, 2))
        for x in MIXES[name].batched(20, 150)
    )
    MIXES[name].check((q, k, v), backend)


def test_output_quantized_by_token(backend):
    mix = MIXES["int8 by token"]
    qkv, options, _ = packed_call(**mix.sizes)
    mix.check(mix.operands(qkv), backend, quant=PER_ROW.quant(256), **options)


def test_static_fp8_in_and_out(backend):
    mix = MIXES["e4m3 with v by channel"]._replace(dims=(64, 64), column_major_v=False)
    mix.check(
        mix.batched(QUERIES, KEYS), backend, quant=Form(E4M3, static="float", smooth=True).quant(128), causal=True
    )
