"""A number for each head, or for each head of each sequence: ALiBi's slopes, and the sinks."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.runtime.arguments import Int64


class ByHead(NamedTuple):
    pointer: Any
    sequence: Any
    head: Any
    factor: Any  # to read them with


def by_head(tensor: torch.Tensor | None, factor: float = 1.0) -> ByHead | tuple[()]:
    """`tensor` is `[sequences, heads]` or `[heads]`."""
    if tensor is None:
        return ()
    return ByHead(tensor, Int64(tensor.stride(0) if tensor.ndim == 2 else 0), Int64(tensor.stride(-1)), factor)


@triton.jit
def load_by_head(values: ByHead, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    pointer = values.pointer + sequence.to(tl.int64) * values.sequence + head.to(tl.int64) * values.head
    return tl.load(pointer).to(tl.float32) * values.factor
