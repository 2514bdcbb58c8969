"""`octile.paged_attention`: attention on keys and values that lie in a `PagedCache`."""

from typing import Any, Literal, overload

import torch

from octile.operands.checks import check_type
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.ops.attend import attend
from octile.ops.attention import with_defaults
from octile.ops.attention_operands import operand_of
from octile.ops.layouts import check_layout, check_rank
from octile.ops.paged_arguments import PagedArguments
from octile.ops.paged_cache import PagedCache, operands_of
from octile.ops.replay import replayed

_Tensor = torch.Tensor
_Operand = torch.Tensor | Quantized


@overload
def paged_attention(
    q: _Operand,
    cache: PagedCache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: None = ...,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> _Tensor: ...
@overload
def paged_attention(
    q: _Operand,
    cache: PagedCache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: None = ...,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[_Tensor, _Tensor]: ...
@overload
def paged_attention(
    q: _Operand,
    cache: PagedCache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: Quant,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Quantized: ...
@overload
def paged_attention(
    q: _Operand,
    cache: PagedCache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: Quant,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Quantized, _Tensor]: ...
@replayed
def paged_attention(
    q: torch.Tensor | Quantized,
    cache: PagedCache,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    layout: str = "bshd",
    q_seqs: Sequences | None = None,
    **options: Any,
) -> torch.Tensor | Quantized | tuple[torch.Tensor | Quantized, torch.Tensor]:
    """Attention over a paged cache, for decode, chunked prefill, or a batch that mixes them.

    Key t of sequence b is at offset `t % page_size` of page `page_table[b, t // page_size]`.

    Args:
        q: `[B, Sq, H, D]`, `[B, H, Sq, D]` under `layout="bhsd"`, or packed `[tokens, H, D]`. Over a cache of floats
            it has the cache's dtype. Over one of 8 bits it is any float, or a `Quantized` of `cache.k`'s dtype.
        cache: Its heads divide q's.
        page_table: `[B, width]`, int32 or int64. Entries past a sequence's length, and those wholly before the window
            of its first query, may hold anything.
        lengths: `[B]`, int32 or int64: each sequence's keys, the newest included.
        layout: The axis order of a 4-D q, and of the output.
        q_seqs: Where each sequence's queries lie. A packed q needs it.
        **options: Those of `attention`, other than `k_seqs` and `compute`. A bias's columns are the positions t.

    Returns:
        As `attention` does.

    >>> cache = PagedCache.empty(10, 16, 2, 64, dtype=torch.float32)
    >>> page_table, lengths = torch.tensor([[7, 2], [4, -1]]), torch.tensor([20, 5])
    >>> paged_attention(torch.randn(2, 1, 8, 64), cache, page_table, lengths, causal=True).shape
    torch.Size([2, 1, 8, 64])
    """
    options = with_defaults("paged_attention", "q_seqs, layout", options)
    if options["compute"] is not None:
        raise ValueError(f"compute={options['compute']} is not for paged_attention; use a cache of 8 bits instead")
    queries = operand_of("q", q)
    check_rank("q", queries.data)
    check_layout(layout)
    check_type("cache", cache, PagedCache, "an octile.PagedCache")
    check_type("page_table", page_table, torch.Tensor, "a tensor")
    check_type("lengths", lengths, torch.Tensor, "a tensor")
    paged = PagedArguments(page_table, cache.k_layout, cache.v_layout, cache.scale_layout)
    k_seqs = Sequences(lengths=lengths)
    return attend(queries, *operands_of(cache), layout=layout, q_seqs=q_seqs, k_seqs=k_seqs, paged=paged, **options)
