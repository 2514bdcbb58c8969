"""The host's side of the quantizing epilogue, for every operation that ends in it.

Such an operation's first two results are its values or codes, and their scale.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from octile.kernels.common.arguments import Quantizing
from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.scale_grid import count_blocks
from octile.ops.core.aliasing import check_not_leaf
from octile.ops.core.backends import check_format
from octile.ops.core.gradients import needs_gradients, tie_written
from octile.ops.core.operation import Operation
from octile.runtime.plans.slots import decide, drafting, fixed
from octile.runtime.plans.tensors import real


def produce(operation: Operation[Any], arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Run an operation. Returns its output as the caller gets it, and then its other results."""
    quant, out = arguments.get("quant"), arguments.get("out")
    is_static = isinstance(quant, Quant) and quant.scale is not None
    if not is_static:
        values, scale, *others = operation(arguments)
        return out if out is not None else values if quant is None else Quantized(values, scale, _block(quant)), *others

    assert quant is not None
    receives_scale = isinstance(out, Quantized) and _receives_scale(out, quant)
    values, scale, *others = operation(arguments, read_only=("out.scale",))
    inputs = operation.schema.flatten(arguments) if torch.is_grad_enabled() else []
    if isinstance(quant.scale, torch.Tensor):
        scale = quant.scale.reshape(()) if quant.scale.ndim else quant.scale
    if out is not None and receives_scale:
        out.scale.detach().copy_(scale.detach())
        tie_written("quant", [out.scale], inputs)
    elif out is None and isinstance(quant.scale, torch.Tensor) and needs_gradients(inputs):
        scale = scale.clone()  # int8 codes carry no gradient, so a backward pass can only come through the scale
        tie_written("quant", [scale], inputs)
    return Quantized(values, scale) if out is None else out, *others


def _block(quant: Quant) -> tuple[int, int] | None:
    return None if quant.group is None else (1, quant.group)


def _receives_scale(out: Quantized, quant: Quant) -> bool:
    """Check `out.scale` against a static scale, and say whether it must be given a copy of that."""
    if not isinstance(out.scale, torch.Tensor):
        if isinstance(quant.scale, torch.Tensor) or out.scale != quant.scale:
            raise ValueError(f"out.scale is {out.scale}, but must be quant.scale, or a tensor that receives it")
        return False
    if isinstance(quant.scale, torch.Tensor) and _is_same(out.scale, quant.scale):
        return False
    dtype = quant.scale.dtype if isinstance(quant.scale, torch.Tensor) else quant.scale_dtype
    checks.check_dtype("out.scale", out.scale.dtype, (dtype,))
    if out.scale.numel() != 1:
        raise ValueError(f"out.scale must have one element for a static scale, not shape {list(out.scale.shape)}")
    check_not_leaf("out.scale", out.scale)
    return True


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or drafting.get() is None:
        return a is b
    return decide(operator.is_, real(a), real(b))


class Output(NamedTuple):
    """A call's output: the caller's `out`, or new tensors."""

    data: torch.Tensor
    scale: torch.Tensor | None  # dynamic `[..., groups]`, to write; or static and 0-D, to read
    quant: Quant | None
    new: tuple[torch.Tensor | None, torch.Tensor | None]  # the two, if they are results of the operator

    @property
    def dynamic_scale(self) -> torch.Tensor | None:
        return self.scale if self.quant is not None and self.quant.scale is None else None

    def quantizing(self, columns: int, scale: torch.Tensor | None = None) -> Quantizing | None:
        """The form that back ends read. `scale` is a view of the dynamic one, with two axes or three."""
        if (quant := self.quant) is None:
            return None
        scale, truncate = self.scale if scale is None else scale, quant.rounding == "truncate"
        assert scale is not None
        if quant.scale is not None:
            return Quantizing(scale, True, quant.smooth, None, truncate)
        group = fixed(quant.group) if quant.group is not None and quant.group <= columns else None
        return Quantizing(scale[None] if scale.ndim == 2 else scale, False, quant.smooth, group, truncate)

    def check_format(self, backend: str | None) -> None:
        check_format("out" if self.quant is None else "quant.dtype", self.data.dtype, self.data.device, backend)


def output_of(
    like: torch.Tensor,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    quant: Quant | None,
    out: torch.Tensor | Quantized | None = None,
    out_dtype: torch.dtype | None = None,
    matrix_shape: Sequence[int] | None = None,
) -> Output:
    """Check the caller's `out`, or allocate one on the device of `like`.

    Args:
        dtypes: Those that it may have without `quant`. The first is the default.
        matrix_shape: That of the rows `[..., columns]` that are quantized, if the output lays them out otherwise.
    """
    _check_request(quant, out, out_dtype)
    dtypes = dtypes if quant is None else (quant.dtype,)
    if out is None:
        checks.check_dtype("out_dtype", out_dtype or dtypes[0], dtypes)
        data = like.new_empty(shape, dtype=out_dtype or dtypes[0])
    else:
        data = out.data if isinstance(out, Quantized) else out
        checks.check_dtype("out" if quant is None else "out.data", data.dtype, dtypes)
        checks.check_shape("out", data, shape)
    scale = None if quant is None else _scale_of(like, shape if matrix_shape is None else matrix_shape, quant, out)
    is_given = quant is None or isinstance(quant.scale, torch.Tensor) or (quant.scale is None and out is not None)
    return Output(data, scale, quant, (data if out is None else None, None if is_given else scale))


def _check_request(quant: Quant | None, out: torch.Tensor | Quantized | None, out_dtype: torch.dtype | None) -> None:
    if quant is None:
        if isinstance(out, Quantized):
            raise TypeError("out is a Quantized but quant is None; give an octile.Quant too, or a tensor as out")
        if out is not None and out_dtype not in (None, out.dtype):
            raise ValueError(f"out_dtype is {out_dtype} but out is {out.dtype}; give one, or make them agree")
    elif out_dtype is not None:
        raise ValueError(f"out_dtype is {out_dtype}, but quant sets the output's dtype; give only one of them")
    elif isinstance(out, torch.Tensor):
        raise TypeError("out must be an octile.Quantized when quant is given, not Tensor")
    elif out is not None and out.block != _block(quant):
        raise ValueError(f"out.block is {out.block}, but must be {_block(quant)} for quant.group={quant.group}")


def _scale_of(like: torch.Tensor, shape: Sequence[int], quant: Quant, out: Any) -> torch.Tensor:
    if quant.smooth is not None:
        checks.check_shape("quant.smooth", quant.smooth, shape[-1:])
    if isinstance(quant.scale, torch.Tensor):
        return quant.scale.reshape(())
    if quant.scale is not None:
        return like.new_full((), quant.scale, dtype=quant.scale_dtype)
    if quant.group is not None and len(shape) < 2:
        raise ValueError(f"quant.group needs a result [..., rows, columns], but its shape is {list(shape)}")
    scale_shape = (*shape[:-1], 1 if quant.group is None else count_blocks(shape[-1], quant.group))
    if out is None:
        return like.new_empty(scale_shape, dtype=quant.scale_dtype)
    scale: torch.Tensor = out.scale
    checks.check_type("out.scale", scale, torch.Tensor, "a tensor that receives the dynamic scale")
    checks.check_dtype("out.scale", scale.dtype, (quant.scale_dtype,))
    checks.check_shape("out.scale", scale, scale_shape)
    return scale
