"""Prefill split over ranks: the queries stay, and the keys and values go round a ring.

Each rank holds a front run and a back run of the sequence, which reads front 0, front 1, …, back 1, back 0. Under a
causal mask, an earlier rank then shows its front keys to all our queries, and a later one all its keys to our back
queries. Either is half a block with no mask, so every rank does the same work at every step.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from octile.distributed._agreement import agreement
from octile.distributed._options import check_options, given
from octile.distributed._transport import Group, Tensors, circulate, place_in
from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import EIGHT_BIT, Quantized
from octile.ops.attention.api import attention
from octile.ops.attention.layouts import lse_shape
from octile.ops.attention.merge import merge_attention
from octile.ops.core.gradients import forward_only
from octile.ops.rows.api import quantize

_EACH_STEP = ("scale", "softcap", "compute", "splits", "out_dtype", "backend")
_LAST_MERGE = ("sinks", "quant", "backend")
_OPTIONS = tuple(dict.fromkeys(("layout", "causal", *_EACH_STEP, *_LAST_MERGE, "return_lse")))
_MOST_PARTS = 8  # each merge rounds the output, and each part that waits for one takes as much memory

_Part = tuple[torch.Tensor, torch.Tensor]  # an output and its LSE


def ring_positions(length: int, *, group: Group = None, device: Any = None) -> torch.Tensor:
    """The positions of this rank's tokens, when `ring_attention` shares out a sequence as evenly as it can.

    Returns:
        int64, `[tokens]`, rising. They select this rank's shard, and are its positions for a `Rotary`.

    >>> tokens = torch.arange(100, 105)
    >>> shard = tokens[ring_positions(5)]  # of two ranks, the first gets 100, 101 and 104, and the second the rest
    """
    checks.check_int("length", length, least=0)
    rank, size = place_in(group)
    *earlier, tokens = (length // size + (index < length % size) for index in range(rank + 1))
    start, end = sum(map(_front, earlier)), length - sum(count - _front(count) for count in earlier)
    runs = (start, start + _front(tokens)), (end - tokens + _front(tokens), end)
    return torch.cat([torch.arange(*run, device=device) for run in runs])


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: Group = None,
    transfer_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """`attention` of this rank's queries over the keys of all ranks. Every rank of the group must call it.

    Args:
        q: `[B, tokens, H, D]`, or `[B, H, tokens, D]` under `layout="bhsd"`. Ranks may hold different numbers of
            tokens, or none. Under `causal` they lie as `ring_positions` deals them: the first half, rounded up,
            follows the first halves of the earlier ranks, and the rest comes before their second halves.
        k: Like q. It may have fewer heads and batch entries and, without `causal`, any number of tokens.
        v: Like k, with a last axis of its own.
        group: By default, all ranks.
        transfer_dtype: int8 or fp8: K and V travel in it, with a scale for each token and head.
        **options: Of `attention`'s: `layout`, `causal`, `scale`, `softcap`, `compute`, `splits`, `out_dtype`,
            `backend`, `sinks`, `quant` and `return_lse`. Any other raises.

    Returns:
        As `attention` does, for this rank's queries.

    >>> q, k, v = torch.randn(3, 1, 100, 8, 64)[:, :, ring_positions(100)]
    >>> ring_attention(q, k, v, causal=True).shape == q.shape
    True
    """
    with agreement(group) as terms:
        check_options("ring_attention", options, _OPTIONS)
        shard = _Shard(q, options.get("layout", "bshd"), options.get("causal", False), options)
        shard.check(k, v)
        # No gradient travels round the ring, so this rank's own part would pass for the whole.
        shard = replace(shard, q=forward_only("ring_attention", q, (k, v)))
        offered = _for_transfer(k, v, transfer_dtype, options.get("backend"))
        shard.rehearse((k, v), offered)
        terms.tokens = k.shape[shard.axis]
        terms.shared = {"layout": shard.layout, "causal": shard.causal, "transfer_dtype": transfer_dtype}
        for name, x in (("k", k), ("v", v)):
            terms.shared[f"{name}'s dtype, and shape without its tokens,"] = x.dtype, shard.resized(x, 0).shape

    def offered_by(source: int) -> Tensors:
        return [shard.resized(x, terms.tokens_by_rank[source]) for x in offered]

    rank, _ = place_in(group)
    parts: list[_Part] = []
    for source, block in circulate((k, v), offered, offered_by, group):
        if len(parts) == _MOST_PARTS:
            parts = [shard.merge(parts, ("backend",))]
        if source == rank or terms.tokens_by_rank[source]:
            parts.append(shard.attend(block, source - rank))
    result = shard.merge(parts, _LAST_MERGE)
    return result if options.get("return_lse") else result[0]


def _front(tokens: int) -> int:
    return (tokens + 1) // 2


def _for_transfer(k: torch.Tensor, v: torch.Tensor, dtype: torch.dtype | None, backend: str | None) -> Tensors:
    """A block: K and V, or the codes and scales of each."""
    if dtype is None:
        return k, v
    checks.check_dtype("transfer_dtype", dtype, EIGHT_BIT)
    operands: list[Any] = [quantize(x, Quant(dtype), backend=backend) for x in (k, v)]
    return [tensor for operand in operands for tensor in (operand.data, operand.scale)]


def _operands(block: Tensors) -> Any:
    return block if len(block) == 2 else (Quantized(block[0], block[1]), Quantized(block[2], block[3]))


@dataclass(frozen=True)
class _Shard:
    """A rank's queries, and what it does with each block."""

    q: torch.Tensor
    layout: str
    causal: bool
    options: dict[str, Any]

    @property
    def axis(self) -> int:
        return self.layout.index("s")

    def check(self, k: torch.Tensor, v: torch.Tensor) -> None:
        for name, x in (("q", self.q), ("k", k), ("v", v)):
            checks.check_type(name, x, torch.Tensor, "a tensor")
            if x.ndim != 4:
                raise ValueError(f"{name} must be batched (4-D), but has shape {list(x.shape)}")
        queries, keys = self.q.shape[self.axis], k.shape[self.axis]
        if self.causal and queries != keys:
            raise ValueError(f"causal needs the same tokens in q and k, but they have {queries} and {keys}")

    def rehearse(self, own: Tensors, offered: Tensors) -> None:
        """Without queries, every kind of step is checked and nothing is launched."""
        idle = _Shard(self.q.narrow(self.axis, 0, 0), self.layout, self.causal, self.options)
        idle.merge([idle.attend(own, 0), idle.attend(offered, 1)], _LAST_MERGE)

    def resized(self, x: torch.Tensor, tokens: int) -> torch.Tensor:
        return x.new_empty((*x.shape[: self.axis], tokens, *x.shape[self.axis + 1 :]), device="meta")

    def attend(self, block: Tensors, ranks_ahead: int) -> _Part:
        options = {"layout": self.layout, **given(self.options, _EACH_STEP)}
        if self.causal and ranks_ahead > 0:
            return self._attend_from_the_back(block, options)
        if self.causal and ranks_ahead < 0:
            block = [x.narrow(self.axis, 0, _front(x.shape[self.axis])) for x in block]
        k, v = _operands(block)
        return attention(self.q, k, v, causal=self.causal if ranks_ahead == 0 else False, return_lse=True, **options)

    def merge(self, parts: list[_Part], names: tuple[str, ...]) -> Any:
        outs, lses = zip(*parts, strict=True)
        return merge_attention(outs, lses, layout=self.layout, **given(self.options, names))

    def _attend_from_the_back(self, block: Tensors, options: dict[str, Any]) -> _Part:
        """The front rows of the output are never written, and their LSE of −inf keeps a merge from reading them."""
        k, v = _operands(block)
        out = self.q.new_empty((*self.q.shape[:-1], v.shape[-1]), dtype=options.get("out_dtype"))
        lse = out.new_full(lse_shape(out, self.layout), -math.inf, dtype=torch.float32)
        front = _front(self.q.shape[self.axis])
        back = (*[slice(None)] * self.axis, slice(front, None))
        q = self.q[back].detach()  # this rank's own part already ties the result to it
        attention(q, k, v, out=out[back], lse_out=lse[..., front:], **options)
        return out, lse
