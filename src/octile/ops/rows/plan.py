"""From a call of a row operation to its results, its back end and its launch."""

import math
from functools import partial
from typing import Any

import torch

from octile.kernels.rows.arguments import Norm, RowsArgs
from octile.ops.core.backends import choose_memory_bound
from octile.ops.core.folding import copy_back, rows_are_evenly_spaced
from octile.ops.core.hooks import checked_activation
from octile.ops.core.operation import Prepared
from octile.ops.core.quant import Output, output_of
from octile.ops.core.reference import fill_zero_scales
from octile.ops.rows import reference
from octile.ops.rows.call import LayerNormCall, NormCall, QuantizeCall, check_norm, checked_width
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch

_FEW_ROWS = 16  # in a batch entry. A tile never spans two entries, so fewer would leave most of it empty


def prepare_quantize(call: QuantizeCall) -> Prepared:
    x, activation = call.x, checked_activation(call.activation)
    width = checked_width(x, call.activation)
    output = output_of(x, (*x.shape[:-1], width), (), call.quant)
    return Prepared(output.new, partial(_run, RowsArgs(x, output.data, None, activation), output, call.backend))


def prepare_norm(declared: NormCall | LayerNormCall) -> Prepared:
    call, bias = declared if isinstance(declared, LayerNormCall) else (declared, None)
    check_norm(call, bias)
    x, norm = call.x, Norm(call.weight, bias, call.eps, centered=call is not declared)
    output = output_of(x, x.shape, (x.dtype,), call.quant)
    total = None if call.residual is None else call.residual.new_empty(x.shape)
    args = RowsArgs(x, output.data, None, None, norm, call.residual, total, call.keep)
    return Prepared((*output.new, total), partial(_run, args, output, call.backend))


def _run(unfolded: RowsArgs, output: Output, backend: str | None) -> None:
    output.check_format(backend)
    named = {"out": output.data, "scale": output.dynamic_scale, "sum": unfolded.sum, "keep": unfolded.keep}
    written = {name: tensor for name, tensor in named.items() if tensor is not None}
    read = {"x": unfolded.x} if unfolded.residual is None else {"x": unfolded.x, "residual": unfolded.residual}
    vectors = unfolded.norm[:2] if unfolded.norm else ()
    choice = choose_memory_bound(backend, unfolded.x.device, (*read.values(), *written.values(), *vectors))
    folded = _folded(read | written)
    fields: dict[str, Any] = {name: tensor for name, tensor in folded.items() if name != "scale"}
    args = unfolded._replace(quant=output.quantizing(output.data.shape[-1], folded.get("scale")), **fields)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.rows import dispatch

        return [dispatch.prepare(args, gpu)]

    if args.out.numel() == 0:
        fill_zero_scales(args.quant)
    else:
        choice.run(args.operation, args.x.dtype, partial(reference.rows, args), launches)
    for name, tensor in written.items():
        copy_back(tensor, folded[name])


def _folded(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each as `[batch, rows, columns]`. Leading axes join the rows where they can, so that narrow rows fill a tile."""
    leading = tensors["x"].shape[:-1]
    batch, rows = 1, math.prod(leading)
    if len(leading) > 1 and not all(map(rows_are_evenly_spaced, tensors.values())):
        batch, rows = math.prod(leading[:-1]), leading[-1]
        if len(leading) == 2 and rows < _FEW_ROWS <= batch:  # such as the K heads of a fused QKV projection
            return {name: tensor.transpose(0, 1) for name, tensor in tensors.items()}
    return {name: tensor.reshape(batch, rows, tensor.shape[-1]) for name, tensor in tensors.items()}
