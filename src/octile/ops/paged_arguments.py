"""A page table and a cache's layouts as torch operators take them, and their way from there to a back end.

The cache's tensors cross as attention's k, v and their scales, and the lengths as those of its `k_seqs`.
"""

from typing import NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import MAX_ROWS, AttentionCall, Pages
from octile.operands.page_layouts import STATIC, as_panels, as_token_scales, extents_of
from octile.operands.sequences import spans

PAGED_SCHEMA = "Tensor? page_table=None, str? k_layout=None, str? v_layout=None, str? scale_layout=None"
NOT_PAGED = (None, None, None, None)


class PagedArguments(NamedTuple):
    """The arguments of `PAGED_SCHEMA`, when there is a table."""

    table: torch.Tensor
    k_layout: str
    v_layout: str
    scale_layout: str | None = None

    def check(self, q: torch.Tensor, k: torch.Tensor, lengths: torch.Tensor | None, sequences: int) -> None:
        """Check all that needs no values. q is `[batch, heads, rows, dim]`; the cache has checked itself."""
        assert lengths is not None
        checks.check_dtype("lengths", lengths.dtype, checks.INDICES)
        checks.check_shape("lengths", lengths, (sequences,))
        checks.check_dtype("page_table", self.table.dtype, checks.INDICES)
        if self.table.ndim != 2 or self.table.shape[0] != sequences:
            raise ValueError(
                f"page_table must have shape [{sequences}, width], a row for each sequence, "
                f"not {list(self.table.shape)}"
            )
        _, page_size, heads, dim = extents_of(k, self.k_layout)
        if self.table.shape[1] * page_size > MAX_ROWS:
            raise ValueError(
                f"page_table has {self.table.shape[1]} columns for pages of {page_size}, "
                f"but may span at most {MAX_ROWS} keys"
            )
        if dim != q.shape[3]:
            raise ValueError(f"cache.k's head size is {dim} but q's is {q.shape[3]}; they must be equal")
        if q.shape[1] % heads:
            raise ValueError(f"the cache has {heads} heads, which must divide q's {q.shape[1]}")

    def pages(
        self, k: torch.Tensor, v: torch.Tensor, k_scale: torch.Tensor | None, v_scale: torch.Tensor | None
    ) -> Pages:
        k, v = as_panels(k, self.k_layout), as_panels(v, self.v_layout)
        if self.scale_layout is None or self.scale_layout == STATIC or k_scale is None or v_scale is None:
            return Pages(self.table, k, v)
        scales = as_token_scales(k_scale, self.scale_layout, k), as_token_scales(v_scale, self.scale_layout, v)
        return Pages(self.table, k, v, *scales)


def stand_in(panels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """What `Pages` puts in the place of k or v: one element, in the shape of all the keys that a table can name."""
    _, heads, count, page_size, width = panels.shape
    return panels.as_strided((1, heads, table.shape[1] * page_size, count * width), (0, 0, 0, 0))


def check_page_values(call: AttentionCall, pages: Pages) -> None:
    """Check the lengths, and the ids of the pages that are read. This waits for the device."""
    count, _, _, page_size, _ = pages.k.shape
    table, most = pages.table.cpu(), call.k.shape[2]
    q_spans = spans(call.q_seqs, call.sequences, call.q.shape[2], call.packed)
    k_spans = spans(call.k_seqs, call.sequences, most, False)
    for index, ((_, queries, _), (_, keys, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if not 0 <= keys <= most:
            raise ValueError(
                f"lengths[{index}] is {keys}, but must be from 0 to {most}: "
                f"page_table has {table.shape[1]} columns, for pages of {page_size}"
            )
        first = 0 if call.left is None or not call.bottom_right else max(keys - queries - call.left, 0)
        if queries <= call.skip_short:
            continue
        ids = table[index, first // page_size : -(-keys // page_size)].long()
        if bad := ((ids < 0) | (ids >= count)).nonzero().flatten().tolist():
            raise ValueError(
                f"page_table[{index}, {first // page_size + bad[0]}] is {int(ids[bad[0]])}, but must be from 0 to "
                f"{count - 1}: the cache has {count} pages, and sequence {index} has {keys} keys"
            )
