"""Fill a latent cache by hand, call attention on it, and hold the result against the oracle on dense keys.

Every slot and scale that no sequence uses holds NaN, as does every row that `indices` does not name.
"""

from typing import NamedTuple

import pytest
import torch

import octile
from support.eight_bit import INT8
from support.eight_bit_oracle import DEQUANTIZED, largest_logit
from support.guards import POISON, Guarded, bits
from support.machine import DEVICE, HAS_GPU, rounded_rightly_here
from support.paged import Filled, dealt_pages
from support.quant_oracle import E4M3, E5M2, LARGEST_CODE
from support.tensors import indices, randn


class Format(NamedTuple):
    dtype: torch.dtype = torch.half
    dim: int = 576
    v_dim: int = 512
    rope: int = 0  # the last values of a row, which lie in `rope`
    scales: int | str | None = None  # how many a row has, or a static "number" or "tensor"
    q_dtype: torch.dtype = torch.half  # over 8 bits; also that of `rope`
    fused: bool = False  # codes, scales and `rope` are views of one row of bytes

    hadamard = False

    @property
    def float_dtype(self):
        return rounded_rightly_here(self.q_dtype if self.scales else self.dtype)

    @property
    def width(self):
        return self.dim - self.rope

    @property
    def groups(self):
        return self.scales if isinstance(self.scales, int) else 0

    def random_q(self, *rows, heads=4):
        return randn(*rows, heads, self.dim, dtype=self.float_dtype)

    def poisoned(self, pages, page_size):
        """A cache that holds NaN, and the `Guarded` of each of its allocations."""
        rope_dtype = self.q_dtype if self.scales else self.float_dtype
        kinds = (
            (self.width, self.dtype if self.scales else self.float_dtype),
            (self.groups, torch.float32),
            (self.rope, rope_dtype),
        )
        if self.fused:
            sizes = [width * dtype.itemsize for width, dtype in kinds]
            guarded = [Guarded((pages, page_size, sum(sizes)), torch.uint8)]
            kv, scale, rope = (
                x.view(dtype) for x, (_, dtype) in zip(guarded[0].tensor.split(sizes, 2), kinds, strict=True)
            )
        else:
            guarded = [Guarded((pages, page_size, width), dtype) for width, dtype in kinds]
            kv, scale, rope = (part.tensor for part in guarded)
        if not self.groups:
            scale = self.scales and 3.3 / LARGEST_CODE[self.dtype]
            scale = torch.tensor([scale], device=DEVICE) if self.scales == "tensor" else scale
        return octile.LatentCache(kv, v_dim=self.v_dim, scale=scale, rope=rope if self.rope else None), guarded

    def random_cache(self, pages, page_size):
        cache, _ = self.poisoned(pages, page_size)
        values = randn(*cache.kv.shape, dtype=torch.float32)
        if self.scales:
            largest = LARGEST_CODE[self.dtype]
            values = (values * largest / 3).clamp(-largest, largest)
        cache.kv.copy_(values)
        if self.groups:
            cache.scale.copy_(3 / largest * 4 ** (torch.rand(cache.scale.shape, device=DEVICE) - 0.5))
        if self.rope:
            cache.rope.copy_(randn(*cache.rope.shape))
        return cache


def parts_by_slot(cache):
    """The tensors that have a row for each slot."""
    return [x for x in (cache.kv, cache.scale, cache.rope) if isinstance(x, torch.Tensor) and x.ndim == 3]


def real_rows(cache):
    """`[slots, dim]` in fp64."""
    rows, scale = cache.kv.double(), torch.as_tensor(cache.scale if cache.scale is not None else 1, device=DEVICE)
    rows = rows * (scale.repeat_interleave(rows.shape[2] // scale.shape[2], 2) if scale.ndim == 3 else scale).double()
    return (rows if cache.rope is None else torch.cat([rows, cache.rope.double()], 2)).flatten(0, 1)


def as_mask(named, keys):
    """`[..., keys]`: whether each key is among a list's entries."""
    return (named[..., None] == torch.arange(keys, device=DEVICE)).any(-2)


def random_lists(shape, count, entries, dtype=torch.int32):
    """Lists of distinct numbers in any order, among which are negative ones and a few from `count` up."""
    order = torch.rand(*shape, max(count + 6, entries), device=DEVICE).argsort(-1)
    return (order[..., :entries] - 3).to(dtype)


class FilledLatent(Filled):
    def expected(self, q, backend, dtype, *, indices=None, **options):
        if indices is not None:
            mask = as_mask(indices, self.k.shape[1])
            options["bias"] = mask if q.ndim == 3 else mask[:, None]
        expected = super().expected(q, backend, dtype, **options)
        if self.store.scales and backend != "reference":  # kernels round the dequantized rows to Q's dtype
            return expected._replace(
                logit_slack=DEQUANTIZED * largest_logit(q.nan_to_num().double(), self.k, options.get("scale"))
            )
        return expected


def filled_latent(form, lengths, page_size=16, *, kept=None, index_dtype=torch.int32):
    """Only the keys that the bool `[batch, keys]` marks as `kept` are not NaN, if it is given."""
    table, pages, slots = dealt_pages(lengths, page_size)
    cache = form.random_cache(pages, page_size)
    present = torch.arange(slots.shape[1], device=DEVICE) < indices(lengths)[:, None]
    present = present if kept is None else present & kept
    k = real_rows(cache)[slots.where(present, 0)][:, :, None]
    unused = torch.ones(pages * page_size, dtype=torch.bool, device=DEVICE).index_fill_(0, slots[present], False)
    for part in parts_by_slot(cache):
        bits(part)[unused.view(pages, page_size)] = POISON
    return FilledLatent(form, cache, table.to(index_dtype), indices(lengths, index_dtype), k, k[..., : form.v_dim])


# For tests that are about something else: the smallest that Hopper takes, or smaller still for the interpreter.
_TAIL = 64 if HAS_GPU else 16
SMALL = Format(dim=3 * _TAIL, v_dim=2 * _TAIL)
SMALL_INT8 = Format(INT8, 3 * _TAIL, 2 * _TAIL, rope=_TAIL, scales=2)
VLLM = Format(E4M3, rope=64, scales=4, q_dtype=torch.bfloat16, fused=True)
FORMATS = {
    "fp16": Format(),
    "bf16 512": Format(torch.bfloat16, dim=512),
    "fp32": Format(torch.float32, 80, 64),
    "fp16 with rope": Format(rope=64),
    "656 bytes": VLLM,
    "int8 in groups": Format(INT8, rope=64, scales=4),
    "int8 with rope in the value": Format(INT8, dim=512, rope=64, scales=7),
    "e4m3 by number": Format(E4M3, scales="number"),
    "int8 by tensor with rope": Format(INT8, 320, 256, rope=64, scales="tensor", q_dtype=torch.bfloat16),
    "e5m2 by row": Format(E5M2, 288, 256, scales=1),
    "odd sizes": Format(INT8, 77, 50, rope=5, scales=3),
}
NOT_ON_HOPPER = [FORMATS[name] for name in ("fp32", "e5m2 by row", "odd sizes")]

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
both_widths = pytest.mark.parametrize("form", [SMALL, SMALL_INT8], ids=["fp16", "int8"])
