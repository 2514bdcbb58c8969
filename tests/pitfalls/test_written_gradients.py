"""Whatever view a call writes to, inputs that require gradients run forward, and only backward raises."""

import pytest
import torch
from support.machine import DEVICE
from support.refusals import assert_refused
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import compiled

import octile

SHAPE = TOKENS, HEADS, DIM = 9, 2, 64
INT8 = octile.Quant(torch.int8)


def zeros(*shape, dtype=torch.half):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def new_cache():
    return octile.PagedCache.empty(1, 16, HEADS, DIM, dtype=torch.half, device=DEVICE)


def attention(x, new):
    return octile.attention(x[None], x[None], x[None], out=new(zeros(1, *SHAPE)))


def lse(x, new):
    return octile.attention(*[x[None]] * 3, lse_out=new(zeros(1, HEADS, TOKENS).float()), return_lse=True)[1]


def packed_attention(x, new):
    return octile.packed_attention(torch.stack([x] * 3, 1), out=new(zeros(*SHAPE)))


def paged_attention(x, new):
    cache = octile.PagedCache(x[None], x[None])
    return octile.paged_attention(x[None], cache, indices([[0]]), indices([TOKENS]), out=new(zeros(1, *SHAPE)))


def merge(x, new):
    return octile.merge_attention([x, x], zeros(2, HEADS, TOKENS).float(), out=new(zeros(*SHAPE)))[0]


def gemm(x, new):
    return octile.gemm(x[:, 0], x[:, 1].T, out=new(zeros(TOKENS, TOKENS)))


def grouped_gemm(x, new):
    groups = octile.Sequences(indices([0, 4, TOKENS]))
    return octile.grouped_gemm(x[:, 0], x.permute(1, 2, 0), groups, out=new(zeros(TOKENS, TOKENS)))


def moe(x, new):
    operands = x[:, 0] / 8, x.permute(1, 2, 0), x.transpose(0, 1), indices([[1, 0]] * TOKENS), x[..., 0]
    return octile.moe(*operands, activation="relu", out=new(zeros(TOKENS, DIM)))


def dynamic_scale(x, new):
    out = octile.Quantized(new(zeros(TOKENS, TOKENS, dtype=torch.int8)), new(zeros(TOKENS, 1).float()))
    return octile.gemm(x[:, 0], x[:, 1].T, quant=INT8, out=out).dequantize()


def static_scale(x, new):
    out = octile.Quantized(new(zeros(TOKENS, TOKENS, dtype=torch.int8)), new(zeros(1).float()))
    return octile.gemm(x[:, 0], x[:, 1].T, quant=octile.Quant(torch.int8, scale=0.5), out=out).dequantize()


def keep(x, new):
    kept = new(zeros(*SHAPE))
    octile.layer_norm(x, x[0, 0], quant=INT8, keep=kept)
    return kept


def rotated_q(x, new):
    q = new(zeros(*SHAPE) + 1)
    new_cache().write(x, x, torch.arange(TOKENS, device=DEVICE), rotary=octile.Rotary(*x[..., :32].unbind(1)), q=q)
    return q


def whole(tensor):
    return tensor


def sliced(tensor):
    return torch.stack((tensor, tensor))[1]


def unbound(tensor):
    return torch.stack((tensor, tensor)).unbind()[1]


def sliced_without_gradients(tensor):
    buffer = torch.stack((tensor, tensor))
    with torch.no_grad():
        return buffer[1]


def beside_an_earlier_result(tensor):
    buffer = torch.stack((tensor, tensor))
    view = buffer.unbind()[1]
    if buffer.is_floating_point():
        buffer[0] += zeros().requires_grad_()
    return view


each_call = pytest.mark.parametrize(
    "call",
    [
        *(attention, lse, packed_attention, paged_attention, merge),
        *(gemm, grouped_gemm, moe, dynamic_scale, static_scale, keep, rotated_q),
    ],
)


def assert_forward_only(result, expected):
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match="forward-only"):
        result.sum().backward()


@each_call
@pytest.mark.parametrize("new", [whole, sliced, unbound, sliced_without_gradients, beside_an_earlier_result])
def test_inputs_that_require_gradients(call, new):
    x = randn(*SHAPE)
    expected = call(x, whole)
    assert_forward_only(call(x.requires_grad_(), new), expected)


@each_call
def test_an_overwritten_history_gives_no_gradient(call):
    def with_history(tensor):
        return tensor.requires_grad_(tensor.is_floating_point()).clone()

    x = randn(*SHAPE)
    assert_forward_only(call(x, with_history), call(x, whole))


def out_and_lse_in_one_buffer(x):
    buffer = zeros(1, TOKENS, HEADS, DIM + 4, dtype=torch.float32)
    return octile.attention(x, x, x, out=buffer[..., :DIM], lse_out=buffer[..., DIM].mT, return_lse=True)[1]


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("wrap", [whole, compiled], ids=["eager", "compiled"])
def test_two_outputs_in_one_buffer(wrap):
    x = randn(1, *SHAPE)
    expected = out_and_lse_in_one_buffer(x)
    assert_forward_only(wrap(out_and_lse_in_one_buffer)(x.requires_grad_()), expected)


def test_a_fused_projection_is_rotated_in_place_and_the_cache_keeps_no_graph():
    cache, rotary = new_cache(), octile.Rotary(*randn(2, TOKENS, 32))
    q, k, v = randn(TOKENS, 3 * HEADS, DIM).requires_grad_().clone().chunk(3, 1)
    expected = octile.rotate(q.detach(), rotary)
    cache.write(k, v, torch.arange(TOKENS, device=DEVICE), rotary=rotary, q=q)
    assert_forward_only(q, expected)
    assert not cache.k.requires_grad


def test_a_static_scale_that_is_a_parameter():
    x, scale = randn(TOKENS, DIM), torch.nn.Parameter(zeros(1).float() + 0.5)
    quant, codes = octile.Quant(torch.int8, scale=scale), zeros(TOKENS, TOKENS, dtype=torch.int8)
    other = octile.Quantized(codes, torch.nn.Parameter(zeros(1).float()))
    assert_refused(octile.gemm, {"a": x, "b": x.T, "quant": quant, "out": other}, "out.scale", "no_grad")
    octile.gemm(x, x.T, quant=quant, out=octile.Quantized(codes, scale))
    assert torch.equal(codes, octile.gemm(x, x.T, quant=quant).data)
