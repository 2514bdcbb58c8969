"""A function is read as the activation that it computes, and one that is only like an activation is refused."""

import pytest
import torch
from torch.nn.functional import dropout, gelu, relu, silu

import octile
from octile import Gated
from octile.checkpoints.activation_reader import read_activation


def halves(function):
    return lambda x: function(*x.chunk(2, dim=-1))


def swish(x, alpha):
    return torch.sigmoid(alpha * x) * x


def doubled_in_place(gate, up):
    alias = gate
    alias *= 2
    return gate * alias.sigmoid() * up


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gelu, "gelu"),
        (torch.nn.ReLU(), "relu"),
        (halves(lambda g, u: u * silu(g)), Gated()),
        (halves(lambda g, u: g * g.sigmoid() * u), Gated()),
        (halves(lambda g, u: (relu(g.float()) * u.float()).to(g.dtype)), Gated("relu")),
        (halves(lambda g, u: gelu(g, approximate="tanh") * (0.5 + u)), Gated("gelu_tanh", shift=0.5)),
        (halves(lambda g, u: silu(torch.clamp(g, max=3)) * u.clamp(-3, 3)), Gated(limit=3)),
        (
            lambda x: swish(x[..., ::2].clamp(max=7.0), 1.702) * (x[..., 1::2].clamp(-7.0, 7.0) + 1),
            Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0),
        ),
    ],
)
def test_known(function, expected):
    x = 5 * torch.randn(20, 16)
    assert read_activation(function, x.dtype) == expected
    torch.testing.assert_close(octile.gemm(x, torch.eye(16), activation=expected), function(x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (halves(lambda g, u: silu(u) * g), r"second_half.silu\(\) \* first_half"),
        (halves(lambda g, u: silu(g).clamp(max=70) * u.clamp(-70, 70)), r"silu\(\).clamp\(None, 70\)"),
        (halves(lambda g, u: silu(g.clamp(max=1e4)) * u), "computes"),
        (halves(lambda g, u: silu(g.clamp(max=3)) * u.clamp(-4, 4)), "computes"),
        (halves(lambda g, u: silu(g.clamp(-3, 3)) * u.clamp(-3, 3)), "computes"),
        (halves(lambda g, u: silu(g.clamp(max=3)) * (u + 1).clamp(-3, 3)), "computes"),
        (halves(lambda g, u: silu(g * 2) * u), "computes"),
        (halves(lambda g, u: silu(g + 1) * u), "computes"),
        (halves(lambda g, u: silu(g) * u * u), "computes"),
        (halves(lambda g, u: g.sigmoid() * u), "computes"),
        (halves(lambda g, u: silu(g) * u * 2), "applies mul to a product"),
        (halves(lambda g, u: swish(g, -1.0) * u), "alpha must be positive"),
        (halves(lambda g, u: swish(g, torch.ones(8)) * u), "Tensor where a number"),
        (halves(lambda g, u: silu(g) * (torch.ones(1) + u)), "Tensor where a number"),
        (halves(lambda g, u: silu(g) * dropout(u)), "calls dropout"),
        (halves(lambda g, u: silu(g, inplace=True) * u), "silu in place"),
        (halves(lambda g, u: silu(g) * u.to(torch.float8_e4m3fn).float()), "casts to torch.float8"),
        (halves(lambda g, u: u if g == 0 else silu(g) * u), "compares values"),
        (halves(doubled_in_place), "in place"),
        (lambda x: silu(x.chunk(2)[0]) * x.chunk(2)[1], "cuts axis 0"),
        (lambda x: silu(x[..., :8]) * x[..., 8:], "takes the index"),
        (lambda x: silu(x[..., ::2]) * x.chunk(2, -1)[1], "computes"),
        (lambda x: relu(x) * relu(x), "computes"),
        (lambda x: x, "computes x,"),
    ],
)
def test_unknown(function, words):
    with pytest.raises(ValueError, match=words):
        read_activation(function, torch.float32)
