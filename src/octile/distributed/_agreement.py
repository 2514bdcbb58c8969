"""Raising on every rank. One that raised alone would leave the others waiting for its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from octile.distributed._transport import Group, place_in


@dataclass
class Terms:
    """What a rank says of its call."""

    shared: dict[str, Any] = field(default_factory=dict)  # what must be the same on every rank, by name
    tokens: int = 0
    tokens_by_rank: list[int] = field(default_factory=list)  # known once the ranks have agreed


@contextmanager
def agreement(group: Group, needed: bool = True) -> Iterator[Terms]:
    """Check a call inside the block, and fill in its terms. Every rank then goes on, or every rank raises.

    Leaving the block waits for the other ranks, and under NCCL for the GPU, unless it is not `needed`.
    """
    _, size = place_in(group)
    terms = Terms()
    if not needed:
        yield terms
        return
    refusal = None
    try:
        yield terms
    except (ValueError, TypeError) as error:
        refusal = error
    reports: list[Any] = [None] * size
    dist.all_gather_object(reports, refusal or terms, group)
    for rank, report in enumerate(reports):
        if isinstance(report, Exception):
            raise type(report)(f"on rank {rank}, {report}") from refusal
    for rank, report in enumerate(reports):
        for name, first in reports[0].shared.items():
            if (own := report.shared.get(name)) != first:
                raise ValueError(f"{name} is {own!r} on rank {rank} but {first!r} on rank 0; they must be equal")
    terms.tokens_by_rank = [report.tokens for report in reports]
