"""Find out which of Octile's activations a PyTorch function computes, by calling it on a symbol in place of a tensor.

A class's name or attributes can mislead, and sample values miss a clamp that they do not reach. A symbol records
every operation, and has only those that a known activation needs, so whatever else a function does is an error.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import functional

from octile.operands.checks import FLOATS
from octile.operands.gated import Gated

# The name of some columns, and then each elementwise step that is applied to them, as `(name, *numbers)`.
_Factor = tuple[Any, ...]

_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu")
_PAIRS = (("first_half", "second_half", False), ("even_columns", "odd_columns", True))


def read_activation(function: Callable[[Any], Any], dtype: torch.dtype) -> Gated | str:
    """Return the `activation` that equals `function` on `[rows, columns]` of `dtype`, but for rounding.

    If there is none, raise `ValueError` with the reason. Dynamo traces this, and guards all that `function` reads.
    """
    try:
        factors = function(_Symbol((("x",),), dtype)).factors
    except Exception as error:
        raise ValueError(f"it does what no fused activation does ({error})") from error
    for name in _FUNCTIONS:
        if factors == (("x", (name,)),):
            return name
    for gates, ups, interleaved in _PAIRS:
        gate_factors = [factor[1:] for factor in factors if factor[0] == gates]
        up_factors = [factor[1:] for factor in factors if factor[0] == ups]
        if len(up_factors) == 1 and len(gate_factors) == len(factors) - 1:
            gated = _as_gated(gate_factors, up_factors[0], interleaved)
            if gated is not None:
                return gated
    raise ValueError(f"it computes {' * '.join(map(_spelled, factors))}, which is no fused activation")


def _as_gated(gates: list[_Factor], up: _Factor, interleaved: bool) -> Gated | None:
    """Take the numbers from wherever they occur, write out the steps that they imply, and compare all of them."""
    numbers = {step[0]: step[-1] for factor in (*gates, up) for step in factor}
    limit, alpha, shift = numbers.get("clamp"), numbers.get("mul"), numbers.get("add")
    if up != _step("clamp", None if limit is None else -limit, limit) + _step("add", shift):
        return None
    gate = _step("clamp", None, limit)
    sigmoid = (*gate, *_step("mul", alpha), ("sigmoid",))
    if gates in ([gate, sigmoid], [sigmoid, gate]):
        names = ["silu"]
    else:
        names = [name for name in _FUNCTIONS if gates == [(*gate, (name,))]]
    if not names:
        return None
    alpha, shift = 1.0 if alpha is None else alpha, 0.0 if shift is None else shift
    return Gated(names[0], interleaved=interleaved, limit=limit, alpha=alpha, shift=shift)


def _step(name: str, *numbers: float | None) -> _Factor:
    """One step, or none if its last number is absent."""
    return () if numbers[-1] is None else ((name, *numbers),)


def _spelled(factor: _Factor) -> str:
    return factor[0] + "".join(f".{name}({', '.join(map(str, numbers))})" for name, *numbers in factor[1:])


def _number(value: Any) -> float:
    """A tensor's value could change unseen, or differ between columns."""
    if not isinstance(value, (int, float)):
        raise TypeError(f"it computes with a {type(value).__name__} where a number is needed")
    return float(value)


class _Symbol:
    """Stands for a tensor that is the product of its `factors`. It has no values and no shape to branch on."""

    def __init__(self, factors: tuple[_Factor, ...], dtype: torch.dtype) -> None:
        self.factors, self.dtype = factors, dtype

    def _then(self, *step: Any) -> "_Symbol":
        if len(self.factors) > 1:
            raise TypeError(f"it applies {step[0]} to a product")
        return _Symbol(((*self.factors[0], step),), self.dtype)

    def _columns(self, name: str) -> "_Symbol":
        if self.factors != (("x",),):
            raise TypeError("it splits something other than its input")
        return _Symbol(((name,),), self.dtype)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if chunks != 2 or dim not in (-1, 1):
            raise TypeError(f"it cuts axis {dim} into {chunks}")
        return self._columns("first_half"), self._columns("second_half")

    def __getitem__(self, index: Any) -> "_Symbol":
        if isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice):
            span = index[1]
            if span.start in (None, 0, 1) and span.stop is None and span.step == 2:
                return self._columns("odd_columns" if span.start else "even_columns")
        raise TypeError(f"it takes the index {index}")

    def clamp(self, min: Any = None, max: Any = None) -> "_Symbol":
        low = None if min is None or _number(min) == -math.inf else min
        high = None if max is None or _number(max) == math.inf else max
        return self if low is None and high is None else self._then("clamp", low, high)

    def sigmoid(self) -> "_Symbol":
        return self._then("sigmoid")

    def to(self, dtype: torch.dtype) -> "_Symbol":
        if dtype not in FLOATS:
            raise TypeError(f"it casts to {dtype}")
        return _Symbol(self.factors, dtype)

    def float(self) -> "_Symbol":
        return self.to(torch.float32)

    def __add__(self, other: Any) -> "_Symbol":
        return self._then("add", _number(other))

    def __mul__(self, other: Any) -> "_Symbol":
        if isinstance(other, _Symbol):
            return _Symbol(self.factors + other.factors, torch.promote_types(self.dtype, other.dtype))
        return self._then("mul", _number(other))

    __radd__, __rmul__ = __add__, __mul__

    def _refuse(self, *others: Any) -> NoReturn:
        raise TypeError("it compares values, branches on them or changes them in place")

    # Python's defaults for these would succeed, and do something else than a tensor does.
    __bool__ = __eq__ = __iadd__ = __imul__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, options = args[0], kwargs or {}
        if function is torch.clamp:
            return x.clamp(*args[1:], **options)
        if function is torch.chunk:
            return x.chunk(*args[1:], **options)
        if len(args) == 1 and not options.get("inplace") and options.get("out") is None:
            if function is functional.gelu:
                return x._then("gelu_tanh" if options.get("approximate") == "tanh" else "gelu")
            for name, known in (("silu", functional.silu), ("relu", functional.relu), ("sigmoid", torch.sigmoid)):
                if function is known:
                    return x._then(name)
        raise TypeError(f"it calls {function.__name__}{' in place' if options.get('inplace') else ''}")
