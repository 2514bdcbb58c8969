"""What attention needs to know of one step of the engine, and a sweep of the steps that an engine can take."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch

from octile.kernels.attention.problem import FEW_QUERIES
from octile.operands.sequences import Sequences


@dataclass(slots=True)
class Step:
    """vLLM calls this the attention metadata. It holds views of vLLM's own buffers, so a CUDA graph sees new values."""

    queries: Sequences
    page_table: torch.Tensor
    lengths: torch.Tensor
    causal: bool


class Limits(NamedTuple):
    """The most that one step can hold."""

    tokens: int
    sequences: int
    pages: int  # for each sequence
    page_size: int


def sweep(limits: Limits, causal: bool) -> Iterator[tuple[int, Step]]:
    """Yield steps on the meta device, each with its rows of Q, that between them need every kernel that any step can.

    Attention's planners go by three sizes. The longest query picks the kernel and the height of a decode tile, so each
    short one is tried. The numbers of sequences and of rows only pass thresholds, so their extremes are enough.
    """
    longest_queries = {min(longest, limits.tokens) for longest in (*range(1, FEW_QUERIES + 2), limits.tokens)}
    for longest, count in product(sorted(longest_queries), sorted({1, limits.sequences})):
        starts, lengths, table = (
            torch.empty(shape, dtype=torch.int32, device="meta") for shape in (count + 1, count, (count, limits.pages))
        )
        step = Step(Sequences(starts, max_length=longest), table, lengths, causal)
        yield from ((rows, step) for rows in sorted({longest, limits.tokens}))
