"""The two ways of dealing out tiles of queries: for long sequences, and for an encoder's many short ones."""

import triton
import triton.language as tl

from octile.kernels.parts.attention.sequences import start_of
from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Sequence, Work, locate, sequence_of, tile_at
from octile.kernels.portable.attention.tile import Config, Operands, attend, clear


@triton.jit
def attention_kernel(operands: Operands, work: Work, terms: Terms, config: Config) -> None:
    """A program for each tile, the costliest first."""
    tile = locate(work, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end > 0:
        attend(operands, terms, work.window, tile, config)


@triton.jit
def encoder_kernel(operands: Operands, work: Work, terms: Terms, parts: int, config: Config) -> None:
    """`parts` programs for each head of each sequence, so that none has to search for its sequence before it can load.

    With one part, a program loops over all the queries, and finds the keys in its cache. With as many as the longest
    sequence has tiles, that loop is unrolled over the grid. Any number of parts gives the same result.
    """
    part, item = tl.program_id(0) % parts, tl.program_id(0) // parts
    if config.starts_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sequence = sequence_of(work, item // work.heads)
    if config.fills_padding:
        _clear_round(operands, work, sequence, item % work.heads, part, parts, config)
    for row in range(part * config.block_m, sequence.q_length, parts * config.block_m):
        tile = tile_at(work, sequence, item % work.heads, row, config.block_m, config.block_n)
        attend(operands, terms, work.window, tile, config)


@triton.jit
def _clear_round(
    operands: Operands,
    work: Work,
    sequence: Sequence,
    head: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    config: Config,
) -> None:
    """Fill the padding on either side of a sequence. A launch of its own would take a third of a small call's time."""
    begin, end = 0 * part, work.q_spans.rows
    if work.packed:
        begin = tl.where(sequence.number == 0, 0, sequence.q_start)
        end = tl.where(sequence.number == work.sequences - 1, end, start_of(work.q_spans, sequence.number + 1))
    if end - begin > sequence.q_length:
        for first in range(begin + part * config.block_m, end, parts * config.block_m):
            rows = first + tl.arange(0, config.block_m)
            outside = (rows < sequence.q_start) | (rows >= sequence.q_start + sequence.q_length)
            clear(operands, sequence.batch, head, rows, outside & (rows < end), config)
