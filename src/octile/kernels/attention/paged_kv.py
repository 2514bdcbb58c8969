"""Paged KV: where keys lie in a cache's pages.

A dense tensor is the case with no table, and a page for each batch entry.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import KEY_PAGE, AttentionArgs
from octile.kernels.attention.scheduler import SchedulerParams, Tile, first_seen, sequence_of
from octile.kernels.common.fast_divmod import Divisor, divisor, quotient
from octile.kernels.common.sequences import owner_of
from octile.kernels.common.strided import VECTOR_BYTES, Strided, is_aligned, strided
from octile.kernels.common.types import Constexpr, Int32, Pointer, Stride
from octile.runtime.arguments import Const, Int64


class PageTable(NamedTuple):
    pointer: Pointer  # [sequences, width] int32 or int64
    sequence: Stride
    entry: Stride
    pages: Int32  # in the cache
    page_size: Int32
    by_page_size: Divisor


def table_of(args: AttentionArgs) -> PageTable | tuple[()]:
    if args.pages is None:
        return ()
    pages, _, _, page_size, _ = args.pages.k.shape
    table = args.pages.table
    sequence, entry = map(Int64, table.stride())
    return PageTable(table, sequence, entry, min(pages, 2**31 - 1), page_size, divisor(page_size))


def in_whole_vectors(tensor: torch.Tensor) -> bool:
    return is_aligned(tensor) and tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0


def in_pages(pages: torch.Tensor) -> Strided:
    """Describe a cache's `[pages, heads, panels, page size, width]` K or V, with pages as the batch axis."""
    described = strided(pages[:, :, 0], aligned := is_aligned(pages))
    assert described is not None
    if pages.shape[2] == 1:
        return described
    panel = strided(pages[:, :, :, 0], aligned)
    assert panel is not None
    return described._replace(panel=panel.row, panel_width=Const(pages.shape[4]))


@triton.jit
def pages_of(table: PageTable, tile: Tile, keys: tl.tensor) -> tl.tensor:
    """Load each key's page id. Entries past the tile's last key are never read.

    This is separate from `rows_in` so that a kernel can start the load a step early.
    """
    if len(table) == 0:
        return tile.kv_batch
    else:
        entries = tile.sequence.to(tl.int64) * table.sequence + quotient(keys, table.by_page_size) * table.entry
        return tl.load(table.pointer + entries, keys < tile.key_end, -1)


@triton.jit
def rows_in(table: PageTable, tile: Tile, keys: tl.tensor, pages: tl.tensor) -> tl.tuple:
    """Each key's row in its page, and whether it may be read. A page that is not in the cache may not."""
    if len(table) == 0:
        return tile.k_start + keys, keys < tile.key_end
    else:
        return keys - quotient(keys, table.by_page_size) * table.page_size, (pages >= 0) & (pages < table.pages)


# --- Temporary pages of 128 keys, by which the helper kernels that rewrite K or V number all sequences' keys.
#
# A sequence's pages begin at the first key that it sees, as attention's blocks do, so no block straddles two.

PAGE = tl.constexpr(KEY_PAGE)


class Paging(NamedTuple):
    pages_each: Int32  # for each batch entry, if not packed
    sharing: Int32  # sequences that see the same keys, and so have the same pages
    packed: Constexpr[bool]


def paging_of(args: AttentionArgs) -> tuple[Paging, int]:
    """Return the numbering of a call's temporary pages, and how many there are. Some are spare."""
    batches, _, rows, _ = args.k.shape
    sharing, each = args.q.shape[0] // batches if args.sees_whole_keys else 1, triton.cdiv(rows, KEY_PAGE)
    count = rows // KEY_PAGE + args.sequences if args.packed else args.sequences // sharing * each
    return Paging(each, sharing, Const(args.packed)), count if args.sequences else 0


@triton.jit
def first_page(paging: Paging, sequence: tl.tensor, k_start: tl.tensor) -> tl.tensor:
    return k_start // PAGE + sequence if paging.packed else sequence // paging.sharing * paging.pages_each


@triton.jit
def page_of_program(params: SchedulerParams, paging: Paging) -> tl.tuple:
    """This CTA's sequence, KV head and first key, in a grid of pages × KV heads. A spare page's key is past the end."""
    kv_heads = params.heads // params.heads_per_kv
    page, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if paging.packed:
        sequence = sequence_of(params, owner_of(params.k_spans, params.sequences, page, PAGE))
    else:
        sequence = sequence_of(params, page // paging.pages_each * paging.sharing)
    number = page - first_page(paging, sequence.number, sequence.k_start)
    return sequence, head, tl.where(number < 0, sequence.k_length, first_seen(params, sequence) + number * PAGE)
