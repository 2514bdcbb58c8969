"""Gradients among the rest of PyTorch, and the calls that have none."""

import gc
from functools import partial

import pytest
import torch
from support.attention import back_to_back, batched_qkv, packed_qkv, sequences
from support.features import random_bias, random_sinks, random_slopes
from support.gradients import assert_attention_gradients, gradients_of, octile_gradients, random_upstream
from support.hooks import random_variant, stripes, stripes_twin
from support.machine import DEVICE, thorough_case
from support.operators import OperatorSpy
from support.streams import capture
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import compiled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")
each_mode = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


def wide(*shape):
    return randn(*shape, dtype=torch.float64).requires_grad_()


def tracked(tensors):
    return [x.requires_grad_() for x in tensors]


def assert_same_gradients(actual, expected):
    assert_same_bits(tuple(actual.values()), tuple(expected.values()))


GRADCHECKED = {
    "plain": {},
    "window": {"window": (2, 1), "softcap": 1.5, "dropout": octile.Dropout(0.3, seed=2), "scale": 0.7},
    "padded": {"causal": True, "q_seqs": sequences([1, 0], [4, 3]), "k_seqs": sequences([0, 2], [2, 3])},
}


@pytest.mark.parametrize("name", GRADCHECKED)
def test_the_reference_passes_gradcheck(name):
    def attend(q, k, v, bias, sinks):
        return octile.attention(q, k, v, bias=bias, sinks=sinks, alibi=slopes, return_lse=True, **GRADCHECKED[name])

    slopes, inputs = random_slopes(2), (wide(2, 5, 2, 3), wide(1, 6, 1, 3), wide(1, 6, 1, 2), wide(2, 1, 6), wide(2))
    assert torch.autograd.gradcheck(lambda *inputs: attend(*inputs)[0], inputs)
    # The LSE is fp32 even here, so its differences need a long step.
    finite = lambda *inputs: attend(*inputs)[1].nan_to_num(neginf=0).double()  # noqa: E731
    assert torch.autograd.gradcheck(finite, inputs, eps=1e-2, atol=1e-4, fast_mode=True)


def test_packed_attention_passes_gradcheck():
    assert torch.autograd.gradcheck(partial(octile.packed_attention, seqs=sequences([1, 4, 6])), wide(7, 3, 2, 2))


@pytest.mark.parametrize("form", ["bshd", thorough_case("bhsd"), "packed"])
@each_mode
def test_merged_parts_have_the_gradients_of_the_whole(backend, form, wrap):
    """The first queries see no key of the second part."""
    qkv = packed_qkv(20, 20) if form == "packed" else batched_qkv(20, 20, batch=2)
    layout, axis = ("bhsd", 2) if form == "bhsd" else ("bshd", -3)
    qkv = [x.transpose(1, 2) if form == "bhsd" else x for x in qkv]
    whole, first, second = ({"k_seqs": back_to_back([n])} if form == "packed" else {} for n in (20, 8, 12))
    options = {"layout": layout, "causal": True} | ({"q_seqs": back_to_back([20])} if form == "packed" else {})

    def in_parts(q, k, v, sinks):
        attend = partial(octile.attention, q, return_lse=True, backend=backend, **options)
        a = attend(k.narrow(axis, 0, 8), v.narrow(axis, 0, 8), align="top_left", **first)
        b = attend(k.narrow(axis, 8, 12), v.narrow(axis, 8, 12), **second)
        return octile.merge_attention([a[0], b[0]], [a[1], b[1]], layout=layout, sinks=sinks, backend=backend)

    sinks, upstream = random_sinks(2) - 3, random_upstream(qkv[0], qkv[2], layout, ("out", "lse"))
    found = gradients_of(wrap(in_parts), dict(zip("qkv", qkv, strict=True)) | {"sinks": sinks}, upstream)
    assert_attention_gradients(found, qkv, upstream, sinks=sinks, **options, **whole)


def test_an_empty_part_gets_zeros_whatever_it_holds():
    outs, lses = randn(3, 5, 2, 8, dtype=torch.float64), randn(3, 2, 5, dtype=torch.float32)
    outs[1], lses[1, 0], lses[1, 1], lses[:, :, 4] = torch.nan, -torch.inf, torch.inf, -torch.inf
    upstream = randn(5, 2, 8), randn(2, 5).index_fill(1, indices([4], torch.int64), torch.nan)
    found = gradients_of(octile.merge_attention, {"outs": outs, "lses": lses}, upstream)
    without = gradients_of(octile.merge_attention, {"outs": outs[::2], "lses": lses[::2]}, upstream)
    for name, gradient in found.items():
        assert not gradient[1].any()
        torch.testing.assert_close(gradient[::2], without[name])
    assert torch.autograd.gradcheck(lambda outs: octile.merge_attention(outs, lses[::2])[0], wide(2, 5, 2, 8))


def layer(q, k, v, bias, sinks, starts, backend=None):
    options = {"bias": bias, "sinks": sinks, "window": (9, 0), "deterministic": True, "backend": backend}
    dropout = octile.Dropout(0.2, seed=3)
    return (octile.attention(q * 2, k, v, q_seqs=octile.Sequences(starts), dropout=dropout, **options) * 2,)


def layer_inputs(lengths):
    tokens = sum(lengths)
    tensors = dict(zip("qkv", packed_qkv(tokens, tokens, heads=4, kv_heads=2), strict=True))
    tensors |= {"bias": randn(tokens, max(lengths)), "sinks": random_sinks(4)}
    return tensors, (randn(tokens, 4, 64),), back_to_back(lengths).starts


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_whole_for_any_lengths(backend, compiler):
    fast = compiled(layer, compiler)
    for lengths, stance in (([7, 13], "default"), ([30, 0, 9, 5], "fail_on_recompile")):
        tensors, upstream, starts = layer_inputs(lengths)
        with torch.compiler.set_stance(stance):
            found = gradients_of(partial(fast, starts=starts, backend=backend), tensors, upstream)
        torch.testing.assert_close(
            found, gradients_of(partial(layer, starts=starts, backend=backend), tensors, upstream)
        )


@pytest.mark.parametrize("form", ["t3hd", thorough_case("interleaved")])
def test_packed_attention_compiles(form):
    def attend(qkv):
        return (octile.packed_attention(qkv, layout=form, causal=True),)

    tensors = {"qkv": randn(20, 3, 2, 64) if form == "t3hd" else randn(3, 2, 2, 20, 32)}
    upstream = (torch.randn_like(attend(**tensors)[0]),)
    assert_same_gradients(gradients_of(compiled(attend), tensors, upstream), gradients_of(attend, tensors, upstream))


def test_the_operators_pass_opcheck():
    with OperatorSpy() as spy:
        octile.attention(*tracked(batched_qkv(9, 20, batch=2, kv_batch=1)), causal=True).sum().backward()
    assert [operator.name() for operator, *_ in spy.calls] == ["octile::attention", "octile::attention_backward"]
    for (operator, args, kwargs), differentiable in zip(spy.calls, (True, False), strict=True):
        args = [x.detach().requires_grad_(differentiable) if isinstance(x, torch.Tensor) else x for x in args]
        assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(backend, reentrant):
    def attend(q, k, v, bias):
        return octile.attention(q, k, v, bias=bias * 2, dropout=octile.Dropout(0.5), backend=backend)

    inputs, found = (*batched_qkv(9, 20), randn(2, 9, 20)), []
    for function in (attend, partial(checkpoint, attend, use_reentrant=reentrant)):
        leaves = tracked(x.clone() for x in inputs)
        torch.manual_seed(1)
        function(*leaves).sum().backward()
        found.append(tuple(x.grad for x in leaves))
    assert_same_bits(*found)


def test_autocast_changes_no_gradient(backend):
    qkv = batched_qkv(9, 20)
    upstream = random_upstream(qkv[0], qkv[2])
    expected = octile_gradients(qkv, backend, upstream)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_gradients(octile_gradients(qkv, backend, upstream), expected)


@each_mode
def test_a_record_is_filled_and_the_gradients_follow_it(backend, wrap):
    qkv, record = batched_qkv(9, 20), torch.zeros(1, 2, 9, 20, dtype=torch.uint8, device=DEVICE)
    upstream, expected = random_upstream(qkv[0], qkv[2]), torch.zeros_like(record)

    def attend(q, k, v, record=record):
        return octile.attention(
            q, k, v, dropout=octile.Dropout(0.4, 7, record=record), return_lse=True, backend=backend
        )

    found = gradients_of(wrap(attend), dict(zip("qkv", qkv, strict=True)), upstream)
    attend(*qkv, expected)
    assert expected.any()
    assert_same_bits(record, expected)
    assert_attention_gradients(found, qkv, upstream, dropout=octile.Dropout(0.4, 7))


def test_a_mask_hook_lives_until_the_backward_pass():
    q, k, v = tracked(batched_qkv(9, 20))
    variant = octile.Variant(mask=(stripes, lambda *values: stripes_twin(*values)), tensors=(0, 3))
    out = octile.attention(q, k, v, variant=variant, backend="reference")
    del variant
    gc.collect()
    out.sum().backward()
    assert q.grad.any()


def test_changing_a_saved_tensor_raises():
    lengths = indices([20])
    out = octile.attention(*tracked(batched_qkv(9, 20)), k_seqs=octile.Sequences(lengths=lengths))
    lengths -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_a_training_step_replays_in_a_cuda_graph(gpu_backend):
    tensors, upstream, starts = layer_inputs([70, 130, 100])
    step = partial(gradients_of, partial(layer, starts=starts, backend=gpu_backend), tensors, upstream)
    graph, found = capture(step)
    tensors["q"].normal_()
    starts.copy_(back_to_back([120, 50, 90]).starts)
    graph.replay()
    assert_same_gradients(found, step())


def test_calls_that_need_no_gradient_save_nothing_and_keep_no_lse(backend):
    q, k, v = batched_qkv(20, 20)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), OperatorSpy() as spy:
        octile.attention(q, k, v, backend=backend)
        with torch.no_grad():
            octile.attention(q.requires_grad_(), k, v, backend=backend)
        octile.attention(q, k, v, backend=backend, quant=octile.Quant(torch.int8))
    assert not saved
    assert [operator(*args)[2].numel() for operator, args, _ in spy.calls] == [0, 0, 0]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_the_references_memory_is_linear_in_the_length(monkeypatch):
    from octile.ops.attention import reference_backward

    watch, usual = LargestTensor(), reference_backward.gradients

    def watched(args):
        with watch:
            usual(args)

    monkeypatch.setattr(reference_backward, "gradients", watched)
    q, k, v = tracked(batched_qkv(2048, 2048, heads=1, dim=8))
    octile.attention(q, k, v, bias=random_bias(2048).requires_grad_(), backend="reference").sum().backward()
    assert 0 < watch.size < 2048 * 2048  # a byte for each score


def as_codes(x):
    return octile.Quantized(torch.ones_like(x, dtype=torch.int8), 0.5)


REFUSED = {
    "a Quantized k": lambda q, k, v: octile.attention(q, as_codes(k), as_codes(v)),
    "quant": lambda q, k, v: octile.attention(q, k, v, quant=octile.Quant(torch.int8)).scale,
    "compute": lambda q, k, v: octile.attention(q, k, v, compute=torch.int8),
    "8 bits": lambda q, k, v: octile.attention(q, k, v, out_dtype=torch.float8_e5m2).float(),
    "variant.score": lambda q, k, v: octile.attention(q, k, v, variant=SCORE),
    "variant.query": lambda q, k, v: octile.attention(q, k, v, variant=QUERY),
    "alibi": lambda q, k, v: octile.attention(q, k, v, alibi=q[0, 0, :, 0]),
    "out or lse_out": lambda q, k, v: octile.attention(q, k, v, out=torch.empty_like(q)),
    "gemm": lambda q, k, v: octile.gemm(q[0, 0], k[0, 0].T),
    "paged_attention": lambda q, k, v: octile.paged_attention(q, octile.PagedCache(k, v), PAGE, PAGE[0] + 20),
}
SCORE, QUERY, PAGE = random_variant(1, ("score",)), random_variant(1, ("query",)), indices([[0]])


@each_mode
@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_gradient_runs_forward_and_raises_by_name(name, wrap):
    q, k, v = batched_qkv(9, 20)
    expected = REFUSED[name](q, k, v)
    result = wrap(REFUSED[name])(q.requires_grad_(), k, v)
    torch.testing.assert_close(result.detach(), expected)
    with pytest.raises(RuntimeError, match=f"forward-only for .*{name}:"):
        result.sum().backward()


@pytest.mark.parametrize("merged", [False, True])
def test_a_second_derivative_raises(merged):
    q, k, v = tracked(batched_qkv(9, 20))
    lses = randn(2, 1, 2, 20, dtype=torch.float32)
    out = octile.merge_attention([k, v], lses)[0] if merged else octile.attention(q, k, v)
    (expected,) = torch.autograd.grad(out.sum(), k, retain_graph=True)
    (gradient,) = torch.autograd.grad(out.sum(), k, create_graph=True)
    assert_same_bits(gradient.detach(), expected)
    with pytest.raises(RuntimeError, match="a second derivative"):
        gradient.sum().backward()
