"""out, out_dtype, return_lse and lse_out."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, check_attention, guarded_outputs, ragged
from support.guards import Guarded
from support.machine import skip_if_inexact_here
from support.oracle import naive_attention
from support.tolerance import assert_rows_close, assert_same_bits

import octile


def test_result_is_one_tensor_by_default(backend):
    qkv = batched_qkv(140, 70)
    out = octile.attention(*qkv, backend=backend)
    exact = naive_attention(*qkv)
    assert (out.dtype, out.device) == (qkv[0].dtype, qkv[0].device)
    assert_rows_close(out, exact.out, naive_attention(*qkv, torch.float16).out, exact.spread)


def test_asking_for_lse_does_not_change_the_output(backend):
    qkv, seqs = ragged([140, 9], [70, 30])
    out, _ = attend(*qkv, backend, causal=True, **seqs)
    assert_same_bits(octile.attention(*qkv, causal=True, backend=backend, **seqs), out)


def test_callers_tensors_are_returned(backend):
    q, k, v = batched_qkv(9, 20)
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, v))
    result = attend(q, k, v, backend, out=out, lse_out=lse)
    assert result[0] is out
    assert result[1] is lse
    assert_attention(result, q, k, v)


def test_lse_out_is_returned_only_on_request(backend):
    q, k, v = batched_qkv(9, 20)
    lse = guarded_outputs(q, v)[1].tensor
    out = octile.attention(q, k, v, lse_out=lse, backend=backend)
    assert isinstance(out, torch.Tensor)
    assert_attention((out, lse), q, k, v)


@pytest.mark.parametrize("given", ["out", "lse_out"])
def test_padding_is_filled_only_in_the_tensor_that_octile_allocates(backend, given):
    (q, k, v), seqs = ragged([9, 20], [9, 20])
    q = torch.cat((q, q))
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, v))
    out, lse = attend(q, k, v, backend, **seqs, **{given: out if given == "out" else lse})
    assert (out[29:].isnan() if given == "out" else out[29:] == 0).all()
    assert (lse[:, 29:].isnan() if given == "lse_out" else lse[:, 29:].isneginf()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_output_dtype(backend, dtype):
    skip_if_inexact_here(dtype)
    q, k, v = batched_qkv(140, 70)
    check_attention(q, k, v, backend, outputs=guarded_outputs(q, v, dtype=dtype))
    result = attend(q, k, v, backend, out_dtype=dtype)
    assert result[0].dtype == dtype
    assert_attention(result, q, k, v)


def test_fp32_output_is_not_rounded_on_the_way(backend):
    out, _ = attend(*batched_qkv(9, 70), backend, out_dtype=torch.float32)
    assert (out != out.half().float()).float().mean() > 0.9


def test_out_dtype_may_repeat_that_of_out(backend):
    q, k, v = batched_qkv(9, 20)
    assert_attention(attend(q, k, v, backend, out=torch.full_like(q, torch.nan), out_dtype=q.dtype), q, k, v)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((2, 3, 70, 64), lambda out: out.transpose(1, 2)),
        ((2, 70, 3, 80), lambda out: out[..., 8:72]),
        ((2, 200, 5, 64), lambda out: out[:, 3:73, 1:4]),
    ],
    ids=["transposed", "some columns", "some rows and heads"],
)
def test_strided_outputs(backend, shape, view):
    outputs = Guarded(shape, torch.float16, view), Guarded((2, 75, 3), torch.float32, lambda lse: lse[:, 1:71].mT)
    check_attention(*batched_qkv(70, 40, batch=2, heads=3), backend, outputs=outputs)


@pytest.mark.parametrize(
    ("shape", "view"),
    [((1, 70, 2, 67), lambda out: out[..., 1:65]), ((1, 64, 2, 70), lambda out: out.transpose(1, 3))],
    ids=["misaligned", "column-major"],
)
def test_awkward_out(general_backend, shape, view):
    outputs = Guarded(shape, torch.float16, view), Guarded((1, 2, 70), torch.float32)
    check_attention(*batched_qkv(70, 40), general_backend, outputs=outputs)


def test_out_may_share_a_buffer_with_the_inputs(backend):
    q, k, v, out = torch.stack((*batched_qkv(40, 40), batched_qkv(40, 40)[0])).unbind()
    assert_attention(attend(q, k, v, backend, out=out), q, k, v)


def test_inputs_are_not_changed(backend):
    qkv, seqs = ragged([9, 20], [30, 5])
    inputs = (*qkv, seqs["q_seqs"].starts, seqs["k_seqs"].starts)
    before = tuple(tensor.clone() for tensor in inputs)
    attend(*qkv, backend, causal=True, **seqs)
    assert_same_bits(inputs, before)
