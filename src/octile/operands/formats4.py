"""The 4-bit formats in PyTorch: what their codes and scales mean, and how floats are rounded to them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from octile.operands.checks import FLOATS

INT4_ZERO = 8  # the zero point of a weight that has none of its own
_E2M1_MAX, _E4M3_MAX = 6.0, 448.0
_E8M0_BIAS, _E8M0_NAN = 127, 255


class Rounded(NamedTuple):
    nibbles: torch.Tensor  # [..., N, groups, group] uint8
    scale: torch.Tensor  # [..., N, groups, 1]
    zero: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


def real_values(
    format: str, nibbles: torch.Tensor, scale: torch.Tensor | None, zero: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """The values of codes, before any global scale, in fp32 or fp64. `scale` and `zero` broadcast to the codes."""
    if format == "int4":
        values = nibbles.to(dtype) - (INT4_ZERO if zero is None else zero.to(dtype))
    else:
        index = (nibbles & 7).to(dtype)
        magnitudes = torch.where(index < 4, index / 2, torch.where(index < 7, index - 2, _E2M1_MAX))
        values = torch.where(nibbles < 8, magnitudes, -magnitudes)
    if scale is None:
        return values
    return values * (scale.view(torch.float8_e8m0fnu) if format == "mxfp4" else scale).to(dtype)


def _to_e2m1(x: torch.Tensor) -> torch.Tensor:
    """Round to nearest, ties to even, and saturate. The steps are 0.5 up to 2, then 1 up to 4, and then 2."""
    size = x.abs().nan_to_num(0).clamp(max=_E2M1_MAX)
    index = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return (index + 8 * (x < 0)).to(torch.uint8)


def _to_uint4(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0).clamp(0, 15).to(torch.uint8)


def _round_int4(groups: torch.Tensor, symmetric: bool) -> Rounded:
    """The 16 codes span 15 steps. The range always includes 0, so that the zero point is one of them.

    A symmetric group's extreme lies on a tie, where a positive one saturates at 7. A scale that was rounded up would
    take a negative one to −7 as well, and shrinking both costs a model perplexity. So that scale is rounded down.
    """
    x, limits = groups.float(), torch.finfo(groups.dtype)
    high = (x.abs() if symmetric else x).amax(-1, keepdim=True).clamp(min=0)
    low = -high if symmetric else x.amin(-1, keepdim=True).clamp(max=0)
    step = (high / 15 - low / 15).clamp(min=limits.tiny * limits.eps)
    scale = step.to(groups.dtype)
    if symmetric:
        scale = torch.where(scale > step, scale.nextafter(torch.zeros_like(scale)), scale)
    zero = None if symmetric else _to_uint4((-low / scale).round())
    return Rounded(_to_uint4((x / scale).round() + (INT4_ZERO if zero is None else zero)), scale, zero)


def _round_mxfp4(groups: torch.Tensor, symmetric: bool) -> Rounded:
    """A group's scale is the least power of two under which nothing saturates."""
    x = groups.float()
    amax = x.abs().amax(-1, keepdim=True)
    exponent = (amax.double() / _E2M1_MAX).log2().ceil().clamp(min=-_E8M0_BIAS)
    scale = torch.where(amax.isfinite(), exponent + _E8M0_BIAS, _E8M0_NAN).to(torch.uint8)
    return Rounded(_to_e2m1(x * torch.exp2(-exponent).float()), scale)


def _round_nvfp4(groups: torch.Tensor, symmetric: bool) -> Rounded:
    """The global scale brings each matrix's largest group scale to e4m3's largest value."""
    x = groups.float()
    needed = x.abs().amax(-1, keepdim=True) / _E2M1_MAX
    global_scale = (needed.amax((-3, -2, -1), keepdim=True) / _E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    scale = (needed / global_scale).clamp(max=_E4M3_MAX).to(torch.float8_e4m3fn)
    return Rounded(_to_e2m1(x / global_scale / scale.float()), scale, None, global_scale.reshape(x.shape[:-3]))


class Format4(NamedTuple):
    scale_dtypes: tuple[torch.dtype, ...]
    groups: tuple[int, ...]  # the last is the default; int4 also takes one group for all of K
    round: Callable[[torch.Tensor, bool], Rounded]  # takes `[..., N, groups, group]`, and whether to be symmetric


FORMATS = {
    "int4": Format4(FLOATS, (32, 64, 128), _round_int4),
    "mxfp4": Format4((torch.uint8,), (32,), _round_mxfp4),
    "nvfp4": Format4((torch.float8_e4m3fn,), (16,), _round_nvfp4),
}
