"""Kinds of paged cache, laid out by hand in poisoned memory.

On a GPU each `Store` is another compilation for each set of features, while page sizes and lengths are free.
"""

from typing import NamedTuple

import pytest
import torch

import octile
from support.attention import batched_qkv
from support.eight_bit import INT8, quantized_like
from support.guards import Guarded, bits
from support.machine import DEVICE, rounded_rightly_here
from support.quant_oracle import E4M3, E5M2
from support.tensors import randn

# The axes of each layout, among those of [pages, page size, heads, panels, a panel's values].
AXES = {"pshd": (0, 1, 2, 3), "phsd": (0, 2, 1, 3), "phds": (0, 2, 3, 1), "phdsx": (0, 2, 3, 1, 4)}


def laid_out(rows, layout, page_size):
    """A view of `[slots, heads, dim]` with the layout's axes."""
    pages = rows.unflatten(0, (-1, page_size))
    return (pages.unflatten(-1, (-1, 16 // rows.itemsize)) if layout == "phdsx" else pages).permute(AXES[layout])


def slot_rows(tensor, layout):
    """The reverse, as a copy."""
    pages = bits(tensor).movedim(tuple(range(tensor.ndim)), AXES[layout])
    return pages.flatten(3).flatten(0, 1).view(tensor.dtype)


class Store(NamedTuple):
    dtype: torch.dtype = torch.half
    layouts: tuple[str, str] = ("pshd", "pshd")
    scales: str | None = None  # a `scale_layout` by token, or static by "tensor", "head" or "channel"
    dims: tuple[int, int] = (64, 64)
    q_dtype: torch.dtype = torch.half  # over 8 bits
    hadamard: bool = False

    @property
    def by_token(self):
        return self.scales in ("hs", "sh", "phs", "psh")

    @property
    def float_dtype(self):
        return rounded_rightly_here(self.q_dtype if self.scales else self.dtype)

    @property
    def stored_dtype(self):
        return self.dtype if self.scales else self.float_dtype

    def runs_on(self, backend):
        if backend != "hopper":
            return True
        return self.dtype.itemsize <= 2 and max(self.dims) <= 256 and not any(dim % 8 for dim in self.dims)

    def skip_if_unsupported(self, backend):
        if not self.runs_on(backend):
            pytest.skip("the Hopper kernels take 8 or 16 bits, and heads that are multiples of 8 up to 256")

    def random_q(self, *rows, heads=4):
        return randn(*rows, heads, self.dims[0], dtype=self.float_dtype)

    def random_kv(self, batch, keys, kv_heads=2):
        """Dense operands, `[batch, keys, heads, dim]`."""
        sizes = {"batch": batch, "heads": kv_heads, "dim": self.dims[0], "v_dim": self.dims[1]}
        _, *kv = batched_qkv(0, keys, **sizes, dtype=self.float_dtype)
        return [
            quantized_like(x, self.dtype, "token" if self.by_token else self.scales) if self.scales else x for x in kv
        ]

    def static_scale(self, operand):
        return operand.scale.view({"tensor": (), "head": (-1,), "channel": operand.shape[-2:]}[self.scales])

    def wrap(self, k, v, k_scale=None, v_scale=None):
        scale_layout = self.scales and (self.scales if self.by_token else "head")
        scales = {"k_scale": k_scale, "v_scale": v_scale, "scale_layout": scale_layout, "hadamard": self.hadamard}
        return octile.PagedCache(k, v, k_layout=self.layouts[0], v_layout=self.layouts[1], **scales)

    def by_slot(self, scale):
        """Token scales as `[slots, heads]`. It may be a copy."""
        return self.heads_last(scale).flatten(0, -2)

    def heads_last(self, scale):
        return scale.movedim(self.scales.index("h"), -1)

    def guarded_scales(self, pages, page_size, heads):
        """Those stored by page have a gap after each page, so that no one stride leads from slot to slot."""
        if "p" not in self.scales:
            slots = pages * page_size
            return Guarded((heads, slots) if self.scales == "hs" else (slots, heads), torch.float32)
        page = (heads, page_size) if self.scales == "phs" else (page_size, heads)
        return Guarded((pages, 2, *page), torch.float32, lambda both: both[:, 0])

    def poisoned(self, pages, page_size, heads, static_scales=()):
        """A cache that holds NaN, and the `Guarded` of each of its tensors."""
        slots = pages * page_size
        rows = (torch.empty(slots, heads, dim, dtype=self.stored_dtype, device="meta") for dim in self.dims)
        views = (laid_out(x, layout, page_size) for x, layout in zip(rows, self.layouts, strict=True))
        parts = [Guarded(view.shape, view.dtype) for view in views]
        if self.by_token:
            parts += [self.guarded_scales(pages, page_size, heads) for _ in "kv"]
        return self.wrap(*(part.tensor for part in parts), *static_scales), parts

    def random_static_scales(self, heads):
        return [self.static_scale(x) for x in self.random_kv(1, 1, heads)] if self.scales and not self.by_token else []


def shuffled(count):
    return torch.randperm(count).to(DEVICE)


FP16 = Store()
INT8_BY_TOKEN = Store(INT8, ("phsd", "phds"), "hs", (128, 128), torch.bfloat16)
E4M3_BY_TOKEN = Store(E4M3, ("pshd", "pshd"), "sh", (128, 128))
INT8_HADAMARD = Store(INT8, ("phsd", "phsd"), "hs", (128, 128), torch.bfloat16, hadamard=True)
STORES = {
    "fp16": FP16,
    "bf16 phsd": Store(torch.bfloat16, ("phsd", "phsd"), dims=(128, 128)),
    "fp16 phdsx phds": Store(layouts=("phdsx", "phds")),
    "bf16 phds phdsx": Store(torch.bfloat16, ("phds", "phdsx"), dims=(96, 64)),
    "fp32": Store(torch.float32, ("phdsx", "phsd"), dims=(32, 32)),
    "int8 by token": INT8_BY_TOKEN,
    "e4m3 by token": E4M3_BY_TOKEN,
    "int8 by token in phs": INT8_BY_TOKEN._replace(scales="phs"),
    "e4m3 by token in psh": E4M3_BY_TOKEN._replace(scales="psh"),
    "int8 with hadamard": INT8_HADAMARD,
    "e4m3 by tensor": Store(E4M3, ("phdsx", "phds"), "tensor"),
    "int8 by head": Store(INT8, ("phds", "pshd"), "head"),
    "e5m2 by channel": Store(E5M2, ("phsd", "phdsx"), "channel", q_dtype=torch.bfloat16),
}

each_store = pytest.mark.parametrize("store", STORES.values(), ids=STORES)
both_widths = pytest.mark.parametrize("store", [FP16, INT8_BY_TOKEN], ids=["fp16", "int8"])
