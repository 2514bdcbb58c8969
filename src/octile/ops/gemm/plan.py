"""From a call of `gemm` to its results, its back end and its launches."""

import math
from functools import partial
from typing import Any

import torch

from octile.kernels.gemm.arguments import MAX_EXTENT, Activation, Factor, GemmArgs
from octile.operands.gemm_config import GemmConfig
from octile.operands.interleaved import has_interleaved_groups
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4
from octile.ops.core.aliasing import same_elements
from octile.ops.core.backends import choose_backend, format_obstacle
from octile.ops.core.folding import copy_back, rows_are_evenly_spaced
from octile.ops.core.hooks import checked_activation, is_gated
from octile.ops.core.operation import Prepared
from octile.ops.core.quant import Output, output_of
from octile.ops.core.reference import fill_zero_scales
from octile.ops.gemm import reference
from octile.ops.gemm.call import GemmCall, Operand, check, varies
from octile.ops.gemm.factors import factor_of, viewed, weight_factor
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.offline import gpu_of
from octile.runtime.plans.slots import fixed

K_BLOCK_UNIT = 32  # the depth of one 8-bit tensor-core instruction, within which a scale cannot change


def prepare(call: GemmCall) -> Prepared:
    activation = checked_activation(call.activation)
    check(call)
    shape, dtypes = call.output_shape, call.output_dtypes
    output = output_of(call.left.data, shape, dtypes, call.quant, call.out, call.out_dtype, call.matrix_shape)
    return Prepared(output.new, partial(_run, call, activation, output))


def in_place(call: GemmCall) -> tuple[str, ...]:
    """`out` may be c."""
    if call.c is None or not isinstance(call.out, torch.Tensor) or is_gated(call.activation):
        return ()
    return ("c",) if same_elements(call.out, call.c) else ()


def _run(call: GemmCall, activation: Activation | None, output: Output) -> None:
    device = output.data.device
    output.check_format(call.backend)
    call, why_dequantize = for_kernels(call)
    args = _folded_args(call, activation, output)
    # A config that no kernel can run is the caller's mistake, which the reference would hide.
    choice = choose_backend(call.backend, device, partial(_why_not, args), fall_back=needs_reference(args))
    if why_dequantize:
        choice = choice._replace(reason=f"{choice.reason}; {why_dequantize}")

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.gemm import dispatch

        return dispatch.launches(args, choice.backend, gpu)

    if args.out.numel() == 0:
        fill_zero_scales(args.quant)
    else:
        choice.run("gemm", args.a.data.dtype, partial(reference.gemm, args), launches)
    copy_back(output.data, args.out)
    if output.dynamic_scale is not None and args.quant is not None:
        copy_back(output.dynamic_scale, args.quant.scale)


def needs_reference(args: GemmArgs) -> bool:
    return args.quant is not None and args.a.data.dtype == torch.float64


def dtype_obstacle(args: GemmArgs, names: tuple[str, str] = ("a", "b")) -> str | None:
    """Why no kernel on this GPU takes the product's dtypes, if none does."""
    gpu = gpu_of(args.out.device)
    assert gpu is not None
    for name, factor in zip(names, (args.a, args.b), strict=True):
        if obstacle := format_obstacle(name, factor.data.dtype, gpu):
            return obstacle
    return "only the reference quantizes an fp64 product" if needs_reference(args) else None


def _why_not(args: GemmArgs, backend: str) -> str | None:
    gpu = gpu_of(args.out.device)
    assert gpu is not None
    if (obstacle := dtype_obstacle(args)) or args.out.numel() == 0:
        return obstacle

    from octile.kernels.gemm import dispatch  # only now, because it needs Triton

    return dispatch.why_not(args, backend, gpu)


def for_kernels(call: GemmCall) -> tuple[GemmCall, str | None]:
    """The call as a kernel can take it and, if that needed fp32 copies of its operands, why."""
    why = _why_dequantize(call) if call.backend != "reference" and gpu_of(call.left.data.device) else None
    # A 16-bit type would round each value again, and so change the result.
    return call._replace(a=_in_fp32(call.a), b=_in_fp32(call.b)) if why else call, why


def _why_dequantize(call: GemmCall) -> str | None:
    """Scales that change along K more often than a kernel can apply them are applied to fp32 copies."""
    for name, (_, scale, block), k_axis in () if call.interleaved else (("a", call.left, -1), ("b", call.right, -2)):
        if block is not None and varies(scale, k_axis) and block[k_axis] % K_BLOCK_UNIT:
            return f"widened to fp32, since {name}'s blocks of {block[k_axis]} are no multiple of {K_BLOCK_UNIT}"
    return None


def _in_fp32(operand: torch.Tensor | Quantized | Quantized4) -> torch.Tensor:
    return operand.float() if isinstance(operand, torch.Tensor) else operand.dequantize()


def _folded_args(call: GemmCall, activation: Activation | None, output: Output) -> GemmArgs:
    """The call with one leading axis, in place of any number.

    Every tensor is a view if its strides allow. If an output's do not, there is a new one, to be copied back.
    """
    out, scale = output.data, output.dynamic_scale
    has_c = call.c is not None and (isinstance(call.beta, torch.Tensor) or call.beta != 0)
    c = call.c.expand(call.product_shape) if call.c is not None and has_c else None
    if call.interleaved:
        a, b = _interleaved_factor(call.left), _interleaved_factor(call.right)
    else:
        a, b, c, out, scale = _fold(factor_of(call.left), weight_factor(call.b), c, out, scale)
    return GemmArgs(
        a,
        b,
        c,
        out,
        call.alpha,
        beta=call.beta if has_c else 0.0,
        bias=call.bias,
        activation=activation,
        interleave=fixed(a.data.shape[2]) if call.interleaved else None,
        fast=call.precision == "fast",
        split_k=fixed(call.split_k),
        config=GemmConfig(*map(_compiled_in, vars(call.config or GemmConfig()).values())),
        quant=output.quantizing(call.matrix_shape[-1], scale),
    )


def _compiled_in(choice: Any) -> Any:
    return tuple(map(fixed, choice)) if isinstance(choice, tuple) else fixed(choice)


def _interleaved_factor(operand: Operand) -> Factor:
    data, scale, block = operand
    if not isinstance(scale, torch.Tensor):
        return Factor(data, scale, 1, None)
    if scale.numel() == 0:
        return Factor(data, 1.0, 1, None)
    if block is not None and has_interleaved_groups(*operand):
        return Factor(data, scale[None], 1, block[1])
    panels = data.shape[0] if varies(scale, -3) else 1
    return Factor(
        data, scale.expand(panels, data.shape[1], 1).transpose(0, 2), 1, fixed(data.shape[2]) if panels > 1 else None
    )


def _fold(
    a: Factor, b: Factor, c: torch.Tensor | None, out: torch.Tensor, out_scale: torch.Tensor | None
) -> tuple[Factor, Factor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
    """Leading axes join M where they can, since one tall product fills its tiles better than many short ones."""
    shared_b = b.data.ndim == 2
    batch = 1 if shared_b and _rows_can_join(a, c, out, out_scale) else math.prod(a.data.shape[:-2])

    def fold(x: torch.Tensor) -> torch.Tensor:
        return x.reshape(batch, math.prod(x.shape[:-1]) // batch if batch else x.shape[-2], x.shape[-1])

    def share(x: torch.Tensor) -> torch.Tensor:
        return x.expand(batch, *x.shape)

    a, b = viewed(a, fold), viewed(b, share if shared_b else fold)
    return a, b, None if c is None else fold(c), fold(out), None if out_scale is None else fold(out_scale)


def _rows_can_join(a: Factor, *others: torch.Tensor | None) -> bool:
    if a.data.ndim == 2:
        return True
    if a.data.shape[-2] % a.block_rows or math.prod(a.data.shape[:-1]) > MAX_EXTENT:
        return False
    return all(rows_are_evenly_spaced(x) for x in (a.data, a.scale, *others) if isinstance(x, torch.Tensor))
