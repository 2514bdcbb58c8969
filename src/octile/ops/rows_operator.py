"""The torch operators behind `octile.quantize` and the norms: they check the tensors and hand them to a back end."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from octile.operands.rows_call import Norm, RowsCall
from octile.ops.backends import choose_memory_bound, run_kernels
from octile.ops.folding import copy_back, rows_are_evenly_spaced
from octile.ops.hooks import find_activation
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import check_writable
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.ops.rows_arguments import Outputs, RowsArguments, check_inputs, check_outputs
from octile.reference import rows as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_SCHEMA = (
    f"Tensor x, str? backend, {QUANT_SCHEMA}, "
    "str? activation, Tensor? weight, Tensor? bias, float eps, bool centered, Tensor? residual"
)


def flattened(args: RowsArguments) -> tuple[Any, ...]:
    """The arguments in the schema's order."""
    return *args[:2], *args.quant, *args[3:]


def _checked(flat: Sequence[Any]) -> RowsArguments:
    end = 2 + len(QuantArguments._fields)
    args = RowsArguments(flat[0], flat[1], QuantArguments(*flat[2:end]), *flat[end:])
    check_inputs(args)
    return args


def _written(args: RowsArguments, outputs: Outputs, keep: torch.Tensor | None) -> dict[str, torch.Tensor]:
    scale, total = outputs.scale if args.quant.dynamic else None, None if args.residual is None else outputs.sum
    named = {"out": outputs.out, "out.scale": scale, "sum": total, "keep": keep}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def _folded(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each as `[batch, rows, columns]`. Leading axes join the rows where they can, so that narrow rows fill a tile."""
    leading = tensors["x"].shape[:-1]
    batch, rows = 1, math.prod(leading)
    if len(leading) > 1 and not all(map(rows_are_evenly_spaced, tensors.values())):
        batch, rows = math.prod(leading[:-1]), leading[-1]
    return {name: tensor.reshape(batch, rows, tensor.shape[-1]) for name, tensor in tensors.items()}


def _as_call(args: RowsArguments, folded: dict[str, torch.Tensor]) -> RowsCall:
    quant = args.quant.quantizing(folded.get("out.scale"), folded["out"].shape[2])
    norm = None if args.weight is None else Norm(args.weight, args.bias, args.eps, args.centered)
    others = map(folded.get, ("residual", "sum", "keep"))
    return RowsCall(folded["x"], folded["out"], quant, find_activation(args.activation), norm, *others)


def _run(args: RowsArguments, written: dict[str, torch.Tensor]) -> None:
    device = args.x.device
    args.quant.check_format(device, args.backend)
    choice = choose_memory_bound(args.backend, device, [each.dtype for each in (args.tensors() | written).values()])
    read = {"x": args.x} if args.residual is None else {"x": args.x, "residual": args.residual}
    folded = _folded(read | written)
    call = _as_call(args, folded)
    if call.out.numel() == 0:
        fill_zero_scales(call.quant)
    elif choice.gpu is None:
        reference.rows(call)
        record(f"{call.operation}_reference_{short_name(call.x.dtype)}", choice.backend, None, choice.reason)
    else:
        from octile.kernels import launches  # only now, because it needs Triton

        run_kernels(launches.for_rows(call, choice.gpu), device, choice)
    for name, output in written.items():
        copy_back(output, folded[name])


def _prepare_new(*arguments: Any) -> tuple[RowsArguments, Outputs]:
    args = _checked(arguments)
    outputs = args.new_outputs()
    args.quant.check(outputs.out.shape, outputs.out, outputs.scale)
    return args, outputs


def _run_new(*arguments: Any) -> tuple[torch.Tensor, ...]:
    args, outputs = _prepare_new(*arguments)
    _run(args, _written(args, outputs, None))
    return tuple(outputs)


def _prepare_into(*arguments: Any) -> tuple[RowsArguments, dict[str, torch.Tensor]]:
    args, outputs, keep = _checked(arguments[:-4]), Outputs(*arguments[-4:-1]), arguments[-1]
    check_outputs(args, outputs, keep)
    return args, _written(args, outputs, keep)


def _describe_into(*arguments: Any) -> None:
    _prepare_into(*arguments)


def _run_into(*arguments: Any) -> None:
    args, written = _prepare_into(*arguments)
    others = args.tensors() | args.quant.tensors()
    for name, output in written.items():
        check_writable(name, output, others)
        others[name] = output
    _run(args, written)


rows_new = define_forward_only(
    f"rows({_SCHEMA}) -> (Tensor, Tensor, Tensor)", _run_new, lambda *arguments: tuple(_prepare_new(*arguments)[1])
)
rows_into = define(
    f"rows.out({_SCHEMA}, Tensor(a!) out, Tensor(b!) out_scale, Tensor(c!) sum, Tensor(d!) keep) -> ()",
    _run_into,
    _describe_into,
)
