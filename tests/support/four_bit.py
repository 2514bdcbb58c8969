"""Random 4-bit weights, and their values from the formats' definitions. The values share no code with Octile."""

from typing import NamedTuple

import torch

import octile
from support.machine import DEVICE

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


class Kind(NamedTuple):
    format: str
    group: int | None  # None for all of K
    zeros: bool = False
    scale_dtype: torch.dtype = torch.half  # of int4
    global_scale: str | None = None  # "float", "one" or "each"

    def given(self, *shape):
        """The keywords of `Quantized4` for a weight `[..., N, K]` whose values are near 1."""
        *rows, k = shape
        groups = *rows, k // self.group if self.group else 1
        spread = 4 ** (torch.rand(groups, device=DEVICE) * 2 - 1)
        scales = {
            "int4": (spread / 5).to(self.scale_dtype),
            "mxfp4": _bytes(groups, 123, 128),
            "nvfp4": (spread * 30).to(torch.float8_e4m3fn),
        }
        each = (1 + torch.rand(rows[:-1], device=DEVICE)) / 100
        global_scales = {None: None, "float": 0.0123, "one": torch.tensor([0.0123], device=DEVICE), "each": each}
        return {
            "codes": _bytes((*rows, k // 2), 0, 256),
            "scale": scales[self.format],
            "format": self.format,
            "zero": _bytes(groups, 0, 16) if self.zeros else None,
            "global_scale": global_scales[self.global_scale],
        }

    def weight(self, *shape):
        return octile.Quantized4(**self.given(*shape))


KINDS = {
    "int4": Kind("int4", 128),
    "int4 zeros": Kind("int4", 32, zeros=True, scale_dtype=torch.float32),
    "int4 64": Kind("int4", 64, scale_dtype=torch.bfloat16),
    "int4 channels": Kind("int4", None, zeros=True),
    "mxfp4": Kind("mxfp4", 32),
    "nvfp4": Kind("nvfp4", 16, global_scale="each"),
    "nvfp4 one": Kind("nvfp4", 16, global_scale="one"),
    "nvfp4 float": Kind("nvfp4", 16, global_scale="float"),
}


def _bytes(shape, low, high):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def defined_values(codes, scale, format, zero=None, global_scale=None):
    """`[..., N, K]` in fp64."""
    k = torch.arange(2 * codes.shape[-1], device=codes.device)
    nibbles = codes.long()[..., k // 2] // 16 ** (k % 2) % 16
    groups = k * scale.shape[-1] // max(len(k), 1)
    scale = scale.double()[..., groups]
    if format == "int4":
        return (nibbles - (8 if zero is None else zero.long()[..., groups])) * scale
    values = scale.new_tensor(E2M1)[nibbles]
    if format == "mxfp4":
        return values * torch.where(scale == 255, torch.nan, 2 ** (scale - 127))
    return values * scale * torch.as_tensor(global_scale, dtype=torch.float64, device=codes.device)[..., None, None]


def values_of(weight):
    """Those of a weight or of its `.T`, through `unpack`, which has its own tests."""
    codes, scale, zero, global_scale = weight.unpack()
    values = defined_values(codes, scale, weight.format, zero, global_scale).reshape(
        *codes.shape[:-1], 2 * codes.shape[-1]
    )
    return values.mT if weight.transposed else values
