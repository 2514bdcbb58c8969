"""The torch operators behind every form of attention: they check the tensors and hand them to a back end."""

from typing import Any

import torch

from octile.operands import checks
from octile.operands.calls import AttentionCall
from octile.operands.quantized import EIGHT_BIT
from octile.ops.attention_arguments import NO_EIGHT_BIT, OPTIONAL_SCHEMA, SCHEMA, Arguments, gathered
from octile.ops.attention_checks import checked_inputs, new_output, with_outputs
from octile.ops.backends import choose_backend, run_kernels
from octile.ops.formats import check_format
from octile.ops.layouts import lse_shape
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import check_writable
from octile.ops.saturation import saturating_cast
from octile.ops.sequence_checks import check_sequence_values
from octile.reference import attention as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record


def _objection(call: AttentionCall, backend: str) -> str | None:
    if torch.float64 in (call.q.dtype, call.v.dtype, call.out.dtype):
        return "only the reference takes fp64"

    from octile.kernels import launches  # only now, because it needs Triton

    return launches.attention_objection(call, backend)


def _check_formats(args: Arguments, call: AttentionCall) -> None:
    device = call.q.device
    check_format("out" if args.quant.dtype is None else "quant.dtype", call.out.dtype, device, args.backend)
    if args.eight_bit is not NO_EIGHT_BIT:
        for name, operand in zip(args.names.operands, (call.q, call.k, call.v), strict=True):
            check_format(name, operand.dtype, device, args.backend)
        check_format("compute", call.compute, device, args.backend)


def _run(args: Arguments, call: AttentionCall, fill_padding: bool) -> None:
    _check_formats(args, call)
    if call.quant is None and call.out.dtype in EIGHT_BIT:
        call = call._replace(quant=saturating_cast(call.out.device))
    if checks.checks_values(call.q.device):
        check_sequence_values(call)
    choice = choose_backend(args.backend, call.q.device, lambda candidate: _objection(call, candidate))
    if call.out.numel() == 0:
        fill_zero_scales(call.quant)
        return
    fill_padding &= call.has_padding
    if choice.gpu is None:
        reference.check_twins(call)
        reference.attention(call, fill_padding)
        record(f"attention_reference_{short_name(call.q.dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels import launches  # only now, because it needs Triton

    run_kernels(launches.for_attention(call, choice.backend, choice.gpu, fill_padding), call.q.device, choice)


def _prepare_new(*arguments: Any) -> tuple[Arguments, AttentionCall, tuple[torch.Tensor, ...]]:
    args, (out_dtype, return_lse) = gathered(arguments, own=2)
    call = checked_inputs(args)
    out, scale = new_output(args.q, args.v, args.paged, args.layout, args.quant, out_dtype)
    lse = args.q.new_empty(lse_shape(args.q, args.layout) if return_lse else (0,), dtype=torch.float32)
    return args, with_outputs(call, args, out, scale, lse if return_lse else None), (out, scale, lse)


def _run_new(*arguments: Any) -> tuple[torch.Tensor, ...]:
    args, call, results = _prepare_new(*arguments)
    _run(args, call, fill_padding=True)
    return results


def _describe_into(*arguments: Any) -> None:
    args, outputs = gathered(arguments, own=3)
    with_outputs(checked_inputs(args), args, *outputs)


def _run_into(*arguments: Any) -> None:
    args, (out, scale, lse) = gathered(arguments, own=3)
    call = with_outputs(checked_inputs(args), args, out, scale, lse)
    inputs = args.tensors()
    record = inputs.pop("dropout.record", None)
    args.quant.check_writable(out, scale, inputs)
    others = {**inputs, **args.quant.tensors(), "out": out, "out.scale": scale}
    if lse is not None:
        check_writable("lse_out", lse, others)
    if record is not None:
        check_writable("dropout.record", record, {**others, "lse_out": lse})
    _run(args, call, fill_padding=False)


attention_new = define_forward_only(
    f"attention({SCHEMA}, ScalarType? out_dtype, bool return_lse, {OPTIONAL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_new,
    lambda *arguments: _prepare_new(*arguments)[2],
)
attention_into = define(
    f"attention.out({SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale, Tensor(c!)? lse, {OPTIONAL_SCHEMA}, "
    "Tensor(d!)? record=None) -> ()",
    _run_into,
    _describe_into,
)
