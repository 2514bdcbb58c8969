"""A batch's share of the paged cache, and where each new token goes in it."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from octile import LatentCache, PagedCache, Sequences
from octile.models._tokens import Packed

PAGE_SIZE = 16

Caches = Sequence[PagedCache | LatentCache]


class Step(NamedTuple):
    """What every layer needs to know of the tokens in one pass. All of it is on the device."""

    caches: Caches  # one for each layer
    table: torch.Tensor
    lengths: torch.Tensor  # of each sequence, with these tokens
    positions: torch.Tensor  # of each token
    slots: torch.Tensor
    seqs: Sequences | None = None  # None when each sequence has one token
    reads_cache: bool = True  # or else these tokens are all that there is, and attend to each other in floats

    def advance(self) -> None:
        """Move a decode step on by one token, in place, so that a CUDA graph can replay it."""
        for counter in (self.lengths, self.positions, self.slots):
            counter += 1


class Pages:
    """Each sequence gets, at the start, a run of pages for all the tokens that it may come to hold."""

    def __init__(self, capacities: Sequence[int], device: torch.device) -> None:
        counts = [math.ceil(capacity / PAGE_SIZE) for capacity in capacities]
        *firsts, self.count = 0, *itertools.accumulate(counts)
        first_pages = torch.tensor(firsts, dtype=torch.int32, device=device)
        self._first_slots = first_pages * PAGE_SIZE
        self._table = first_pages[:, None] + torch.arange(max(counts), dtype=torch.int32, device=device)

    def prefill(self, caches: Caches, batch: Packed, reads_cache: bool = False) -> Step:
        lengths = batch.starts.diff()
        slots = self._first_slots.repeat_interleave(lengths, output_size=len(batch.ids)) + batch.positions
        return Step(caches, self._table, lengths, batch.positions, slots, batch.seqs, reads_cache)

    def decode(self, caches: Caches, cached: torch.Tensor) -> Step:
        """The step that follows `cached` tokens of each sequence."""
        return Step(caches, self._table, cached + 1, cached.clone(), self._first_slots + cached)
