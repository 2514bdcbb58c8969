"""`merge_attention`: its declaration, checks, reference and launches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict, overload

import torch
from typing_extensions import Unpack

from octile.kernels.attention.arguments import MergeArgs
from octile.kernels.attention.score_options import check_sinks
from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.attention import layouts
from octile.ops.attention.layouts import as_bhs, as_bhsd, lse_shape, sum_by_head
from octile.ops.attention.reference import exp_below
from octile.ops.core.backends import Backend, choose_memory_bound
from octile.ops.core.gradients import Formula, Keywords
from octile.ops.core.operation import Operation, Prepared
from octile.ops.core.plan_cache import planned
from octile.ops.core.quant import Output, output_of, produce
from octile.ops.core.reference import fill_zero_scales, quantize_heads
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch

_Tensors = Sequence[torch.Tensor]
_Parts = _Tensors | torch.Tensor


class MergeCall(NamedTuple):
    outs: Sequence[torch.Tensor]
    lses: Sequence[torch.Tensor]
    layout: layouts.Layout = "bshd"
    sinks: torch.Tensor | None = None
    quant: Quant | None = None
    out: checks.Written[torch.Tensor | Quantized | None] = None
    backend: Backend = None


def _check(call: MergeCall) -> None:
    if len(call.outs) != len(call.lses):
        raise ValueError(f"outs has {len(call.outs)} parts but lses has {len(call.lses)}; each output needs its LSE")
    first = call.outs[0]
    layouts.check_rank("outs[0]", first)
    checks.check_dtype("outs[0]", first.dtype, checks.FLOATS)
    for index, (out, lse) in enumerate(zip(call.outs, call.lses, strict=True)):
        checks.check_dtype(f"outs[{index}]", out.dtype, (first.dtype,))
        checks.check_shape(f"outs[{index}]", out, first.shape)
        checks.check_dtype(f"lses[{index}]", lse.dtype, (torch.float32,))
        checks.check_shape(f"lses[{index}]", lse, lse_shape(first, call.layout))
    check_sinks(call.sinks, lse_shape(first, call.layout)[-2])


def _prepare(call: MergeCall) -> Prepared:
    _check(call)
    first = call.outs[0]
    shape = first.shape if call.quant is None else layouts.token_rows_shape(first.shape, call.layout)
    output = output_of(first, shape, tuple(dict.fromkeys((first.dtype, *checks.FLOATS))), call.quant, call.out)
    lse = first.new_empty(lse_shape(first, call.layout), dtype=torch.float32)
    return Prepared((*output.new, lse), partial(_run, call, output, lse))


def _run(call: MergeCall, output: Output, lse: torch.Tensor) -> None:
    output.check_format(call.backend)
    choice = choose_memory_bound(call.backend, lse.device, (call.outs[0], output.data))
    quant = output.quantizing(output.data.shape[-1])
    if output.data.numel() == 0:
        fill_zero_scales(quant)
    if lse.numel() == 0:
        return
    parts = tuple(as_bhsd(part, call.layout) for part in call.outs)
    _, heads, _, dim = parts[0].shape
    out = as_bhsd(output.data, call.layout) if quant is None else layouts.token_rows_as_bhsd(output.data, heads, dim)
    args = MergeArgs(parts, tuple(map(as_bhs, call.lses)), out, as_bhs(lse), quant, call.sinks)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.attention import dispatch

        return dispatch.for_merge(args, gpu)

    choice.run("merge", parts[0].dtype, partial(_reference, args), launches)


def _with_sinks(outs: _Tensors, lses: _Tensors, sinks: torch.Tensor | None) -> tuple[_Tensors, _Tensors]:
    """The parts, of which a sink is one more, with no value. An empty part has an LSE of −inf."""
    lses = [lse.masked_fill(lse == math.inf, -math.inf) for lse in lses]
    if sinks is None:
        return outs, lses
    return [*outs, outs[0].new_zeros(())], [*lses, sinks[:, None].expand_as(lses[0])]


def _softmax(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each part's share, and the merged LSE. If all parts are empty, those are 0 and −inf."""
    row_max = logits.amax(0)
    weights = exp_below(logits, row_max)
    row_sum = weights.sum(0)
    return weights / row_sum.masked_fill(row_sum == 0, 1), row_max + row_sum.log()


def _reference(args: MergeArgs) -> None:
    outs, lses = _with_sinks(args.outs, args.lses, args.sinks)
    shares, merged_lse = _softmax(torch.stack([lse.double() for lse in lses]))
    out = torch.zeros_like(outs[0], dtype=torch.promote_types(outs[0].dtype, torch.float32))
    for part, lse, share in zip(outs, lses, shares.to(out.dtype), strict=True):
        out += share[..., None] * part.masked_fill(lse[..., None] == -math.inf, 0)  # an empty part may hold anything
    args.out.copy_(out if args.quant is None else quantize_heads(out, args.quant, args.out.dtype, slice(None)))
    args.lse.copy_(merged_lse)


def _backward(keywords: Keywords, results: _Tensors, gradients: Sequence[Any]) -> dict[str, Any]:
    """It is elementwise but for one short sum, so PyTorch's own operators serve every back end."""
    parts, sinks, (d_out, _, d_lse) = keywords["outs"], keywords.get("sinks"), gradients
    wide = torch.promote_types(parts[0].dtype, torch.float32)
    outs, lses = _with_sinks(parts, keywords["lses"], sinks)
    logits = torch.stack([lse.to(wide) for lse in lses])
    shares, empty = _softmax(logits)[0], logits == -math.inf

    def flipped(rows: torch.Tensor) -> torch.Tensor:
        """Between the order of an LSE's axes and that of an output's."""
        return rows if parts[0].ndim == 4 and keywords.get("layout") == "bhsd" else rows.mT

    d_out = torch.zeros_like(parts[0], dtype=wide) if d_out is None else d_out.to(wide)
    d_shares = flipped(torch.stack([(d_out * out).sum(-1) for out in outs])).masked_fill(empty, 0)
    delta = (shares * d_shares).sum(0) - (0 if d_lse is None else d_lse)
    d_logits = (shares * (d_shares - delta)).masked_fill(empty, 0)
    d_outs = [
        (flipped(shares[index])[..., None] * d_out).masked_fill(flipped(empty[index])[..., None], 0).to(part.dtype)
        for index, part in enumerate(parts)
    ]
    found: dict[str, Any] = {"outs": d_outs, "lses": list(d_logits[: len(parts)].float())}
    return found if sinks is None else found | {"sinks": sum_by_head(d_logits[-1], sinks)}


_FORMULA = Formula(_backward, lambda keywords: None if keywords.get("quant") is None else "quant")
_MERGE = Operation("merge_attention", MergeCall, _prepare, results=3, formula=_FORMULA)


class _Options(TypedDict, total=False):
    layout: str
    sinks: torch.Tensor | None
    out: torch.Tensor | Quantized | None
    backend: str | None


@overload
def merge_attention(
    outs: _Parts, lses: _Parts, *, quant: None = None, **options: Unpack[_Options]
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def merge_attention(
    outs: _Parts, lses: _Parts, *, quant: Quant, **options: Unpack[_Options]
) -> tuple[Quantized, torch.Tensor]: ...
@planned
@_MERGE.public(positional=2)
def merge_attention(outs: _Parts, lses: _Parts, **options: Any) -> Any:
    """Join the results of the same queries over disjoint sets of keys, as if one call had seen them all.

    Args:
        outs: The parts' outputs, as a list or stacked along a first axis. Each is 4-D or packed, as `attention`
            returns it.
        lses: Their log-sum-exps. Where one is −inf, or +inf as flash-attn 2 writes for a row with no keys, that
            part's output is ignored.
        layout: The axis order of 4-D outputs.
        sinks: As for `attention`, and counted once. The parts should have been computed without them.
        quant: As for `attention`: the output, and `out`, are then a `Quantized` with one row for each token.
        out: Receives the output, and sets its dtype; by default the parts' dtype.
        backend: As for `attention`.

    Returns:
        `(output, lse)`. Both are differentiable in the parts and `sinks`.

    >>> from octile import attention
    >>> q, k, v = torch.randn(3, 1, 10, 2, 32)
    >>> outs, lses = zip(*(attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(4), slice(4, 10))))
    >>> torch.allclose(merge_attention(outs, lses)[0], attention(q, k, v), atol=1e-5)
    True
    """
    return produce(_MERGE, {"outs": _parts("outs", outs), "lses": _parts("lses", lses), **options})


def _parts(name: str, parts: Any) -> list[torch.Tensor]:
    checks.check_type(name, parts, (list, tuple, torch.Tensor), "a list of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    return list(parts)
