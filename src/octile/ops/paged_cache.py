"""`octile.PagedCache`. Pickles name this module, so the class stays in it."""

from dataclasses import dataclass
from typing import Any

import torch

from octile.operands import checks, paged_tensors
from octile.operands.devices import moved
from octile.operands.page_layouts import PANEL_BYTES, STATIC, Extents, pages_shape, token_scales_shape
from octile.operands.paged_tensors import PagedTensors
from octile.operands.quantized import EIGHT_BIT
from octile.operands.rotary import Rotary
from octile.ops.cache.api import write
from octile.ops.core.plan_cache import planned

_FASTEST_LAYOUT = "phsd"


@dataclass(frozen=True, eq=False)
class PagedCache(PagedTensors):
    """Keys and values in pages, for `paged_attention`. It wraps the caller's tensors, and copies nothing.

    Slot `page * page_size + offset` holds one token's heads.

    Attributes:
        k: Floats, or 8-bit codes whose real value is `code * scale`. Any strides will do.
        v: Like k, with a head size of its own. It has k's dtype, or both have 8 bits.
        k_layout: `"pshd"` is `[pages, page_size, H, D]`, `"phsd"` is `[pages, H, page_size, D]`, `"phds"` is
            `[pages, H, D, page_size]`, and `"phdsx"` is `[pages, H, D / X, page_size, X]`, where X values fill 16
            bytes.
        v_layout: Likewise.
        k_scale: For 8 bits: a float tensor or, if it is static, also a float.
        v_scale: Likewise.
        scale_layout: `"hs"` is `[H, slots]`, `"sh"` is `[slots, H]`, `"phs"` is `[pages, H, page_size]` and `"psh"` is
            `[pages, page_size, H]`; `write` computes those. `"head"` is static: `[]`, `[H]` or `[H, D]`. By default,
            the only one that the scales' shapes fit.
        hadamard: The pages hold each head times a normalized Walsh-Hadamard matrix, which spreads outliers before they
            are quantized. `write` applies it and `paged_attention` undoes it, so callers see only a smaller error.

    >>> k, v = torch.zeros(2, 100, 16, 8, 64, dtype=torch.int8)
    >>> PagedCache(k, v, k_scale=0.05, v_scale=torch.ones(8)).scale_layout
    'head'
    """

    def to(self, device: Any) -> "PagedCache":
        """The same cache on another device. Tensors that are already there are not copied."""
        return moved(self, device)

    @staticmethod
    def empty(
        pages: int,
        page_size: int,
        heads: int,
        dim: int,
        *,
        dtype: torch.dtype,
        v_dim: int | None = None,
        device: Any = None,
        k_layout: str | None = None,
        v_layout: str | None = None,
        k_scale: torch.Tensor | float | None = None,
        v_scale: torch.Tensor | float | None = None,
        scale_layout: str | None = None,
        hadamard: bool = False,
    ) -> "PagedCache":
        """A cache of zeros, in the fastest layouts unless they are named.

        An 8-bit one that is given no scales gets fp32 scales for each token and head, by default as `"hs"`.

        >>> cache = PagedCache.empty(100, 16, 8, 64, dtype=torch.int8)
        >>> cache.k.numel(), cache.k_scale.shape
        (819200, torch.Size([8, 1600]))
        """
        v_dim = dim if v_dim is None else v_dim
        for name, size in {"pages": pages, "page_size": page_size, "heads": heads, "dim": dim, "v_dim": v_dim}.items():
            checks.check_positive(name, size)
        checks.check_dtype("dtype", dtype, paged_tensors.CACHE_DTYPES)
        extents, v_extents = Extents(pages, page_size, heads, dim), Extents(pages, page_size, heads, v_dim)
        paged_tensors.check_extents("k", extents)
        paged_tensors.check_extents("v", v_extents)
        paged_tensors.check_scale_layout(scale_layout)
        k, k_layout = _zeroed("k", extents, k_layout, dtype, device)
        v, v_layout = _zeroed("v", v_extents, v_layout, dtype, device)
        if dtype in EIGHT_BIT and k_scale is None and v_scale is None and scale_layout != STATIC:
            scale_layout = "hs" if scale_layout is None else scale_layout
            shape = token_scales_shape(extents, scale_layout)
            k_scale, v_scale = k.new_zeros(shape, dtype=torch.float32), v.new_zeros(shape, dtype=torch.float32)
        return PagedCache(
            k,
            v,
            k_layout=k_layout,
            v_layout=v_layout,
            k_scale=k_scale,
            v_scale=v_scale,
            scale_layout=scale_layout,
            hadamard=hadamard,
        )

    @planned
    def write(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        slots: torch.Tensor,
        *,
        rotary: Rotary | None = None,
        q: torch.Tensor | None = None,
        backend: str | None = None,
    ) -> None:
        """Rotate, quantize and store new tokens, in one kernel.

        Args:
            k: `[tokens, H, D]`, a float tensor with any strides. It is not changed.
            v: `[tokens, H, Dv]`, likewise.
            slots: `[tokens]`, int32 or int64: `page * page_size + offset`, or −1 to skip a token.
            rotary: Rotates the keys on their way in.
            q: `[tokens, heads, D]`, which `rotary` rotates in place, skipped tokens included.
            backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

        >>> cache = PagedCache.empty(4, 16, 1, 2, dtype=torch.int8, k_layout="pshd")
        >>> k = torch.tensor([[[254.0, -10.0]]])
        >>> cache.write(k, k, torch.tensor([35]))
        >>> cache.k[2, 3].tolist(), cache.k_scale[:, 35].tolist()
        ([[127, -5]], [2.0])
        """
        write(self, k=k, v=v, slots=slots, rotary=rotary, q=q, backend=backend)


def _zeroed(name: str, extents: Extents, layout: Any, dtype: torch.dtype, device: Any) -> tuple[torch.Tensor, str]:
    layout = _FASTEST_LAYOUT if layout is None else layout
    paged_tensors.check_page_layout(name, layout)
    width = PANEL_BYTES // dtype.itemsize
    if layout == "phdsx" and extents.dim % width:
        raise ValueError(
            f"{name}_layout='phdsx' needs a head size that is a multiple of {width} for {dtype}, not {extents.dim}"
        )
    return torch.zeros(pages_shape(extents, layout, dtype), dtype=dtype, device=device), layout
