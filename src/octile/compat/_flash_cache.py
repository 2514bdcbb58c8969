"""`flash_attn_with_kvcache`. A cache with no block table is a paged one too: each batch entry is one long page."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from octile import PagedCache, Rotary, Sequences, attention, paged_attention, rotate
from octile.compat._flash_calls import Window, check_axes, check_indices, score_options
from octile.compat._scalars import flag, integer
from octile.operands import checks
from octile.ops.core.gradients import forward_only


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to a cache in place, and attend to all of it.

    Args:
        q: `[B, Sq, H, D]`. It is not changed.
        k_cache: `[entries, capacity, Hk, D]` or, with a `block_table`, `[blocks, block_size, Hk, D]`.
        v_cache: Likewise.
        k: `[B, new, Hk, D]`, stored from position `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `[positions, r / 2]`. It rotates k at its positions, and q from `cache_seqlens` on. With neither
            `causal` nor a window, every query is at `cache_seqlens` itself.
        rotary_sin: Likewise.
        cache_seqlens: An int or `[B]`: the positions in use before k, left padding included. By default, all.
        cache_batch_idx: `[B]`: each sequence's entry in the cache.
        cache_leftpad: `[B]`: the position of each sequence's first key.
        block_table: `[B, width]`: each sequence's blocks.
        num_splits: `attention`'s `splits`; 0 chooses.

    Returns:
        The output, like q, or `(output, lse)` with an LSE of `[B, H, Sq]`.

    >>> k_cache, v_cache = torch.zeros(2, 3, 100, 8, 64)
    >>> q, k, v = torch.randn(3, 3, 1, 8, 64)
    >>> out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=40)
    >>> torch.equal(k_cache[:, 40:41], k)
    True
    """
    check_axes("q", q, "B", "Sq", "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    interleaved = flag("rotary_interleaved", rotary_interleaved)
    return_lse = flag("return_softmax_lse", return_softmax_lse)
    splits = integer("num_splits", num_splits)
    checks.check_int("num_splits", splits, least=0)
    cache = Cache(q.shape[0], k_cache, v_cache, cache_batch_idx, block_table)
    pages = PagedCache(k_cache, v_cache)
    _check_companions(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens)
    for name, tensor in (("k", k), ("v", v)):
        if tensor is not None:
            check_axes(name, tensor, "B", "new", "Hk", "D")
            checks.check_shape(name, tensor, (q.shape[0], (tensor if k is None else k).shape[1], *tensor.shape[2:]))
    new = 0 if k is None else k.shape[1]
    used = cache.used(cache_seqlens, new)
    padding = cache.padding(cache_leftpad, used)

    if k is not None and v is not None:
        positions, rotary = _run_from(used, new), None
        if rotary_cos is not None and rotary_sin is not None:
            rotary_at = partial(Rotary, rotary_cos, rotary_sin, interleaved=interleaved)
            in_order = options["causal"] or max(options["window"]) >= 0
            q_positions = _run_from(used, q.shape[1]) if in_order else used[:, None].expand(q.shape[:2])
            q = rotate(q.flatten(0, 1), rotary_at(q_positions.flatten())).view(q.shape)
            rotary = rotary_at(positions.flatten())
        pages.write(k.flatten(0, 1), v.flatten(0, 1), cache.slots(positions).flatten(), rotary=rotary)
        used = used + new
    q = forward_only("flash_attn_with_kvcache", q, (k, v, k_cache, v_cache))  # a cache forgets where its keys came from
    return cache.reader(q, padding, used)(**options, splits=splits or None, return_lse=return_lse)


_NEEDS = {"k": ("v", "cache_seqlens"), "v": ("k",), "rotary_cos": ("rotary_sin", "k"), "rotary_sin": ("rotary_cos",)}


def _check_companions(**given: Any) -> None:
    for name, needed in _NEEDS.items():
        for other in needed:
            if given[name] is not None and given[other] is None:
                raise ValueError(f"{name} needs {other}, which is None")


def _run_from(first: torch.Tensor, count: int) -> torch.Tensor:
    """`[B, count]` consecutive positions."""
    return first[:, None] if count == 1 else first[:, None] + torch.arange(count, device=first.device)


class Cache:
    """Where each sequence's positions lie."""

    def __init__(
        self, batch: int, k: torch.Tensor, v: torch.Tensor, entries: Any, blocks: Any, table: str = "block_table"
    ) -> None:
        """`table` is the caller's name for `blocks`."""
        check_axes("k_cache", k, "entries", "capacity", "Hk", "D")
        check_axes("v_cache", v, "entries", "capacity", "Hk", "D")
        if entries is not None and blocks is not None:
            raise ValueError(f"cache_batch_idx conflicts with {table}; pass {table}[cache_batch_idx] instead")
        self.batch, self.k, self.v, self.page_size = batch, k, v, k.shape[1]
        self.table: torch.Tensor | None = blocks
        if entries is not None:
            self.table = self.per_sequence("cache_batch_idx", entries, k.shape[0] - 1, "k_cache's last entry")[:, None]
        elif blocks is not None:
            check_indices(table, blocks, "B", "width")
            checks.check_shape(table, blocks, (batch, blocks.shape[1]))
        elif k.shape[0] < batch:
            raise ValueError(f"k_cache has {k.shape[0]} entries but q has {batch}; share them with cache_batch_idx")
        self.capacity = self.page_size * (1 if self.table is None else self.table.shape[1])

    def used(self, cache_seqlens: Any, new: int) -> torch.Tensor:
        """How many positions each sequence has, with room for the new keys after them."""
        name, positions = "cache_seqlens", self.capacity if cache_seqlens is None else cache_seqlens
        most, why = self.capacity - new, "the cache's capacity, less the new keys"
        if isinstance(positions, torch.Tensor):
            return self.per_sequence(name, positions if positions.ndim else positions.expand(self.batch), most, why)
        positions = integer(name, positions)
        if not 0 <= positions <= most:
            raise ValueError(f"{name} is {positions}, but must be from 0 to {most}: {why}")
        return self.k.new_full((self.batch,), positions, dtype=torch.int32)

    def padding(self, cache_leftpad: torch.Tensor | None, used: torch.Tensor) -> torch.Tensor | None:
        if cache_leftpad is None:
            return None
        return self.per_sequence("cache_leftpad", cache_leftpad, used, "cache_seqlens")

    def per_sequence(self, name: str, values: torch.Tensor, most: int | torch.Tensor, why: str) -> torch.Tensor:
        check_indices(name, values, "B")
        checks.check_shape(name, values, (self.batch,))
        checks.check_same_device({"k_cache": self.k, name: values})
        readable = not torch.compiler.is_compiling() and checks.checks_values(values.device)
        if readable and ((values < 0) | (values > most)).any():
            limit = most.tolist() if isinstance(most, torch.Tensor) else most
            raise ValueError(f"{name} is {values.tolist()}, but each must be from 0 to {limit}: {why}")
        return values

    def slots(self, positions: torch.Tensor) -> torch.Tensor:
        """Of `[B, n]` positions. One outside the cache gets −1, and not a slot of some other sequence."""
        inside = positions.long().clamp(0, self.capacity - 1)
        if self.table is None:
            pages = torch.arange(self.batch, device=positions.device)[:, None]
        else:
            pages = self.table.gather(1, inside // self.page_size)
        return torch.where(inside == positions, torch.add(inside % self.page_size, pages, alpha=self.page_size), -1)

    def reader(self, q: torch.Tensor, padding: torch.Tensor | None, used: torch.Tensor) -> Callable[..., Any]:
        """Attention to the positions from `padding` up to `used`, waiting for its options."""
        lengths = used if padding is None else used - padding
        if self.table is None:
            return partial(attention, q, self.k[: self.batch], self.v[: self.batch], k_seqs=Sequences(padding, lengths))
        k, v, table = self.as_pages(padding)
        return partial(paged_attention, q, PagedCache(k, v), table, lengths)

    def as_pages(self, padding: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """K's pages, V's pages, and the table of each sequence's positions from `padding` on."""
        if padding is not None:  # a paged sequence starts with a page, and pages of one token let it start anywhere
            slots = self.slots(_run_from(padding, self.capacity))
            return self.k.flatten(0, 1)[:, None], self.v.flatten(0, 1)[:, None], slots
        table = torch.arange(self.batch, device=self.k.device)[:, None] if self.table is None else self.table
        return self.k, self.v, table
