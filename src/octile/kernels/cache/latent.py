"""The latent cache's write kernel: apply RoPE to the last values of Q and of each new row, quantize, and scatter.

A row is cut into runs, first of `kv` and then of `rope`. With group scales a run is a group. A CTA takes the same run
of several tokens, so any run may hold values that turn, and needs no other CTA's amax.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.cache.kernel import (
    Move,
    Rows,
    Slots,
    Tables,
    load_columns,
    load_indices,
    place_of,
    rope_whole,
    rotate_heads,
    rows_of,
    store_pieces,
)
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.strided import Strided, block_pointers
from octile.kernels.common.types import Maybe


class LatentConfig(NamedTuple):
    rows: int  # tokens, or heads of Q, to a CTA
    dim: int
    run: int
    padded_run: int
    kv_runs: int
    runs: int
    rotates: bool
    has_q: bool
    pdl: bool


class NewRows(NamedTuple):
    kv: Move  # its `x` has whole rows, as one head, and its `dim` is that of the cache's `kv`
    rope: Maybe[Strided]  # [pages, 1, page size, r]
    turning: Maybe[Strided]  # the last values of `kv.x`, which RoPE turns


@triton.jit
def _load_run(
    new: NewRows, rows: Rows, tables: Tables, first: tl.tensor, END: tl.constexpr, config: LatentConfig
) -> tl.tuple:
    """The piece of each row from column `first`, rotated. It stops at the run's end, or at END."""
    offsets = tl.arange(0, config.padded_run)
    columns = first + offsets
    in_run = (offsets < config.run) & (columns < END)
    inside = rows.present[:, None] & in_run[None, :]
    values = load_columns(new.kv.x, rows, columns, inside)
    if config.rotates:
        UNTURNED: tl.constexpr = config.dim - 2 * tables.pairs
        if first + config.run > UNTURNED:
            among_turning = tl.where(in_run & (columns >= UNTURNED), columns - UNTURNED, 2 * tables.pairs)
            values = rope_whole(values, among_turning, new.turning, rows, tables)
    return values, columns, inside


@triton.jit
def latent_write_kernel(
    q: Move, new: NewRows, slots: Slots, tables: Tables, tokens: tl.tensor, config: LatentConfig
) -> None:
    if config.pdl:
        pdl_wait()
    block = tl.program_id(0)
    if config.has_q:
        if block < q.programs:
            rotate_heads(q, rows_of(q, block, tokens, config), tables)
        block -= q.programs
    if block >= 0:
        rows, run = rows_of(new.kv, block // config.runs, tokens, config), block % config.runs
        slot = load_indices(slots.indices, rows, -1)
        if run < config.kv_runs:
            piece = _load_run(new, rows, tables, run * config.run, new.kv.dim, config)
            store_pieces(new.kv, rows, (piece,), slots, slot, run)
        elif len(new.rope) > 0:
            first = new.kv.dim + (run - config.kv_runs) * config.run
            values, columns, inside = _load_run(new, rows, tables, first, config.dim, config)
            kept, pages, offsets = place_of(slots, slot)
            tl.store(block_pointers(new.rope, pages, 0, offsets, columns - new.kv.dim), values, inside & kept[:, None])
