"""Where keys lie: in the rows of a batch entry, or in the pages of a cache, which then stand for entries."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.tiles import Tile
from octile.kernels.parts.division import divisor, quotient
from octile.kernels.parts.strided import VECTOR_BYTES, Strided, is_aligned, strided
from octile.runtime.arguments import Const, Int64


class PageTable(NamedTuple):
    pointer: Any
    sequence: Any  # its strides
    entry: Any
    pages: Any  # in the cache
    page_size: Any
    by_page_size: Any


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
    """A cache's K or V, `[pages, heads, panels, page size, width]`."""
    described = strided(pages[:, :, 0], aligned := is_aligned(pages))
    assert described is not None
    if pages.shape[2] == 1:
        return described
    panel = strided(pages[:, :, :, 0], aligned)
    assert panel is not None
    return described._replace(panel=panel.row, panel_width=Const(pages.shape[4]))


@triton.jit
def pages_of(table: PageTable, tile: Tile, keys: tl.tensor) -> tl.tensor:
    """The load alone, so that a kernel can start it a step early. Entries past the tile's last key are never read."""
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
