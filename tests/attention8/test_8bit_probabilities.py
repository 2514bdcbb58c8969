"""Probabilities in 8 bits: `probs_scale`, their underflow, and their sums over many keys."""

import pytest
import torch
from support.attention import attend, one_hot_values
from support.eight_bit import INT8, KEYS, MIXES, QUERIES, Mix, all_three
from support.eight_bit_oracle import relative_error
from support.features import packed_call, random_bias, random_sinks
from support.gemm_oracle import real_values
from support.machine import rounds_to_fp8, slow_case
from support.oracle import naive_attention
from support.quant_oracle import E4M3, E5M2
from support.tolerance import assert_near

import octile

FP8 = all_three(E4M3, "number", out_dtype=torch.float32)
TENSORRT = all_three(INT8, "number", out_dtype=torch.float32)


def with_logits(logits, dtype, values=None):
    """One query, and keys with these whole logits at a scale of 1. V is one-hot by default."""
    q, k, v = one_hot_values(1, len(logits))
    q[..., 0] = 1
    k.zero_()[0, :, 0, 0] = k.new_tensor(logits)
    return [octile.Quantized(x.to(dtype), 1.0) for x in (q, k, v if values is None else v.fill_(values))]


def weights(logits, dtype, backend, **options):
    out, _ = attend(*with_logits(logits, dtype), backend, scale=1.0, out_dtype=torch.float32, **options)
    return out[0, 0, 0, : len(logits)]


@pytest.mark.parametrize("strong", [0, slow_case(8192)])
def test_many_weak_keys_do_not_underflow(backend, strong):
    """Together they weigh 2.7 times as much as the strong one."""
    qkv = with_logits([8 * (key == strong) for key in range(8193)], E4M3, values=1)
    out, _ = attend(*qkv, backend, scale=1.0, out_dtype=torch.float32)
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "probs_scale"),
    [("e4m3 by tensor", None), ("e5m2 by entry", None), ("e5m2 by entry", 1 / 256), ("int8 by token", None)],
)
@pytest.mark.parametrize("one_sign", [False, True], ids=["both signs", "one sign"])
def test_error_does_not_grow_with_length(gpu_backend, name, probs_scale, one_sign):
    def error(keys):
        q, k, v = MIXES[name].batched(128, keys, batch=2, heads=1)
        if one_sign:
            v = octile.Quantized(
                v.data.float().clamp(min=-127 if v.dtype == INT8 else -torch.inf).abs().to(v.dtype), v.scale
            )
        q = octile.Quantized(q.data, q.scale / 2)  # so that no few keys carry a row
        out, _ = attend(q, k, v, gpu_backend, out_dtype=MIXES[name].out_dtype, probs_scale=probs_scale)
        return relative_error(out, naive_attention(*map(real_values, (q, k, v))).out)

    # 16-bit tensor cores truncate their fp32 sums. Only an fp32 output shows that, at under fp16's rounding.
    assert error(2**17) <= 2 * max(error(2**12), 2**-11)


@pytest.mark.parametrize(
    ("probs_scale", "units"), [(1, [1, 0.375, 0.140625, 0.005859375, 0]), (1 / 448, [448, 160, 60, 3, 0.15625])]
)
@rounds_to_fp8
def test_fp8_probabilities_are_rounded_in_units_of_probs_scale(backend, probs_scale, units):
    """These are e⁰, e⁻¹, e⁻², e⁻⁵ and e⁻⁸, divided by probs_scale and rounded to e4m3."""
    actual = weights([0, -1, -2, -5, -8], E4M3, backend, probs_scale=probs_scale)
    torch.testing.assert_close(actual / actual[0] * units[0], actual.new_tensor(units), atol=0, rtol=1e-4)
    torch.testing.assert_close(actual[0].item(), 1 / 1.5103, atol=0.01, rtol=0)


@pytest.mark.parametrize(("dtype", "probs_scale"), [(E4M3, 1 / 448), (E4M3, 1 / 100), (E5M2, 1 / 57344)], ids=str)
@rounds_to_fp8
def test_fp8_probs_scale(backend, dtype, probs_scale):
    mix = FP8._replace(v=(dtype, "number"))
    mix.check(mix.batched(QUERIES, KEYS), backend, probs_scale=probs_scale)


@pytest.mark.parametrize("column_major_v", [False, True])
@rounds_to_fp8
def test_fp8_probs_scale_in_packed_windows(backend, column_major_v):
    mix = FP8._replace(column_major_v=column_major_v)
    qkv, options, _ = packed_call(heads=2)
    mix.check(mix.operands(qkv), backend, probs_scale=1 / 256, **options | {"window": (100, 3)})


@pytest.mark.parametrize(
    ("logits", "probs_scale", "units"),
    [
        ([0, -1, -2, -6], 1 / 127, [84, 31, 11, 0]),  # 84.34, 31.03, 11.41 and 0.21
        ([0, 0, 0, 0], 1 / 127, [32] * 4),  # 31.75
        ([0, -3], 1 / 1000, [127, 47]),  # 952.6 saturates
        ([0] * 60, 1 / 16, [0] * 60),
    ],
)
def test_int8_probabilities_are_normalised_before_they_are_rounded(general_backend, logits, probs_scale, units):
    assert_near(weights(logits, INT8, general_backend, probs_scale=probs_scale) / probs_scale, units)


@pytest.mark.parametrize("keys", [7, KEYS])
def test_int8_arithmetic(general_backend, keys):
    TENSORRT.check(TENSORRT.batched(QUERIES, keys), general_backend, probs_scale=1 / 127, scale=0.25)


def test_int8_arithmetic_with_sinks_and_dropout(general_backend):
    mix = Mix((INT8, "token"), (INT8, "token"), (INT8, "channel"), out_dtype=torch.float32)
    qkv, options, shape = packed_call(heads=1)
    options |= {"sinks": random_sinks(1), "bias": random_bias(*shape), "dropout": octile.Dropout(0.3, 7)}
    mix.check(mix.operands(qkv), general_backend, probs_scale=1 / 200, **options)
