"""The tensors that make up a `PagedCache`, and their checks."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from octile.operands import checks
from octile.operands.limits import MAX_HEAD_DIM, MAX_ROWS, MAX_SCALE
from octile.operands.page_layouts import (
    PAGE_LAYOUTS,
    PANEL_BYTES,
    SCALE_LAYOUTS,
    STATIC,
    Extents,
    extents_of,
    token_scales_shape,
)
from octile.operands.quantized import EIGHT_BIT

CACHE_DTYPES = (*checks.FLOATS, *EIGHT_BIT)
_LEAST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, eq=False)
class PagedTensors:
    """The fields of a `PagedCache`, which adds the operations on them."""

    k: torch.Tensor
    v: torch.Tensor
    _: KW_ONLY
    k_layout: str = "pshd"
    v_layout: str = "pshd"
    k_scale: torch.Tensor | float | None = None
    v_scale: torch.Tensor | float | None = None
    scale_layout: str | None = None
    hadamard: bool = False  # a pickle that lacks the field reads this default from the class

    def __post_init__(self) -> None:
        k_extents = _checked_pages("k", self.k, self.k_layout)
        v_extents = _checked_pages("v", self.v, self.v_layout)
        _check_pair(self.k, self.v, k_extents, v_extents)
        checks.check_type("hadamard", self.hadamard, bool, "a bool")
        if self.k.dtype in EIGHT_BIT:
            scales = {"k_scale": (self.k_scale, k_extents), "v_scale": (self.v_scale, v_extents)}
            object.__setattr__(self, "scale_layout", _checked_scale_layout(self.scale_layout, scales))
        else:
            named = {"k_scale": self.k_scale, "v_scale": self.v_scale, "scale_layout": self.scale_layout}
            check_no_scales(self.k.dtype, named)
        tensors = {"k": self.k, "v": self.v, "k_scale": self.k_scale, "v_scale": self.v_scale}
        checks.check_same_device({name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)})


def check_page_layout(name: str, layout: Any) -> None:
    checks.check_choice(f"{name}_layout", layout, tuple(PAGE_LAYOUTS))


def check_scale_layout(scale_layout: Any) -> None:
    checks.check_choice("scale_layout", scale_layout, (*SCALE_LAYOUTS, None))


def _checked_pages(name: str, tensor: Any, layout: Any) -> Extents:
    checks.check_type(name, tensor, torch.Tensor, "a tensor")
    checks.check_dtype(name, tensor.dtype, CACHE_DTYPES)
    check_page_layout(name, layout)
    width = PANEL_BYTES // tensor.dtype.itemsize
    if tensor.ndim != len(layout) or (layout == "phdsx" and tensor.shape[4] != width):
        wanted = PAGE_LAYOUTS[layout] + (f" with X = {width}" if layout == "phdsx" else "")
        raise ValueError(f"{name} must be {wanted} for {name}_layout={layout!r}, but has shape {list(tensor.shape)}")
    extents = extents_of(tensor, layout)
    check_extents(name, extents)
    return extents


def check_extents(name: str, extents: Extents) -> None:
    if extents.pages < 1 or extents.heads < 1 or not 1 <= extents.page_size <= MAX_ROWS:
        raise ValueError(f"{name} has {_described(extents)}, but needs at least one of each, and pages of at most 2²⁹")
    if not 1 <= extents.dim <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head size is {extents.dim}, but must be from 1 to {MAX_HEAD_DIM}")


def _check_pair(k: torch.Tensor, v: torch.Tensor, k_extents: Extents, v_extents: Extents) -> None:
    if k.dtype != v.dtype and not (k.dtype in EIGHT_BIT and v.dtype in EIGHT_BIT):
        raise TypeError(f"v is {v.dtype} but k is {k.dtype}; they must have one dtype, or both have 8 bits")
    if k_extents[:3] != v_extents[:3]:
        raise ValueError(
            f"v has {_described(v_extents)} but k has {_described(k_extents)}; "
            "they must agree, as k_layout and v_layout read them"
        )


def check_no_scales(dtype: torch.dtype, named: dict[str, Any]) -> None:
    for name, value in named.items():
        if value is not None:
            raise ValueError(f"{name} is for a cache of 8 bits, but this one is {dtype}; leave it out")


def _checked_scale_layout(scale_layout: Any, scales: dict[str, tuple[Any, Extents]]) -> str:
    """The given layout, or else the only one that both scales fit."""
    check_scale_layout(scale_layout)
    layouts = list(SCALE_LAYOUTS) if scale_layout is None else [scale_layout]
    for name, (scale, extents) in scales.items():
        check_scale(name, scale)
        shape = tuple(scale.shape) if isinstance(scale, torch.Tensor) else ()
        fitting = [layout for layout in layouts if _fits(shape, layout, extents)]
        if not fitting:
            wanted = "; or ".join([f"{SCALE_LAYOUTS[layout]} for scale_layout={layout!r}" for layout in layouts])
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be {wanted}. "
                f"Here H is {extents.heads}, D is {extents.dim} and there are {extents.slots} slots, "
                f"in {extents.pages} pages of {extents.page_size}"
            )
        layouts = fitting
    if len(layouts) > 1:
        raise ValueError(f"scale_layout is None, but the scales' shapes fit {checks.listing(layouts)}; name one")
    return layouts[0]


def check_scale(name: str, scale: Any) -> None:
    checks.check_type(name, scale, checks.NUMBER_OR_TENSOR, "a float or a tensor for a cache of 8 bits")
    if isinstance(scale, torch.Tensor):
        checks.check_dtype(name, scale.dtype, checks.FLOATS)
    elif not _LEAST_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"{name} must be finite and positive, from {_LEAST_SCALE:.3g} to {MAX_SCALE:.3g}, not {scale}")


def _fits(shape: tuple[int, ...], scale_layout: str, extents: Extents) -> bool:
    if scale_layout != STATIC:
        return shape == token_scales_shape(extents, scale_layout)
    return shape == (extents.heads, extents.dim)[: len(shape)] or shape == (1,)  # as checkpoints hold one number


def _described(extents: Extents) -> str:
    return f"{extents.pages} pages of {extents.page_size} slots and {extents.heads} heads"
