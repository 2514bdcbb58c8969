"""`rotate` turns the first values of each head, by halves or by pairs."""

import pytest
import torch
from support.guards import poisoned_allocations
from support.machine import DEVICE, rounded_rightly_here
from support.rotary import assert_rounded_once, naive_rotate, random_rotary
from support.tensors import indices, misaligned, randn, spread_over, stored_as
from support.tolerance import assert_same_bits

import octile


def rotated(x, rotary, backend, **norm):
    with poisoned_allocations():
        return octile.rotate(x, rotary, backend=backend, **norm)


def normalized(x, norm_weight=None, norm_eps=1e-6):
    return x if norm_weight is None else torch.rms_norm(x.double(), x.shape[2:], norm_weight.double(), norm_eps)


def check_rotate(x, rotary, backend, **norm):
    before = x.clone()
    result = rotated(x, rotary, backend, **norm)
    assert result.dtype == x.dtype
    assert_rounded_once(result, naive_rotate(normalized(x, **norm), rotary))
    assert_same_bits(x, before)


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, -2, 1, 4, 5, 6]), (True, [-2, 1, -3.5, -0.5, 5, 6])])
@pytest.mark.parametrize("positions", [None, [1, 0]], ids=str)
def test_known_values(general_backend, interleaved, turned, positions):
    """Row 0 of the tables turns nothing. In row 1, the first pair makes a quarter turn."""
    x = torch.arange(1.0, 7, device=DEVICE).expand(2, 1, 6)
    second = (-0.5, 0.5) if interleaved else (0.6, 0.8)
    cos, sin = x.new_tensor([[1, 1], [0, second[0]]]), x.new_tensor([[0, 0], [1, second[1]]])
    result = rotated(x, octile.Rotary(cos, sin, positions and indices(positions), interleaved), general_backend)
    rows = [[1, 2, 3, 4, 5, 6], turned]
    torch.testing.assert_close(result[:, 0], x.new_tensor([rows[row] for row in positions or (0, 1)]))


@pytest.mark.parametrize(
    ("dtype", "table_dtype", "dim", "width", "interleaved", "index_dtype"),
    [
        (torch.half, torch.float32, 64, 64, False, torch.int32),
        (torch.bfloat16, torch.bfloat16, 128, 128, True, torch.int64),
        (torch.half, torch.half, 80, 20, False, None),
        (torch.float32, torch.float32, 21, 6, True, None),
        (torch.bfloat16, torch.float32, 512, 2, False, torch.int32),
    ],
    ids=str,
)
def test_dtypes_and_widths(general_backend, dtype, table_dtype, dim, width, interleaved, index_dtype):
    positions = index_dtype and torch.randint(50, (37,), dtype=index_dtype, device=DEVICE)
    rotary = random_rotary(50, width, positions, interleaved, table_dtype)
    check_rotate(randn(37, 3, dim, dtype=rounded_rightly_here(dtype)), rotary, general_backend)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 1:4], lambda x: misaligned(x, 1), lambda x: stored_as(x, (2, 1, 0)), lambda x: x[:1].expand_as(x)],
    ids=["some heads", "misaligned", "transposed", "broadcast"],
)
def test_strides(general_backend, view):
    """The tables are two halves of one, as vLLM keeps them."""
    cos, sin = randn(9, 64, dtype=torch.float32).clamp(-1, 1).chunk(2, -1)
    check_rotate(view(randn(9, 5, 64)), octile.Rotary(cos, sin, indices([8, 0, 3] * 6)[::2]), general_backend)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "dim", "width", "interleaved"),
    [
        (torch.bfloat16, torch.bfloat16, 128, 128, False),
        (torch.half, torch.float32, 80, 20, False),
        (torch.float32, torch.half, 21, 6, True),
    ],
    ids=str,
)
def test_a_norm_spans_the_whole_head_and_comes_first(general_backend, dtype, weight_dtype, dim, width, interleaved):
    x = 30 * randn(37, 5, dim, dtype=rounded_rightly_here(dtype))[:, 1:4]
    x[3], x[4] = 0, x[4] / 300  # these depend on eps
    weight = randn(2 * dim, dtype=weight_dtype).clamp(-1, 1)[:: 1 + interleaved][:dim]
    check_rotate(x, random_rotary(37, width, None, interleaved), general_backend, norm_weight=weight, norm_eps=0.01)


@pytest.mark.parametrize(
    ("size", "eps", "message"), [(32, 1e-6, "norm_weight must have shape"), (64, -1.0, "norm_eps is -1.0")]
)
def test_a_bad_norm_is_refused(size, eps, message):
    with pytest.raises(ValueError, match=message):
        octile.rotate(randn(4, 2, 64), random_rotary(4, 64), norm_weight=randn(size), norm_eps=eps)


def test_no_tokens(general_backend):
    assert rotated(randn(0, 2, 64), random_rotary(4, 64), general_backend).shape == (0, 2, 64)


@pytest.mark.gpu
def test_many_tokens_and_far_ones(huge_buffer):
    positions = torch.randint(50, (70_000,), dtype=torch.int32, device=DEVICE)
    check_rotate(spread_over(huge_buffer, randn(70_000, 2, 64), 0), random_rotary(50, 64, positions), None)
