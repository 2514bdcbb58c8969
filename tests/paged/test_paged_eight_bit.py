"""8-bit caches at the edges of their range, 8-bit queries, and quantized results."""

import pytest
import torch
from support.eight_bit import quantized_like, rescaled
from support.machine import DEVICE, INTERPRETED, skip_if_inexact_here, slow_case, too_slow_to_interpret
from support.paged import CHUNK, filled, mixed_batch
from support.paged_stores import E4M3_BY_TOKEN, FP16, INT8_BY_TOKEN, STORES
from support.quant import PER_ROW, STATIC, Form, GuardedQuantized, tensors_of
from support.quant_oracle import E4M3
from support.tolerance import assert_same_bits

import octile

KEYS = 280
EXPONENTS = {
    "by sequence": lambda: torch.tensor([-6.0, 6.0]).view(2, 1, 1, 1),
    "by head": lambda: torch.tensor([-6.0, 6.0]).view(2, 1),
    "rising": lambda: torch.linspace(-6, 6, KEYS).view(-1, 1, 1),
    "falling": lambda: torch.linspace(6, -6, KEYS).view(-1, 1, 1),
    "at random": lambda: 12 * torch.rand(2, KEYS, 2, 1) - 6,
}
FORMS = {"static": STATIC, "by head": Form(E4M3, group=64), "by token": Form(smooth=True)}


@pytest.mark.parametrize("pattern", EXPONENTS)
@pytest.mark.parametrize(("queries", "splits"), [(1, 2), slow_case(4, None), slow_case(CHUNK, None)])
def test_v_scales_from_a_millionth_to_a_million(backend, pattern, queries, splits):
    k, v = INT8_BY_TOKEN.random_kv(2, KEYS)
    paged = filled(INT8_BY_TOKEN, [KEYS, KEYS - 9], kv=(k, rescaled(v, 10 ** EXPONENTS[pattern]().to(DEVICE))))
    out_dtype = torch.float32 if INTERPRETED else None  # where Q is fp16
    paged.check(INT8_BY_TOKEN.random_q(2, queries), backend, splits=splits, out_dtype=out_dtype)


@pytest.mark.parametrize("name", ["int8 by token", "e5m2 by channel"])
@pytest.mark.parametrize("factor", [2.0**24, 2.0**-30])
@pytest.mark.parametrize("queries", [1, CHUNK])
def test_bf16_queries_beyond_the_range_of_fp16(backend, name, factor, queries):
    skip_if_inexact_here(torch.bfloat16)
    store = STORES[name]
    k, v = store.random_kv(1, 150)
    filled(store, [150], kv=(rescaled(k, 1 / factor), v)).check(store.random_q(1, queries) * factor, backend)


def test_rows_of_zeros(backend):
    """A query of zeros, and tokens whose scales are 0."""
    k, v = INT8_BY_TOKEN.random_kv(2, 150)
    k.scale[0, :140] = v.scale[0, :140] = v.scale[1] = 0
    q = INT8_BY_TOKEN.random_q(2, 1)
    q[:, :, 0] = 0
    filled(INT8_BY_TOKEN, [150, 150], kv=(k, v)).check(q, backend)


@too_slow_to_interpret
@pytest.mark.parametrize("store", [INT8_BY_TOKEN, E4M3_BY_TOKEN], ids=["int8", "e4m3"])
@pytest.mark.parametrize("splits", [None, 1])
def test_many_faint_keys_still_count(backend, store, splits):
    """One key scores 8 above 8,192 others, and every value is 1."""
    ones = torch.ones(1, 8193, 2, 128, device=DEVICE)
    k, v = (octile.Quantized(ones.to(store.dtype), ones[..., :1] * scale) for scale in (0, 1))
    k.scale[:, 0] = 1
    out, _ = filled(store, [8193], kv=(k, v)).attend(
        store.random_q(1, 1).fill_(1), backend, scale=1 / 16, splits=splits
    )
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.01, rtol=0)


@pytest.mark.parametrize(("name", "per"), [("int8 by token", "token"), ("e4m3 by tensor", "head")])
@pytest.mark.parametrize("queries", [2, CHUNK])
def test_quantized_queries(fastest_backend, name, per, queries):
    store = STORES[name]
    filled(store, [150, 3]).check(quantized_like(store.random_q(2, queries), store.dtype, per), fastest_backend)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("splits", [None, slow_case(3)])
def test_quantized_decode(backend, form, splits):
    filled(FP16).check(FP16.random_q(4, 2), backend, quant=form.quant(4 * 64), splits=splits)


@pytest.mark.parametrize("form", [slow_case(STATIC), PER_ROW], ids=["static", "by token"])
def test_quantized_mixed_batch(fastest_backend, form):
    paged, q, q_seqs = mixed_batch(INT8_BY_TOKEN)
    paged.check(q, fastest_backend, q_seqs=q_seqs, quant=form.quant(4 * 128))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_callers_quantized_out(backend, form):
    paged, q, quant = filled(FP16, [150]), FP16.random_q(1, 2), form.quant(4 * 64)
    out = GuardedQuantized((1, 2, 4 * 64), quant)
    result = paged.attend(q, backend, quant=quant, out=out.quantized)
    assert result[0] is out.quantized
    out.assert_guards_intact()
    assert_same_bits(tensors_of(result), tensors_of(paged.attend(q, backend, quant=quant)))


def test_a_callers_out_sets_the_dtype(fastest_backend):
    filled(FP16).check(FP16.random_q(4, 1), fastest_backend, into=True, out_dtype=torch.float32)
