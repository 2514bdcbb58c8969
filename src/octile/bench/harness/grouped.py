"""A block-fp8 `grouped_gemm` on uneven groups as a benchmark case: its layouts, its inputs and its check."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile import Quantized, Sequences, grouped_gemm
from octile.bench.harness.experts import DTYPE, HASTE, matrices_in_bf16, own_seed, product_of_each, random_blocks
from octile.bench.harness.gemm import BLOCK, TOLERANCES
from octile.bench.harness.numerics import row_error
from octile.bench.harness.routing import Load, popularity
from octile.bench.harness.suite import Case, Check, Peer, Trial, bound
from octile.operands.scale_grid import count_blocks

_CPU = torch.device("cpu")


class Shape(NamedTuple):
    groups: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.groups} of {self.n}×{self.k}"


@dataclass(frozen=True, eq=False)
class Weights:
    stored: Quantized  # [G, N, K]

    @functools.cached_property
    def in_bf16(self) -> torch.Tensor:
        return matrices_in_bf16(self.stored)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The groups lie back to back, or with a `capacity` each has that many rows, of which it fills the first."""

    a: Quantized
    weights: Weights
    lengths: list[int]
    capacity: int | None

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.capacity or length for length in self.lengths)]

    @property
    def mean_length(self) -> int:
        """What a server knows of the lengths without waiting for the GPU. Every contender gets it as its hint."""
        return sum(self.lengths) // len(self.lengths)

    def indices(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.a.device)

    def new_output(self, rows: int) -> torch.Tensor:
        return torch.zeros(rows, self.weights.stored.shape[1], dtype=DTYPE, device=self.a.device)

    def rows(self, starts: list[int]) -> torch.Tensor:
        """Return the rows that the groups fill when they begin at `starts`."""
        runs = (torch.arange(start, start + length) for start, length in zip(starts, self.lengths, strict=False))
        return torch.cat(list(runs)).to(self.a.device)

    def packed(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values of the groups' rows back to back, and where each group ends among them."""
        values = self.a.dequantize(dtype)[self.rows(self.starts)]
        return values, self.indices(list(itertools.accumulate(self.lengths)))

    @functools.cached_property
    def expected(self) -> torch.Tensor:
        values, ends = self.packed(torch.float32)
        return product_of_each(values, self.weights.in_bf16, ends)

    def check(self, starts: list[int]) -> Check:
        """Return the check of an output whose groups begin at `starts`: the largest relative error of their rows."""
        return lambda out: float(row_error(out[self.rows(starts)], self.expected))


OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]


def grouped_case(
    shape: Shape, mean_length: int, load: Load, masked: bool, optional: OptionalPeers, fallback: OptionalPeers
) -> Case:
    """Return the case that races `grouped_gemm`. Every contender writes to an output that it was given."""
    total = shape.groups * mean_length

    def prepare(device: torch.device) -> Trial:
        with torch.random.fork_rng(devices=()):  # planning and racing must see the same lengths
            torch.default_generator.manual_seed(total)
            draws = popularity(shape.groups, load, _CPU).multinomial(total, replacement=True)
        lengths = draws.bincount(minlength=shape.groups).tolist()
        capacity = count_blocks(max(lengths), BLOCK) * BLOCK if masked else None
        rows = total if capacity is None else shape.groups * capacity
        inputs = Inputs(random_blocks((rows, shape.k), 1, 1.0, device), _weights(shape, device), lengths, capacity)
        groups = Sequences(inputs.indices(inputs.starts), inputs.indices(lengths) if masked else None, mean_length)
        return Trial(
            ours=functools.partial(
                grouped_gemm, inputs.a, inputs.weights.stored.T, groups, out=inputs.new_output(rows)
            ),
            peers={},
            error=inputs.check(inputs.starts),
            optional_peers=bound(optional, inputs),
            fallback_peers=bound(fallback, inputs),
        )

    operations, input_bytes = 2 * total * shape.n * shape.k, (total + shape.groups * shape.n) * shape.k
    return Case(f"{shape}, {mean_length}, {load}", operations, input_bytes, TOLERANCES["exact"], prepare, haste=HASTE)


@functools.lru_cache(maxsize=1)  # a shape's cases follow each other
def _weights(shape: Shape, device: torch.device) -> Weights:
    with own_seed(device):
        return Weights(random_blocks(shape, BLOCK, shape.k**-0.5, device))
