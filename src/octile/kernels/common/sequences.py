"""`Sequences` on the device. Every value is clamped, so bad ones never lead outside a tensor."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.types import Int32, Maybe, Pointer, Stride
from octile.operands.sequences import Sequences
from octile.runtime.arguments import Int64


class Indices(NamedTuple):
    pointer: Pointer  # [sequences] or [sequences + 1], int32 or int64
    stride: Stride


class Spans(NamedTuple):
    starts: Maybe[Indices]
    lengths: Maybe[Indices]
    skipped: Maybe[Int32]  # a sequence no longer than this counts as empty
    rows: Int32  # of the tensor
    longest: Maybe[Int32] = None  # a longer sequence counts as empty too


def spans_of(seqs: Sequences, tensor: torch.Tensor, skip_short: int = 0) -> Spans:
    starts, lengths = (None if x is None else Indices(x, Int64(x.stride(0))) for x in (seqs.starts, seqs.lengths))
    return Spans(starts, lengths, skip_short or None, tensor.shape[2])


@triton.jit
def _read(indices: Indices, index: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Load one start or length, clamped to the range from `low` to `high`."""
    value = tl.load(indices.pointer + tl.cast(index, tl.int64) * indices.stride)
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def start_of(spans: Spans, sequence: tl.tensor) -> tl.tensor:
    return 0 * sequence if spans.starts is None else _read(spans.starts, sequence, 0, spans.rows)


@triton.jit
def span_of(spans: Spans, sequence: tl.tensor, PACKED: tl.constexpr) -> tl.tuple:
    """A sequence's first row and its length."""
    start = start_of(spans, sequence)
    FOLLOWED: tl.constexpr = PACKED and spans.starts is not None  # a paged cache's keys have no starts
    length = (_read(spans.starts, sequence + 1, start, spans.rows) if FOLLOWED else spans.rows) - start
    if spans.lengths is not None:
        length = _read(spans.lengths, sequence, 0, length)
    if spans.skipped is not None:
        length = tl.where(length > spans.skipped, length, 0)
    if spans.longest is not None:
        length = tl.where(length <= spans.longest, length, 0)
    return start, length


@triton.jit
def first_slot(spans: Spans, sequence: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Number the blocks of packed rows with no prefix sum: each sequence gets a slot for each block, or one more."""
    return start_of(spans, sequence) // BLOCK + sequence


@triton.jit
def owner_of(spans: Spans, count: tl.tensor, place: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The last of `count` packed sequences that begins at or before `place`: a slot or, if BLOCK is None, a row."""
    owner, candidates = 0 * place, count
    while candidates > 1:
        half = candidates // 2
        begins = start_of(spans, owner + half) if BLOCK is None else first_slot(spans, owner + half, BLOCK)
        owner = tl.where(begins <= place, owner + half, owner)
        candidates -= half
    return owner


@triton.jit
def in_sequence(spans: Spans, count: tl.tensor, batch: tl.tensor, rows: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """Which rows of a batch entry belong to one of the `count` sequences."""
    inside = rows < 0
    if count > 0:
        start, length = span_of(spans, owner_of(spans, count, rows, None) if PACKED else batch, PACKED)
        inside = (rows >= start) & (rows < start + length)
    return inside
