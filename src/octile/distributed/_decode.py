"""Decode over keys that are sharded by sequence: each rank attends to its own, and all merge the results."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from octile.distributed._agreement import Terms, agreement
from octile.distributed._options import check_options, given
from octile.distributed._transport import Group, gather, wire_device
from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.attention.api import paged_attention
from octile.ops.attention.merge import merge_attention
from octile.ops.core.gradients import forward_only
from octile.ops.paged_cache import PagedCache

_EACH_RANK = ("layout", "causal", "scale", "softcap", "splits", "out_dtype", "backend")
_MERGE = ("layout", "sinks", "quant", "backend")
_OPTIONS = tuple(dict.fromkeys((*_EACH_RANK, *_MERGE, "return_lse")))


def sharded_decode(
    q: torch.Tensor | Quantized,
    cache: PagedCache,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    group: Group = None,
    **options: Any,
) -> Any:
    """`paged_attention` of the same queries over the caches of all ranks. Every rank of the group must call it.

    Args:
        q: `[B, Sq, H, D]`, or `[B, H, Sq, D]` under `layout="bhsd"`. It is the same on every rank.
        cache: This rank's keys and values. Each key lies on one rank, and any will do.
        page_table: `[B, width]`, into this rank's cache.
        lengths: `[B]`: how many of each sequence's keys this rank holds, which may be none.
        group: By default, all ranks.
        **options: Of `attention`'s: `layout`, `scale`, `softcap`, `splits`, `out_dtype`, `backend`, `sinks`, `quant`
            and `return_lse`; and `causal` if Sq is 1, where it hides nothing. Any other raises.

    Returns:
        As `attention` does, with the same bits on every rank.

    >>> cache = PagedCache.empty(10, 16, 2, 64, dtype=torch.float32)
    >>> sharded_decode(torch.randn(1, 1, 8, 64), cache, torch.tensor([[7, 2]]), torch.tensor([20])).shape
    torch.Size([1, 1, 8, 64])
    """
    checks.check_type("q", q, (torch.Tensor, Quantized), "a tensor or an octile.Quantized")
    with _agreement_if_checking(q.device, group):
        check_options("sharded_decode", options, _OPTIONS)
        if q.ndim != 4:
            raise ValueError(f"q must be batched (4-D), but has shape {list(q.shape)}; merge_ranks takes packed parts")
        if options.get("causal") and (queries := q.shape[options.get("layout", "bshd").index("s")]) > 1:
            raise ValueError(
                f"causal needs the keys' positions with {queries} queries to a sequence; "
                "mask each rank's paged_attention as its keys require, and call merge_ranks"
            )
        out, lse = paged_attention(q, cache, page_table, lengths, return_lse=True, **given(options, _EACH_RANK))
    result = merge_ranks(out, lse, group=group, **given(options, _MERGE))
    return result if options.get("return_lse") else result[0]


def merge_ranks(
    out: torch.Tensor,
    lse: torch.Tensor,
    *,
    group: Group = None,
    layout: str = "bshd",
    sinks: torch.Tensor | None = None,
    quant: Quant | None = None,
    backend: str | None = None,
) -> Any:
    """`merge_attention` with one part from each rank, after one all-gather. Every rank of the group must call it.

    Args:
        out: The output of the same queries on every rank, over this rank's keys: 4-D or packed.
        lse: Its log-sum-exp.
        group: By default, all ranks.
        layout, sinks, quant, backend: As for `merge_attention`.

    Returns:
        `(output, lse)`, with the same bits on every rank.

    >>> from octile import attention
    >>> q, (k, v) = torch.ones(1, 1, 8, 64), torch.randn(2, 1, 500, 8, 64)
    >>> merge_ranks(*attention(q, k, v, return_lse=True))[0].shape
    torch.Size([1, 1, 8, 64])
    """
    checks.check_type("out", out, torch.Tensor, "a tensor")
    options: dict[str, Any] = {"layout": layout, "sinks": sinks, "quant": quant, "backend": backend}
    with _agreement_if_checking(out.device, group) as terms:
        checks.check_type("lse", lse, torch.Tensor, "a tensor")
        terms.shared = {"out's dtype": out.dtype, "out's shape": list(out.shape), "layout": layout}
        terms.shared |= {"lse's dtype": lse.dtype, "lse's shape": list(lse.shape)}
    own = out, forward_only("merge_ranks", lse, (out,))  # no gradient comes back from the other ranks
    outs, lses = zip(*gather(own, group), strict=True)
    with _agreement_if_checking(out.device, group):
        return merge_attention(outs, lses, **options)


def _agreement_if_checking(device: torch.device, group: Group) -> AbstractContextManager[Terms]:
    """Under NCCL an agreement would make each step wait for the GPU, so like the check of an index it is opt-in."""
    return agreement(group, needed=checks.checks_values(wire_device(device, group)))
