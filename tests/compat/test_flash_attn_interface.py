"""FlashAttention-3's functions, with its arguments in its order."""

import inspect

import pytest
import torch
from support.attention import sequences
from support.oracle import naive_attention
from support.tensors import indices, randn
from support.tracing import compiled
from test_flash_attn import BOUNDS, assert_close

from octile.compat import flash_attn_interface as interface
from octile.compat.flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

DESCALES = "q_descale=None k_descale=None v_descale=None"
MASKS = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASKS} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_varlen_func": f"q k v {BOUNDS} seqused_q=None seqused_k=None {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {MASKS} "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False"
    ),
}
SCORES = {"softmax_scale": 0.2, "causal": True, "window_size": (9, 0), "softcap": 3.0}
OURS = {"scale": 0.2, "causal": True, "window": (9, 0), "softcap": 3.0}


def assert_results(found, expected):
    assert_close(found[0], expected.out)
    assert_close(found[1], expected.lse)


@pytest.mark.parametrize("name", interface.__all__)
def test_signature_is_flash_attention_3s(name):
    parameters = inspect.signature(getattr(interface, name)).parameters.values()
    assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == SIGNATURES[name].split()


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_batched(wrap):
    q, (k, v) = randn(2, 30, 4, 64), randn(2, 2, 48, 2, 64)
    assert_results(wrap(flash_attn_func)(q, k, v, **SCORES, return_attn_probs=True), naive_attention(q, k, v, **OURS))


def test_varlen_with_used_lengths():
    q, (k, v) = randn(50, 4, 64), randn(2, 80, 2, 64)
    q_seqs, k_seqs = sequences([0, 20, 50], [15, 30]), sequences([0, 32, 80], [32, 40])
    bounds = q_seqs.starts, k_seqs.starts, 30, 48, q_seqs.lengths, k_seqs.lengths
    found = flash_attn_varlen_func(q, k, v, *bounds, **SCORES, return_attn_probs=True)
    assert_results(found, naive_attention(q, k, v, q_seqs=q_seqs, k_seqs=k_seqs, **OURS))


def test_qv_is_multiplied_by_the_values():
    q, qv, k, v = randn(2, 3, 4, 64), randn(2, 3, 4, 128), randn(2, 20, 1, 64), randn(2, 20, 1, 128)
    expected = naive_attention(torch.cat((q, qv), 3), torch.cat((k, v), 3), v, causal=True).out
    assert_close(flash_attn_func(q, k, v, causal=True, qv=qv), expected)
    assert_close(flash_attn_with_kvcache(q, k, v, qv=qv, causal=True), expected)


@pytest.mark.parametrize("form", ["batched", "varlen", "cache", "packed over a cache"])
def test_fp8_scales_vary_by_sequence_and_kv_head(form):
    codes = [randn(3, 20, heads, 64).to(torch.float8_e5m2) for heads in (4, 2, 2)]
    scales = [0.5 + randn(3, 2, dtype=torch.float32).sigmoid() * (1 + indices([[0], [1], [2]])) / 4 for _ in codes]
    real = [
        x.float() * s.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, s in zip(codes, scales, strict=True)
    ]
    descales, starts = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True)), indices([0, 20, 40, 60])
    packed = [x.flatten(0, 1) for x in codes]
    found = {
        "batched": lambda: flash_attn_func(*codes, **descales),
        "varlen": lambda: flash_attn_varlen_func(*packed, starts, starts, 20, 20, **descales),
        "cache": lambda: flash_attn_with_kvcache(*codes, **descales),
        "packed over a cache": lambda: flash_attn_with_kvcache(packed[0], *codes[1:], cu_seqlens_q=starts, **descales),
    }[form]()
    expected = naive_attention(*real).out
    assert found.dtype == torch.bfloat16
    assert (found.view_as(expected) - expected).norm() < (0.1 if found.is_cuda else 0.01) * expected.norm()


@pytest.mark.parametrize("leftpad", [None, [3, 17]])
def test_packed_queries_over_pages(leftpad):
    q, (k, v), q_seqs = randn(7, 4, 64), randn(2, 4, 16, 2, 64), sequences([0, 5, 7])
    places = {"page_table": indices([[3, 2], [1, 0]]), "cache_seqlens": indices([20, 31])}
    places["cache_leftpad"] = leftpad and indices(leftpad)
    found = flash_attn_with_kvcache(q, k, v, **places, cu_seqlens_q=q_seqs.starts, **SCORES, return_softmax_lse=True)
    a, b = leftpad or (0, 0)
    k_seqs, keys = sequences([a, 32 + b, 64], [20 - a, 31 - b]), (x.flip(0).flatten(0, 1) for x in (k, v))
    assert_results(found, naive_attention(q, *keys, q_seqs=q_seqs, k_seqs=k_seqs, **OURS))


def test_appending():
    q, (k, v) = randn(2, 3, 4, 64), randn(2, 2, 20, 2, 64)
    caches = [torch.cat((x[:, :17], torch.zeros_like(x)), 1) for x in (k, v)]
    found = flash_attn_with_kvcache(
        q, *caches, k[:, 17:], v[:, 17:], cache_seqlens=17, **SCORES, return_softmax_lse=True
    )
    assert_results(found, naive_attention(q, k, v, **OURS))
    assert torch.equal(caches[0][:, :20], k)


def test_what_is_not_taken_raises_by_name():
    q, k, v = randn(3, 2, 3, 2, 64)
    with pytest.raises(ValueError, match="attention_chunk"):
        flash_attn_func(q, k, v, attention_chunk=8)
    with pytest.raises(TypeError, match="causal must be a bool"):
        flash_attn_func(q, k, v, 0.0, 0.125)  # flash-attn 2's order
    with pytest.raises(ValueError, match="cu_seqlens_k_new conflicts with appending"):
        flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=0, cu_seqlens_k_new=indices([0, 3, 6]))
    with pytest.raises(ValueError, match="qv needs a cache with one head"):
        flash_attn_with_kvcache(q, k, v, qv=q)
