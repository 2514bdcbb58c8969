"""Octile's namespace among PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import torch

library = torch.library.Library("octile", "DEF")


def define(schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """Register one operator. `describe` is its fake: it makes the results without reading any values."""
    library.define(schema)
    name = schema.partition("(")[0]
    if "!" in schema:  # one that writes can have no backward pass, not even one that raises; see `tie_written`
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octile::{name}", describe, lib=library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.octile, packet), overload or "default")
