"""The declarations of the caches' `write` and of `rotate`, and every check of a call that needs no values."""

from typing import NamedTuple

import torch

from octile.kernels.cache.arguments import Entries, LatentWriteArgs, RotateArgs, Rotation, WriteArgs
from octile.operands import checks
from octile.operands.checks import Written
from octile.operands.latent_tensors import LatentTensors
from octile.operands.limits import MAX_HEAD_DIM
from octile.operands.page_layouts import STATIC, as_panels, as_token_scales, static_strides
from octile.operands.paged_tensors import PagedTensors
from octile.operands.rotary import Rotary
from octile.ops.core.backends import Backend

_MAX_HEADS = 2**29  # of all tokens together. The kernel numbers those of three tensors in int32


class WriteCall(NamedTuple):
    cache: Written[PagedTensors]
    k: torch.Tensor
    v: torch.Tensor
    slots: torch.Tensor
    rotary: Rotary | None = None
    q: Written[torch.Tensor | None] = None
    backend: Backend = None


class LatentWriteCall(NamedTuple):
    cache: Written[LatentTensors]
    kv: torch.Tensor
    slots: torch.Tensor
    rotary: Rotary | None = None
    q: Written[torch.Tensor | None] = None
    backend: Backend = None


class RotateCall(NamedTuple):
    x: torch.Tensor
    rotary: Rotary
    norm_weight: torch.Tensor | None = None
    norm_eps: float = 1e-6
    backend: Backend = None


def checked_rotate(call: RotateCall) -> RotateArgs:
    x, weight = call.x, call.norm_weight
    _check_heads("x", x)
    rotation = _checked_rotation(call.rotary, "x", x)
    if weight is not None:
        checks.check_dtype("norm_weight", weight.dtype, checks.FLOATS)
        checks.check_shape("norm_weight", weight, x.shape[2:])
        checks.check_eps("norm_eps", call.norm_eps)
    return RotateArgs(x, x.new_empty(x.shape), rotation, weight, call.norm_eps)


def _count_tokens(call: WriteCall | LatentWriteCall) -> int:
    """Check what both kinds of write have. The cache has checked itself."""
    if call.q is not None and call.rotary is None:
        raise ValueError("q is only there to be rotated, but rotary is None; give both, or neither")
    checks.check_dtype("slots", call.slots.dtype, checks.INDICES)
    if call.slots.ndim != 1:
        raise ValueError(f"slots must have shape [tokens], not {list(call.slots.shape)}")
    return call.slots.shape[0]


def checked_write(call: WriteCall) -> WriteArgs:
    cache, tokens = call.cache, _count_tokens(call)
    k = _checked_entries("k", call.k, as_panels(cache.k, cache.k_layout), cache.k_scale, cache.scale_layout, tokens)
    v = _checked_entries("v", call.v, as_panels(cache.v, cache.v_layout), cache.v_scale, cache.scale_layout, tokens)
    _check_head_count("k", call.k)
    rotation = None if call.rotary is None else _checked_rotation(call.rotary, "k", call.k)
    if call.q is not None:
        _check_heads("q", call.q)
        checks.check_shape("q", call.q, (tokens, call.q.shape[1], call.k.shape[2]))
    return WriteArgs(k, v, call.slots, rotation, call.q, cache.hadamard)


def checked_latent_write(call: LatentWriteCall) -> LatentWriteArgs:
    cache, q, tokens = call.cache, call.q, _count_tokens(call)
    checks.check_dtype("kv", call.kv.dtype, checks.FLOATS)
    checks.check_shape("kv", call.kv, (tokens, cache.dim))
    rows = call.kv[:, None]
    _check_head_count("kv", rows)
    rotation = None if call.rotary is None else _checked_rotation(call.rotary, "kv", rows)
    if q is not None and call.rotary is not None:
        checks.check_dtype("q", q.dtype, checks.FLOATS)
        if q.ndim != 3 or q.shape[0] != tokens:
            raise ValueError(f"q must be [tokens, heads, dim] with slots' {tokens} tokens, but is {list(q.shape)}")
        _check_head_count("q", q)
        _checked_rotation(call.rotary, "q", q)
    return LatentWriteArgs(cache, rows, call.slots, rotation, q)


def _checked_entries(
    name: str,
    x: torch.Tensor,
    pages: torch.Tensor,
    scale: torch.Tensor | float | None,
    scale_layout: str | None,
    tokens: int,
) -> Entries:
    _, heads, panels, _, width = pages.shape
    checks.check_dtype(name, x.dtype, checks.FLOATS)
    if tuple(x.shape) != (tokens, heads, panels * width):
        raise ValueError(
            f"{name} must have shape {[tokens, heads, panels * width]}, the cache's heads for each of slots' "
            f"{tokens} tokens, not {list(x.shape)}"
        )
    if not isinstance(scale, torch.Tensor) or scale_layout is None:
        return Entries(x, pages, None, scale)
    if scale_layout == STATIC:
        return Entries(x, pages, None, scale.as_strided((heads, panels * width), static_strides(scale)))
    return Entries(x, pages, as_token_scales(scale, scale_layout, pages), None)


def _check_heads(name: str, x: torch.Tensor) -> None:
    checks.check_dtype(name, x.dtype, checks.FLOATS)
    if x.ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, dim], but has shape {list(x.shape)}")
    if not 1 <= x.shape[2] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head size is {x.shape[2]}, but must be from 1 to {MAX_HEAD_DIM}")
    _check_head_count(name, x)


def _check_head_count(name: str, x: torch.Tensor) -> None:
    """Under torch.compile this waits for run time, or every graph would get a guard on the product of its sizes."""
    heads = x.shape[0] * x.shape[1]
    if not isinstance(heads, torch.SymInt) and heads > _MAX_HEADS:
        raise ValueError(
            f"{name} has {x.shape[0]} tokens of {x.shape[1]} heads, but may have {_MAX_HEADS} heads in all"
        )


def _checked_rotation(rotary: Rotary, name: str, x: torch.Tensor) -> Rotation:
    rotation = Rotation(rotary.cos, rotary.sin, rotary.positions, rotary.interleaved)
    tokens, _, dim = x.shape
    if rotation.width > dim:
        raise ValueError(
            f"rotary.cos has {rotation.cos.shape[1]} columns, one for each pair, but {name}'s head size is {dim}; "
            f"it may have at most {dim // 2}"
        )
    if rotation.positions is not None:
        checks.check_shape("rotary.positions", rotation.positions, (tokens,))
    elif tokens > rotation.cos.shape[0]:
        raise ValueError(
            f"rotary.cos has {rotation.cos.shape[0]} rows but {name} has {tokens} tokens; "
            "give it a row for each, or give rotary.positions"
        )
    return rotation
