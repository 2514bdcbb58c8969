"""What the row operators take, and every check of it that needs no values."""

from typing import NamedTuple

import torch

from octile.operands import checks
from octile.operands.rows_call import MAX_WIDTH
from octile.ops.quant_arguments import QuantArguments

_FP32_MAX = torch.finfo(torch.float32).max


class Outputs(NamedTuple):
    out: torch.Tensor
    scale: torch.Tensor  # empty unless it is dynamic
    sum: torch.Tensor  # empty without a residual


class RowsArguments(NamedTuple):
    """Without a weight there is no norm."""

    x: torch.Tensor
    backend: str | None
    quant: QuantArguments
    activation: str | None = None  # a built-in one's name, or a custom one's key
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    eps: float = 0.0
    centered: bool = False
    residual: torch.Tensor | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        named = {"x": self.x, "weight": self.weight, "bias": self.bias, "residual": self.residual}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def output_shape(self) -> tuple[int, ...]:
        *rows, width = self.x.shape
        return (*rows, width // 2 if self.activation == "swiglu" else width)

    def new_outputs(self) -> Outputs:
        out = self.x.new_empty(self.output_shape, dtype=self.quant.dtype)
        total = out.new_empty(0, dtype=self.x.dtype) if self.residual is None else self.residual.new_empty(out.shape)
        return Outputs(out, self.quant.new_scale(out, out.shape), total)


def check_x(x: torch.Tensor) -> None:
    checks.check_type("x", x, torch.Tensor, "a tensor")
    if x.ndim == 0:
        raise ValueError("x must be [..., width], but has shape []")


def check_inputs(args: RowsArguments) -> None:
    check_x(args.x)
    tensors, width = args.tensors(), args.x.shape[-1]
    checks.check_same_device(tensors)
    for name, tensor in tensors.items():
        checks.check_dtype(name, tensor.dtype, checks.FLOATS)
        checks.check_shape(name, tensor, (width,) if name in ("weight", "bias") else args.x.shape)
    if width > MAX_WIDTH:
        raise ValueError(f"x's width is {width}, but may be at most {MAX_WIDTH}")
    if args.activation == "swiglu" and width % 2:
        raise ValueError(f"x's width is {width}, but must be a multiple of 2 for activation='swiglu'")
    if not 0 <= args.eps <= _FP32_MAX:
        raise ValueError(f"eps is {args.eps}, but must be at least 0 and fit in fp32")


def check_outputs(args: RowsArguments, outputs: Outputs, keep: torch.Tensor | None = None) -> None:
    floats = {"sum": None if args.residual is None else outputs.sum, "keep": keep}
    checks.check_same_device({"x": args.x, "out": outputs.out, **floats})
    checks.check_dtype("out", outputs.out.dtype, (args.quant.dtype or args.x.dtype,))
    checks.check_shape("out", outputs.out, args.output_shape)
    args.quant.check(args.output_shape, outputs.out, outputs.scale)
    for name, tensor in floats.items():
        if tensor is not None:
            checks.check_dtype(name, tensor.dtype, checks.FLOATS)
            checks.check_shape(name, tensor, args.x.shape)
