"""The torch operators behind `octile.gemm`: they check the tensors and hand them to a back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from octile.operands import checks
from octile.operands.gemm_call import GemmCall
from octile.operands.gemm_config import GemmConfig
from octile.ops.backends import choose_backend, run_kernels
from octile.ops.folding import copy_back
from octile.ops.formats import format_obstacle
from octile.ops.gemm_arguments import GemmArguments, Operand, check_inputs, check_output_dtype
from octile.ops.gemm_folding import as_call
from octile.ops.gemm_widening import reason_to_widen, widened
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import same_elements
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.reference import gemm as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.gpu import gpu_of
from octile.runtime.plan import short_name
from octile.runtime.trace import record

# No schema type is "a tensor or a float", so each such argument is two, of which one is None.
_SCHEMA = (
    "Tensor a, Tensor? a_scale, float? a_scale_value, SymInt[]? a_block, "
    "Tensor b, Tensor? b_scale, float? b_scale_value, SymInt[]? b_block, "
    "Tensor? c, Tensor? alpha, float? alpha_value, Tensor? beta, float? beta_value, Tensor? bias, "
    "str? activation, bool interleaved, bool fast, SymInt? split_k, "
    f"SymInt[]? tile, SymInt? warps, SymInt? stages, SymInt? swizzle, str? unit, str? backend, {QUANT_SCHEMA}"
)


def _checked(flat: Sequence[Any]) -> GemmArguments:
    """Gather the schema's arguments, and check them."""

    def either(tensor: Any, value: Any) -> Any:
        return value if tensor is None else tensor

    a, b = (Operand(data, either(scale, value), block) for data, scale, value, block in (flat[:4], flat[4:8]))
    c, alpha, alpha_value, beta, beta_value, bias, activation, interleaved, fast, split_k = flat[8:18]
    config, backend, quant = GemmConfig(*flat[18:23]), flat[23], QuantArguments(*flat[24:])
    terms = c, either(alpha, alpha_value), either(beta, beta_value), bias
    args = GemmArguments(a, b, *terms, activation, interleaved, fast, split_k, config, backend, quant)
    check_inputs(args)
    return args


def _needs_reference(call: GemmCall) -> bool:
    return call.quant is not None and call.a.data.dtype == torch.float64


def _objection(call: GemmCall, backend: str) -> str | None:
    gpu = gpu_of(call.out.device)
    assert gpu is not None
    for name, factor in (("a", call.a), ("b", call.b)):
        if obstacle := format_obstacle(name, factor.data.dtype, gpu):
            return obstacle
    if _needs_reference(call):
        return "only the reference quantizes an fp64 product"
    if call.out.numel() == 0:
        return None

    from octile.kernels import launches  # only now, because it needs Triton

    return launches.gemm_objection(call, backend, gpu)


def _run(args: GemmArguments, out: torch.Tensor, scale: torch.Tensor | None) -> None:
    args.quant.check_format(out.device, args.backend)
    widening = reason_to_widen(args) if args.backend != "reference" and gpu_of(out.device) else None
    call = as_call(widened(args) if widening else args, out, scale)
    # A config that no kernel can run is the caller's mistake, which the reference would hide.
    choice = choose_backend(args.backend, out.device, partial(_objection, call), fall_back=_needs_reference(call))
    if widening:
        choice = choice._replace(reason=f"{choice.reason}; {widening}")
    if out.numel() == 0:
        fill_zero_scales(call.quant)
    elif choice.gpu is None:
        reference.gemm(call)
        record(f"gemm_reference_{short_name(call.a.data.dtype)}", choice.backend, None, choice.reason)
    else:
        from octile.kernels import launches

        run_kernels(launches.for_gemm(call, choice.backend, choice.gpu), out.device, choice)
    copy_back(out, call.out)
    if scale is not None and call.quant is not None:
        copy_back(scale, call.quant.scale)


def _prepare_new(*arguments: Any) -> tuple[GemmArguments, torch.Tensor, torch.Tensor]:
    args, out_dtype = _checked(arguments[:-1]), arguments[-1]
    if out_dtype is not None:
        check_output_dtype("out_dtype", out_dtype, args)
    out = args.a.data.new_empty(args.output_shape, dtype=out_dtype or args.default_dtype)
    scale = args.quant.new_scale(out, args.matrix_shape)
    args.quant.check(args.matrix_shape, out, scale)
    return args, out, scale


def _run_new(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    args, out, scale = _prepare_new(*arguments)
    _run(args, out, scale if args.quant.dynamic else None)
    return out, scale


def _prepare_into(*arguments: Any) -> tuple[GemmArguments, torch.Tensor, torch.Tensor | None]:
    args, (out, scale) = _checked(arguments[:-2]), arguments[-2:]
    checks.check_same_device({"a": args.a.data, "out": out})
    check_output_dtype("out", out.dtype, args)
    checks.check_shape("out", out, args.output_shape)
    args.quant.check(args.matrix_shape, out, scale)
    return args, out, scale if args.quant.dynamic else None


def _describe_into(*arguments: Any) -> None:
    _prepare_into(*arguments)


def _run_into(*arguments: Any) -> None:
    args, out, scale = _prepare_into(*arguments)
    inputs = args.tensors()
    if args.c is not None and args.activation != "swiglu" and args.quant.dtype is None and same_elements(out, args.c):
        del inputs["c"]
    args.quant.check_writable(out, scale, inputs)
    _run(args, out, scale)


gemm_new = define_forward_only(
    f"gemm({_SCHEMA}, ScalarType? out_dtype) -> (Tensor, Tensor)",
    _run_new,
    lambda *arguments: _prepare_new(*arguments)[1:],
)
gemm_into = define(f"gemm.out({_SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale) -> ()", _run_into, _describe_into)
