"""A caller's own changes to attention, compiled into the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from octile.operands import checks


@dataclass(frozen=True, eq=False)
class Variant:
    """Each hook is a `@triton.jit` function, or the pair of one and its PyTorch reference function.

    A hook is told the sequence b, the query head h, and the query i and the key j, counted from the sequence's start.

    Attributes:
        score: `score(s, b, h, i, j, *tensors)` returns new scores. It runs after the soft cap, the bias and ALiBi.
        mask: `mask(b, h, i, j, *tensors)` is true where a query may see a key.
        query: `query(q, b, h, i, *tensors)` returns new queries, before anything else.
        tensors: Tensors on q's device, and ints. Every hook gets them all. A jit function gets a tensor as a pointer
            to its contiguous elements.

    >>> import triton
    >>> from octile import attention
    >>> def same_parity(b, h, i, j):
    ...     return (i + j) % 2 == 0
    >>> q, k, v = torch.randn(3, 1, 10, 2, 32)
    >>> attention(q, k, v, variant=Variant(mask=(triton.jit(same_parity), same_parity))).shape
    torch.Size([1, 10, 2, 32])
    """

    score: Any = None
    mask: Any = None
    query: Any = None
    tensors: Sequence[torch.Tensor | int] = ()

    def __post_init__(self) -> None:
        checks.check_type("variant.tensors", self.tensors, (tuple, list), "a tuple of tensors and ints")
        for index, value in enumerate(self.tensors):
            checks.check_type(f"variant.tensors[{index}]", value, checks.INT_OR_TENSOR, "a tensor or an int")
            if not isinstance(value, torch.Tensor):
                checks.check_int(f"variant.tensors[{index}]", value)
