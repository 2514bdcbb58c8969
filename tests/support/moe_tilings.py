"""Each of the Hopper grouped GEMM's tilings with experts that take it, and a way to make `moe` choose it."""

import pytest
import torch

from octile import Gated, Quant
from support.machine import thorough_case
from support.moe import layer
from support.tensors import randn

pytest.importorskip("triton.experimental.gluon")

from octile.kernels.gemm.sm90.tilings import Tiling
from octile.kernels.moe import heuristics
from octile.kernels.moe.sm90 import plan

BF16, INT8, E4M3 = torch.bfloat16, torch.int8, torch.float8_e4m3fn
_GPT_OSS = Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0)
_BLOCKS = E4M3, (128, 128)
_FORMATS = {  # the weights' kind, `inputs` and the activation
    "bf16": (BF16, None, Gated()),
    "bf16 by columns": (BF16, None, _GPT_OSS),
    "blocks": (_BLOCKS, Quant(E4M3, group=128), Gated()),
    "int8 groups": (INT8, Quant(INT8, group=64), "relu"),
    "int8 rows": (INT8, Quant(INT8), Gated()),
    "fp8 static": (E4M3, Quant(E4M3, scale=0.02), Gated()),
    "fp8 weights": (_BLOCKS, None, Gated()),
    "mxfp4": ("mxfp4", None, _GPT_OSS),
    "int4": ("int4 64", None, Gated("gelu_tanh")),
}
_SKINNY = Tiling(128, 16, 2, swapped=True)
_WIDEST = Tiling(128, 256, 2)
_EVERYDAY = {("blocks", _WIDEST), ("mxfp4", plan._TWO_TO_AN_SM[0])}


def _cases(name, tilings):
    for tiling in tilings:
        case = pytest.param if (name, tiling) in _EVERYDAY else thorough_case
        yield case(name, tiling, id=f"{name} {'x'.join(map(str, map(int, tiling)))}")


CASES = [
    *_cases("bf16", plan._SKINNY + plan._LARGE),
    *_cases("bf16 by columns", [_SKINNY, _WIDEST]),
    *_cases("blocks", [*plan._SKINNY_IN_GROUPS, *plan._TWO_TO_AN_SM, plan._SKINNY[1], *plan._LARGE[::2], _WIDEST]),
    *_cases("int8 groups", [plan._SKINNY_IN_GROUPS[1], _WIDEST]),
    *_cases("int8 rows", [Tiling(64, 256, 1), _WIDEST]),
    *_cases("fp8 static", [plan._SKINNY[2]]),
    *_cases("fp8 weights", [_SKINNY, plan._FOR_CONVERSION[-2]]),
    *_cases("mxfp4", [*plan._TWO_TO_AN_SM, plan._SKINNY[2], *plan._FOR_CONVERSION]),
    *_cases("int4", [plan._SKINNY[1], plan._FOR_CONVERSION[-1]]),
]


def experts_of(name, tokens, count):
    """The arguments of a call whose widths leave a last tile and a last step partly empty."""
    kind, inputs, activation = _FORMATS[name]
    arguments = layer(tokens, count, 3, 1088, 704, kind, BF16, activation) | {"inputs": inputs}
    if "by columns" in name:
        arguments |= {each: arguments[each].contiguous() for each in ("gate_up", "down")}
    if activation is _GPT_OSS:
        arguments |= {"gate_up_bias": randn(count, 1408, dtype=BF16), "down_bias": randn(count, 1088, dtype=BF16)}
    return arguments


def is_of(config, tiling):
    members = config.cooperating * config.band // 64
    return Tiling(*config[:2], members, config.swapped, config.cluster, config.ctas_per_sm) == tiling


def force(monkeypatch, tiling):
    """Make each GEMM that can take a tiling do so, and let even short tiles be cut."""
    usual = plan.choose

    def choose(problem, sizes, longest, gpu):
        forced = (each for each in plan._options(problem, gpu).items() if is_of(each[1], tiling))
        return next(forced, None) or usual(problem, sizes, longest, gpu)

    monkeypatch.setattr(plan, "choose", choose)
    monkeypatch.setattr(heuristics, "_SLICE_BYTES", 8 << 10)
