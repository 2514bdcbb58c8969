"""Each mix of dtypes, scales and head sizes, on whole batches."""

import pytest
import torch
from support.attention import attend, batched_qkv, one_hot_values
from support.eight_bit import INT8, KEYS, MIXES, QUERIES, Mix, all_three, rescaled
from support.machine import needs_hopper, rounds_to_fp8
from support.quant_oracle import E4M3, E5M2, LARGEST_CODE
from support.tensors import misaligned, stored_as
from support.tolerance import assert_near

import octile


@pytest.mark.parametrize("name", MIXES)
def test_grouped_heads_and_shared_batch_entries(backend, name):
    mix = MIXES[name]
    mix.check(mix.batched(QUERIES, KEYS, heads=4, kv_heads=2), backend)
    mix.check(mix.batched(9, 33, batch=4, kv_batch=2, heads=1), backend, into=True, scale=0.07)


@pytest.mark.parametrize("name", ["e4m3 by token", "e5m2 by entry", "e5m2 k and int8 v by channel"])
def test_heads_before_rows(backend, name):
    mix = MIXES[name]
    qkv = [x.transpose(1, 2).contiguous() for x in batched_qkv(20, 150, batch=2)]
    mix.check(mix.operands(qkv, "bhsd"), backend, layout="bhsd")


@pytest.mark.parametrize("name", ["e4m3 by tensor", "int8 by token"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 513), (129, 31), (5, 256), (5, 0), (0, 5)])
def test_lengths(backend, name, queries, keys):
    MIXES[name].check(MIXES[name].batched(queries, keys, heads=1), backend)


def test_scales_of_any_strides(backend):
    mix = MIXES["int8 by token"]
    qkv = [octile.Quantized(x.data, stored_as(x.scale, (3, 2, 0, 1))) for x in mix.batched(20, 150, batch=2)]
    mix.check(qkv, backend)


def test_odd_heads_with_misaligned_codes_and_16_bit_scales(general_backend):
    mix = all_three(INT8, "token", (41, 21))
    qkv = [octile.Quantized(misaligned(x.data, 1), x.scale.half()) for x in mix.batched(20, 150)]
    mix.check(qkv, general_backend, into=True)


def test_fp32_q(general_backend):
    mix = Mix(torch.float32, (E4M3, "token"), (INT8, "head"), (32, 32))
    mix.check(mix.batched(20, 150), general_backend)


@pytest.mark.parametrize("name", ["e4m3 by tensor", "e4m3 by token", "int8 by token"])
@pytest.mark.parametrize("power", [-24, 24])
def test_scales_beyond_the_range_of_fp16(backend, name, power):
    q, k, v = MIXES[name].batched(20, 150)
    MIXES[name].check((rescaled(q, 2.0**-power), rescaled(k, 2.0**power), rescaled(v, 2.0**power)), backend)


def test_neither_scale_of_k_and_v_is_dropped(backend):
    """The two logits are 0 and 8 · 0.25 · 0.5 = 1."""
    q, k, v = one_hot_values(1, 2)
    k.zero_()[0, 1, 0, 0], q[..., 0] = 8, 1
    out, lse = attend(q, octile.Quantized(k.to(E4M3), 0.25), octile.Quantized(v.to(E4M3), 0.5), backend, scale=0.5)
    assert_near(out[0, 0, 0, :3], [0.5 * 0.26894, 0.5 * 0.73106, 0])
    assert_near(lse, 1.31326)


@rounds_to_fp8
@pytest.mark.parametrize("name", ["e4m3 by number to e4m3", "e4m3 q and k to e5m2"])
def test_fp8_output_saturates(backend, name):
    mix = MIXES[name]
    q, k, v = mix.batched(20, 30)
    v = v * 2.0**18 if isinstance(v, torch.Tensor) else rescaled(v, 2.0**11)
    out, _ = attend(q, k, v, backend, out_dtype=mix.out_dtype)
    assert out.float().aminmax() == (-LARGEST_CODE[mix.out_dtype], LARGEST_CODE[mix.out_dtype])
    mix.check((q, k, v), backend)


@pytest.mark.parametrize(("dtype", "name"), [(E4M3, "e4m3 by tensor"), (E5M2, "e5m2 by entry")], ids=str)
def test_kernel_name_spells_out_the_dtype(gpu_backend, dtype, name):
    with octile.trace() as calls:
        attend(*MIXES[name].batched(9, 20, batch=2), gpu_backend, out_dtype=MIXES[name].out_dtype)
    assert {E4M3: "e4m3", E5M2: "e5m2"}[dtype] in calls[0].name


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("mix", "options"),
    [
        (all_three(INT8, "token", (40, 40)), {}),
        (Mix(torch.float32, (E4M3, "token"), (INT8, "head"), (32, 32)), {}),
        (all_three(INT8, "number", out_dtype=torch.float32), {"probs_scale": 1 / 127}),
    ],
    ids=["heads of 40", "fp32", "int8 probabilities"],
)
def test_what_hopper_refuses_goes_to_portable(mix, options):
    qkv = mix.batched(20, 150)
    with pytest.raises(ValueError, match="hopper"):
        attend(*qkv, "hopper", **options)
    with octile.trace() as calls:
        mix.check(qkv, None, **options)
    assert {call.backend for call in calls} == {"portable"}
