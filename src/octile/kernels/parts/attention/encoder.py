"""How the encoder kernels deal out short sequences: `parts` programs to each head of each sequence.

None has to search for its sequence before it can load. With one part, a program loops over all the queries. With as
many as the longest sequence has tiles, that loop is unrolled over the grid. Any number gives the same result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.sequences import span_of, start_of
from octile.kernels.parts.attention.tiles import Sequence, Work, work_of
from octile.kernels.parts.division import divisor, quotient
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.plans.slots import larger, smaller

TILE_ROWS = 64
WIDEST_HEAD = 64
_LONGEST = 512  # beyond it the kernels for long sequences are faster, as they are for wider heads
_LOOPED_PROGRAMS = 64  # for each processor. With fewer, the longest sequences would finish long after the rest


class Deal(NamedTuple):
    parts: Any
    by_parts: Any  # Divisors
    by_heads: Any
    fills_padding: Any


def _longest(args: AttentionArgs) -> int:
    """As far as the host can tell."""
    rows = args.q.shape[2]
    if args.max_length is not None and args.max_length > 0:
        return smaller(args.max_length, rows)
    return triton.cdiv(rows, larger(args.sequences, 1)) if args.packed else rows


def suits_encoder(args: AttentionArgs) -> bool:
    if not args.encoder:
        return False
    short = args.splits is None and _longest(args) <= _LONGEST and args.q.shape[3] <= WIDEST_HEAD
    return short or args.panels is not None or args.int8_probs


def can_fill_padding(args: AttentionArgs) -> bool:
    """Whether padding may pass for queries that see no key. Its own launch would be a third of a small call."""
    return args.sequences > 0 and all(option is None for option in (args.scores.sinks, args.compute, args.hooks.query))


def encoder_work(args: AttentionArgs, gpu: Gpu) -> Work:
    return work_of(args, gpu, TILE_ROWS)._replace(k_spans=(), heads_per_kv=Const(1))


def deal_of(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> tuple[Deal, int, str]:
    """And the number of programs, and the form's name."""
    items = args.sequences * args.q.shape[1]
    parts = 1 if items >= _LOOPED_PROGRAMS * gpu.sms else larger(triton.cdiv(_longest(args), TILE_ROWS), 1)
    deal = Deal(parts, divisor(parts), divisor(args.q.shape[1]), Const(fill_padding))
    return deal, items * parts, "looped" if parts == 1 else "unrolled"


@triton.jit
def share_of_program(work: Work, deal: Deal) -> tl.tuple:
    """The number of its sequence, its head and its part."""
    item = quotient(tl.program_id(0), deal.by_parts)
    number = quotient(item, deal.by_heads)
    return number, item - number * work.heads, tl.program_id(0) - item * deal.parts


@triton.jit
def own_sequence(work: Work, number: tl.tensor) -> Sequence:
    """Keys lie where their queries do. A compiler that knows so needs half the registers for them."""
    start, length = span_of(work.q_spans, number, work.packed)
    batch = 0 * number if work.packed else number
    return Sequence(number, batch, batch, start, length, start, length, 0 * number)


@triton.jit
def stretch_of(work: Work, sequence: Sequence, index: tl.tensor) -> Sequence:
    """The sequence itself, then the padding after it, and then any before it that follows no other sequence."""
    number, batch, start, length = sequence.number, sequence.batch, sequence.q_start, sequence.q_length
    if index > 0:
        end, before, after = work.q_spans.rows, start, start + length
        if work.packed:
            end = tl.where(number == work.sequences - 1, end, start_of(work.q_spans, number + 1))
            before = tl.where(number == 0, before, 0)
        start, length = tl.where(index == 1, after, 0), tl.where(index == 1, end - after, before)
    return Sequence(number, batch, batch, start, length, start, tl.where(index > 0, 0, length), sequence.shift)


@triton.jit
def stretches_of(work: Work, deal: Deal, sequence: Sequence) -> tl.tensor:
    """How many of `stretch_of` a program must visit."""
    if deal.fills_padding:
        return tl.where(stretch_of(work, sequence, 1).q_length | stretch_of(work, sequence, 2).q_length != 0, 3, 1)
    else:
        return 1
