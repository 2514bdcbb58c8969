"""The two ways of dealing out tiles of queries: for long sequences, and for an encoder's many short ones."""

import triton
import triton.language as tl

from octile.kernels.parts.attention.encoder import Deal, own_sequence, share_of_program, stretch_of
from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Work, locate, tile_at
from octile.kernels.portable.attention.tile import Config, Operands, attend


@triton.jit
def attention_kernel(operands: Operands, work: Work, terms: Terms, config: Config) -> None:
    """A program for each tile, the costliest first."""
    tile = locate(work, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end > 0:
        attend(operands, terms, work.window, tile, config)


@triton.jit
def encoder_kernel(operands: Operands, work: Work, terms: Terms, deal: Deal, config: Config) -> None:
    number, head, part = share_of_program(work, deal)
    if config.starts_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sequence = own_sequence(work, number)
    for index in range(deal.stretches):
        stretch = stretch_of(work, sequence, index)
        for row in range(part * config.block_m, stretch.q_length, deal.parts * config.block_m):
            attend(
                operands, terms, work.window, tile_at(work, stretch, head, row, config.block_m, config.block_n), config
            )
