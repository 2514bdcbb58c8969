"""FlashAttention-3's three main functions, with its argument order, defaults and results. They share these options:

softmax_scale: By default `D ** -0.5`, or with `qv` `(D + Dv) ** -0.5`.
causal: The diagonal ends at the last key.
qv: Like q, with V's head size. `qv · v` is added to `q · k`.
q_descale, k_descale, v_descale: `[B, Hk]`: the scales of fp8 operands, whose output is bf16.
window_size: `(left, right)`; −1 is unlimited.
attention_chunk: It must be 0.
softcap: 0 or less is off.
num_splits: `attention`'s `splits`; 0 or less chooses.
pack_gqa, sm_margin, scheduler_metadata: They only tune FlashAttention-3's kernels, and are ignored.
"""

from typing import Any, NamedTuple

import torch

from octile import LatentCache, PagedCache, Sequences, attention, paged_attention
from octile.compat import _flash_cache
from octile.compat._flash_calls import Window, check_axes, check_indices, score_options, sequences
from octile.compat._flash_descales import Descales, is_fp8, unscaled
from octile.compat._scalars import flag, integer
from octile.operands.checks import check_shape, check_type

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[B, Sq, H, D]`, and k and v are `[B, Sk, Hk, D]`. `return_attn_probs` adds the LSE, `[B, H, Sq]`.

    >>> flash_attn_func(*torch.randn(3, 2, 100, 8, 64), None, True).shape
    torch.Size([2, 100, 8, 64])
    """
    check_axes("q", q, "B", "Sq", "H", "D")
    check_axes("k", k, "B", "Sk", "Hk", "D")
    options = _Options(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits).keywords()
    return _attend(q, k, v, qv, Descales(q_descale, k_descale, v_descale), deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[Tq, H, D]`, and k and v are `[Tk, Hk, D]`. `return_attn_probs` adds the LSE, `[H, Tq]`.

    Each `cu_seqlens` holds B + 1 cumulative positions. Each `seqused`, `[B]`, cuts its sequences short.

    >>> starts = torch.tensor([0, 9, 30], dtype=torch.int32)
    >>> flash_attn_varlen_func(*torch.randn(3, 30, 8, 64), starts, starts, 21, 21).shape
    torch.Size([30, 8, 64])
    """
    check_axes("q", q, "Tq", "H", "D")
    check_axes("k", k, "Tk", "Hk", "D")
    options = _Options(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits).keywords()
    options["q_seqs"] = _used("_q", cu_seqlens_q, max_seqlen_q, seqused_q)
    options["k_seqs"] = _used("_k", cu_seqlens_k, max_seqlen_k, seqused_k)
    return _attend(q, k, v, qv, Descales(q_descale, k_descale, v_descale), deterministic, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """flash-attn 2's function of this name, whose `block_table` is `page_table` here. It has no gradient.

    With `cu_seqlens_q`, q is packed: `[Tq, H, D]`. With `qv`, the caches have one head. Those two, and fp8, are for
    calls that append no `k` and `v`.

    >>> k_cache, v_cache = torch.randn(2, 6, 16, 2, 64)
    >>> pages = {"page_table": torch.tensor([[5, 0], [2, 3]]), "cache_seqlens": torch.tensor([20, 9])}
    >>> starts = torch.tensor([0, 4, 5])
    >>> flash_attn_with_kvcache(torch.randn(5, 8, 64), k_cache, v_cache, **pages, cu_seqlens_q=starts).shape
    torch.Size([5, 8, 64])
    """
    options = _Options(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits).keywords()
    if any(x is not None for x in (k, v, rotary_cos, rotary_sin)):
        extras = {"qv": qv, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k_new": cu_seqlens_k_new}
        _check_append(extras | {"rotary_seqlens": rotary_seqlens, "an fp8 cache": is_fp8(k_cache) or None})
        places = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
        scores = softmax_scale, causal, window_size, softcap
        others = rotary_interleaved, None, options["splits"] or 0, return_softmax_lse
        return _flash_cache.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *places, *scores, *others
        )

    check_axes("q", q, *(("B", "Sq") if cu_seqlens_q is None else ("Tq",)), "H", "D")
    if cu_seqlens_q is not None:
        options["q_seqs"] = sequences("_q", cu_seqlens_q, max_seqlen_q)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    cache = _flash_cache.Cache(batch, k_cache, v_cache, cache_batch_idx, page_table, "page_table")
    used = cache.used(cache_seqlens, 0)
    padding = cache.padding(cache_leftpad, used)
    k_pages, v_pages, table = cache.as_pages(padding)
    scales = Descales(q_descale, k_descale, v_descale).by_row(q, k_cache, cu_seqlens_q)
    pages: PagedCache | LatentCache
    if qv is not None:
        q, pages = torch.cat((_checked_qv(qv, q, v_cache), q), -1), _as_latent(k_pages, v_pages)
    else:
        unit = 1.0 if is_fp8(k_cache) else None
        pages = PagedCache(k_pages, v_pages, k_scale=unit, v_scale=unit)
    lengths, return_lse = used if padding is None else used - padding, flag("return_softmax_lse", return_softmax_lse)
    return scales.results(paged_attention(scales.queries(q), pages, table, lengths, return_lse=return_lse, **options))


class _Options(NamedTuple):
    softmax_scale: float | None
    causal: bool
    window_size: Window
    attention_chunk: int
    softcap: float
    num_splits: int

    def keywords(self) -> dict[str, Any]:
        if chunk := integer("attention_chunk", self.attention_chunk):
            raise ValueError(f"attention_chunk is {chunk}, but must be 0; make each chunk a sequence of its own")
        splits = integer("num_splits", self.num_splits) or 0
        options = score_options(self.softmax_scale, self.causal, self.window_size, self.softcap, None)
        return options | {"splits": splits if splits > 0 else None}


def _used(suffix: str, starts: torch.Tensor, longest: Any, lengths: torch.Tensor | None) -> Sequences:
    if lengths is not None:
        check_indices(f"seqused{suffix}", lengths, "B")
    return Sequences(starts, lengths, sequences(suffix, starts, longest).max_length)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    qv: torch.Tensor | None,
    descales: Descales,
    deterministic: bool,
    return_attn_probs: bool,
    options: dict[str, Any],
) -> Any:
    scales = descales.by_row(q, k, options["q_seqs"].starts if "q_seqs" in options else None)
    if qv is not None:
        q, k = torch.cat((q, _checked_qv(qv, q, v)), -1), torch.cat((k, v), -1)
    flags = {"deterministic": flag("deterministic", deterministic)}
    flags["return_lse"] = flag("return_attn_probs", return_attn_probs)
    return scales.results(attention(scales.queries(q), unscaled(k), unscaled(v), **flags, **options))


def _checked_qv(qv: torch.Tensor, q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    check_type("qv", qv, torch.Tensor, "a tensor")
    check_type("v", v, torch.Tensor, "a tensor")
    check_shape("qv", qv, (*q.shape[:-1], v.shape[-1]))
    if is_fp8(q) or qv.dtype != q.dtype:
        raise TypeError(f"qv is {qv.dtype} and q is {q.dtype}, but they must have one dtype, which is not fp8")
    return qv


def _as_latent(k: torch.Tensor, v: torch.Tensor) -> LatentCache:
    """Each key is its value, continued by its row of `k`."""
    if k.shape[2] != 1:
        raise ValueError(f"qv needs a cache with one head, but k_cache has {k.shape[2]}")
    return LatentCache(v[:, :, 0], v_dim=v.shape[3], rope=k[:, :, 0])


def _check_append(extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if value is not None:
            raise ValueError(f"{name} conflicts with appending k and v; store them with octile.PagedCache.write first")
