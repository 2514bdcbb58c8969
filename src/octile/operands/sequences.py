"""Which rows of a tensor hold which sequence."""

from dataclasses import dataclass
from typing import Any

import torch

from octile.operands.devices import moved


@dataclass(frozen=True, eq=False)
class Sequences:
    """Sequence b is `lengths[b]` rows from row `starts[b]`.

    Attributes:
        starts: For packed tensors, B + 1 cumulative positions; required. For batched ones, each entry's left
            padding; 0 by default.
        lengths: B lengths. By default a sequence runs to the next start (packed) or to the last row (batched).
        max_length: A hint for choosing tiles. It changes a result by rounding at most.

    Both tensors are int32 or int64, and live on the device of the tensors that they describe.

    >>> Sequences(starts=torch.tensor([0, 3, 8])).lengths is None  # rows 0-2 and 3-7 of a packed tensor
    True
    """

    starts: torch.Tensor | None = None
    lengths: torch.Tensor | None = None
    max_length: int | None = None

    def to(self, device: Any) -> "Sequences":
        """The same sequences on another device. Tensors that are already there are not copied."""
        return moved(self, device)


def spans(seqs: Sequences, count: int, rows: int, packed: bool) -> list[tuple[int, int, int]]:
    """Read each sequence's start, its length and the row that it may not pass. This waits for the device."""
    starts = [0] * count if seqs.starts is None else seqs.starts.tolist()
    starts, limits = (starts[:-1], starts[1:]) if packed else (starts, [rows] * count)
    room = [limit - start for start, limit in zip(starts, limits, strict=True)]
    return list(zip(starts, room if seqs.lengths is None else seqs.lengths.tolist(), limits, strict=True))
