"""What `gemm`'s operators take, and every check of it that needs no values."""

import math
from typing import NamedTuple

import torch

from octile.operands import checks
from octile.operands.gemm_call import MAX_EXTENT
from octile.operands.gemm_config import GemmConfig
from octile.operands.interleaved import check_interleaved, has_interleaved_groups
from octile.operands.quantized import EIGHT_BIT, FP8, FP8_FNUZ
from octile.ops.quant_arguments import QuantArguments

_HALVES = (torch.float16, torch.bfloat16)
_OUTPUTS = (*checks.FLOATS, torch.int8, torch.int32)
_INTERLEAVED_GROUPS = (32, 64, 128)
_FP32_MAX = torch.finfo(torch.float32).max


class Operand(NamedTuple):
    """A tensor, or the fields of a `Quantized`."""

    data: torch.Tensor
    scale: torch.Tensor | float | None
    block: list[int] | None

    def __str__(self) -> str:
        return str(self.data.dtype) if self.scale is None else f"a Quantized of {self.data.dtype}"


class GemmArguments(NamedTuple):
    a: Operand
    b: Operand
    c: torch.Tensor | None
    alpha: torch.Tensor | float
    beta: torch.Tensor | float
    bias: torch.Tensor | None
    activation: str | None  # a built-in one's name, or a custom one's key
    interleaved: bool
    fast: bool
    split_k: int | None
    config: GemmConfig
    backend: str | None
    quant: QuantArguments

    def multipliers(self) -> dict[str, torch.Tensor | float | None]:
        return {"a.scale": self.a.scale, "b.scale": self.b.scale, "alpha": self.alpha, "beta": self.beta}

    def tensors(self) -> dict[str, torch.Tensor]:
        named = {"a": self.a.data, "b": self.b.data, "c": self.c, "bias": self.bias, **self.multipliers()}
        return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}

    @property
    def columns(self) -> int:
        """N."""
        return self.b.data.shape[1 if self.interleaved else -1]

    @property
    def product_shape(self) -> tuple[int, ...]:
        """That of `a @ b`."""
        return self._shape_with(self.columns)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._shape_with(self.columns // 2 if self.activation == "swiglu" else self.columns)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The output's as `[..., M, columns]`, even if it is interleaved."""
        shape = self.output_shape
        return (shape[1], shape[0] * shape[2]) if self.interleaved else shape

    @property
    def default_dtype(self) -> torch.dtype:
        if self.quant.dtype is not None:
            return self.quant.dtype
        if self.a.data.dtype in checks.FLOATS:
            return self.a.data.dtype
        return torch.int32 if self.a.data.dtype == torch.int8 and self.a.scale is None else torch.bfloat16

    def _shape_with(self, columns: int) -> tuple[int, ...]:
        *rows, last = self.a.data.shape
        return (columns // last, rows[1], last) if self.interleaved else (*rows, columns)


def check_inputs(args: GemmArguments) -> None:
    checks.check_same_device(args.tensors())
    _check_mix(args.a, args.b)
    if args.interleaved:
        _check_interleaved(args.a, args.b)
        _check_interleaved_group(args.quant.group, args.a.data.shape[2])
    else:
        _check_matrices(args.a, args.b)
    _check_columns(args)
    _check_terms(args)


def check_output_dtype(name: str, dtype: torch.dtype, args: GemmArguments) -> None:
    checks.check_dtype(name, dtype, _OUTPUTS if args.quant.dtype is None else (args.quant.dtype,))
    if dtype == torch.float64 and args.a.data.dtype != torch.float64:
        raise TypeError(f"{name} is {dtype}, which needs fp64 operands, but a is {args.a}; use torch.float32")


def _check_mix(a: Operand, b: Operand) -> None:
    for name, operand in (("a", a), ("b", b)):
        checks.check_dtype(name, operand.data.dtype, (*checks.FLOATS, *EIGHT_BIT))
    if a.data.dtype in _HALVES and b.scale is not None:
        return
    partners = next((family for family in (FP8, FP8_FNUZ) if a.data.dtype in family), (a.data.dtype,))
    if b.data.dtype not in partners or (a.scale is None) != (b.scale is None):
        kind = "a plain tensor" if a.scale is None else "a Quantized"
        alternative = ", or a Quantized" if a.data.dtype in _HALVES else ""
        raise TypeError(f"b is {b} but a is {a}; b must be {kind} of {checks.listing(partners)}{alternative}")


def _check_matrices(a: Operand, b: Operand) -> None:
    if a.data.ndim < 2:
        raise ValueError(f"a must be [..., M, K], but has shape {list(a.data.shape)}")
    *batch, rows, depth = a.data.shape
    if b.data.ndim < 2 or b.data.shape[-2] != depth or (b.data.ndim > 2 and list(b.data.shape[:-2]) != batch):
        batched = f" or [{', '.join(map(str, batch))}, {depth}, N]" if batch else ""
        raise ValueError(
            f"b must have shape [{depth}, N]{batched} to match a's {list(a.data.shape)}, not {list(b.data.shape)}"
        )
    _check_extents(math.prod(batch), rows, b.data.shape[-1], depth)
    _check_scale_along_k("a", a, -1)
    _check_scale_along_k("b", b, -2)


def _check_interleaved(a: Operand, b: Operand) -> None:
    for name, operand in (("a", a), ("b", b)):
        if operand.data.dtype != torch.int8:
            raise TypeError(f"layout='interleaved' takes torch.int8, but {name} is {operand}")
        check_interleaved(name, operand.data)
        if varies(operand.scale, -1) and not has_interleaved_groups(*operand):
            raise ValueError(
                f"{name}.scale varies inside a panel of {operand.data.shape[2]} columns; with layout='interleaved' it "
                f"must be one number, of shape [{operand.data.shape[1]}, 1], or in blocks of whole panels along K"
            )
        if operand.block is not None and operand.block[0] != 1:
            raise ValueError(f"{name}.block is {tuple(operand.block)}, but must be one row tall when interleaved")
    groups, rows, width = a.data.shape
    checks.check_shape("b", b.data, (groups, b.data.shape[1], width))
    _check_extents(1, rows, b.data.shape[1], groups * width)


def _check_interleaved_group(group: int | None, width: int) -> None:
    groups = [size for size in _INTERLEAVED_GROUPS if size >= width]
    if group is not None and group not in groups:
        raise ValueError(f"quant.group is {group}, but must be {checks.listing(groups)} when interleaved by {width}")


def _check_extents(batch: int, m: int, n: int, k: int) -> None:
    for name, extent in (("a's batch", batch), ("a's M", m), ("b's N", n), ("a's K", k)):
        if extent > MAX_EXTENT:
            raise ValueError(f"{name} is {extent}, but may be at most {MAX_EXTENT}; split the call")


def varies(scale: torch.Tensor | float | None, axis: int) -> bool:
    return isinstance(scale, torch.Tensor) and scale.ndim >= -axis and scale.shape[axis] > 1


def _check_scale_along_k(name: str, operand: Operand, k_axis: int) -> None:
    if has_interleaved_groups(*operand):
        raise ValueError(f"{name}.scale holds the groups of an interleaved matrix; give layout='interleaved'")
    if operand.block is None and varies(operand.scale, k_axis):
        assert isinstance(operand.scale, torch.Tensor)
        raise ValueError(
            f"{name}.scale has shape {list(operand.scale.shape)}, which varies along K; it must be one number, "
            f"{'[M, 1]' if name == 'a' else '[1, N]'}, or in blocks"
        )


def _check_columns(args: GemmArguments) -> None:
    multiple, causes = 1, []
    if args.activation == "swiglu":
        multiple, causes = 2, ["activation='swiglu'"]
    if args.interleaved:
        multiple, causes = multiple * args.a.data.shape[2], [*causes, "layout='interleaved'"]
    if causes and args.columns % multiple:
        raise ValueError(f"b's N is {args.columns}, but must be a multiple of {multiple} for {' with '.join(causes)}")


def _check_terms(args: GemmArguments) -> None:
    if args.c is not None:
        checks.check_dtype("c", args.c.dtype, _OUTPUTS)
        checks.check_broadcasts("c", args.c.shape, args.product_shape, "the product's shape")
    if args.bias is not None:
        checks.check_dtype("bias", args.bias.dtype, checks.FLOATS)
        checks.check_shape("bias", args.bias, (args.columns,))
    for name, value in args.multipliers().items():
        if isinstance(value, torch.Tensor):
            checks.check_dtype(name, value.dtype, checks.FLOATS)
            if name in ("alpha", "beta") and value.numel() != 1:
                raise ValueError(f"{name} must be a float or a tensor of one element, not of shape {list(value.shape)}")
        elif value is not None and args.a.data.dtype != torch.float64 and _FP32_MAX < abs(value) < math.inf:
            raise ValueError(f"{name} is {value}, but must fit in fp32")
