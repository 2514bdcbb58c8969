"""The two ways of dealing out tiles of queries: for long sequences, and for an encoder's many short ones."""

import triton
import triton.language as tl

from octile.kernels.parts.attention.encoder import Deal, own_sequence, share_of_program, stretch_of, stretches_of
from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Work, locate, tile_at
from octile.kernels.parts.overlap import await_previous_kernel
from octile.kernels.portable.attention.output import Results
from octile.kernels.portable.attention.tile import Config, Operands, attend


@triton.jit
def attention_kernel(operands: Operands, results: Results, work: Work, terms: Terms, config: Config) -> None:
    """A program for each tile, the costliest first."""
    tile = locate(work, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end > 0:
        attend(operands, results, terms, work.window, tile, config)


@triton.jit
def encoder_kernel(operands: Operands, results: Results, work: Work, terms: Terms, deal: Deal, config: Config) -> None:
    number, head, part = share_of_program(work, deal)
    if config.pdl:
        await_previous_kernel()
    sequence = own_sequence(work, number)
    for index in range(stretches_of(work, deal, sequence)):
        stretch = stretch_of(work, sequence, index)
        for row in range(part * config.block_m, stretch.q_length, deal.parts * config.block_m):
            tile = tile_at(work, stretch, head, row, config.block_m, config.block_n)
            attend(operands, results, terms, work.window, tile, config)
