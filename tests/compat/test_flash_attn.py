"""flash-attn's six functions without a cache, against attention from its definition."""

import inspect

import pytest
import torch
from support.oracle import naive_attention
from support.tensors import indices, randn
from support.tracing import compiled

import octile
from octile.compat import flash_attn

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {BOUNDS} {TAIL} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {BOUNDS} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None "
        "cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
        "rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False"
    ),
}
FORMS = [name for name in SIGNATURES if "kvcache" not in name] + ["block_table"]


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_signature_is_flash_attns(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert {each.kind for each in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    spelled = [str(each.replace(annotation=each.empty)).replace(" ", "") for each in parameters]
    assert spelled == SIGNATURES[name].split()


def problem(form):
    """A function of the common options, and the same call's operands and sequences in Octile's terms."""
    packed, fused = "varlen" in form or form == "block_table", "qkv" in form
    q_starts = indices([0, 20, 50])
    k_starts = q_starts if fused else indices([0, 32, 80])
    q_rows, k_rows = ((50,), (80,)) if packed else ((2, 30), (2, 48))
    qkv, kv = randn(*q_rows, 3, 4, 64), randn(*k_rows, 2, 2, 64)
    q, k, v = qkv.unbind(-3) if fused else (qkv.select(-3, 0), *kv.unbind(-3))
    arguments = (qkv,) if fused else (q, kv) if "kvpacked" in form else (q, k, v)
    if packed:
        arguments += (q_starts, 30) if fused else (q_starts, k_starts, 30, 48)
    seqs = {"q_seqs": octile.Sequences(q_starts), "k_seqs": octile.Sequences(k_starts)} if packed else {}
    if form != "block_table":
        return lambda *tail: getattr(flash_attn, form)(*arguments, *tail), (q, k, v), seqs
    blocks, table = (x.unflatten(0, (5, 16)).flip(0) for x in (k, v)), indices([[4, 3, -1], [2, 1, 0]])
    arguments = q, *blocks, *arguments[3:]
    return lambda *tail: flash_attn.flash_attn_varlen_func(*arguments, *tail, block_table=table), (q, k, v), seqs


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("form", FORMS)
def test_defaults(form):
    call, qkv, seqs = problem(form)
    assert_close(call(), naive_attention(*qkv, **seqs).out)


@pytest.mark.parametrize("form", FORMS)
def test_every_option_in_its_place(form):
    call, qkv, seqs = problem(form)
    slopes = randn(2, 4, dtype=torch.float32).abs() / 8
    out, lse, record = call(0.25, 0.2, True, (9, 5), 3.0, slopes, True, True)
    options = {"scale": 0.2, "causal": True, "window": (9, 5), "softcap": 3.0, "alibi": slopes}
    expected = naive_attention(*qkv, **seqs, **options, dropout=octile.Dropout(0.25, record=record))
    assert_close(out, expected.out)
    assert_close(lse, expected.lse)
    assert record.max() > 191  # some weight was dropped


def test_record_is_empty_without_dropout():
    out, lse, record = flash_attn.flash_attn_func(*randn(3, 2, 30, 4, 64).cpu(), return_attn_probs=True)
    assert (out.shape, lse.shape, record.numel()) == ((2, 30, 4, 64), (2, 4, 30), 0)


def test_longest_length_may_be_a_tensor():
    qkv, starts = randn(50, 3, 4, 64), indices([0, 20, 50])
    results = (flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, n) for n in (30, starts.diff().max()))
    assert torch.equal(*results)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiles_whole():
    _, qkv, _ = problem("flash_attn_func")
    assert torch.equal(compiled(flash_attn.flash_attn_func)(*qkv), flash_attn.flash_attn_func(*qkv))


@pytest.mark.parametrize(
    ("name", "shapes", "others", "message"),
    [
        ("flash_attn_func", [(9, 2, 8)] * 3, (), r"q must be \[B, Sq, H, D\]"),
        ("flash_attn_kvpacked_func", [(1, 9, 2, 8), (1, 9, 3, 2, 8)], (), "kv must be"),
        ("flash_attn_qkvpacked_func", [(9, 3, 2, 8)], (), r"qkv must be \[B, S, 3, H, D\]"),
        ("flash_attn_varlen_qkvpacked_func", [(9, 3, 2, 8)], ([0, 9], 9), "cu_seqlens must be a tensor"),
        ("flash_attn_qkvpacked_func", [(1, 9, 3, 2, 8)], (1.5,), "dropout.p must be"),
    ],
)
def test_bad_argument_is_named(name, shapes, others, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(flash_attn, name)(*(randn(*shape) for shape in shapes), *others)
