"""Self-attention as a benchmark case: its shape, its inputs and its check."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from octile import Quantized, Sequences, attention
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Peer, Trial, bound

_SAMPLED_ROWS = 160  # more than a tile, so that every sample crosses an edge
TOLERANCE = 0.02  # bf16's rounding gives about 0.004; losing 128 of 16k keys gives 0.09


@dataclass(frozen=True)
class Shape:
    """The sizes and mask of one self-attention call. Sequences of equal length are batched, and others packed."""

    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool
    v_dim: int | None = None  # if it differs from `dim`
    window: int | None = None  # how many earlier keys a causal query sees
    dtype: torch.dtype = torch.bfloat16

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    @property
    def out_dim(self) -> int:
        return self.v_dim or self.dim

    @property
    def mask_options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": None if self.window is None else (self.window, 0)}

    @property
    def operations(self) -> int:
        return round(2 * (self.dim + self.out_dim) * self.heads * sum(map(self._scores, self.lengths)))

    def _scores(self, length: int) -> float:
        if self.window is None:
            return length**2 / (2 if self.causal else 1)
        widest = min(self.window + 1, length)
        return length * widest - widest * (widest - 1) / 2

    @property
    def input_bytes(self) -> int:
        width = (self.heads + self.kv_heads) * self.dim + self.kv_heads * self.out_dim
        return sum(self.lengths) * width * self.dtype.itemsize

    def __str__(self) -> str:
        length = f"{min(self.lengths)}–{max(self.lengths)}" if self.packed else self.lengths[0]
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        dim = self.dim if self.dim == self.out_dim else f"{self.dim}/{self.out_dim}"
        mask = (" causal" if self.causal else "") + ("" if self.window is None else f" window {self.window}")
        return f"{len(self.lengths)}×{length} h{heads} d{dim}{mask}"


@dataclass(frozen=True)
class Inputs:
    """Q, K and V are `[B, S, H, D]`, or `[T, H, D]` with `starts`."""

    shape: Shape
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    starts: torch.Tensor


Peers = Mapping[str, Callable[[Inputs], torch.Tensor]]
OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]


def attention_case(
    shape: Shape, peers: Peers, backend: str | None = None, optional: OptionalPeers | None = None
) -> Case:
    """Return the case that races Octile's `backend` on `shape`, against `peers` and those of `optional` that run."""

    def prepare(device: torch.device) -> Trial:
        inputs = random_inputs(shape, device)
        return Trial(
            ours=functools.partial(in_octile, inputs, backend=backend),
            peers=bound(peers, inputs),
            error=functools.partial(sampled_error, inputs),
            optional_peers=bound(optional or {}, inputs),
        )

    return Case(str(shape), shape.operations, shape.input_bytes, TOLERANCE, prepare)


def random_inputs(shape: Shape, device: torch.device) -> Inputs:
    rows = (sum(shape.lengths),) if shape.packed else (len(shape.lengths), shape.lengths[0])
    q, k, v = (
        torch.randn(*rows, heads, dim, dtype=shape.dtype, device=device)
        for heads, dim in ((shape.heads, shape.dim), (shape.kv_heads, shape.dim), (shape.kv_heads, shape.out_dim))
    )
    return Inputs(shape, q, k, v, torch.tensor(shape.starts, dtype=torch.int32, device=device))


def sampled_outputs(inputs: Inputs) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield the batch's first, middle and last tokens, each with the reference's output `[tokens, H, D]`."""
    shape = inputs.shape
    q, k, v = (tensor.flatten(end_dim=-3)[None] for tensor in (inputs.q, inputs.k, inputs.v))
    for position in (0.0, 0.5, 1.0):
        sequence = round(position * (len(shape.lengths) - 1))
        start, end = shape.starts[sequence : sequence + 2]
        count = min(_SAMPLED_ROWS, end - start)
        first = start + round(position * (end - start - count))
        rows = slice(first, first + count)
        keys = slice(start, rows.stop if shape.causal else end)  # causal masks align at the bottom right
        expected = attention(
            q[:, rows], k[:, keys], v[:, keys], **shape.mask_options, out_dtype=torch.float32, backend="reference"
        )
        yield rows, expected[0]


def sampled_error(inputs: Inputs, out: torch.Tensor) -> float:
    """Return the largest relative error of one head's row, among the sampled tokens."""
    out = out.flatten(end_dim=-3)
    errors = [row_error(out[rows], expected) for rows, expected in sampled_outputs(inputs)]
    return torch.stack(errors).max().item()


def dequantized_error(inputs: Inputs, operands: Sequence[Quantized], out: torch.Tensor) -> float:
    """Return `sampled_error` for a contender that was given `operands` in place of Q, K and V."""
    q, k, v = (operand.dequantize() for operand in operands)
    return sampled_error(replace(inputs, q=q, k=k, v=v), out)


def in_octile(inputs: Inputs, **options: Any) -> torch.Tensor:
    shape = inputs.shape
    seqs = Sequences(inputs.starts, max_length=max(shape.lengths)) if shape.packed else None
    out: torch.Tensor = attention(inputs.q, inputs.k, inputs.v, q_seqs=seqs, **shape.mask_options, **options)
    return out
