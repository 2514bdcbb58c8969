"""The scale and the soft cap. As much of them as can be is left for the softmax, where a factor is free."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu

_LOG2_E = math.log2(math.e)
_FOLDED = 1e-12, 1e12  # factors that may wait for the softmax, because a term divided by one stays well inside fp32
_FP32_MAX = torch.finfo(torch.float32).max
_SERIES_LIMIT = tl.constexpr(0.2)  # under it, five terms of tanh's series are as good as fp32


class Scaling(NamedTuple):
    """A score is `q·k · first`, then its tanh, then that times `cap`. Whatever is None compiles out."""

    first: Any
    cap: Any
    last: Any  # the softmax's `factor`
    tanh: Any  # a function


@triton.jit
def _hardware_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, and at least as precise as a 16-bit score."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _precise_tanh(x: tl.tensor) -> tl.tensor:
    """The formula cancels near 0, where a large cap puts every score, so the series takes over there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < _SERIES_LIMIT, series, 1 - 2 / (tl.exp(2 * x) + 1))


def scaling_of(args: AttentionArgs, gpu: Gpu) -> Scaling:
    factor = args.scores.softcap or args.scale
    unbounded = args.hooks.score is not None or (args.scores.bias is not None and args.scores.bias.is_floating_point())
    last = None if unbounded or not _FOLDED[0] < factor < _FOLDED[1] else factor * _LOG2_E
    if args.scores.softcap is None:
        return Scaling(None if last else args.scale, None, last, None)
    first = min(max(args.scale / args.scores.softcap, -_FP32_MAX), _FP32_MAX)
    tanh = _hardware_tanh if gpu.platform == "cuda" and args.q.itemsize <= 2 else _precise_tanh
    return Scaling(first, None if last else args.scores.softcap, last, Const(tanh))


def scores_per_logit(scaling: Scaling) -> float:
    """What a natural logit is worth, before the softmax has applied its factor."""
    return 1.0 if scaling.last is None else _LOG2_E / scaling.last


@triton.jit
def apply_scaling(products: tl.tensor, scaling: Scaling) -> tl.tensor:
    if scaling.first is not None:
        products *= scaling.first
    if scaling.tanh is not None:
        products = scaling.tanh(products)
    if scaling.cap is not None:
        products *= scaling.cap
    return products
