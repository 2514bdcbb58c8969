"""`cache.write` rotates, quantizes and scatters, and touches no other slot."""

import pytest
import torch
from support.eight_bit import INT8
from support.guards import Guarded, is_poison
from support.hadamard import naive_hadamard
from support.machine import DEVICE, rounded_rightly_here
from support.paged import Filled, dealt_pages
from support.paged_stores import FP16, INT8_BY_TOKEN, STORES, Store, both_widths, each_store, shuffled, slot_rows
from support.quant_oracle import FP32_STEPS, assert_between, assert_quantized, encode
from support.rotary import FP32_ERROR, assert_rounded_once, naive_rotate, random_rotary
from support.tensors import indices, misaligned, randn, stored_as
from support.tolerance import assert_same_bits

import octile

PAGES, HEADS, TOKENS = 25, 3, 21


def stored(store, cache, name):
    """`[slots, heads, dim]`, and its scale in a shape that broadcasts to it."""
    rows, scale = slot_rows(getattr(cache, name), getattr(cache, f"{name}_layout")), getattr(cache, f"{name}_scale")
    if store.by_token:
        return rows, store.by_slot(scale)[..., None]
    return rows, scale[:, None] if store.scales == "head" else scale


def assert_holds(store, cache, name, slots, exact, slack):
    """The slots hold the fp64 `exact`, and every other is still poisoned."""
    if store.hadamard:
        exact, slack = naive_hadamard(exact), FP32_ERROR
    rows, scale = stored(store, cache, name)
    exact, slots = exact[slots >= 0], slots[slots >= 0].long()
    unused = torch.ones(len(rows), dtype=torch.bool, device=DEVICE).index_fill_(0, slots, False)
    assert is_poison(rows)[unused].all()
    values = rows.double()[slots]
    if store.by_token:
        assert is_poison(scale)[unused].all()
        assert_quantized(octile.Quantized(values.to(rows.dtype), scale[slots]), exact, slack, octile.Quant(rows.dtype))
    elif store.scales:
        slack = slack + FP32_STEPS * exact.abs()
        assert_between("codes", values, *(encode(x / scale, rows.dtype) for x in (exact - slack, exact + slack)))
    elif slack:
        assert_rounded_once(values.to(rows.dtype), exact)
    else:
        assert torch.equal(values, exact)


def check_write(store, backend, page_size=16, *, kv=None, rotary=None, q=None, index_dtype=torch.int32):
    store = store._replace(dtype=rounded_rightly_here(store.dtype))
    cache, parts = store.poisoned(PAGES, page_size, HEADS, store.random_static_scales(HEADS))
    k, v = kv or (randn(TOKENS, HEADS, dim, dtype=store.float_dtype) for dim in store.dims)
    slots = shuffled(PAGES * page_size)[:TOKENS].to(index_dtype)
    slots[2::7] = -1
    before = k.clone(), v.clone()
    cache.write(k, v, slots, rotary=rotary, q=q, backend=backend)
    assert_same_bits((k, v), before)
    for part in parts:
        part.assert_guards_intact()
    assert_holds(store, cache, "k", slots, naive_rotate(k, rotary), FP32_ERROR if rotary else 0)
    assert_holds(store, cache, "v", slots, v.double(), 0)


@each_store
def test_stores(general_backend, store):
    check_write(store, general_backend)


@both_widths
@pytest.mark.parametrize("page_size", [1, 3, 256])
def test_page_sizes(general_backend, store, page_size):
    check_write(store, general_backend, page_size)


@pytest.mark.parametrize(
    ("store", "width", "interleaved", "by_position"),
    [
        (FP16, 64, False, True),
        (INT8_BY_TOKEN, 128, False, True),
        (STORES["bf16 phds phdsx"], 24, True, False),
        (STORES["e5m2 by channel"], 32, True, True),
        (Store(INT8, scales="sh", dims=(40, 72)), 20, False, False),
    ],
    ids=["fp16", "int8", "part of a head", "static", "odd heads"],
)
def test_k_is_rotated_and_q_in_place(general_backend, store, width, interleaved, by_position):
    """Tokens whose slot is −1 have their Q rotated too."""
    rotary = random_rotary(30, width, shuffled(30)[:TOKENS] if by_position else None, interleaved)
    q = Guarded((TOKENS, 8, store.dims[0]), store.float_dtype, lambda fused: fused[:, :6])
    expected = naive_rotate(q.tensor.copy_(store.random_q(TOKENS, heads=6)), rotary)
    check_write(store, general_backend, rotary=rotary, q=q.tensor, index_dtype=torch.int64)
    q.assert_guards_intact()
    assert_rounded_once(q.tensor, expected)


def test_q_k_and_v_of_one_projection(general_backend):
    q, k, v = randn(TOKENS, 4 * HEADS, 64).split([2 * HEADS, HEADS, HEADS], 1)
    rotary = random_rotary(TOKENS, 64)
    expected = naive_rotate(q, rotary)
    check_write(FP16, general_backend, kv=(k, v), rotary=rotary, q=q)
    assert_rounded_once(q, expected)


def test_misaligned_and_transposed_tokens_without_q(general_backend):
    k, v = randn(2, TOKENS, HEADS, 64)
    check_write(FP16, general_backend, kv=(misaligned(k, 3), stored_as(v, (2, 1, 0))), rotary=random_rotary(TOKENS, 64))


def test_known_codes_and_scales(general_backend):
    """Slot 5 is the last of the second page. V's ties go to even."""
    cache = octile.PagedCache.empty(2, 3, 1, 4, dtype=INT8, device=DEVICE, k_layout="pshd", v_layout="phds")
    k, v = torch.tensor([[127, 0.9, -0.9, 0], [-254, 1, 3, 5]], device=DEVICE)[:, None, None]
    cache.write(k, v, indices([5]), backend=general_backend)
    assert (cache.k[1, 2, 0].tolist(), cache.v[1, 0, :, 2].tolist()) == ([127, 1, -1, 0], [-127, 0, 2, 2])
    assert (cache.k_scale.tolist(), cache.v_scale.tolist()) == ([[0, 0, 0, 0, 0, 1]], [[0, 0, 0, 0, 0, 2]])


def test_known_codes_under_static_scales_and_a_quarter_turn(general_backend):
    cache = octile.PagedCache.empty(1, 1, 1, 4, dtype=INT8, device=DEVICE, k_scale=0.25, v_scale=0.5)
    x = torch.tensor([[[1, 2, 100, -100]]], dtype=torch.half, device=DEVICE)
    cache.write(x, x, indices([0]), rotary=octile.Rotary(x.new_zeros(1, 1), x.new_ones(1, 1)), backend=general_backend)
    assert (cache.k.flatten().tolist(), cache.v.flatten().tolist()) == ([-8, 4, 127, -128], [2, 4, 127, -128])


def test_a_head_of_zeros_or_with_a_nan_affects_only_itself(general_backend):
    store = INT8_BY_TOKEN
    cache, k = store.poisoned(1, 16, HEADS)[0], store.random_q(2, heads=HEADS)
    k[0, 0], k[0, 1, 5], k[1, 2, 9] = 0, torch.nan, torch.inf
    cache.write(k, k, indices([0, 1]), backend=general_backend)
    for name in "kv":
        rows, scale = stored(store, cache, name)
        assert not rows[0, 0].any()
        assert scale[0, 0] > 0
        assert scale[:2, :, 0].isfinite().tolist() == [[True, False, True], [True, True, False]]


def test_no_tokens(general_backend):
    cache, k = FP16.poisoned(2, 16, HEADS)[0], randn(0, HEADS, 64)
    cache.write(k, k, indices([]), backend=general_backend)
    assert is_poison(cache.k).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, INT8, torch.float8_e4m3fn], ids=str)
def test_attention_reads_what_was_written_to_an_empty_cache(backend, dtype):
    dtype, lengths = rounded_rightly_here(dtype), [150, 150]
    store = Store(dtype, scales="hs" if dtype.itemsize == 1 else None, dims=(128, 128), q_dtype=torch.bfloat16)
    table, pages, slots = dealt_pages(lengths, 16)
    cache = octile.PagedCache.empty(pages, 16, 2, 128, dtype=dtype, device=DEVICE)
    k, v = (store.random_q(2, 150, heads=2) for _ in "kv")
    cache.write(k.flatten(0, 1), v.flatten(0, 1), slots.flatten().int())
    held = [stored(store, cache, name) for name in "kv"]
    kv = [octile.Quantized(x.float()[slots].to(dtype), scale[slots]) for x, scale in held] if store.scales else (k, v)
    Filled(store, cache, table.int(), indices(lengths), *kv).check(store.random_q(2, 1), backend)


@pytest.mark.gpu
def test_more_tokens_than_a_grids_side():
    cache, slots = FP16.poisoned(4_400, 16, HEADS)[0], shuffled(70_400)[:70_000].int()
    k, v = randn(2, 70_000, HEADS, 64)
    cache.write(k, v, slots)
    assert_holds(FP16, cache, "v", slots, v.double(), 0)
