"""Attention's options, when some go to each part and some to the merge."""

from collections.abc import Collection
from typing import Any

from octile.operands import checks
from octile.ops.attention.layouts import check_layout


def check_options(function: str, options: dict[str, Any], honoured: Collection[str]) -> None:
    """What neither a part nor the merge can check alone."""
    for name in options:
        if name not in honoured:
            raise TypeError(f"{function} cannot honour {name!r}; of attention's options it takes {', '.join(honoured)}")
    check_layout("layout", options.get("layout", "bshd"))
    if (out_dtype := options.get("out_dtype")) is not None:
        checks.check_dtype("out_dtype", out_dtype, checks.FLOATS)
        if options.get("quant") is not None:
            raise ValueError(f"out_dtype is {out_dtype}, but quant sets the output's dtype; give only one of them")


def given(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
