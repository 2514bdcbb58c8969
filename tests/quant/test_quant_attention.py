"""attention(quant=) and merge_attention(quant=), against the oracle."""

import pytest
import torch
from support.attention import batched_qkv, packed_qkv, sequences
from support.features import packed_call, random_bias, random_sinks, random_slopes
from support.machine import rounded_rightly_here
from support.oracle import per_row
from support.quant import PER_ROW, STATIC, Form, in_two_passes
from support.quant_attention import check_quantized_attention, check_quantized_merge
from support.quant_oracle import E4M3, E5M2
from support.tensors import randn

import octile

# The form, the sizes, and attention's other options.
BATCHED = {
    "per token": (Form(smooth=True), {"heads": 4, "kv_heads": 2}, {"causal": True}),
    "per token bhsd": (
        Form(E4M3, scale_dtype=torch.bfloat16),
        {"dim": 128, "dtype": torch.bfloat16},
        {"layout": "bhsd"},
    ),
    "per head bhsd": (Form(E4M3, group=128, smooth=True), {"dim": 128}, {"layout": "bhsd", "causal": True}),
    "per odd head": (Form(group=80, rounding="truncate"), {"heads": 3, "dim": 80}, {}),
    "half heads": (Form(group=32), {}, {}),
    "pairs of heads": (Form(E5M2, group=128), {"heads": 3}, {}),
    "groups astride heads": (Form(group=48), {}, {}),
    "static with narrower v": (Form(E5M2, static="tensor", smooth=True), {"dim": 128, "v_dim": 64}, {}),
}
PADDED = {"per token": PER_ROW, "per head": Form(group=64), "static": STATIC}


@pytest.mark.parametrize("case", BATCHED)
def test_batched(backend, case):
    """With more queries than keys, a causal mask leaves the first tokens all zero."""
    form, sizes, options = BATCHED[case]
    q, k, v = batched_qkv(140, 100, batch=2, **sizes | {"dtype": rounded_rightly_here(sizes.get("dtype", torch.half))})
    quant = form.quant(q.shape[2] * v.shape[3])
    qkv = [x.transpose(1, 2).contiguous() if "layout" in options else x for x in (q, k, v)]
    for into in (False, True):
        check_quantized_attention(*qkv, backend, quant, into, **options)


@pytest.mark.parametrize("case", PADDED)
def test_packed_with_padding(backend, case):
    """Rows before, between and after the sequences are in none. One sequence has no queries, and one no keys."""
    seqs = {
        "q_seqs": sequences([3, 140, 140, 150, 170], [130, 0, 1, 9]),
        "k_seqs": sequences([0, 70, 80, 100, 100], [65, 5, 20, 0]),
    }
    qkv, quant = packed_qkv(175, 100), PADDED[case].quant(128)
    for into in (False, True):
        _, call = check_quantized_attention(*qkv, backend, quant, into, **seqs)
        assert in_two_passes(call) == (case == "per token" and backend != "reference")


def test_batched_with_padding(backend):
    q_seqs, qkv = sequences([0, 9, 40], [70, 30, 0]), batched_qkv(70, 50, batch=3)
    for into in (False, True):
        check_quantized_attention(*qkv, backend, PER_ROW.quant(128), into, q_seqs=q_seqs)


@pytest.mark.parametrize("case", ["per token", "per head"])
def test_skip_short(backend, case):
    qkv, options, _ = packed_call()
    for into in (False, True):
        check_quantized_attention(*qkv, backend, PADDED[case].quant(128), into, skip_short=9, **options)


@pytest.mark.parametrize("queries", [4, 5])
def test_skip_short_without_sequences(fastest_backend, queries):
    for into in (False, True):
        check_quantized_attention(*batched_qkv(queries, 70), fastest_backend, PER_ROW.quant(128), into, skip_short=4)


@pytest.mark.parametrize(
    ("form", "dim"), [(Form(smooth=True), 64), (Form(E4M3, group=256), 256)], ids=["per token", "per head"]
)
def test_score_terms_and_dropout_come_before_the_epilogue(backend, form, dim):
    terms = {"bias": random_bias(2, 140, 100), "alibi": random_slopes(2), "sinks": random_sinks(2), "softcap": 1.5}
    qkv, dropout = batched_qkv(140, 100, dim=dim), octile.Dropout(0.3, 7)
    check_quantized_attention(*qkv, backend, form.quant(2 * dim), dropout=dropout, **terms)


def test_largest_head(general_backend):
    check_quantized_attention(*batched_qkv(20, 30, dim=512), general_backend, Form(group=512).quant(1024))


def test_heads_of_unlike_sizes_share_a_token_scale(backend):
    q, k, v = batched_qkv(20, 30, heads=4)
    v *= v.new_tensor([1e-2, 1e3, 0, 30])[:, None]
    check_quantized_attention(q, k, v, backend, PER_ROW.quant(256))


def test_no_keys(backend):
    result, _ = check_quantized_attention(*batched_qkv(20, 0), backend, PER_ROW.quant(128))
    assert not result.data.any()


def test_fp32_heads_too_odd_for_vectors(general_backend):
    qkv = batched_qkv(20, 30, heads=3, dim=24, v_dim=21, dtype=torch.float32)
    check_quantized_attention(*qkv, general_backend, Form(smooth=True).quant(63))


# The form, the parts' shape and their layout.
MERGES = {
    "per token": (Form(smooth=True), (2, 19, 3, 64), "bshd"),
    "per head bhsd": (Form(E4M3, group=72), (2, 3, 19, 72), "bhsd"),
    "static packed": (Form(E5M2, static="float", smooth=True), (19, 3, 64), "bshd"),
    "odd groups packed": (Form(group=50, scale_dtype=torch.half), (19, 3, 64), "bshd"),
}


@pytest.mark.parametrize("case", MERGES)
def test_merge(general_backend, case):
    form, shape, layout = MERGES[case]
    outs = list(randn(3, *shape))
    lses = [per_row(3 * randn(*shape[:-1], dtype=torch.float32), layout).contiguous() for _ in outs]
    for lse in lses:
        lse[..., 5] = -torch.inf  # a token that no part has a key for
    quant = form.quant(3 * shape[-1])
    for into in (False, True):
        check_quantized_merge(outs, lses, general_backend, quant, into, layout=layout)


def test_merge_with_sinks(general_backend):
    outs, lses = list(randn(2, 19, 3, 64)), list(3 * randn(2, 3, 19, dtype=torch.float32))
    check_quantized_merge(outs, lses, general_backend, PER_ROW.quant(192), sinks=random_sinks(3))
