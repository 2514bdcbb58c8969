"""Attention's Q, K and V, each a tensor or a `Quantized`, and the mixes of them that it takes."""

from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.quantized import EIGHT_BIT, Quantized

_MIXES = ("", "qkv", "qk", "kv")


class Names(NamedTuple):
    """What the caller knows the three operands and their scales as."""

    operands: tuple[str, str, str]
    scales: tuple[str, str, str]


_DENSE = Names(("q", "k", "v"), ("q.scale", "k.scale", "v.scale"))
_FUSED = Names(("qkv", "qkv", "qkv"), ("qkv.scale", "qkv.scale", "qkv.scale"))
_PAGED = Names(("q", "cache.k", "cache.v"), ("q.scale", "cache.k_scale", "cache.v_scale"))


def operand_names(encoder: bool, paged: bool) -> Names:
    return _FUSED if encoder else _PAGED if paged else _DENSE


class Operand(NamedTuple):
    """A tensor, or the codes of a `Quantized` with its scale as a tensor or as a number."""

    data: torch.Tensor
    scale: torch.Tensor | None = None
    factor: float | None = None

    @property
    def quantized(self) -> bool:
        return self.scale is not None or self.factor is not None

    def __str__(self) -> str:
        return f"a Quantized of {self.data.dtype}" if self.quantized else str(self.data.dtype)


def operand_of(name: str, value: Any) -> Operand:
    if isinstance(value, torch.Tensor):
        return Operand(value)
    checks.check_type(name, value, Quantized, "a tensor or an octile.Quantized")
    if value.block is not None:
        raise ValueError(
            f"{name}.block is {value.block}, but attention takes no blocks; give a scale that broadcasts to the data"
        )
    if not isinstance(value.scale, torch.Tensor):
        checks.check_number(f"{name}.scale", value.scale)
    return scaled_operand(value.data, value.scale)


def scaled_operand(data: torch.Tensor, scale: torch.Tensor | float | None) -> Operand:
    if scale is None or isinstance(scale, torch.Tensor):
        return Operand(data, scale)
    return Operand(data, None, scale * 1.0)


def check_mix(q: Operand, k: Operand, v: Operand) -> None:
    mix = ""
    for name, operand in (("q", q), ("k", k), ("v", v)):
        check_operand_dtype(name, operand)
        mix += name * operand.quantized
    if mix not in _MIXES:
        raise TypeError(f"q is {q}, k is {k} and v is {v}, but the Quantized must be all three, q and k, or k and v")
    if mix != "kv" and k.data.dtype != q.data.dtype:
        raise TypeError(f"k is {k} but q is {q}; they must have one dtype")
    if not mix and v.data.dtype != q.data.dtype:
        raise TypeError(f"v is {v} but q is {q}; they must have one dtype")


def check_paged_mix(q: Operand, k: Operand) -> None:
    """The cache has checked its v against its k."""
    check_operand_dtype("q", q)
    if (q.quantized or not k.quantized) and q.data.dtype != k.data.dtype:
        others = ", or q must hold floats" if k.quantized else ""
        raise TypeError(f"q is {q} but cache.k is {k.data.dtype}; they must have one dtype{others}")


def check_operand_dtype(name: str, operand: Operand) -> None:
    dtype = operand.data.dtype
    if dtype in EIGHT_BIT and not operand.quantized:
        raise TypeError(f"{name} is a plain tensor of {dtype}; give it a scale with octile.Quantized({name}, scale)")
    checks.check_dtype(name, dtype, EIGHT_BIT if operand.quantized else checks.FLOATS)
