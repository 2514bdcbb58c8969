"""A `Quant` as torch operators take it, and its way from there to a back end.

Every producer's operators have the same form. Both take `QUANT_SCHEMA`. The functional one returns `out` and a scale,
which is empty unless it is dynamic. The `.out` one takes `out` and an optional scale, given only if it is dynamic.
`quant_results` is the other side of that boundary.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from octile.operands import checks
from octile.operands.quantizing import Quantizing
from octile.operands.scale_grid import count_blocks
from octile.ops.formats import check_format
from octile.ops.overlap import check_writable

QUANT_SCHEMA = (
    "ScalarType? quant_dtype, Tensor? smooth, Tensor? static_scale, SymInt? group, bool truncate, "
    "ScalarType scale_dtype"
)


class QuantArguments(NamedTuple):
    """The arguments of `QUANT_SCHEMA`. The defaults stand for no `Quant`."""

    dtype: torch.dtype | None = None
    smooth: torch.Tensor | None = None
    static_scale: torch.Tensor | None = None  # 0-D
    group: int | None = None
    truncate: bool = False
    scale_dtype: torch.dtype = torch.float32

    @property
    def dynamic(self) -> bool:
        return self.dtype is not None and self.static_scale is None

    def tensors(self) -> dict[str, torch.Tensor]:
        named = {"quant.smooth": self.smooth, "quant.scale": self.static_scale}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """That of the dynamic scale of a result `[..., columns]`."""
        return (*shape[:-1], 1 if self.group is None else count_blocks(shape[-1], self.group))

    def new_scale(self, like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """What a functional operator returns beside a result `[..., columns]`."""
        return like.new_empty(self.scale_shape(shape) if self.dynamic else (0,), dtype=self.scale_dtype)

    def check(self, shape: Sequence[int], out: torch.Tensor, scale: torch.Tensor | None) -> None:
        """Check the request, the dtype of `out` and the scale, for a result `[..., columns]`."""
        if self.dtype is None:
            return
        scale = scale if self.dynamic else None
        checks.check_same_device({"the output": out, "out.scale": scale, **self.tensors()})
        checks.check_dtype("out.data", out.dtype, (self.dtype,))
        if self.smooth is not None:
            checks.check_shape("quant.smooth", self.smooth, shape[-1:])
        if self.group is not None and len(shape) < 2:
            raise ValueError(f"quant.group needs a result [..., rows, columns], but its shape is {list(shape)}")
        if self.dynamic:
            checks.check_type("out.scale", scale, torch.Tensor, "a tensor that receives the dynamic scale")
            assert scale is not None
            checks.check_dtype("out.scale", scale.dtype, (self.scale_dtype,))
            checks.check_shape("out.scale", scale, self.scale_shape(shape))

    def check_format(self, device: torch.device, backend: str | None) -> None:
        check_format("quant.dtype", self.dtype, device, backend)

    def check_writable(
        self, out: torch.Tensor, scale: torch.Tensor | None, inputs: Mapping[str, torch.Tensor | None]
    ) -> None:
        """Check that a caller's `out`, quantized or not, overlaps neither `inputs` nor the request's tensors."""
        inputs = {**inputs, **self.tensors()}
        check_writable("out", out, inputs)
        if scale is not None:
            check_writable("out.scale", scale, {**inputs, "out.data": out})

    def quantizing(self, scale: torch.Tensor | None, columns: int) -> Quantizing | None:
        """The form that back ends read. A dynamic `scale` is `[batch, rows, groups]`, or `[rows, groups]`."""
        if self.dtype is None:
            return None
        if self.static_scale is not None:
            return Quantizing(self.static_scale, True, self.smooth, None, self.truncate)
        assert scale is not None
        group = self.group if self.group is not None and self.group <= columns else None
        return Quantizing(scale[None] if scale.ndim == 2 else scale, False, self.smooth, group, self.truncate)
