"""The declaration of `gemm`, and every check of a call that needs no values."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch

from octile.kernels.gemm.arguments import MAX_EXTENT
from octile.operands import checks
from octile.operands.checks import Written, one_of
from octile.operands.gated import Gated
from octile.operands.gemm_config import GemmConfig
from octile.operands.interleaved import check_interleaved, has_interleaved_groups
from octile.operands.quant import Quant
from octile.operands.quantized import EIGHT_BIT, FP8, FP8_FNUZ, Quantized
from octile.operands.quantized4 import Quantized4, extents_of
from octile.ops.core.backends import Backend
from octile.ops.core.hooks import is_gated
from octile.runtime.plans.slots import fixed

_HALVES = (torch.float16, torch.bfloat16)
_OUTPUTS = (*checks.FLOATS, torch.int8, torch.int32)
_INTERLEAVED_GROUPS = (32, 64, 128)
_FP32_MAX = torch.finfo(torch.float32).max

Weight = torch.Tensor | Quantized | Quantized4


class Operand(NamedTuple):
    """A tensor, the fields of a `Quantized`, or the codes and global scale of a `Quantized4`."""

    data: torch.Tensor
    scale: torch.Tensor | float | None
    block: tuple[int, ...] | None

    def __str__(self) -> str:
        return str(self.data.dtype) if self.scale is None else f"a Quantized of {self.data.dtype}"


def operand_of(value: Weight) -> Operand:
    if isinstance(value, torch.Tensor):
        return Operand(value, None, None)
    if isinstance(value, Quantized4):
        return Operand(value.held_codes, value.global_scale, None)
    return Operand(value.data, value.scale, value.block and tuple(map(fixed, value.block)))


def shape_of(value: Weight) -> tuple[int, ...]:
    return extents_of(value) if isinstance(value, Quantized4) else tuple(value.shape)


class GemmCall(NamedTuple):
    a: torch.Tensor | Quantized
    b: torch.Tensor | Quantized | Quantized4
    c: torch.Tensor | None = None
    alpha: float | torch.Tensor = 1.0
    beta: float | torch.Tensor = 1.0
    bias: torch.Tensor | None = None
    activation: Gated | Any = None
    quant: Quant | None = None
    out: Written[torch.Tensor | Quantized | None] = None
    out_dtype: torch.dtype | None = None
    layout: Annotated[str | None, one_of(None, "interleaved")] = None
    precision: Annotated[str, one_of("exact", "fast")] = "exact"
    split_k: Annotated[int | None, checks.check_positive] = None
    config: GemmConfig | None = None
    backend: Backend = None

    @property
    def left(self) -> Operand:
        return operand_of(self.a)

    @property
    def right(self) -> Operand:
        return operand_of(self.b)

    @property
    def interleaved(self) -> bool:
        return self.layout is not None

    @property
    def b_shape(self) -> tuple[int, ...]:
        return shape_of(self.b)

    @property
    def columns(self) -> int:
        """N."""
        return self.b_shape[1 if self.interleaved else -1]

    @property
    def product_shape(self) -> tuple[int, ...]:
        """That of `a @ b`."""
        return self._shape_with(self.columns)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._shape_with(self.columns // 2 if is_gated(self.activation) else self.columns)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The output's as `[..., M, columns]`, even if it is interleaved."""
        shape = self.output_shape
        return (shape[1], shape[0] * shape[2]) if self.interleaved else shape

    @property
    def output_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that the output may have without `quant`, with the default first."""
        dtype = self.a.dtype
        is_integer = dtype == torch.int8 and self.left.scale is None
        default = dtype if dtype in checks.FLOATS else torch.int32 if is_integer else torch.bfloat16
        return tuple(dict.fromkeys((default, *_OUTPUTS)))

    def _shape_with(self, columns: int) -> tuple[int, ...]:
        *rows, last = self.a.shape
        return (columns // last, rows[1], last) if self.interleaved else (*rows, columns)


def check(call: GemmCall) -> None:
    a, b = call.left, call.right
    if call.interleaved:
        if isinstance(call.b, Quantized4):
            raise TypeError("layout='interleaved' takes torch.int8, but b is a Quantized4")
        _check_mix(a, b, "a", "b")
        _check_interleaved(a, b)
        _check_interleaved_group(None if call.quant is None else call.quant.group, a.data.shape[2])
    else:
        check_types(a, call.b)
        _check_shapes(a.data.shape, call.b_shape)
        check_scales_along_k(a, call.b)
    check_epilogue(call)


def check_types(a: Operand, b: Weight, a_name: str = "a", b_name: str = "b") -> None:
    """Check that the two can be multiplied."""
    if not isinstance(b, Quantized4):
        _check_mix(a, operand_of(b), a_name, b_name)
    elif a.data.dtype not in _HALVES:
        raise TypeError(
            f"{b_name} is a Quantized4, so {a_name} must be a plain tensor of {checks.listing(_HALVES)}, "
            f"but {a_name} is {a}"
        )
    elif not b.transposed:
        raise ValueError(
            f"{b_name} is a Quantized4 whose groups run along its last axis, and they must run along K; pass {b_name}.T"
        )


def check_scales_along_k(a: Operand, b: Weight, a_name: str = "a", b_name: str = "b") -> None:
    if not isinstance(b, Quantized4):
        _check_scale_along_k(a_name, a, -1)
        _check_scale_along_k(b_name, operand_of(b), -2)


def check_epilogue(call: GemmCall) -> None:
    _check_columns(call)
    _check_terms(call)
    a = call.left
    for name, dtype in (("out", None if call.out is None else call.out.dtype), ("out_dtype", call.out_dtype)):
        if dtype == torch.float64 and a.data.dtype != torch.float64:
            raise TypeError(f"{name} is {dtype}, which needs fp64 operands, but a is {a}; use torch.float32")


def _check_mix(a: Operand, b: Operand, a_name: str, b_name: str) -> None:
    for name, operand in ((a_name, a), (b_name, b)):
        checks.check_dtype(name, operand.data.dtype, (*checks.FLOATS, *EIGHT_BIT))
    if a.data.dtype in _HALVES and b.scale is not None:
        return
    partners = next((family for family in (FP8, FP8_FNUZ) if a.data.dtype in family), (a.data.dtype,))
    if b.data.dtype not in partners or (a.scale is None) != (b.scale is None):
        kind = "a plain tensor" if a.scale is None else "a Quantized"
        alternative = ", or a Quantized" if a.data.dtype in _HALVES else ""
        raise TypeError(
            f"{b_name} is {b} but {a_name} is {a}; {b_name} must be {kind} of {checks.listing(partners)}{alternative}"
        )


def _check_shapes(a: Sequence[int], b: Sequence[int]) -> None:
    if len(a) < 2:
        raise ValueError(f"a must be [..., M, K], but has shape {list(a)}")
    *batch, rows, depth = a
    if len(b) < 2 or b[-2] != depth or (len(b) > 2 and list(b[:-2]) != batch):
        batched = f" or [{', '.join(map(str, batch))}, {depth}, N]" if batch else ""
        raise ValueError(f"b must have shape [{depth}, N]{batched} to match a's {list(a)}, not {list(b)}")
    check_extents(math.prod(batch), rows, b[-1], depth)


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
    check_extents(1, rows, b.data.shape[1], groups * width)


def _check_interleaved_group(group: int | None, width: int) -> None:
    groups = [size for size in _INTERLEAVED_GROUPS if size >= width]
    if group is not None and group not in groups:
        raise ValueError(f"quant.group is {group}, but must be {checks.listing(groups)} when interleaved by {width}")


def check_extents(batch: int, m: int, n: int, k: int) -> None:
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
            f"{'[M, 1]' if k_axis == -1 else '[1, N]'}, or in blocks"
        )


def _check_columns(call: GemmCall) -> None:
    multiple, causes = 1, []
    if is_gated(call.activation):
        multiple, causes = 2, [f"activation={call.activation!r}"]
    if call.interleaved:
        multiple, causes = multiple * call.a.shape[2], [*causes, "layout='interleaved'"]
    if causes and call.columns % multiple:
        raise ValueError(f"b's N is {call.columns}, but must be a multiple of {multiple} for {' with '.join(causes)}")


def _check_terms(call: GemmCall) -> None:
    if call.c is not None:
        checks.check_dtype("c", call.c.dtype, _OUTPUTS)
        checks.check_broadcasts("c", call.c.shape, call.product_shape, "the product's shape")
    if call.bias is not None:
        checks.check_dtype("bias", call.bias.dtype, checks.FLOATS)
        checks.check_shape("bias", call.bias, (call.columns,))
    multipliers = {"a.scale": call.left.scale, "b.scale": call.right.scale, "alpha": call.alpha, "beta": call.beta}
    for name, value in multipliers.items():
        if isinstance(value, torch.Tensor):
            checks.check_dtype(name, value.dtype, checks.FLOATS)
            if name in ("alpha", "beta") and value.numel() != 1:
                raise ValueError(f"{name} must be a float or a tensor of one element, not of shape {list(value.shape)}")
        elif value is not None and call.a.dtype != torch.float64 and _FP32_MAX < abs(value) < math.inf:
            raise ValueError(f"{name} is {value}, but must fit in fp32")
