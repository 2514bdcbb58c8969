"""`octile.merge_attention` and its torch operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch

from octile.operands import checks
from octile.operands.calls import MergeCall
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.backends import check_backend, choose_memory_bound, run_kernels
from octile.ops.layouts import (
    as_bhs,
    as_bhsd,
    check_layout,
    check_rank,
    lse_shape,
    token_rows_as_bhsd,
    token_rows_shape,
)
from octile.ops.library import define, define_forward_only, guard_written
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.replay import replayed
from octile.ops.score_arguments import check_sinks
from octile.reference import merge as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_Tensors = list[torch.Tensor]
_Parts = Sequence[torch.Tensor] | torch.Tensor


@overload
def merge_attention(
    outs: _Parts, lses: _Parts, *, quant: None = ..., **options: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def merge_attention(outs: _Parts, lses: _Parts, *, quant: Quant, **options: Any) -> tuple[Quantized, torch.Tensor]: ...
@replayed  # type: ignore[misc]
def merge_attention(
    outs: Sequence[torch.Tensor] | torch.Tensor,
    lses: Sequence[torch.Tensor] | torch.Tensor,
    *,
    layout: str = "bshd",
    sinks: torch.Tensor | None = None,
    quant: Quant | None = None,
    out: torch.Tensor | Quantized | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor | Quantized, torch.Tensor]:
    """Join the results of the same queries over disjoint sets of keys, as if one call had seen them all.

    Args:
        outs: The parts' outputs, as a list or stacked along a first axis. Each is 4-D or packed, as `attention`
            returns it.
        lses: Their log-sum-exps. Where one is −inf, that part's output is ignored.
        layout: The axis order of 4-D outputs.
        sinks: As for `attention`, and counted once. The parts should have been computed without them.
        quant: As for `attention`: the output, and `out`, are then a `Quantized` with one row for each token.
        out: Receives the output, and sets its dtype; by default the parts' dtype.
        backend: As for `attention`.

    Returns:
        `(output, lse)`.

    >>> from octile import attention
    >>> q, k, v = torch.randn(3, 1, 10, 2, 32)
    >>> outs, lses = zip(*(attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(4), slice(4, 10))))
    >>> torch.allclose(merge_attention(outs, lses)[0], attention(q, k, v), atol=1e-5)
    True
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    check_layout(layout)
    check_backend(backend)
    checks.check_type("sinks", sinks, torch.Tensor, "a tensor", optional=True)
    check_rank("outs[0]", outs[0])
    quant_args = quant_arguments(quant, outs[0].device, out)
    arguments, inputs = (outs, lses, sinks, layout, backend, *quant_args), (*outs, *lses, sinks)
    if out is None:
        values, scale, lse = _merge_new(*arguments)
        return new_result(values, scale, quant_args, *inputs), lse
    lse = _new_lse(outs, layout)
    _merge_into(*arguments, *out_tensors(out, quant_args), lse)
    guard_written(lse, *inputs)
    return written_result(out, quant_args, *inputs), lse


def _parts(name: str, parts: Any) -> _Tensors:
    checks.check_type(name, parts, (list, tuple, torch.Tensor), "a list of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    for index, part in enumerate(parts):
        checks.check_type(f"{name}[{index}]", part, torch.Tensor, "a tensor")
    return list(parts)


def _named(outs: _Tensors, lses: _Tensors) -> dict[str, torch.Tensor]:
    return {f"{name}[{i}]": part for name, parts in (("outs", outs), ("lses", lses)) for i, part in enumerate(parts)}


def _new_lse(outs: _Tensors, layout: str) -> torch.Tensor:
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


def _gathered(*flat: Any) -> _Arguments:
    own = len(_Arguments._fields) - 1
    return _Arguments._make((*flat[:own], QuantArguments(*flat[own:])))


def _check(args: _Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor) -> None:
    outs, lses, sinks, layout, _, quant = args
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts but lses has {len(lses)}; each output needs its LSE")
    checks.check_same_device({**_named(outs, lses), "sinks": sinks, "out": out, "lse": lse})
    checks.check_dtype("outs[0]", outs[0].dtype, checks.FLOATS)
    checks.check_dtype("out", out.dtype, checks.FLOATS if quant.dtype is None else (quant.dtype,))
    checks.check_shape("out", out, args.output_shape)
    quant.check(out.shape, out, scale)
    for index, part in enumerate(outs):
        checks.check_dtype(f"outs[{index}]", part.dtype, (outs[0].dtype,))
        checks.check_shape(f"outs[{index}]", part, outs[0].shape)
    for name, part in {**_named([], lses), "lse": lse}.items():
        checks.check_dtype(name, part.dtype, (torch.float32,))
        checks.check_shape(name, part, lse_shape(outs[0], layout))
    check_sinks(sinks, lse.shape[-2])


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


def _new_results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    args = _gathered(*arguments)
    out = args.outs[0].new_empty(args.output_shape, dtype=args.quant.dtype)
    results = out, args.quant.new_scale(out, out.shape), _new_lse(args.outs, args.layout)
    _check(args, *results)
    return results


def _run_new(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    results = _new_results(*arguments)
    _run(_gathered(*arguments), *results)
    return results


def _describe_into(*arguments: Any) -> None:
    _check(_gathered(*arguments[:-3]), *arguments[-3:])


def _run_into(*arguments: Any) -> None:
    args, (out, scale, lse) = _gathered(*arguments[:-3]), arguments[-3:]
    _check(args, out, scale, lse)
    args.quant.check_writable(out, scale, {**_named(args.outs, args.lses), "sinks": args.sinks})
    _run(args, out, scale, lse)


_SCHEMA = f"Tensor[] outs, Tensor[] lses, Tensor? sinks, str layout, str? backend, {QUANT_SCHEMA}"
_merge_new = define_forward_only(f"merge_attention({_SCHEMA}) -> (Tensor, Tensor, Tensor)", _run_new, _new_results)
_merge_into = define(
    f"merge_attention.out({_SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale, Tensor(c!) lse) -> ()",
    _run_into,
    _describe_into,
)
