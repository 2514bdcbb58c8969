"""Octile as torch operators: opcheck, fake tensors, torch.compile and autograd."""

import pytest
import torch
from support.attention import attend, back_to_back, batched_qkv, guarded_outputs, packed_qkv, sequences
from support.features import random_sinks
from support.operators import assert_operator_passes_opcheck
from support.tensors import stored_as
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled, describe
from torch._subclasses import FakeTensorMode

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def transposed_qkv(queries, keys, batch):
    return [stored_as(x, (0, 2, 1, 3)) for x in batched_qkv(queries, keys, batch=batch, heads=4, kv_heads=2)]


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_opcheck_attention(packed, into):
    q, k, v = packed_qkv(20, 20) if packed else transposed_qkv(9, 20, batch=3)
    options = {"q_seqs": back_to_back([7, 13]), "return_lse": True} if packed else {}
    if into:
        options["out"], options["lse_out"] = (torch.zeros_like(guarded.tensor) for guarded in guarded_outputs(q, v))
    assert_operator_passes_opcheck(lambda: octile.attention(q, k, v, window=(5, 0), **options))


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
def test_opcheck_merge(into):
    outs, lses = zip(*(attend(*batched_qkv(9, 20), None) for _ in range(2)), strict=True)
    options = {"out": torch.zeros_like(outs[0]), "sinks": random_sinks(2)} if into else {}
    assert_operator_passes_opcheck(lambda: octile.merge_attention(outs, lses, **options))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_fake_tensors_have_the_real_shapes_and_strides(layout):
    qkv = [x if layout == "bshd" else x.transpose(1, 2) for x in batched_qkv(9, 20, batch=3, dim=192, v_dim=128)]
    real = octile.attention(*qkv, layout=layout, return_lse=True)
    with FakeTensorMode() as mode, octile.trace() as calls:
        fake = octile.attention(*map(mode.from_tensor, qkv), layout=layout, return_lse=True)
    assert describe(fake) == describe(real)
    assert not calls


def test_compile_transposed_views_of_any_size(backend):
    def function(q, k, v):
        return octile.attention(q, k, v, causal=True, return_lse=True, backend=backend)

    fast = compiled(function)
    assert_same_as_eager(fast, function, *transposed_qkv(9, 20, batch=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *transposed_qkv(70, 33, batch=5))


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_compile_with_sequences(backend, built):
    def function(q, k, v, seqs):
        if built == "inside":
            seqs = octile.Sequences(seqs, max_length=q.shape[0])
        return octile.attention(q, k, v, q_seqs=seqs, window=(9, 3), return_lse=True, backend=backend)

    def arguments(tokens, starts):
        seqs = sequences(starts)
        return *packed_qkv(tokens, tokens), seqs.starts if built == "inside" else seqs

    fast = compiled(function)
    assert_same_as_eager(fast, function, *arguments(40, [0, 9, 35]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, function, *arguments(90, [0, 70, 70, 71, 90]))


def test_compile_with_scale_and_window_as_arguments():
    def function(q, k, v, scale, left):
        return octile.attention(q, k, v, scale=scale, window=(left, 0), return_lse=True)

    fast, qkv = compiled(function), batched_qkv(9, 20)
    for scale, left in [(0.3, 5), (0.1, 7), (0.3, -1)]:
        assert_same_as_eager(fast, function, *qkv, scale, left)


def test_compile_with_scale_from_the_head_size():
    def function(q, k, v):
        return octile.attention(q, k, v, scale=q.shape[-1] ** -0.5, return_lse=True)

    assert_same_as_eager(compiled(function), function, *batched_qkv(9, 20))


def test_compiled_call_writes_a_callers_tensors(backend):
    def function(q, k, v, seqs, out, lse):
        octile.attention(q, k, v, q_seqs=seqs, out=out, lse_out=lse, backend=backend)

    (q, k, v), seqs = packed_qkv(40, 40), sequences([3, 9, 35])
    actual, expected = (tuple(guarded.tensor for guarded in guarded_outputs(q, v)) for _ in range(2))
    compiled(function)(q, k, v, seqs, *actual)
    function(q, k, v, seqs, *expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def split_attention(q, k, v):
    """Both operations in both forms, with PyTorch's own work before and after."""
    q = q * 2
    first = octile.attention(q, k[:, :8], v[:, :8], return_lse=True)
    second = octile.attention(q, k[:, 8:], v[:, 8:], return_lse=True, out=torch.empty_like(q))
    outs, lses = (first[0], second[0]), (first[1], second[1])
    out, lse = octile.merge_attention(outs, lses)
    again, _ = octile.merge_attention(torch.stack(outs), torch.stack(lses), out=torch.empty_like(out))
    return -out, -lse, -again


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_split_and_merge(compiler):
    fast = compiled(split_attention, compiler)
    for queries, keys, batch in [(9, 20, 3), (70, 33, 5)]:
        assert_same_as_eager(fast, split_attention, *transposed_qkv(queries, keys, batch))


def test_inference_mode(backend):
    qkv = batched_qkv(9, 20)
    expected = attend(*qkv, backend)
    with torch.inference_mode():
        q, k, v = (x.clone() for x in qkv)
        assert_same_bits(attend(q, k, v, backend), expected)
        assert_same_bits(attend(q, k, v, backend, out=torch.empty_like(q)), expected)


def test_autocast_does_not_lower_the_precision_inside(backend, device):
    qkv = batched_qkv(9, 20)
    expected = attend(*qkv, backend)
    with torch.autocast(device.type, torch.float16):
        assert_same_bits(attend(*qkv, backend), expected)


def merged_with_itself(q, k, v):
    out, lse = octile.attention(q.detach(), k.detach(), v.detach(), return_lse=True)
    outs = [out, out + v[:, :1] * 0]
    return octile.merge_attention(outs, [lse, lse], out=torch.empty_like(out))[0]


DIFFERENTIATED = {
    "lse into lse_out": lambda q, k, v: octile.attention(q, k, v, lse_out=q.new_empty(1, 2, 9, dtype=torch.float32)),
    "attention into out": lambda q, k, v: octile.attention(q, k, v, out=torch.empty_like(q)),
    "merge into out": merged_with_itself,
}


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", DIFFERENTIATED)
def test_forward_runs_and_backward_raises(case, wrap):
    q, k, v = batched_qkv(9, 20)
    expected = DIFFERENTIATED[case](q, k, v)
    result = wrap(DIFFERENTIATED[case])(q, k, v.requires_grad_())
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match="forward-only"):
        result.sum().backward()
