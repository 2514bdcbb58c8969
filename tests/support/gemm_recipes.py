"""Kinds of GEMM, each of which makes random arguments of any size.

On a GPU every recipe is another compilation, and so is every tile that the sizes lead to. So tests share the recipes
here, each recipe mixes several independent features, and a test that sweeps sizes uses one with a fixed tile.
"""

import math
from typing import Any, NamedTuple

import torch

import octile
from support.four_bit import KINDS, Kind
from support.gemm import laid_out, random_values
from support.gemm_oracle import to_panels
from support.guards import amid_poison
from support.machine import DEVICE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INT8_DEVIATION = 74  # of uniform codes
RAGGED = (200, 288, 400)  # M, N and K: a few tiles and a part of one each way, in whole 16-byte vectors


class Recipe(NamedTuple):
    a: torch.dtype
    b: torch.dtype | Kind
    out: torch.dtype
    orders: str = "rcrr"  # of a, b, c and out: row-major or column-major
    a_scale: Any = None  # "float", "tensor", "vector" (for each row of a or column of b), or a block's shape
    b_scale: Any = None
    scalars: str | None = None  # alpha and beta: "value", "device", or None for 1
    c: bool = False
    bias: bool = False
    activation: Any = None
    precision: str = "exact"
    batch: tuple[int, ...] = ()
    b_batched: bool = True
    width: int | None = None  # of the interleaved layout, to which N and K are rounded up
    split_k: int | None = None
    config: octile.GemmConfig | None = None

    def but(self, **changes):
        return self._replace(**changes)

    def arguments(self, m, n, k):
        """The keywords of `check_gemm`."""
        return self.keywords(m, n, k) | {"out_order": self.orders[3]}

    def keywords(self, m, n, k):
        """The keywords of `octile.gemm`."""
        if self.width:
            n, k = (math.ceil(size / self.width) * self.width for size in (n, k))
        a = self._stored(random_values(*self.batch, m, k, dtype=self.a), self.orders[0])
        if isinstance(self.b, Kind):
            b = self.b.weight(*self.batch * self.b_batched, n, k).T
        else:
            b = random_values(*self.batch * self.b_batched, k, n, dtype=self.b)
            b = self._stored(b.mT if self.width else b, self.orders[1])
        bias_dtype = self.a if self.a.itemsize > 1 else torch.float32
        return {
            "a": with_scale(a, self.a_scale, vector_axis=-2),
            "b": with_scale(b, self.b_scale, vector_axis=-2 if self.width else -1),
            "c": self._stored(random_values(*self.batch, m, n, dtype=self.out), self.orders[2]) if self.c else None,
            "bias": amid_poison(random_values(n, dtype=bias_dtype)) if self.bias else None,
            "activation": self.activation,
            "out_dtype": self.out,
            "layout": "interleaved" if self.width else None,
            "precision": self.precision,
            "split_k": self.split_k,
            "config": self.config,
            **self._scalars(k),
        }

    def _stored(self, values, order):
        return amid_poison(to_panels(values, self.width)) if self.width else laid_out(values, order)

    def _scalars(self, k):
        """Alpha brings the sums to where activations bend, or to where some int8 outputs saturate."""
        if self.scalars is None:
            return {}
        deviation = max(k, 1) ** 0.5 * (INT8_DEVIATION**2 if self.a == torch.int8 and self.a_scale is None else 1)
        scalars = {"alpha": (60 if self.out == torch.int8 else 2) / deviation} | ({"beta": -0.75} if self.c else {})
        if self.scalars == "device":
            return {name: torch.full((), value, device=DEVICE) for name, value in scalars.items()}
        return scalars


def with_scale(data, form, vector_axis):
    if form is None:
        return data
    unit = 1 / INT8_DEVIATION if data.dtype == torch.int8 else 1
    if form == "float":
        return octile.Quantized(data, 0.3 * unit)
    block = None if isinstance(form, str) else form
    if block:
        shape = [*data.shape[:-2], *(math.ceil(size / step) for size, step in zip(data.shape[-2:], block, strict=True))]
    elif form == "vector":
        shape = [data.shape[axis] if axis == vector_axis else 1 for axis in (-2, -1)]
    else:
        shape = []
    return octile.Quantized(data, amid_poison(unit * 4 ** (torch.rand(shape, device=DEVICE) * 2 - 1)), block)


def same(dtype, out=None, **features):
    return Recipe(dtype, dtype, out or dtype, **features)


def four_bit(kind, dtype=torch.half, **features):
    return Recipe(dtype, KINDS[kind], dtype, **features)


def scaled(dtype, a_scale, b_scale, out=torch.bfloat16, **features):
    return Recipe(dtype, dtype, out, a_scale=a_scale, b_scale=b_scale, **features)


FIXED_FP16 = same(torch.half, scalars="value", c=True, split_k=1, config=octile.GemmConfig(tile=(128, 128, 64)))
FIXED_INT8 = same(torch.int8, torch.int32, split_k=1, config=octile.GemmConfig(tile=(128, 128, 128)))

# Every back end takes these.
RECIPES = {
    "bf16": same(torch.bfloat16),
    "bf16 batches gelu": same(torch.bfloat16, orders="crrr", batch=(2, 2), scalars="value", activation="gelu"),
    "fp16 device scalars": same(torch.half, torch.float32, scalars="device", c=True, bias=True, activation="silu"),
    "fp16 swiglu": same(torch.half, scalars="value", c=True, bias=True, activation="swiglu"),
    "fp16 swiglu by columns": same(torch.half, orders="rrrc", scalars="value", bias=True, activation="swiglu"),
    "int8": same(torch.int8, torch.int32),
    "int8 to int8": same(torch.int8, scalars="value", c=True, bias=True, batch=(2,), b_batched=False),
    "int8 vectors": scaled(torch.int8, "vector", "vector", bias=True),
    "int8 groups": scaled(torch.int8, (1, 64), (64, 1), torch.float32),
    "int8 unequal blocks by columns": scaled(torch.int8, (1, 32), (128, 128), torch.half, orders="rcrc", batch=(2,)),
    "e5m2": same(E5M2, torch.bfloat16),
    "e4m3 e5m2 tensors": scaled(E4M3, "tensor", "float", torch.half, scalars="value", activation="gelu_tanh").but(
        b=E5M2
    ),
    "e4m3 vectors fast": scaled(
        E4M3, "vector", "vector", precision="fast", orders="rcrc", bias=True, activation="relu"
    ),
    "e4m3 blocks": scaled(E4M3, (1, 128), (128, 128)),
    "e4m3 groups by vector": scaled(E4M3, (1, 64), "vector", torch.half, c=True),
    "bf16 int8 weights": Recipe(torch.bfloat16, torch.int8, torch.bfloat16, b_scale="vector", bias=True),
    "fp16 e4m3 weight groups": Recipe(torch.half, E4M3, torch.half, b_scale=(64, 1)),
    "interleaved to int8": same(torch.int8, width=32, scalars="value", c=True, bias=True, activation="relu"),
    "interleaved 64": same(torch.int8, torch.int32, width=64),
    "interleaved vectors": scaled(torch.int8, "vector", "vector", torch.half, width=32),
}

SIMT = octile.GemmConfig(unit="simt")

# The Hopper kernel takes none of these.
GENERAL_RECIPES = {
    "fp32": same(torch.float32),
    "fp32 fast": same(torch.float32, precision="fast"),
    "fp64": same(torch.float64, orders="crcr", scalars="value", c=True, bias=True, activation="gelu", split_k=2),
    "fp16 simt": same(torch.half, orders="rrrr", bias=True, batch=(2,), config=SIMT),
    "int8 simt": same(torch.int8, torch.int32, config=SIMT),
    "int8 with K outermost": same(torch.int8, torch.int32, orders="crrr"),
    "e4m3 row-major b": scaled(E4M3, (1, 128), (128, 128), torch.half, orders="rrrr"),
}
