"""Tensors are refused if they share a byte, and only then."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.machine import DEVICE
from support.tensors import randn

import octile
from octile.ops.core.aliasing import check_writable

MEMORY = torch.empty(4096, dtype=torch.uint8)
axes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 24)), max_size=3)
views = st.tuples(st.sampled_from([torch.int8, torch.int16, torch.int32]), axes, st.integers(0, 12))


def view_and_bytes(dtype, axes, offset):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    elements = torch.arange(1024).as_strided(shape, strides, offset).flatten().tolist()
    touched = [element * dtype.itemsize + byte for element in elements for byte in range(dtype.itemsize)]
    return MEMORY.view(dtype).as_strided(shape, strides, offset), touched


@settings(max_examples=500, derandomize=True, deadline=None)
@given(views, views)
def test_against_a_list_of_bytes(written, read):
    (out, ours), (x, theirs) = view_and_bytes(*written), view_and_bytes(*read)
    fault = "itself" if len(set(ours)) < len(ours) else "x" if set(ours) & set(theirs) else None
    if fault is None:
        check_writable({"out": out}, {"x": x})
    else:
        with pytest.raises(ValueError, match=f"out overlaps {fault}"):
            check_writable({"out": out}, {"x": x})


def test_a_cache_whose_token_rows_hold_k_and_v_side_by_side_and_end_in_scales(backend):
    pages, page_size, heads, dim = 3, 4, 2, 32
    rows = torch.zeros(pages, page_size, heads * (2 * dim + 8), dtype=torch.int8, device=DEVICE)
    k, v = rows[..., : heads * 2 * dim].unflatten(2, (heads, 2, dim)).unbind(3)
    k_scale, v_scale = rows[..., heads * 2 * dim :].view(torch.float32).flatten(0, 1).chunk(2, 1)
    fused = octile.PagedCache(k, v, k_scale=k_scale, v_scale=v_scale, scale_layout="sh")
    apart = octile.PagedCache.empty(
        pages,
        page_size,
        heads,
        dim,
        dtype=torch.int8,
        device=DEVICE,
        k_layout="pshd",
        v_layout="pshd",
        scale_layout="sh",
    )
    new = randn(2, 7, heads, dim)
    for cache in (fused, apart):
        cache.write(*new, torch.arange(2, 9, device=DEVICE), backend=backend)
    assert all(torch.equal(getattr(fused, name), getattr(apart, name)) for name in ("k", "v", "k_scale", "v_scale"))
    assert apart.k.any()
