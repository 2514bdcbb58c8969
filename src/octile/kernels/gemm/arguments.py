"""A checked GEMM, in the one form that every back end reads."""

from typing import NamedTuple

import torch

from octile.kernels.common.arguments import Activation, Gate, Quantizing
from octile.operands.gemm_config import GemmConfig

MAX_EXTENT = 2**30  # of M, N and K: kernels index them in int32


class Packed(NamedTuple):
    """The groups of a 4-bit weight, whose data is `[batch, N, K' / 2]` bytes in `operands/kernel_order.py`'s order.

    A scale that is the same all along K, such as nvfp4's global one, is the factor's own.
    """

    format: str
    scale: torch.Tensor | None  # [batch, N, K / group]
    zero: torch.Tensor | None  # likewise
    group: int | None  # None if there is one for all of K
    # The order lies outside the kernels' source hashes, so it reaches them only as arguments.
    held_axes: tuple[int, ...]
    to_plain: tuple[int, ...]
    places: tuple[int, ...]


class Factor(NamedTuple):
    """One side of the product, with K last: `[batch, M, K]` for a and `[batch, N, K]` for b. Any strides.

    Interleaved, it is `[K / width, rows, width]`. The real value at (row, k) is the data there times
    `scale[batch, row // block_rows, k // block_k]`.
    """

    data: torch.Tensor
    scale: torch.Tensor | float | None  # a tensor is expanded to its full 3-D shape, with strides of 0 if need be
    block_rows: int
    block_k: int | None  # None if the scale is the same all along K; its last axis then has one entry
    packed: Packed | None = None
    gather: torch.Tensor | None = None  # int32: the row of `data` for each row of the product, on Hopper only


class GemmArgs(NamedTuple):
    a: Factor
    b: Factor
    c: torch.Tensor | None  # laid out like `out`, with N columns; None if beta is 0 by value
    out: torch.Tensor  # [batch, M, N], with half the columns if gated; interleaved, [N / width, M, width]
    alpha: float | torch.Tensor  # a tensor has one element
    beta: float | torch.Tensor
    bias: torch.Tensor | None  # [N], or [batch, N]
    activation: Activation | None
    interleave: int | None  # the width
    fast: bool
    split_k: int | None
    config: GemmConfig
    quant: Quantizing | None = None  # its columns are the output's, and `out` holds the codes

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K."""
        (outer, m, inner), n = self.a.data.shape, self.b.data.shape[1]
        return (1, m, n, outer * inner) if self.interleave else (outer, m, n, inner)

    @property
    def gate(self) -> Gate | None:
        return None if self.activation is None else self.activation.gate

    @property
    def in_halves(self) -> bool:
        """Whether the first half of the columns are gates, and the second their ups."""
        return self.gate is not None and not self.gate.interleaved

    @property
    def is_bare(self) -> bool:
        """Whether the output is the sum itself, which for int8 then never passes through fp32."""
        terms = self.a.scale, self.b.scale, self.c, self.bias, self.activation, self.quant
        return all(term is None for term in terms) and isinstance(self.alpha, float) and self.alpha == 1
