"""Every way to reach an attention kernel, behind one signature. Shapes alone would send few queries to just one."""

import pytest
import torch
from support.attention import attend
from support.guards import poisoned_allocations
from support.machine import DEVICE

import octile

PAGE_SIZE = 2


def prefill(q, k, v, backend, **options):
    return attend(q, k, v, backend, splits=1, **options)


def decode(q, k, v, backend, **options):
    return attend(q, k, v, backend, splits=3, **options)


def paged(q, k, v, backend, **options):
    """One sequence, on views of its own keys: pages of 2 if they divide it, and otherwise of 1."""
    keys, scales = k.shape[1], {}
    if isinstance(k, octile.Quantized):
        k, v, scales = k.data, v.data, {"k_scale": k.scale, "v_scale": v.scale}
    cache = octile.PagedCache(
        *(x[0].unflatten(0, (-1, 1 if keys % PAGE_SIZE else PAGE_SIZE)) for x in (k, v)), **scales
    )
    table, lengths = torch.arange(len(cache.k), device=DEVICE)[None], torch.tensor([keys], device=DEVICE)
    with poisoned_allocations():
        return octile.paged_attention(q, cache, table.int(), lengths.int(), return_lse=True, backend=backend, **options)


def paged_prefill(*arguments, **options):
    return paged(*arguments, splits=1, **options)


def paged_decode(*arguments, **options):
    return paged(*arguments, splits=3, **options)


def encoder(q, k, v, backend, **options):
    """It needs as many queries as keys."""
    with poisoned_allocations():
        return octile.packed_attention(torch.stack((q, k, v), 2), return_lse=True, backend=backend, **options)


CROSS_ATTENTION = [prefill, decode, paged_prefill, paged_decode]
each_entry = pytest.mark.parametrize("entry", [*CROSS_ATTENTION, encoder])
each_cross_entry = pytest.mark.parametrize("entry", CROSS_ATTENTION)
