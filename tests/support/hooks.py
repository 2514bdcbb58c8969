"""A variant whose three hooks each depend on every argument that they get."""

import pytest
import torch

import octile
from support.machine import DEVICE

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def stretch(q, b, h, i, gains, period):
    """Its products are exact in fp32, so that every back end rounds the same values to q's dtype."""
    largest = tl.minimum(tl.max(tl.abs(q), 1), 2.0)[:, None]
    return q * (0.5 + ((i + 2 * h + 3 * b) % period).to(tl.float32) * 0.125) + largest * 0.125


def stretch_twin(q, b, h, i, gains, period):
    return q * (0.5 + (i + 2 * h + 3 * b) % period * 0.125) + q.abs().amax(-1, keepdim=True).clamp(max=2) * 0.125


@triton.jit
def tilt(s, b, h, i, j, gains, period):
    return s * tl.load(gains + b) + ((i + 2 * j + 3 * h) % period).to(tl.float32) * 0.25


def tilt_twin(s, b, h, i, j, gains, period):
    return s * gains[b] + (i + 2 * j + 3 * h) % period * 0.25


@triton.jit
def stripes(b, h, i, j, gains, period):
    return (i + 3 * j + b + 2 * h) % period != 0


def stripes_twin(b, h, i, j, gains, period):
    return (i + 3 * j + b + 2 * h) % period != 0


HOOKS = {"query": (stretch, stretch_twin), "score": (tilt, tilt_twin), "mask": (stripes, stripes_twin)}


def random_variant(sequences, names=tuple(HOOKS), period=7):
    gains = 0.5 + torch.rand(sequences, device=DEVICE)
    return octile.Variant(**{name: HOOKS[name] for name in names}, tensors=(gains, period))


@triton.jit
def plus_1001(x):
    """A GEMM activation that does not keep 0."""
    return x + 1001
