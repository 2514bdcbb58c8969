"""A request for a result in 8 bits."""

from dataclasses import KW_ONLY, dataclass

import torch

from octile.operands import checks
from octile.operands.quantized import EIGHT_BIT

_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Quant:
    """Asks an operation to quantize its fp32 result `y`, `[..., N]`, and to return a `Quantized`.

    With `z = y * smooth`, the codes are `saturate(round(z / scale))`.

    Attributes:
        dtype: int8, float8_e4m3fn or float8_e5m2; on AMD, the fnuz types.
        smooth: `[N]`, one factor for each column. The next weight absorbs `1 / smooth`.
        scale: A static scale: a positive float, or a tensor of one element on the operands' device. By default each
            row gets its own, `max|z|` over the dtype's largest value, in a tensor `[..., 1]`.
        group: Each run of this many columns gets its own scale: `[..., ceil(N / group)]`, with `block=(1, group)`.
        rounding: `"nearest"`, ties to even; or for int8 `"truncate"`, towards zero.
        scale_dtype: fp32, fp16 or bf16. A scale is rounded to it before it is used.

    >>> from octile import gemm
    >>> y = gemm(torch.tensor([[254.0, 5.0, -1.8]]), torch.eye(3), quant=Quant(torch.int8))
    >>> y.data.tolist(), y.scale.tolist()
    ([[127, 2, -1]], [[2.0]])
    """

    dtype: torch.dtype
    _: KW_ONLY
    smooth: torch.Tensor | None = None
    scale: torch.Tensor | float | None = None
    group: int | None = None
    rounding: str = "nearest"
    scale_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        checks.check_dtype("dtype", self.dtype, EIGHT_BIT)
        checks.check_dtype("scale_dtype", self.scale_dtype, _SCALE_DTYPES)
        checks.check_choice("rounding", self.rounding, ("nearest", "truncate"))
        if self.rounding == "truncate" and self.dtype != torch.int8:
            raise ValueError(f"rounding='truncate' is for torch.int8, but dtype is {self.dtype}; use 'nearest'")
        if self.smooth is not None:
            _check_smooth(self.smooth)
        if self.scale is not None:
            _check_static_scale(self.scale, self.scale_dtype)
        if self.group is not None:
            checks.check_positive("group", self.group)
            if self.scale is not None:
                raise ValueError(f"group={self.group} asks for dynamic scales, but scale is a static one; give one")


def _check_smooth(smooth: torch.Tensor) -> None:
    checks.check_type("smooth", smooth, torch.Tensor, "a tensor or None")
    checks.check_dtype("smooth", smooth.dtype, checks.FLOATS)
    if smooth.ndim != 1:
        raise ValueError(f"smooth must have shape [N], one factor for each column, not {list(smooth.shape)}")


def _check_static_scale(scale: torch.Tensor | float, scale_dtype: torch.dtype) -> None:
    checks.check_type("scale", scale, checks.NUMBER_OR_TENSOR, "a float, a tensor or None")
    if not isinstance(scale, torch.Tensor):
        limits = torch.finfo(scale_dtype)
        if not limits.tiny <= scale <= limits.max:
            raise ValueError(
                f"scale must be finite and positive, from {limits.tiny:.3g} to {limits.max:.3g} "
                f"with scale_dtype={scale_dtype}, not {scale}"
            )
        return
    checks.check_dtype("scale", scale.dtype, checks.FLOATS)
    if scale.numel() != 1:
        raise ValueError(f"scale must be a float or a tensor of one element, not of shape {list(scale.shape)}")
    if scale_dtype not in (torch.float32, scale.dtype):
        raise ValueError(f"scale_dtype is {scale_dtype} but scale is {scale.dtype}; give one, or make them agree")
