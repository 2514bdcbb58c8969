"""`LatentCache.write` rotates, quantizes and scatters, and touches no other slot."""

import pytest
import torch
from support.guards import Guarded, is_poison
from support.latent import FORMATS, SMALL, SMALL_INT8, Format, each_format, parts_by_slot
from support.machine import DEVICE, rounded_rightly_here
from support.paged_stores import shuffled
from support.quant_oracle import FP32_STEPS, assert_between, assert_quantized, encode
from support.rotary import FP32_ERROR, assert_rounded_once, naive_rotate, random_rotary
from support.tensors import indices, misaligned, randn, stored_as
from support.tolerance import assert_same_bits

import octile

PAGES, TOKENS = 25, 21


def rotated_at_the_end(x, rotary):
    """Of `[tokens, heads, dim]`, in fp64."""
    first = x.shape[2] - (2 * rotary.cos.shape[1] if rotary else 0)
    return torch.cat([x[..., :first].double(), naive_rotate(x[..., first:], rotary)], 2)


def assert_holds(form, cache, slots, exact):
    """The slots hold the fp64 rows, and every other is still poisoned."""
    exact, slots = exact[slots >= 0], slots[slots >= 0].long()
    unused = torch.ones(cache.kv.shape[:2].numel(), dtype=torch.bool, device=DEVICE).index_fill_(0, slots, False)
    assert all(is_poison(part).flatten(0, 1)[unused].all() for part in parts_by_slot(cache))
    kv, head = cache.kv.flatten(0, 1)[slots], exact[:, : form.width]
    if form.groups:
        group = form.width // form.groups
        stored = octile.Quantized(kv, cache.scale.flatten(0, 1)[slots], (1, group))
        assert_quantized(stored, head, FP32_ERROR, octile.Quant(kv.dtype, group=group))
    elif form.scales:
        slack = FP32_ERROR + FP32_STEPS * head.abs()
        assert_between("codes", kv.double(), *(encode(x / cache.scale, kv.dtype) for x in (head - slack, head + slack)))
    else:
        assert_rounded_once(kv, head)
    if form.rope:
        assert_rounded_once(cache.rope.flatten(0, 1)[slots], exact[:, form.width :])


def check_write(form, backend, page_size=16, *, kv=None, rotary=None, q_dim=None, index_dtype=torch.int32):
    form = form._replace(dtype=rounded_rightly_here(form.dtype), q_dtype=rounded_rightly_here(form.q_dtype))
    cache, parts = form.poisoned(PAGES, page_size)
    kv = randn(TOKENS, form.dim, dtype=form.float_dtype) if kv is None else kv
    slots = shuffled(PAGES * page_size)[: len(kv)].to(index_dtype)
    slots[2::7] = -1
    q = Guarded((len(kv), 5, q_dim or form.dim), form.float_dtype, lambda fused: fused[:, 1:4])
    before, expected_q = kv.clone(), rotated_at_the_end(q.tensor.normal_(), rotary)

    cache.write(kv, slots, rotary=rotary, q=rotary and q.tensor, backend=backend)
    for guarded in (*parts, q):
        guarded.assert_guards_intact()
    assert_same_bits(kv, before)
    assert_holds(form, cache, slots, rotated_at_the_end(kv[:, None], rotary)[:, 0])
    assert_rounded_once(q.tensor, expected_q)


@each_format
def test_formats(general_backend, form):
    check_write(form, general_backend)


@each_format
def test_rotary(general_backend, form):
    positions = torch.randint(50, (TOKENS,), device=DEVICE)
    check_write(form, general_backend, 5, rotary=random_rotary(50, 64, positions, interleaved=form.dim != 512))


@pytest.mark.parametrize("width", [2, 10, 24, 48])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_turning_values_need_not_be_those_of_rope(general_backend, width, interleaved):
    check_write(SMALL_INT8, general_backend, rotary=random_rotary(TOKENS, width, interleaved=interleaved))


def test_q_may_have_a_size_of_its_own(general_backend):
    check_write(FORMATS["fp16"], general_backend, rotary=random_rotary(TOKENS, 64), q_dim=192)


@pytest.mark.parametrize("change", [lambda x: misaligned(x, 1), lambda x: stored_as(x, (1, 0))], ids=["odd", "columns"])
def test_any_strides_and_int64_slots(general_backend, change):
    kv, rotary = change(randn(TOKENS, SMALL_INT8.dim, dtype=torch.float32)), random_rotary(TOKENS, 16)
    check_write(SMALL_INT8, general_backend, 1, kv=kv, rotary=rotary, index_dtype=torch.int64)


def test_a_rope_that_is_longer_than_a_group(general_backend):
    check_write(Format(torch.int8, 72, 32, rope=40, scales=2), general_backend, rotary=random_rotary(TOKENS, 40))


def test_a_zero_group_and_rounding(general_backend):
    cache = octile.LatentCache(
        torch.ones(1, 1, 6, dtype=torch.int8, device=DEVICE), v_dim=6, scale=torch.zeros(1, 1, 2, device=DEVICE)
    )
    cache.write(torch.tensor([[0, 0, 0, 127, 0.9, -0.9]], device=DEVICE), indices([0]), backend=general_backend)
    assert cache.kv.flatten().tolist() == [0, 0, 0, 127, 1, -1]
    assert cache.scale.flatten().tolist() == [torch.finfo(torch.float32).tiny, 1]


def test_no_tokens(general_backend):
    cache, _ = SMALL.poisoned(2, 4)
    cache.write(randn(0, SMALL.dim), indices([]), backend=general_backend)
    assert is_poison(cache.kv).all()


@pytest.mark.parametrize("dim", [576, 512])
def test_attention_reads_what_write_stored(general_backend, dim):
    rows, q, slots = randn(40, dim), randn(1, 1, 8, dim), torch.arange(40, device=DEVICE)
    cache = octile.LatentCache.empty(3, 16, dim, dtype=torch.int8, device=DEVICE)
    cache.write(rows, slots, backend=general_backend)
    out = octile.paged_attention(q, cache, indices([[0, 1, 2]]), indices([40]), backend=general_backend)
    exact = (q[0, 0].double() @ rows.double().T * dim**-0.5).softmax(1) @ rows[:, :512].double()
    assert (out[0, 0] - exact).norm() / exact.norm() < 0.02
