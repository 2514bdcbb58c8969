"""Checked calls, in the one axis order that every back end reads."""

from typing import NamedTuple

import torch

from octile.operands.quantizing import Quantizing
from octile.operands.sequences import Sequences

MAX_HEAD_DIM = 256
MAX_ROWS = 2**29  # a position plus a window must fit in int32


class AttentionCall(NamedTuple):
    """Tensors are `[batch, heads, rows, dim]` views with any strides. A packed tensor has one batch entry."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None  # [batch, heads, rows]
    q_seqs: Sequences
    k_seqs: Sequences
    packed: bool
    sequences: int
    scale: float
    left: int | None  # how far a query sees on either side of its diagonal; None is unlimited
    right: int | None
    bottom_right: bool
    quant: Quantizing | None = None  # a row is one token's heads × dim values, and `out` holds the codes


class MergeCall(NamedTuple):
    """Outputs are `[batch, heads, rows, dim]` views, and LSEs `[batch, heads, rows]`."""

    outs: tuple[torch.Tensor, ...]
    lses: tuple[torch.Tensor, ...]
    out: torch.Tensor
    lse: torch.Tensor
    quant: Quantizing | None = None  # as for attention
