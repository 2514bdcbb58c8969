"""Workarounds for faults of Triton's interpreter. They change nothing that is compiled."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from octile.runtime.gpu import is_interpreting


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """A scalar comparison, made safe to broadcast into the mask of a load or a store. It compiles to nothing.

    Triton's interpreter broadcasts such a result in its operands' dtype, and from 3.9 refuses that as a mask.
    """
    return tl.where(condition, True, False)


@cache
def mend_loop_bounds() -> None:
    """Let Triton 3.6's interpreter loop up to a tensor. It calls `int` on a 1-D array, which NumPy 2.4 refuses."""
    if not (is_interpreting() and triton.__version__.startswith("3.6.")):
        return

    from triton.runtime import interpreter

    usual = interpreter._patch_lang_tensor

    def patch(tensor: type, scope: Any) -> None:
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
