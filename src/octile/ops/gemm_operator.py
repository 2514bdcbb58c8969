"""The torch operators behind `octile.gemm`: they check the tensors and hand them to a back end."""

from collections.abc import Sequence
from typing import Any

import torch

from octile.operands import checks
from octile.operands.gemm_call import GemmCall
from octile.operands.gemm_config import GemmConfig
from octile.operands.quantized import FP8_FNUZ
from octile.ops.backends import choose_backend, run_kernels
from octile.ops.gemm_arguments import GemmArguments, Operand, check_inputs, check_output_dtype
from octile.ops.gemm_folding import as_call
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import check_writable, same_elements
from octile.reference import gemm as reference
from octile.runtime.gpu import gpu_of
from octile.runtime.plan import short_name
from octile.runtime.trace import record

# No schema type is "a tensor or a float", so each such argument is two, of which one is None.
_SCHEMA = (
    "Tensor a, Tensor? a_scale, float? a_scale_value, SymInt[]? a_block, "
    "Tensor b, Tensor? b_scale, float? b_scale_value, SymInt[]? b_block, "
    "Tensor? c, Tensor? alpha, float? alpha_value, Tensor? beta, float? beta_value, Tensor? bias, "
    "str? activation, bool interleaved, bool fast, SymInt? split_k, "
    "SymInt[]? tile, SymInt? warps, SymInt? stages, SymInt? swizzle, str? unit, str? backend"
)


def _checked(flat: Sequence[Any]) -> GemmArguments:
    """Gather the schema's arguments, and check them."""

    def either(tensor: Any, value: Any) -> Any:
        return value if tensor is None else tensor

    a, b = (Operand(data, either(scale, value), block) for data, scale, value, block in (flat[:4], flat[4:8]))
    c, alpha, alpha_value, beta, beta_value, bias, activation, interleaved, fast, split_k, *config, backend = flat[8:]
    terms = c, either(alpha, alpha_value), either(beta, beta_value), bias
    args = GemmArguments(a, b, *terms, activation, interleaved, fast, split_k, GemmConfig(*config), backend)
    check_inputs(args)
    return args


def _objection(call: GemmCall, backend: str) -> str | None:
    gpu = gpu_of(call.out.device)
    assert gpu is not None
    for name, factor in (("a", call.a), ("b", call.b)):
        dtype = factor.data.dtype
        if dtype == torch.float8_e4m3fn and isinstance(gpu.arch, int) and gpu.arch < 89:
            return f"{name} is {dtype}, which needs sm_89 or later, and this is {gpu.label}; use int8 or float8_e5m2"
        if dtype in FP8_FNUZ and gpu.platform != "hip":
            return f"{name} is {dtype}, which needs an AMD GPU, and this is {gpu.label}; use a type without fnuz"
    if call.out.numel() == 0:
        return None

    from octile.kernels import launches  # only now, because it needs Triton

    return launches.gemm_objection(call, backend, gpu)


def _run(args: GemmArguments, out: torch.Tensor) -> None:
    call = as_call(args, out)
    # A config that no kernel can run is the caller's mistake, which the reference would hide.
    choice = choose_backend(args.backend, out.device, lambda candidate: _objection(call, candidate), fall_back=False)
    if out.numel() == 0:
        return
    if choice.gpu is None:
        reference.gemm(call)
        record(f"gemm_reference_{short_name(call.a.data.dtype)}", choice.backend, None, choice.reason)
    else:
        from octile.kernels import launches

        run_kernels(launches.for_gemm(call, choice.backend, choice.gpu), out.device, choice)
    if call.out.data_ptr() != out.data_ptr():
        out.copy_(call.out.view(out.shape))


def _prepare_new(*arguments: Any) -> tuple[GemmArguments, torch.Tensor]:
    args, out_dtype = _checked(arguments[:-1]), arguments[-1]
    if out_dtype is not None:
        check_output_dtype("out_dtype", out_dtype, args)
    return args, args.a.data.new_empty(args.output_shape, dtype=out_dtype or args.default_dtype)


def _run_new(*arguments: Any) -> torch.Tensor:
    args, out = _prepare_new(*arguments)
    _run(args, out)
    return out


def _prepare_into(*arguments: Any) -> tuple[GemmArguments, torch.Tensor]:
    args, out = _checked(arguments[:-1]), arguments[-1]
    checks.check_same_device({"a": args.a.data, "out": out})
    check_output_dtype("out", out.dtype, args)
    checks.check_shape("out", out, args.output_shape)
    return args, out


def _describe_into(*arguments: Any) -> None:
    _prepare_into(*arguments)


def _run_into(*arguments: Any) -> None:
    args, out = _prepare_into(*arguments)
    inputs = args.tensors()
    if args.c is not None and args.activation != "swiglu" and same_elements(out, args.c):
        del inputs["c"]
    check_writable("out", out, inputs)
    _run(args, out)


gemm_new = define_forward_only(
    f"gemm({_SCHEMA}, ScalarType? out_dtype) -> Tensor", _run_new, lambda *arguments: _prepare_new(*arguments)[1]
)
gemm_into = define(f"gemm.out({_SCHEMA}, Tensor(a!) out) -> ()", _run_into, _describe_into)
