"""Attention's features under opcheck, torch.compile and autograd."""

import pytest
import torch
from support.attention import attend, batched_qkv, packed_qkv, sequences
from support.features import guarded_record, random_bias, random_sinks, random_slopes
from support.hooks import HOOKS, random_variant
from support.operators import assert_operator_passes_opcheck
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def terms(batch, queries, keys):
    return {"bias": random_bias(batch, 1, queries, keys), "alibi": random_slopes(batch, 2), "sinks": random_sinks(2)}


@pytest.mark.parametrize("writes", [False, True], ids=["functional", "out and record"])
def test_opcheck(writes):
    q, k, v = batched_qkv(9, 32, batch=3)
    record = guarded_record(3, 2, 9, 32).tensor if writes else None
    options = {"dropout": octile.Dropout(0.3, indices([7], torch.int64), 5, record), "variant": random_variant(3)}
    options |= {"out": torch.zeros_like(q) if writes else None, "softcap": 5.0, "skip_short": 1, **terms(3, 9, 32)}
    assert_operator_passes_opcheck(lambda: octile.attention(q, k, v, backend="reference", **options))


def test_compile_score_terms_of_any_size(backend):
    def function(q, k, v, terms):
        return octile.attention(q, k, v, softcap=5.0, return_lse=True, backend=backend, **terms)

    fast = compiled(function)
    assert_same_as_eager(fast, function, *batched_qkv(9, 32, batch=3), terms(3, 9, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *batched_qkv(70, 48, batch=5), terms(5, 70, 48))


def test_compile_packed_mask_with_numbers_as_arguments():
    def function(q, k, v, seqs, mask, softcap, skip_short, p, seed):
        options = {"softcap": softcap, "skip_short": skip_short, "dropout": octile.Dropout(p, seed, offset=seed - 1)}
        return octile.attention(q, k, v, q_seqs=seqs, bias=mask, return_lse=True, backend="reference", **options)

    fast = compiled(function)
    tensors = *packed_qkv(40, 40), sequences([0, 3, 35]), random_bias(2, 40, 32, dtype=torch.bool)
    for numbers in [(5.0, 2, 0.3, 7), (2.0, 3, 0.1, 2**40), (0.0, 0, 0.0, 2**64 - 1)]:
        assert_same_as_eager(fast, function, *tensors, *numbers)


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_compile_variant(backend, built):
    def function(q, k, v, variant):
        if built == "inside":
            variant = octile.Variant(score=HOOKS["score"], tensors=variant)
        return octile.attention(q, k, v, variant=variant, return_lse=True, backend=backend)

    def arguments(batch, queries, keys, period):
        variant = random_variant(batch, ["score"], period)
        return *batched_qkv(queries, keys, batch=batch), variant.tensors if built == "inside" else variant

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(3, 9, 20, period=7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(5, 70, 33, period=4))


def test_compiled_function_notices_another_hook():
    def function(q, k, v, variant):
        return octile.attention(q, k, v, variant=variant, return_lse=True)

    fast, qkv = compiled(function), batched_qkv(9, 20)
    for name in ("score", "mask", "score"):
        assert_same_as_eager(fast, function, *qkv, random_variant(1, [name]))


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_compiled_dropout_writes_its_record(backend, built):
    def function(q, k, v, dropout):
        if built == "inside":
            dropout = octile.Dropout(0.3, *dropout)
        return octile.attention(q, k, v, dropout=dropout, return_lse=True, backend=backend)

    def run(function):
        fields = indices([7], torch.int64), 5, torch.zeros_like(guarded_record(3, 2, 9, 20).tensor)
        return *function(*qkv, fields if built == "inside" else octile.Dropout(0.3, *fields)), fields[2]

    qkv = batched_qkv(9, 20, batch=3)
    assert_same_bits(run(compiled(function)), run(function))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_calls_without_a_seed_each_draw_their_own(compiler):
    def function(q, k, v):
        return [octile.attention(q, k, v, dropout=octile.Dropout(0.3), return_lse=True)[0] for _ in range(2)]

    fast, qkv = compiled(function, compiler), batched_qkv(9, 20)
    fast(*qkv)  # compiling may draw numbers of its own
    torch.manual_seed(3)
    results = fast(*qkv) + fast(*qkv)
    assert len(torch.stack(results).unique(dim=0)) == 4
    torch.manual_seed(3)
    assert_same_bits(tuple(fast(*qkv)), tuple(results[:2]))


def test_compile_merge_with_sinks():
    def function(outs, lses, sinks):
        return octile.merge_attention(outs, lses, sinks=sinks)

    parts = randn(2, 3, 9, 4, 64), randn(2, 3, 4, 9, dtype=torch.float32)
    assert_same_as_eager(compiled(function), function, *parts, random_sinks(4))


@pytest.mark.parametrize(("name", "into"), [("alibi", False), ("bias", True), ("alibi", True), ("sinks", True)])
def test_learned_terms_run_forward_and_backward_raises(name, into):
    qkv, options = batched_qkv(9, 32, batch=3), terms(3, 9, 32) | {"softcap": 5.0}
    expected, _ = attend(*qkv, None, **options)
    options[name].requires_grad_()
    out, _ = attend(*qkv, None, out=torch.empty_like(expected) if into else None, **options)
    assert_same_bits(out.detach(), expected)
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()
