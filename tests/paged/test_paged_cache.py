"""`PagedCache` wraps tensors without copying them, and `empty` makes zeroed ones."""

import pytest
import torch
from support.eight_bit import INT8

import octile


def test_wrapping_copies_nothing():
    k, v = torch.zeros(2, 5, 3, 2, 32, dtype=INT8)
    k_scale, v_scale = torch.ones(2, 2, 15)
    cache = octile.PagedCache(k, v, k_scale=k_scale, v_scale=v_scale)
    assert [id(x) for x in (cache.k, cache.v, cache.k_scale, cache.v_scale)] == [
        id(x) for x in (k, v, k_scale, v_scale)
    ]
    assert (cache.k_layout, cache.v_layout, cache.scale_layout) == ("pshd", "pshd", "hs")


@pytest.mark.parametrize(
    ("layout", "dtype", "k_shape", "v_shape"),
    [
        ("pshd", torch.half, (5, 3, 2, 32), (5, 3, 2, 64)),
        ("phsd", torch.bfloat16, (5, 2, 3, 32), (5, 2, 3, 64)),
        ("phds", torch.float8_e4m3fn, (5, 2, 32, 3), (5, 2, 64, 3)),
        ("phdsx", INT8, (5, 2, 2, 3, 16), (5, 2, 4, 3, 16)),
        ("phdsx", torch.half, (5, 2, 4, 3, 8), (5, 2, 8, 3, 8)),
        ("phdsx", torch.float32, (5, 2, 8, 3, 4), (5, 2, 16, 3, 4)),
    ],
    ids=str,
)
def test_empty_in_named_layouts(layout, dtype, k_shape, v_shape):
    cache = octile.PagedCache.empty(5, 3, 2, 32, dtype=dtype, v_dim=64, k_layout=layout, v_layout=layout)
    for tensor, shape in ((cache.k, k_shape), (cache.v, v_shape)):
        assert (tensor.shape, tensor.dtype) == (shape, dtype)
        assert not tensor.float().any()
    assert (cache.k_scale is None) == (cache.v_scale is None) == (dtype.itemsize > 1)


@pytest.mark.parametrize(
    ("scale_layout", "shape"),
    [(None, (2, 15)), ("hs", (2, 15)), ("sh", (15, 2)), ("phs", (5, 2, 3)), ("psh", (5, 3, 2))],
    ids=str,
)
def test_empty_makes_scales_by_token(device, scale_layout, shape):
    cache = octile.PagedCache.empty(5, 3, 2, 32, dtype=INT8, device=device, scale_layout=scale_layout)
    for scale in (cache.k_scale, cache.v_scale):
        assert (scale.shape, scale.dtype, scale.device) == (shape, torch.float32, device)
        assert not scale.any()
    assert cache.k_scale.data_ptr() != cache.v_scale.data_ptr()


@pytest.mark.parametrize("shape", [(), (2,), (2, 32)], ids=str)
def test_empty_keeps_static_scales(shape):
    k_scale, v_scale = torch.ones(shape), torch.ones(shape)
    cache = octile.PagedCache.empty(5, 3, 2, 32, dtype=INT8, k_scale=k_scale, v_scale=v_scale, scale_layout="head")
    assert cache.k_scale is k_scale
    assert cache.v_scale is v_scale


def test_scales_by_page_are_told_apart_by_shape_or_by_name():
    def wrap(page_size, scale_shape, **named):
        k, scale = torch.zeros(5, page_size, 2, 32, dtype=INT8), torch.ones(scale_shape)
        return octile.PagedCache(k, k, k_scale=scale, v_scale=scale, **named).scale_layout

    assert (wrap(3, (5, 2, 3)), wrap(3, (5, 3, 2)), wrap(2, (5, 2, 2), scale_layout="psh")) == ("phs", "psh", "psh")
    with pytest.raises(ValueError, match=r"scale_layout is None.*phs.*psh"):
        wrap(2, (5, 2, 2))
    with pytest.raises(ValueError, match=r"k_scale has shape \[5, 3, 2\].*phs"):
        wrap(3, (5, 3, 2), scale_layout="phs")
    with pytest.raises(ValueError, match="scale_layout"):
        octile.PagedCache.empty(5, 3, 2, 32, dtype=INT8, scale_layout="pages")
