"""How a linear layer is quantized, whichever format described it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

BLOCK = 128  # the side of a block of weights, and the length of the groups of inputs that meet it
FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


class Scheme(NamedTuple):
    """How one linear layer is quantized."""

    dtype: torch.dtype
    strategy: str  # of the weight's scales: "tensor", "channel" or "block"
    static_input: bool
    smoothed: bool = False  # at run time, wherever the layer before cannot absorb the factors

    @property
    def format(self) -> str:
        return next(name for name, dtype in FORMATS.items() if dtype == self.dtype)

    @property
    def input_group(self) -> int | None:
        """How many columns of the input share a scale, if that is not a whole row."""
        return BLOCK if self.strategy == "block" else None


def check_option(name: str, value: Any, supported: Iterable[Any]) -> None:
    """Refuse a checkpoint's option by name."""
    if value not in (supported := tuple(supported)):
        raise ValueError(f"{name} is {value!r}, and Octile supports only {', '.join(map(repr, supported))}")


def check_pattern(name: str, entry: str, pattern: str) -> None:
    """Refuse an entry of a checkpoint's option whose pattern does not compile."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{name} has {entry!r}, which is no regular expression: {error}") from error
