"""The torch operators of `merge_attention`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import MergeCall
from octile.ops.backends import choose_memory_bound, run_kernels
from octile.ops.layouts import as_bhs, as_bhsd, lse_shape, token_rows_as_bhsd, token_rows_shape
from octile.ops.library import define, define_forward_only
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.ops.score_arguments import check_sinks
from octile.reference import merge as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_Tensors = list[torch.Tensor]


def _named(outs: _Tensors, lses: _Tensors) -> dict[str, torch.Tensor]:
    return {f"{name}[{i}]": part for name, parts in (("outs", outs), ("lses", lses)) for i, part in enumerate(parts)}


def new_lse(outs: _Tensors, layout: str) -> torch.Tensor:
    return outs[0].new_empty(lse_shape(outs[0], layout), dtype=torch.float32)


class _Arguments(NamedTuple):
    """What both operators take first."""

    outs: _Tensors
    lses: _Tensors
    sinks: torch.Tensor | None
    layout: str
    backend: str | None
    quant: QuantArguments

    @property
    def output_shape(self) -> Sequence[int]:
        shape = self.outs[0].shape
        return shape if self.quant.dtype is None else token_rows_shape(shape, self.layout)


def _checked(*flat: Any) -> _Arguments:
    own = len(_Arguments._fields) - 1
    args = _Arguments._make((*flat[:own], QuantArguments(*flat[own:])))
    outs, lses, sinks, layout, _, _ = args
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts but lses has {len(lses)}; each output needs its LSE")
    checks.check_same_device({**_named(outs, lses), "sinks": sinks})
    checks.check_dtype("outs[0]", outs[0].dtype, checks.FLOATS)
    for index, part in enumerate(outs):
        checks.check_dtype(f"outs[{index}]", part.dtype, (outs[0].dtype,))
        checks.check_shape(f"outs[{index}]", part, outs[0].shape)
    for name, part in _named([], lses).items():
        _check_lse(name, part, args)
    check_sinks(sinks, lse_shape(outs[0], layout)[-2])
    return args


def _check_lse(name: str, lse: torch.Tensor, args: _Arguments) -> None:
    checks.check_dtype(name, lse.dtype, (torch.float32,))
    checks.check_shape(name, lse, lse_shape(args.outs[0], args.layout))


def _check_outputs(args: _Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor) -> None:
    checks.check_same_device({"outs[0]": args.outs[0], "out": out, "lse": lse})
    checks.check_dtype("out", out.dtype, checks.FLOATS if args.quant.dtype is None else (args.quant.dtype,))
    checks.check_shape("out", out, args.output_shape)
    args.quant.check(out.shape, out, scale)
    _check_lse("lse", lse, args)


def _run(args: _Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor) -> None:
    args.quant.check_format(out.device, args.backend)
    choice = choose_memory_bound(args.backend, out.device, (args.outs[0].dtype, out.dtype))
    quant = args.quant.quantizing(scale, out.shape[-1])
    if out.numel() == 0:
        fill_zero_scales(quant)
    if lse.numel() == 0:
        return
    parts = tuple(as_bhsd(part, args.layout) for part in args.outs)
    _, heads, _, dim = parts[0].shape
    out = as_bhsd(out, args.layout) if quant is None else token_rows_as_bhsd(out, heads, dim)
    call = MergeCall(parts, tuple(map(as_bhs, args.lses)), out, as_bhs(lse), quant, args.sinks)
    if choice.gpu is None:
        reference.merge(call)
        record(f"merge_reference_{short_name(parts[0].dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels import launches  # only now, because it needs Triton

    run_kernels(launches.for_merge(call), out.device, choice)


def _new_results(args: _Arguments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    out = args.outs[0].new_empty(args.output_shape, dtype=args.quant.dtype)
    results = out, args.quant.new_scale(out, out.shape), new_lse(args.outs, args.layout)
    _check_outputs(args, *results)
    return results


def _run_new(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    args = _checked(*arguments)
    results = _new_results(args)
    _run(args, *results)
    return results


def _describe_into(*arguments: Any) -> None:
    _check_outputs(_checked(*arguments[:-3]), *arguments[-3:])


def _run_into(*arguments: Any) -> None:
    args, (out, scale, lse) = _checked(*arguments[:-3]), arguments[-3:]
    _check_outputs(args, out, scale, lse)
    args.quant.check_writable(out, scale, {**_named(args.outs, args.lses), "sinks": args.sinks})
    _run(args, out, scale, lse)


_SCHEMA = f"Tensor[] outs, Tensor[] lses, Tensor? sinks, str layout, str? backend, {QUANT_SCHEMA}"
merge_new = define_forward_only(
    f"merge_attention({_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_new,
    lambda *arguments: _new_results(_checked(*arguments)),
)
merge_into = define(
    f"merge_attention.out({_SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale, Tensor(c!) lse) -> ()",
    _run_into,
    _describe_into,
)
