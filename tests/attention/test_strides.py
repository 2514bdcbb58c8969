"""Inputs with any strides and alignment."""

import itertools

import pytest
import torch
from support.attention import back_to_back, batched_qkv, check_attention
from support.tensors import misaligned, randn, stored_as, with_row_pitch


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_outer_axes_in_any_order(backend, order):
    qkv = (stored_as(x, (*order, 3)) for x in batched_qkv(20, 70, batch=2, heads=3))
    check_attention(*qkv, backend)


def test_each_operand_has_its_own_strides(backend):
    q, k, v = batched_qkv(20, 140, batch=2)
    check_attention(stored_as(q, (2, 0, 1, 3)), with_row_pitch(k, 72), stored_as(v, (1, 2, 0, 3)), backend)


@pytest.mark.parametrize("axis", [1, 2], ids=["t3hd", "th3d"])
def test_views_of_one_packed_projection(backend, axis):
    check_attention(*randn(90, 3, 3, 64).unbind(axis), backend, q_seqs=back_to_back([70, 20]))


def test_one_tensor_as_all_three(backend):
    x = randn(1, 70, 2, 64)
    check_attention(x, x, x, backend)


@pytest.mark.parametrize("stride", [0, 8, 4096])
def test_stride_of_an_axis_of_one_is_irrelevant(backend, stride):
    qkv = (x.as_strided(x.shape, (stride, 64, stride, 1)) for x in batched_qkv(20, 70, heads=1))
    check_attention(*qkv, backend)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "rows", "heads"])
def test_expanded_inputs(general_backend, axis):
    qkv = (x.narrow(axis, 0, 1).expand_as(x) for x in batched_qkv(20, 70, batch=2))
    check_attention(*qkv, general_backend)


def test_every_other_column(general_backend):
    check_attention(*(x[..., ::2] for x in batched_qkv(20, 150, dim=128)), general_backend)


def test_misaligned_starts(general_backend):
    q, k, v = batched_qkv(20, 150)
    check_attention(misaligned(q, 1), misaligned(k, 2), misaligned(v, 3), general_backend)


@pytest.mark.parametrize("pitch", [68, 577])
def test_misaligned_rows(general_backend, pitch):
    check_attention(*(with_row_pitch(x, pitch) for x in batched_qkv(20, 150)), general_backend)


def test_no_result_depends_on_an_earlier_calls_strides(backend):
    q, k, v = batched_qkv(20, 70, batch=2)
    forms = [
        (k, v),
        torch.stack((k, v), dim=2).unbind(2),
        (k.view(2, 2, 70, 64).transpose(1, 2), v.view(2, 2, 70, 64).transpose(1, 2)),  # the same address and shape
        (k[:, :33], v[:, :33]),  # the same address and strides
    ]
    for keys, values in forms + forms[::-1]:
        check_attention(q, keys, values, backend)


def test_default_backend_takes_any_strides_in_any_order():
    q, k, v = batched_qkv(20, 70, batch=2)
    forms = [
        (k, v),
        (k[:1].expand_as(k), v[:1].expand_as(v)),
        (k[:, :, :1].expand_as(k), v[:, :, :1].expand_as(v)),
        (misaligned(k, 2), misaligned(v, 3)),
    ]
    for keys, values in forms + forms[::-1]:
        check_attention(q, keys, values, None)
