"""What a row's p and dS depend on beside its scores. The backward pass's first kernel stores them for the others.

Each sequence's rows start on a boundary, and run on to the end of a whole tile. So the main loops load them as vectors
and with no mask. In a transposed block a mask costs several instructions for each of a thread's many rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.mask import Block
from octile.kernels.attention.scheduler import SchedulerParams, Tile, count_slots
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import Strided, row_pointers, strided
from octile.kernels.common.types import Maybe

BOUNDARY = tl.constexpr(128)  # rows. Every tile's height divides it, and no reader's is greater than the writer's
_MOST_ROWS = 2**31 - 1  # TMA's coordinates are int32


class RowTerms(NamedTuple):
    """Each is `[batch, heads, padded rows]` fp32.

    Beside a huge bias, such as a whole row of the lowest float, the LSE has lost the row's sum to rounding. So with a
    float bias the first kernel sums p again, and `excess` is the base-2 logarithm of that sum.
    """

    lse: Strided  # `in_softmax_units`. It is +inf where a row sees no key or is past its sequence, so that p is 0
    delta: Strided
    excess: Maybe[Strided]


LSE, DELTA, EXCESS = map(tl.constexpr, range(len(RowTerms._fields)))


def new_row_terms(args: AttentionArgs) -> torch.Tensor:
    """`[batch, heads, terms, padded rows]`, so that one TMA copy takes all of a block's."""
    batches, heads, rows, _ = args.q.shape
    padded_rows = count_slots(args, rows, BOUNDARY.value) * BOUNDARY.value
    if padded_rows > _MOST_ROWS:
        raise NotImplementedError(
            f"the backward pass pads each sequence to {BOUNDARY.value} rows, and takes up to {_MOST_ROWS:,} of them:"
            f" these {args.sequences:,} sequences make {padded_rows:,}, so split the call"
        )
    terms = len(RowTerms._fields) - ("bias" not in args.scores.flags)
    return args.q.new_empty((batches, heads, terms, padded_rows), dtype=torch.float32)


def term_of(values: torch.Tensor) -> Strided:
    described = strided(values[..., None], aligned=True)
    assert described is not None
    return described


def row_terms_of(terms: torch.Tensor) -> RowTerms:
    lse, delta, *excess = (term_of(terms[:, :, i]) for i in range(terms.shape[2]))
    return RowTerms(lse, delta, excess[0] if excess else ())


@triton.jit
def first_term(params: SchedulerParams, tile: Tile) -> tl.tensor:
    """Where the terms of a sequence's row 0 lie. Packed sequences are numbered as `first_slot` numbers them."""
    return (tile.q_start // BOUNDARY + tile.sequence if params.packed else 0 * tile.sequence) * BOUNDARY


@triton.jit
def _pointers(term: Strided, params: SchedulerParams, tile: Tile, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    first = first_term(params, tile) + row // ROWS * ROWS  # the rounding only tells the compiler
    return row_pointers(term, tile.batch, tile.head, 0) + first + tl.arange(0, ROWS)


@triton.jit
def store_term(term: Strided, params: SchedulerParams, tile: Tile, values: tl.tensor) -> None:
    """Store a value for each of a tile's rows, those past the sequence included."""
    tl.store(_pointers(term, params, tile, tile.row, values.shape[0]), values)


@triton.jit
def _load_term(
    term: Strided, params: SchedulerParams, tile: Tile, block: Block, other: tl.constexpr, MAY_BE_PAST: tl.constexpr
) -> tl.tensor:
    pointers = _pointers(term, params, tile, block.row, block.rows.numel)
    values = tl.load(pointers, as_mask(block.row < tile.row_end), other) if MAY_BE_PAST else tl.load(pointers)
    return values[None, :] if block.rows.shape[0] == 1 else values[:, None]


@triton.jit
def load_lse(terms: RowTerms, params: SchedulerParams, tile: Tile, block: Block, MAY_BE_PAST: tl.constexpr) -> tl.tuple:
    """A block's `lse` and `excess`, shaped like its `rows`. With MAY_BE_PAST, all of it may lie past its sequence."""
    lse = _load_term(terms.lse, params, tile, block, float("inf"), MAY_BE_PAST)
    return lse, _load_term(terms.excess, params, tile, block, 0.0, MAY_BE_PAST) if len(terms.excess) > 0 else 0.0


@triton.jit
def load_delta(
    terms: RowTerms, params: SchedulerParams, tile: Tile, block: Block, MAY_BE_PAST: tl.constexpr
) -> tl.tensor:
    return _load_term(terms.delta, params, tile, block, 0.0, MAY_BE_PAST)
