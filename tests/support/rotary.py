"""Rotary tables, and the rotation from its definition as a product of complex numbers in fp64."""

import torch

import octile
from support.guards import amid_poison
from support.machine import DEVICE

FP32_ERROR = 2**-19  # of two products and their sum, for unit normal values


def random_rotary(rows, width, positions=None, interleaved=False, dtype=torch.float32):
    angles = 7 * torch.rand(rows, width // 2, device=DEVICE)
    return octile.Rotary(
        amid_poison(angles.cos().to(dtype)), amid_poison(angles.sin().to(dtype)), positions, interleaved
    )


def naive_rotate(x, rotary):
    x = x.to(torch.float64, copy=True)
    if rotary is None:
        return x
    rows = torch.arange(len(x), device=x.device) if rotary.positions is None else rotary.positions
    turns = torch.complex(rotary.cos.double(), rotary.sin.double())[rows, None]
    turned = x[..., : 2 * turns.shape[-1]]
    first, second = (turned[..., 0::2], turned[..., 1::2]) if rotary.interleaved else turned.chunk(2, -1)
    product = torch.complex(first, second) * turns
    first[:], second[:] = product.real, product.imag
    return x


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2, atol=FP32_ERROR)
