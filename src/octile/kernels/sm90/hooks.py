"""Whether a user's `@triton.jit` function can be called from Gluon, where every new tensor must be given a layout."""

from functools import cache
from types import ModuleType
from typing import Any

from triton.runtime.jit import KernelInterface

from octile.runtime.compile.hook_hash import scope_of

_NEED_LAYOUTS = ("arange", "zeros", "zeros_like", "full", "dot", "dot_scaled", "histogram")


@cache
def needs_layouts(function: Any) -> str | None:
    """The first of Triton's functions that it calls, however indirectly, and that Gluon cannot."""
    names = function.fn.__code__.co_names + function.fn.__code__.co_freevars
    scope = scope_of(function.fn)
    if found := next((name for name in names if name in _NEED_LAYOUTS), None):
        return f"tl.{found}"
    named = [scope.get(name) for name in names]
    named += [vars(module).get(name) for module in named if isinstance(module, ModuleType) for name in names]
    callees = (callee for callee in named if isinstance(callee, KernelInterface) and callee is not function)
    return next(filter(None, map(needs_layouts, callees)), None)
